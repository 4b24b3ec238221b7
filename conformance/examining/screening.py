"""Judging a large call cheaply: every row is held against the golden answer, and the furthest off get their budget.

A budget costs several times as much as the answer. This serves inputs whose rows all have about the same relative
budget, as in the families that are marked `even`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tilewise.reference import plain
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import Expected
from tilewise.reference.contract import slicing
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.problem import Problem

_ROWS, _MOST_BANDS = 4, 4
_SUSPECT = 8  # roundings; past the first band, only rows that lie further off are looked at


class Screen:
    def __init__(self, call: Call, precision: str) -> None:
        self.call, self.precision, self.problem = call, precision, Problem(call)
        self.format = max(call.formats.arithmetic, call.formats.out, key=lambda each: each.roundoff)
        q, k, v, bounds = call.q, call.k, call.v, (call.cu_seqlens_q, call.cu_seqlens_k)
        if call.packed:
            self.out, self.lse = plain.attention_varlen(q, k, v, *bounds, **call.options)
        else:
            self.out, self.lse = plain.attention(q, k, v, **call.options)

    def expected(self, results: Mapping[str, Array]) -> dict[str, Expected]:
        """Any answer passes in the rows that were not chosen. A row that sees no key has its exact answer."""
        view, wants = self._view, {"out": self.out, "lse": self.lse}
        whole = {name: Expected(x, np.full(x.shape, math.inf), np.zeros(x.shape)) for name, x in wants.items()}
        empty = view("lse", self.lse)[..., 0] == -math.inf
        for name, answer in whole.items():
            view(name, answer.budget)[empty] = 0
        distances = np.where(empty, -1, self._distances(results))
        dense = slicing.unpaged(slicing.unpacked(self.call))
        for turn in range(_MOST_BANDS):
            b, h, row = map(int, np.unravel_index(distances.argmax(), distances.shape))
            if turn and distances[b, h, row] <= _SUSPECT * self.format.roundoff:
                break
            sequence, start, stop = self._sequence_of(b, row)
            place = b, h, slice(row, min(row + _ROWS, stop))
            queries = slice(row - start, place[2].stop - start)
            part = slicing.part(dense, batch=slice(sequence, sequence + 1), heads=slice(h, h + 1), queries=queries)
            for name, answer in expect(part, self.precision, origin=(sequence, h, queries.start, 0)).items():
                for target, x in zip(whole[name], answer, strict=True):
                    view(name, target)[place] = x.reshape(x.shape[2], -1)
            distances[place] = -1
        return whole

    def _view(self, name: str, x: Array) -> Array:
        """As `[sequence, head, row, column]`, even with `key_indices`, where the problem exchanges heads and rows."""
        view: Array = self.problem.view(name, x)
        return view.swapaxes(1, 2) if "key_indices" in self.call.options else view

    def _sequence_of(self, b: int, row: int) -> tuple[int, int, int]:
        """For a place in a `_view`: the number of its sequence, and where that one's rows start and stop."""
        if (bounds := self.call.cu_seqlens_q) is None:
            return b, 0, self.call.q.shape[2]
        sequence = int(np.searchsorted(bounds, row, "right")) - 1
        return sequence, int(bounds[sequence]), int(bounds[sequence + 1])

    @np.errstate(all="ignore")
    def _distances(self, results: Mapping[str, Array]) -> Array:
        """For each row, its largest relative error. A result of the wrong shape fails whatever is chosen."""
        size, stored = abs(self.out), self.call.formats.out
        size += size.mean(-1, keepdims=True) + stored.underflow / stored.roundoff
        distances = np.zeros(self._view("lse", self.lse).shape[:3])
        for name, want, unit in (("out", self.out, size), ("lse", self.lse, 1 + abs(self.lse) / 16)):
            if name in results and results[name].shape == want.shape:
                errors = abs(results[name].astype(np.float64) - want) / unit
                distances = np.maximum(distances, self._view(name, errors).max(-1))
        return np.where(np.isnan(distances), math.inf, distances)
