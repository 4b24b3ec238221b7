"""Rows with no key, rows that are never written, NaN in the inputs, and answers that change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.lab import GROSS
from tilewise.conformance.diagnosis.models import Advice, Model
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes import levels, memory
from tilewise.conformance.diagnosis.probes.call import (
    gives_nan,
    has_fp8_arithmetic,
    hides_keys,
    odd_scale,
    only_empty_rows_fail,
    ordinary_values_pass,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, meaning, rule
from tilewise.conformance.diagnosis.words import describe, span
from tilewise.reference.contract.formats import Array

_EMPTY = "They must give out = 0 and lse = -inf."
_UNDEFINED = Advice("--empty-row", "If the kernel leaves them undefined, declare --empty-row any.")
_OF_SCORES = {"scale", "softcap", "sinks", "alibi_slopes", "bias", "qv", "q_scale", "k_scale", "v_scale"}
_OF_SIGHT = {"causal", "window", "q_offset", "mask", "block_mask", "key_ranges", "key_indices"}
_OUT, _EMPTY_ROWS = ["out"], ["empty rows"]


def _held(w: Witness) -> str:
    return describe(w.trial.got(w.trial.result)[w.trial.wrong_rows])


def _empty_rows_are_skipped(w: Witness) -> str:
    """NaN may come from 0 / 0 too, but then mostly in every empty row."""
    return memory.other_empty_rows_pass(w) if gives_nan(w) else memory.ignores_values(w)


def _is_hiding_at_fault(w: Witness) -> bool:
    """The row is a softmax over some of its hidden keys and not over all, or it takes the cap to give them weight."""
    wrong = w.trial.wrong_rows
    if w.trial.result != "out" or gives_nan(w):
        return False
    got, over_all = w.trial.got()[wrong], w.attend(shared.unhidden_scores(w))["out"][wrong]
    flat = (w.lab.answer(replace(w.call, q=np.zeros_like(w.call.q))) or w.trial).got()[wrong]
    near = (np.linalg.norm(got - x) <= GROSS * np.linalg.norm(got) for x in (over_all, flat))
    return bool(w.conditions.get("softcap")) or not (any(near) or memory.ignores_values(w))


@rule(
    "empty-row",
    Basis.PLACES,
    needs=[only_empty_rows_fail],
    refuted_by=[_empty_rows_are_skipped, levels.has_a_stand_in, takes("sinks", "garbage"), _is_hiding_at_fault],
    hint=_EMPTY,
    advice=_UNDEFINED,
    reach=_EMPTY_ROWS,
    results=_OUT,
)
def empty_row_is_not_zero(w: Witness) -> Iterator[Model]:
    yield Model("A row with no visible key gives NaN, as from 0 / 0.", lost=w.trial.empty_rows)
    yield Model(f"A row with no visible key gives {_held(w)}, not 0.", free=w.trial.empty_rows)


@rule(
    "empty-row",
    Basis.FITTED,
    needs=[only_empty_rows_fail],
    refuted_by=[takes("sinks")],
    hint=_EMPTY,
    advice=_UNDEFINED,
    reach=_EMPTY_ROWS,
    results=["lse"],
)
def empty_lse_is_not_minus_inf(w: Witness) -> Iterator[Model]:
    yield Model(f"The lse of a row with no visible key is {_held(w)}, not -inf.", free=w.trial.empty_rows)


@rule(
    "empty-row",
    Basis.PLACES,
    needs=[takes("sinks"), only_empty_rows_fail],
    refuted_by=[takes("garbage"), _is_hiding_at_fault],
    hint=meaning("sinks"),
    reach=["sinks"],
)
def empty_row_with_a_sink(w: Witness) -> Iterator[Model]:
    message = "With a sink, a row with no visible key must give out = 0, and the sink's logit as its lse."
    yield Model(message, free=w.trial.empty_rows)


@rule(
    "unwritten-output",
    Basis.PLACES,
    needs=[only_empty_rows_fail, _empty_rows_are_skipped],
    refuted_by=[takes("garbage")],
    hint=_EMPTY,
    advice=_UNDEFINED,
    reach=_EMPTY_ROWS,
    results=_OUT,
)
def empty_row_unwritten(w: Witness) -> Iterator[Model]:
    doubt = ", or it is 0 / 0 on this path alone" if gives_nan(w) else ""
    message = f"The output of a row with no visible key is never written{doubt}: it holds {_held(w)}."
    yield Model(message, free=w.trial.empty_rows)


def _region(w: Witness) -> Array:
    region = memory.unwritten(w)
    assert region is not None  # the rules need it as evidence
    return region


def _whole_columns(w: Witness) -> bool:
    rows = _region(w)[w.visible.any(-1)]
    return not rows.all() and bool((rows == rows.any(0)).all())


def _far_rows(w: Witness) -> bool:
    """The first that is never written stands where an index of 8 or 16 bits ends."""
    rows = np.flatnonzero(_region(w).any((0, 1, 3)))
    firsts = {int(_region(w).any(axes).argmax()) for axes in ((2, 3), (0, 2, 3), (1, 2, 3))}
    return bool(firsts & {127, 128, 255, 256} or (rows[0] in (2**15 - 1, 2**15, 2**16 - 1, 2**16) and len(rows) > 256))


def _zeroed_tail(w: Witness) -> bool:
    rows = np.flatnonzero(_region(w).any((0, 1, 3)))
    is_tail = rows[-1] == w.call.nq - 1 and rows[0] > 0 and rows[0] % 8 == 0 and len(rows) < 256
    return bool(is_tail and not w.trial.got()[_region(w)].any())


def _may_be_computed(w: Witness) -> bool:
    """NaN and 0 do not change with V either. They are computed if it takes hidden keys, views or special values."""
    held = w.trial.got()[_region(w)]
    special = hides_keys(w) or bool(w.conditions.keys() & {"strided", "garbage", "NaN"}) or odd_scale(w)
    special |= bool(w.conditions.keys() & _OF_SIGHT)  # it may lose every key
    special |= has_fp8_arithmetic(w)  # whose weights may overflow in every row
    special |= bool(w.conditions.keys() & _OF_SCORES) and not np.isfinite(held).any()
    return (special and not np.nan_to_num(held, posinf=0, neginf=0).any()) or bool(only_empty_rows_fail(w))


def _other_keys_pass(w: Witness) -> bool:
    """A launch covers the same rows whatever the number of keys, so a NaN that depends on that is computed."""
    if not gives_nan(w) or w.lab.declared.equal_lengths:
        return False
    with_keys = partial(designs.resized, w.call, w.lab.declared, w.call.nq)
    others = {-(-w.call.nk // 64) * 64, 128} - {w.call.nk}
    return any(w.lab.copes(with_keys(nk)) for nk in sorted(others)) and bool(w.lab.breaks(with_keys(w.call.nk)))


def _never_written(w: Witness) -> Iterator[Model]:
    region = _region(w)
    axes = [
        (noun, region.any(tuple({0, 1, 2, 3} - {axis})))
        for axis, noun in enumerate(("sequence", "head", "row", "column"))
    ]
    places = [span(noun, np.flatnonzero(hit)) for noun, hit in axes if not hit.all()]
    where = " of ".join(places[::-1]) or ("any" if region.all() else "some")
    unless = ", or writes NaN there" if np.isnan(w.trial.got()[region]).all() else ""
    yield Model(f"It never writes {where} of out{unless}.", free=region)


_UNWRITTEN = (_may_be_computed, _other_keys_pass, ordinary_values_pass, memory.wrong_pages)
_OFFSETS = "Add the offsets of the sequence, the head and the tile to the index into out."
_LAUNCH = "Launch ceil(Nq / tile) tiles of queries for each head of each sequence."
rule(
    "head-size",
    Basis.PLACES,
    needs=[memory.ignores_values, _whole_columns],
    refuted_by=_UNWRITTEN,
    advice=shared.HEAD_DIM,
    reach=["odd head"],
    results=_OUT,
)(_never_written)
rule(
    "index-overflow",
    Basis.PLACES,
    needs=[memory.ignores_values, _far_rows],
    refuted_by=_UNWRITTEN,
    hint=shared.WIDEN,
    reach=["long"],
    results=_OUT,
)(_never_written)
rule(
    "tile-tail",
    Basis.PLACES,
    needs=[memory.ignores_values, _zeroed_tail],
    refuted_by=_UNWRITTEN,
    hint=_LAUNCH,
    results=_OUT,
)(_never_written)
rule(
    "unwritten-output", Basis.PLACES, needs=[memory.ignores_values], refuted_by=_UNWRITTEN, hint=_LAUNCH, results=_OUT
)(_never_written)


@rule("unwritten-output", Basis.PLACES, needs=[memory.ignores_values], hint=_OFFSETS, results=_OUT)
def written_elsewhere(w: Witness) -> Iterator[Model]:
    region = _region(w)
    if moved := shared.moved_rows(w, w.trial.wrong_rows & ~region.any(-1)):
        message = f"It never writes some of out, and stores other rows in the wrong places: {moved[0]}."
        yield Model(message, results={"out": moved[1]}, free=region)


@rule(
    "nondeterministic",
    Basis.PROBED,
    needs=[memory.repeats_differ],
    hint="Look for a race, for memory that is read before it is written, and for state kept between calls.",
)
def answers_change(w: Witness) -> Iterator[Model]:
    if (changed := memory.varying(w)) is not None:
        rows = changed.any(-1) if changed.ndim == 4 else changed
        yield Model("The same call gives different answers, and some are wrong.", free=rows)


def _nan_holders(call: Neutral) -> list[str]:
    return [name for name in "qkv" if (np.isnan(getattr(call, name)) & (name == "q" or call.real_keys)).any()]


def _has_nan(w: Witness) -> bool:
    return bool(_nan_holders(w.call))


@rule(
    "nan-swallowed",
    Basis.STATED,
    needs=[_has_nan],
    hint="fmax, a comparison such as total > 0, and nan_to_num all drop a NaN.",
    reach=["NaN"],
)
def nan_is_dropped(w: Witness) -> Iterator[Model]:
    call, name = w.call, w.trial.result
    message = f"A NaN in {_nan_holders(call)[0]} does not reach {name}, which hides the mistake that made it."
    yield Model(message, designs.without_nan(call))
    yield Model(message, results=w.attend(np.where(np.isnan(w.scores), -np.inf, w.scores)))
    for value in (0, -np.inf):
        yield Model(message, results={name: np.where(np.isnan(w.trial.want(name)), value, w.trial.want(name))})


@rule(
    "garbage-read",
    Basis.PLACES,
    needs=[_has_nan, lambda w: bool(w.conditions.get("NaN"))],
    refuted_by=[only_empty_rows_fail],
    reach=["NaN"],
)
def nan_spreads(w: Witness) -> Iterator[Model]:
    message = f"A NaN in {_nan_holders(w.call)[0]} spreads to results that do not depend on it."
    yield Model(message, lost=np.isfinite(w.trial.want()).any(-1))
