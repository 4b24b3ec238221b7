"""Finding the right head, row and column of Q, K, V and out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.arrangements import arrangements
from tilewise.conformance.diagnosis.codes import exact
from tilewise.conformance.diagnosis.designs import TILES
from tilewise.conformance.diagnosis.lab import golden
from tilewise.conformance.diagnosis.models import Advice, Model
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes import memory, sight
from tilewise.conformance.diagnosis.probes.call import (
    hides,
    is_flat,
    ordinary_values_pass,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, rule
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.slicing import key_counts, with_options

_OPERANDS = (("kv", "K and V"), ("k", "K"), ("v", "V"))
_GROUPS = "Query head h reads KV head h // (Hq // Hkv)."
_ADVANCE = "Add the start of the tile to every index into Q, K, V and out."
_MAX_LENGTH = Advice("--max-length", "Or declare --max-length.")
_MOST_TO_MATCH = 1024
_MOST_SCORES = 2**21  # of every query with the keys of every row


def _read_at(call: Neutral, names: str, axis: int, indices: Array) -> Neutral:
    changes: dict[str, Any] = {name: getattr(call, name).take(indices, axis) for name in names}
    return replace(call, **changes)


@rule("gqa-mapping", Basis.STATED, refuted_by=[ordinary_values_pass], hint=_GROUPS)
def wrong_kv_head(w: Witness) -> Iterator[Model]:
    h, hkv = np.arange(w.call.q.shape[1]), w.call.k.shape[1]
    formulas = {"h % Hkv": h % hkv, "0": 0 * h, "min(h, Hkv - 1)": h.clip(0, hkv - 1), "h // Hkv": h // hkv % hkv}
    for formula, heads in formulas.items():
        if (heads != w.call.kv_heads).any():
            for names, words in _of_each_head(w.call):
                message = f"Query head h reads {words} of head {formula}."
                yield Model(message, designs.with_equal_heads(w.call, **dict.fromkeys(names, heads)))


def _of_each_head(call: Neutral) -> Iterator[tuple[tuple[str, ...], str]]:
    """K, V or both, with and without the scales and the indices that belong to a KV head."""
    for names, words in _OPERANDS:
        others = [f"{name}_scale" for name in names] + ["key_indices"] * (names == "kv")
        others = [name for name in others if np.shape(call.options.get(name, 0))[-3:-2] > (1,)]
        yield from ((each, words) for each in dict.fromkeys([(*names, *others), (*names,)]))


@rule("gqa-mapping", Basis.FITTED, needs=[lambda w: 1 < w.call.k.shape[1] <= 16], hint=_GROUPS, results=["out"])
def any_other_kv_head(w: Witness) -> Iterator[Model]:
    call = w.call
    for names, words in _of_each_head(call):
        same = (dict.fromkeys(names, 0 * call.kv_heads + n) for n in range(call.k.shape[1]))
        each = [golden(designs.with_equal_heads(call, **heads))["out"] for heads in same]
        heads = np.nan_to_num(np.square(each - w.trial.got()).sum((1, 3, 4))).argmin(0)
        h = int(np.argmax(heads != call.kv_heads))
        message = f"Query head {h} reads {words} of head {heads[h]}, not of head {call.kv_heads[h]}."
        yield Model(message, designs.with_equal_heads(call, **dict.fromkeys(names, heads)))


@rule(
    "gqa-mapping",
    Basis.PROBED,
    needs=[takes("grouped"), hides("causal"), sight.sees_wrong_keys, sight.differs_by_head],
    hint="The position of a row is that of its query, whichever head it belongs to.",
    reach=["grouped"],
)
def group_takes_wrong_positions(w: Witness) -> Iterator[Model]:
    return shared.counted_keys(w, "The rows of grouped heads take each other's positions.")


@rule("strides", Basis.STATED, refuted_by=[ordinary_values_pass], hint="It is called as f(q, k, v).")
def wrong_operand(w: Witness) -> Iterator[Model]:
    call = w.call
    if call.k.shape == call.v.shape:
        yield Model("It reads K in place of V.", replace(call, v=call.k))
        yield Model("It reads V in place of K.", replace(call, k=call.v))
        yield Model("K and V are exchanged.", replace(call, k=call.v, v=call.k))
    if call.q.shape == call.k.shape and call.q.dtype == call.k.dtype:
        yield Model("The scores are transposed: K Q^T for Q K^T.", replace(call, q=call.k, k=call.q))


@rule("strides", Basis.STATED, refuted_by=[takes("strided")], results=["out"])
def other_layout(w: Witness) -> Iterator[Model]:
    for each in () if w.call.packs or w.call.pages else arrangements(w.call, w.lab.declared.layout):
        out = w.trial.want() if each.call is w.call else golden(each.call)["out"]
        if each.call is w.call or np.isfinite(out).all():  # any misreading may reach a NaN in unused memory
            yield Model(each.message, results={"out": each.store(out)}, advice=each.advice)


@rule("strides", Basis.STATED, refuted_by=[ordinary_values_pass, memory.wrong_pages], hint=_ADVANCE)
def wrong_offset(w: Witness) -> Iterator[Model]:
    call, j = w.call, np.arange(w.call.nk)
    for names, words in _OPERANDS:
        if len(call.q) > 1:
            message = f"Every sequence reads {words} of the first: the batch stride is not applied."
            yield Model(message, _read_at(call, names, 0, np.zeros(len(call.q), int)))
        # Reading the first of two tiles twice, in K and in V, cannot be told from losing the second.
        for tile in (tile for tile in TILES if len(names) * tile + 8 < call.nk):
            yield Model(f"Every tile of {tile} keys reads {words} of the first.", _read_at(call, names, 2, j % tile))
        for step in (1, -1) if call.nk > 2 and len(names) == 1 else ():
            message = f"The rows of {words} slip by one: key j gets that of key j {'+' if step > 0 else '-'} 1."
            if names == "v" or call.given:  # with nothing hidden, turning K one way is turning V the other
                yield Model(message, _read_at(call, names, 2, (j + step) % call.nk))
            yield Model(message, _read_at(call, names, 2, (j + step).clip(0, call.nk - 1)))


@rule("index-overflow", Basis.STATED, hint=shared.WIDEN, advice=_MAX_LENGTH, reach=["long"])
def index_wraps(w: Witness) -> Iterator[Model]:
    call = w.call
    for axis, noun, size, bits in (
        (2, "key", call.nk, 16),
        (0, "sequence", len(call.q), 8),
        (1, "head", call.k.shape[1], 8),
    ):
        index = np.arange(size)
        signed = index.astype(f"int{bits}").astype(int)
        for wrapped in (index % 2**bits, index % 2 ** (bits - 1), signed.clip(0), signed % max(size, 1)):
            for names, words in _OPERANDS if (wrapped != index).any() else ():
                yield Model(
                    f"The index of a {noun} into {words} wraps at {bits} bits.", _read_at(call, names, axis, wrapped)
                )
    if call.nk >= 2**16:
        yield Model("The number of keys wraps at 16 bits.", with_options(call, kv_lens=key_counts(call) % 2**16))


@rule(
    "index-overflow",
    Basis.PROBED,
    needs=[sight.sees_wrong_keys, sight.short_of_16_bits_passes],
    hint=shared.WIDEN,
    advice=_MAX_LENGTH,
    reach=["long"],
)
def position_wraps(w: Witness) -> Iterator[Model]:
    return shared.counted_keys(w, "The position of a key or a query wraps.")


def _shuffled(w: Witness, axis: int, noun: str) -> Iterator[Model]:
    """Which right slice lands in each place is found with other values, and must then hold for these."""
    size = w.trial.want().shape[axis]
    probe = w.lab.answer(replace(w.call, v=designs.normal("other v", w.call.v))) or w.trial
    got, want = (np.moveaxis(x, axis, 0).reshape(size, -1) for x in (probe.got(), probe.want()))
    if (
        1 < size <= _MOST_TO_MATCH
        and not is_flat(w)
        and not (w.trial.wrong_rows & (w.trial.empty_rows | ~w.trial.got().any(-1))).any()  # zeros match any empty row
        and np.isfinite(got).all()
        and got.any(1).all()
        and (probe is not w.trial or got.shape[1] >= 8)
    ):
        source = (np.square(want).sum(1) - 2 * got @ want.T).argmin(1)
        n = int(np.argmax(source != np.arange(size)))
        message = (
            f"The right numbers land in the wrong {noun}s: {noun} {n} of out holds the answer of {noun} {source[n]}."
        )
        yield Model(message, results={"out": w.trial.want().take(source, axis)})


@rule("strides", Basis.FITTED, refuted_by=[ordinary_values_pass, takes("grouped")], hint=_ADVANCE, results=["out"])
def stored_in_the_wrong_place(w: Witness) -> Iterator[Model]:
    for axis, noun in enumerate(("sequence", "head", "row", "column")):
        yield from _shuffled(w, axis, noun)


@rule("gqa-mapping", Basis.FITTED, needs=[takes("grouped")], hint=_GROUPS, results=["out"])
def group_stored_in_the_wrong_place(w: Witness) -> Iterator[Model]:
    return _shuffled(w, 1, "head")


@rule("strides", Basis.PLACES, refuted_by=[ordinary_values_pass], hint=_ADVANCE, results=["out"])
def rows_stored_elsewhere(w: Witness) -> Iterator[Model]:
    if moved := shared.moved_rows(w, w.trial.wrong_rows):
        yield Model(f"The right rows land in the wrong places: {moved[0]}.", results={"out": moved[1]})


def _other_queries(w: Witness) -> Iterator[Model]:
    """Each row is the right answer, from its own keys and values, to some query of the call."""
    call, shape = w.call, w.trial.want("lse").shape
    queries = exact(call, "q").reshape(-1, call.q.shape[3])
    if not 1 < len(queries) <= math.sqrt(_MOST_SCORES / max(call.nk, 1)) or call.v.shape[3] < 8 or "qv" in call.options:
        return
    added = w.scores - w.products
    each = np.array([w.attend(call.scale * (w.keys @ q)[:, :, None] + added)["out"] for q in queries])
    source = np.nan_to_num(np.square(each - w.trial.got()).sum(-1), nan=np.inf).argmin(0)
    row = int(np.argmax((source.ravel() != np.arange(source.size)) & w.trial.wrong_rows.ravel()))
    ours, theirs = (list(map(int, np.unravel_index(n, shape))) for n in (row, source.flat[row]))
    message = f"Rows are computed from other queries: out{ours} is the answer to q{theirs}."
    yield Model(message, results={"out": np.take_along_axis(each, source[None, ..., None], 0)[0]})


rule(
    "strides",
    Basis.PLACES,
    refuted_by=[ordinary_values_pass, takes("grouped", "strided")],
    hint=_ADVANCE,
    results=["out"],
)(_other_queries)
rule("gqa-mapping", Basis.PLACES, needs=[takes("grouped")], hint=_GROUPS, results=["out"])(_other_queries)
