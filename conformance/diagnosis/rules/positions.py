"""Where the queries stand, and the edges of the causal mask and the window."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.models import Advice, Model
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes import cures, memory, sight
from tilewise.conformance.diagnosis.probes.call import (
    blames,
    hides,
    ordinary_values_pass,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, rule
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.options import OPTIONS, POSITIONAL
from tilewise.reference.contract.slicing import key_counts, offsets, with_options, without

_CAUSAL = "Key j is visible only if j <= i + q_offset."
_WINDOW = "Both bounds are inclusive: pos - left <= j <= pos + right."


def misplaced_queries(w: Witness) -> Iterator[Model]:
    call, own = w.call, offsets(w.call)
    stated = (own != call.first_row).any() if w.lab.declared.causal_align == "top-left" else "q_offset" in call.given
    bottom_right = key_counts(call) - call.real_rows.sum((1, 2))
    hint = f"Query i stands at i + q_offset, by default kv_lens[b] - Nq; here that is i{own[-1] - call.first_row:+d}."

    def model(offset: Array, words: str, hint: str = hint, advice: Advice | None = None) -> Model:
        is_one_options = w.suspect in POSITIONAL and w.suspect != "causal" and not _causal_fails(w)
        message = f"For {w.suspect}, {words}" if is_one_options else words[0].upper() + words[1:]
        return Model(message, with_options(call, q_offset=offset), hint=hint, advice=advice)

    for way, offset, words in (
        ("top-left", 0 * own + call.first_row, ", as PyTorch does: query i stands at i"),
        ("bottom-right", bottom_right, ": the last query stands at the last key"),
    ):
        if stated:
            given = own.tolist() if np.ptp(own) else own[0]
            yield model(offset, f"given q_offset={given}, it aligns {way}{words}.", "It may be ignoring q_offset.")
        else:
            sentence = f"If that is meant, it is a convention and not a bug: declare --causal-align {way}."
            yield model(offset, f"it aligns {way}{words}.", "", Advice("--causal-align", sentence, convention=True))
    if call.first_row:
        return
    yield model(0 * own + call.nk - call.nq, "it places the queries by Nk, not by kv_lens.")
    yield model(key_counts(call) - call.nq, "it places the queries by the longest sequence, not by their own.")
    yield model(0 * own + own[0], "every sequence gets the offset of the first.")
    yield model(np.maximum(own, 0), "a negative offset, as when Nq > Nk, is taken as 0.")
    yield model(-own, "the offset of the queries has the wrong sign.")


@observation
def _causal_fails(w: Witness) -> bool:
    """Whether the queries are misplaced for causal too, if it is another option that shows it here."""
    others = POSITIONAL & w.call.given.keys() - {"causal"}
    if w.lab.target is None and "causal" in w.call.given:
        return True
    return not others or bool(w.lab.breaks(designs.flat(with_options(without(w.call, *others), causal=True))))


_POSITIONAL = sorted(POSITIONAL)
rule(
    "causal-alignment",
    Basis.STATED,
    needs=[takes(*POSITIONAL), _causal_fails],
    refuted_by=[ordinary_values_pass],
    reach=_POSITIONAL,
)(misplaced_queries)
for _name in sorted(POSITIONAL - {"causal"}):
    rule(
        OPTIONS[_name].finding or "",
        Basis.STATED,
        needs=[blames(_name)],
        refuted_by=[ordinary_values_pass, _causal_fails],
    )(misplaced_queries)


def _seeing(call: Neutral, seen: Array, instead_of: str) -> Neutral:
    return with_options(without(call, instead_of), mask=seen & call.options.get("mask", True))


@rule(
    "causal-leak",
    Basis.STATED,
    needs=[takes("causal")],
    refuted_by=[ordinary_values_pass, takes("window"), sight.short_of_16_bits_passes],
    hint=_CAUSAL,
)
def causal_edge(w: Witness) -> Iterator[Model]:
    call, ahead = w.call, w.call.ahead
    message = f"With Nq = {call.nq} and Nk = {call.nk}, it ignores causal: queries see the future."
    yield Model(message, without(call, "causal"))
    for seen, message in (
        (ahead <= 1, "Each query also sees the next key: the causal edge is one too far."),
        (ahead < 0, "Each query misses its own key: the causal edge is one too near."),
        (ahead >= 0, "The causal mask is the wrong way round: queries see the future only."),
    ):
        yield Model(message, _seeing(call, seen, "causal"))


@rule(
    "causal-alignment",
    Basis.STATED,
    refuted_by=[ordinary_values_pass, takes(*POSITIONAL - {"alibi_slopes"}, "key_ranges")],
    hint="causal is off unless it is passed. If it only does causal attention, declare --always causal.",
)
def always_causal(w: Witness) -> Iterator[Model]:
    for offset in (offsets(w.call), w.call.first_row):
        message = "It hides future keys although the call is not causal."
        yield Model(message, with_options(w.call, causal=True, q_offset=offset))


@rule("window-edge", Basis.STATED, needs=[takes("window")], refuted_by=[ordinary_values_pass], hint=_WINDOW)
def window_edge(w: Witness) -> Iterator[Model]:
    left, right = (math.inf if side is None else side for side in w.call.options["window"])
    for new_left, new_right, message in (
        (left - 1, right, "The left bound of the window is exclusive, as in cuDNN: one key too few."),
        (left + 1, right, "The window reaches one key too far to the left."),
        (left, right - 1, "The right bound of the window is exclusive: one key too few."),
        (left, right + 1, "The window reaches one key too far to the right."),
        (left - 1, right - 1, "Both bounds of the window are exclusive."),
        (left + 1, right + 1, "The window is one key too wide on each side."),
        (math.inf, right, f"A left bound of {left} is ignored."),
        (left, math.inf, f"A right bound of {right} is ignored."),
        (right, left, "The left and right bounds of the window are exchanged."),
    ):
        yield Model(message, _seeing(w.call, (-new_left <= w.call.ahead) & (w.call.ahead <= new_right), "window"))
    if "causal" in w.call.given and "window" in w.conditions and right < math.inf:
        yield Model("The right bound of the window takes the place of causal.", without(w.call, "causal"))


@rule("window-edge", Basis.STATED, needs=[takes("window")], hint="None leaves a side of the window open.")
def open_side_is_a_bound(w: Witness) -> Iterator[Model]:
    window, ahead = w.call.options["window"], w.call.ahead
    for bound in (-1, 0) if None in window else ():
        left, right = (bound if side is None else side for side in window)
        seen = _seeing(w.call, (-left <= ahead) & (ahead <= right), "window")
        yield Model(f"An open side of the window is taken as a bound of {bound}.", seen)


_NOT_THE_EDGE = (takes("grouped"), sight.counts_keys_twice, sight.short_of_16_bits_passes, memory.wrong_pages)


def _leaks_past_a_right_edge(w: Witness) -> bool:
    return w.hider == "causal" and sight.only_some_rows_leak(w)


@rule(
    "causal-alignment",
    Basis.PROBED,
    needs=[lambda w: w.hider in POSITIONAL, sight.sees_wrong_keys, _causal_fails, sight.square_passes],
    refuted_by=[_leaks_past_a_right_edge, *_NOT_THE_EDGE],
    hint=_CAUSAL,
    reach=_POSITIONAL,
)
def shifted_diagonal(w: Witness) -> Iterator[Model]:
    return shared.counted_keys(w, "When the diagonal is shifted, as with Nq ≠ Nk, queries see the wrong keys.")


@rule(
    "causal-leak",
    Basis.PROBED,
    needs=[hides("causal"), sight.sees_wrong_keys],
    refuted_by=[lambda w: sight.square_passes(w) and not _leaks_past_a_right_edge(w), *_NOT_THE_EDGE],
    hint=_CAUSAL,
)
def ragged_diagonal(w: Witness) -> Iterator[Model]:
    future = sight.sees_hidden_keys(w)
    return shared.counted_keys(w, "Queries see future keys." if future else "The causal mask cuts in the wrong place.")


@rule(
    "causal-leak",
    Basis.MEASURED,
    needs=[hides("causal"), sight.total_is_too_large, cures.hidden_keys_fill_total],
    hint=_CAUSAL,
)
def future_in_total(w: Witness) -> Iterator[Model]:
    return shared.wrong_totals(w, "Keys that causal hides count in total: they are hidden after exp, not before.")
