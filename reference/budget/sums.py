"""The gradients that are summed over many blocks of rows: those of k, of v and of the options."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..contract.arrays import Tensor, namespace, wide, zeros
from ..contract.formats import FORMATS, dtype_name
from ..contract.heads import Heads
from ..contract.problem import Problem
from ..gradients import add_to_option, option_columns, sum_groups
from . import likely
from .backward import BackwardError, Terms
from .dequantising import Lost
from .estimate import FACTOR_FIELDS, SIGNED_FIELDS, SQUARED_FIELDS, STEADY_FIELDS, TRIAL_FIELDS, Estimate
from .precision import Profile

_BASIC_FIELDS = ("want", "mass", "worst", "float32", "variance")
_LIKELY_FIELDS = ("squares", "firm", *STEADY_FIELDS, *TRIAL_FIELDS)
_FEWEST_ROWS = 32  # for the likely budget of a head's dk and dv; with fewer, the worst case is as small


def _blank(shape: tuple[int, ...], beside: Tensor, long: bool) -> Estimate:
    return Estimate({field: zeros(shape, beside) for field in _BASIC_FIELDS + _LIKELY_FIELDS * long})


def _form(field: str) -> Callable[[Tensor], Tensor]:
    """How a factor of a term enters a field."""
    if field in SQUARED_FIELDS:
        return lambda x: x**2
    return (lambda x: x) if field in SIGNED_FIELDS else abs


class KeySum:
    """dk or dv for each of some query heads. Each head's sum is rounded before it joins its group's."""

    def __init__(self, heads: Heads, name: str) -> None:
        self.heads, self.name, nq = heads, name, heads.q.shape[2]
        self.long, self.stretch = nq >= _FEWEST_ROWS, likely.stretch_of(nq)
        shape = (*heads.q.shape[:2], *getattr(heads, name).shape[2:])
        self.estimate, self.reach = _blank(shape, heads.q, self.long), zeros(shape, heads.q)
        self.viewers = zeros((*shape[:3], 1), heads.q)

    def add(
        self,
        error: BackwardError,
        terms: Terms,
        factor: Tensor,
        lost: Lost | None,
        flushed: Tensor | None,
        repeats: Tensor,
    ) -> None:
        rows, xp = error.golden.rows, self.heads.xp
        place, own = (slice(None), slice(None), rows.keys), slice(rows.width)
        self.viewers[place] += xp.count_nonzero(rows.seen[..., own], axis=2)[..., None]
        for field, x in error.along_rows(terms, repeats if self.long else None):
            self.estimate[field][place] += x[..., own].mT @ _form(field)(factor)
        for field, x in (
            *(error.of_factor(terms, lost, repeats, -2) if lost else ()),
            *error.of_flush(terms, flushed, -2),
        ):
            if field in FACTOR_FIELDS and field not in self.estimate:
                self.estimate[field] = xp.zeros_like(self.reach)
            if field in self.estimate:
                self.estimate[field][place] += x
        for first in range(0, factor.shape[2], self.stretch):
            some = slice(first, min(first + self.stretch, factor.shape[2]))
            self.estimate["want"][place] += terms.exact[:, :, some, own].mT @ factor[:, :, some]
            if (rows.rows.start + some.stop) % self.stretch == 0:
                self.reach[place] = xp.maximum(self.reach[place], abs(self.estimate["want"][place]))

    def join(
        self, group: Estimate | None, size: int, stored: Profile, arithmetic: Profile, unspecified: Tensor
    ) -> Estimate:
        """Add these heads to what the earlier ones of their `group`, of that `size`, have given."""
        xp, own = self.heads.xp, self.estimate
        reach, scale = xp.maximum(self.reach, abs(own["want"])), self.heads.scales.get(self.name)
        factor = self.heads.scale if self.name == "k" else 1.0
        own.finish_sum(self.viewers * size, self.stretch, reach, stored, arithmetic, scale, factor)
        own.free(unspecified)
        for field, x in own.items():
            own[field] = sum_groups(self.heads, x) if group is None else group.pop(field) + sum_groups(self.heads, x)
        return own


class OptionSum:
    """The gradient of an option, as a `Problem.view`."""

    def __init__(self, problem: Problem, name: str) -> None:
        self.name, value, sizes = name, problem.view(name, problem.options[name]), problem.sizes
        self.stored = Profile.of(FORMATS["float32" if dtype_name(value) == "float64" else dtype_name(value)])
        columns = 1 if name == "sinks" else sizes.nk
        self.count = math.prod(sizes.lse_shape) * columns / max(1, math.prod(value.shape))
        self.in_step = value.shape[3] < columns
        self.long = self.count > 1 and not self.in_step
        self.estimate = _blank(tuple(value.shape), problem.q, self.long)

    def add(self, error: BackwardError, repeats: Tensor) -> None:
        rows = error.golden.rows
        columns, keys = option_columns(self.name, rows)
        terms, index = error.dscores(columns), (*rows.heads.index(rows.rows), keys)
        add_to_option(self.estimate["want"], index, terms.exact)
        for field, x in error.along_rows(terms, repeats if self.long else None, self.in_step):
            add_to_option(self.estimate[field], index, x)

    def free(self, heads: Heads, unspecified: Tensor) -> None:
        """Accept any answer wherever an `unspecified` head adds to it."""
        anything = namespace(unspecified).where(unspecified, np.inf, wide(unspecified))
        add_to_option(self.estimate["worst"], (*heads.q_index[:2], slice(None), slice(None)), anything)

    def finish(self, arithmetic: Profile) -> Estimate:
        size = abs(self.estimate["want"])
        self.estimate.finish_sum(zeros((), size) + self.count, 8 * math.sqrt(self.count), size, self.stored, arithmetic)
        return self.estimate
