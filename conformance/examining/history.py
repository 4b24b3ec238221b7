"""Cases of several calls with the same shapes, for kernels that keep a plan or a count from one call to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilewise.reference.cases import FAMILIES, Case, Limits, storage
from tilewise.reference.cases.coding import in_format
from tilewise.reference.cases.listing import fitted
from tilewise.reference.cases.recipe import USUAL, Variant, on
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.slicing import with_options

_CALLS = 10  # with other contents alone


def _evened(lengths: Array) -> Array:
    """With the same sum and the same common divisor, so that only the longest and the shortest change."""
    unit = np.gcd.reduce(lengths) or 1
    return np.diff(np.arange(len(lengths) + 1) * (lengths.sum() // unit) // len(lengths)) * unit


def _repacked(arrange: Callable[[Array], Array], call: Call) -> Call:
    """The same tokens, in sequences of other lengths."""

    def bounds(old: Array) -> Array:
        return np.cumsum([0, *arrange(np.diff(old))], dtype=old.dtype)

    q, k = (None if x is None else bounds(x) for x in (call.cu_seqlens_q, call.cu_seqlens_k))
    if k is not None and (lengths := call.options.get("kv_lens")) is not None:
        call = with_options(call, kv_lens=np.minimum(arrange(lengths), np.diff(k)).astype(lengths.dtype))
    if q is not None and k is not None and (listed := call.options.get("key_indices")) is not None:
        keys = np.repeat(np.diff(k), np.diff(q))[:, None, None]  # of each query's new sequence
        call = with_options(call, key_indices=np.where(listed < keys, listed, -1))
    return replace(call, cu_seqlens_q=q, cu_seqlens_k=k)


def _reversed(name: str) -> Callable[[Call], Call]:
    return lambda call: with_options(call, **{name: call.options[name][..., ::-1].copy()})


_ARRAYS = ("sinks", "alibi_slopes", "mask", "bias")

# By what changes: what the call needs for it, and the change.
_CHANGES: dict[str, tuple[dict[str, Any], Callable[[Call], Call]]] = {
    "layout": ({}, lambda call: storage.viewed(call, "cache" if call.packed else "bnhd")),
    "scale": ({"scale": USUAL}, lambda call: with_options(call, scale=call.options["scale"] / 2)),
    "lengths": ({"kv_lens": USUAL}, lambda call: with_options(call, kv_lens=(2 * call.options["kv_lens"] + 2) // 3)),
    "packing": ({"packed": True}, partial(_repacked, np.flip)),
    "longest": ({"packed": True}, partial(_repacked, _evened)),
    "contents": ({}, lambda call: call),
    "window": ({"window": (40, 0)}, lambda call: with_options(call, window=(17, 0))),
    "softcap": ({"softcap": USUAL}, lambda call: with_options(call, softcap=call.options["softcap"] / 2)),
    "causality": (
        {"causal": True},
        lambda call: with_options(call, causal=None if call.options.get("causal") else True),
    ),
    "k_scale": ({"k_scale": "number"}, lambda call: with_options(call, k_scale=call.options["k_scale"] / 2)),
    "dropout_seed": (
        {"dropout": USUAL, "dropout_seed": 1},
        lambda call: with_options(call, dropout_seed=call.options["dropout_seed"] + 1),
    ),
    **{name: ({name: USUAL}, _reversed(name)) for name in _ARRAYS},
}

# Servers keep plans for these too. By name: what the call needs for it, and the changes that it meets.
_STORAGES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "": ({}, tuple(name for name in _CHANGES if name not in (*_ARRAYS, "longest"))),
    "paged": ({"kv_lens": USUAL, "page_table": USUAL}, ("layout", "scale", "lengths", "contents", "window")),
    "packed": ({"packed": True}, ("layout", "scale", "causality")),
    "both": ({"packed": True, "kv_lens": USUAL, "page_table": USUAL}, ("scale", "packing", "window")),
    "step": (
        {"kv_lens": USUAL, "page_table": USUAL},
        ("layout", "scale", "lengths", "contents", "window", "softcap", "k_scale"),
    ),
    "token": ({}, ("layout", "lengths", "contents", *_ARRAYS)),
    "options": ({}, _ARRAYS),
    "packed-token": ({"packed": True}, ("packing", "longest")),
    "packed-step": ({"packed": True, "kv_lens": USUAL, "page_table": USUAL}, ("lengths",)),
    "prompts": ({"packed": True}, ("longest",)),
}
_DECODING = ("step", "token", "packed-token", "packed-step")  # these have one query, and grouped heads
_WORDS = {"longest": "longest sequence"}


@dataclass(frozen=True)
class HistoryCase(Case):
    """A call, and the changed call in the slightly larger shape of `twin`. Then each comes in the other's shape.

    A kernel that passes the first two and fails after them is wrong because of what it was given before.
    """

    change: str = "contents"
    storage: str = ""
    twin: Case | None = None  # None where the limits allow no other shape

    @cached_property
    def id(self) -> str:
        return f"history/{self.dtype}/{self.shape}/{self.change}" + f"+{self.storage}" * bool(self.storage)

    @property
    def strided(self) -> bool:
        return self.change == "layout"

    @property
    def calls(self) -> int:
        return _CALLS if self.change == "contents" else 4

    @property
    def difference(self) -> str:
        return _WORDS.get(self.change, self.change)

    def call(self, step: int, seed: int) -> Call:
        source = self.twin if self.twin and step % 2 else self
        call = source.build(seed + step)
        return self.changed(call) if step in (1, 2) else call

    def changed(self, call: Call) -> Call:
        return _CHANGES[self.change][1](call)


def _variant(turn: int, storage: str, more: int, needs: dict[str, Any]) -> Variant:
    """With `more`, the twin."""
    if storage in _DECODING:
        return on(1, 16 * turn - 203 + more, b=2 + bool(more), h=(4, 2), catches=("nondeterministic",), **needs)
    if storage == "prompts":  # the longest has more tiles than the mean, on both sides
        return on(151 + more, 283 + more, b=3, h=1, catches=("nondeterministic",), **needs)
    nq, nk = 19 + 2 * (turn % 10), 101 + 4 * (turn % 10) + (0, -47, -94, 47)[turn // 10]
    return on(nq + more, nk + more, b=2, catches=("nondeterministic",), **needs)


def history_cases(limits: Limits) -> list[HistoryCase]:
    """One for each change that the target can meet. They take the dtypes in turn, and shapes that no other case has."""
    cases = []
    alike = replace(limits, scales="tensor")  # or the shapes of the scales would change from call to call too
    wanted = [(change, name, needs) for name, (needs, changes) in _STORAGES.items() for change in changes]
    for turn, (change, name, stored_so) in enumerate(wanted):
        no_news = stored_so and name not in (*_DECODING, "prompts") and stored_so.keys() <= set(limits.always)
        if no_news or (change == "causality" and "causal" in limits.always):
            continue
        dtype, needs = limits.dtypes[turn % len(limits.dtypes)], _CHANGES[change][0] | stored_so
        first, twin = (
            fitted(FAMILIES["plain"], _variant(turn, name, more, needs), 0, limits)
            for more in (0, limits.length_multiple)
        )
        if first and (variant := in_format(FAMILIES["plain"], first[0], dtype, limits, turn)):
            stored = twin and twin[1] != first[1] and in_format(FAMILIES["plain"], twin[0], dtype, limits, turn)
            other = Case("plain", 0, dtype, twin[1], alike, stored) if twin and stored else None
            cases.append(
                HistoryCase("plain", turn, dtype, first[1], alike, variant, change=change, storage=name, twin=other)
            )
    return [case for case in cases if case.applies(limits)]
