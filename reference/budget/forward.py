"""The worst case for out and lse of a block of rows. docs/budget.md explains each term by its name here."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..contract.arrays import Tensor, each_weighted, rowmax, rowsum, weighted, wide
from ..plain import Rows
from .dequantising import Dequantising
from .precision import (
    FP8_GAIN,
    FP8_PRODUCTS,
    FP8_SPAN,
    FP8_STEP,
    RANGE,
    Profile,
    W,
    at_least,
    at_most,
    merging,
)
from .scores import ScoreError
from .softmax import Softmax
from .unspecified import Oddities

_RANGE_ROWS = 32  # that look for their furthest value together, and so mostly share their keys
_RANGE_ELEMENTS = 2**22
_NEGLIGIBLE = 2.0**60  # so far above the floor, a weight's allowance for underflow is lost in that for its rounding


def _value_range(rows: Rows, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value that each row sees, in each column; infinite for rows that are not `wanted`."""
    xp = rows.xp
    low, high = xp.full_like(rows.out, -np.inf), xp.full_like(rows.out, np.inf)
    numbers = xp.nonzero(xp.any(wanted, axis=(0, 1, 3)))[0]
    for first in range(0, numbers.shape[0], _RANGE_ROWS):
        some = numbers[first : first + _RANGE_ROWS]
        seen, least = rows.seen[:, :, some], rows.out[:, :, some]
        shared, most = xp.all(seen, axis=(0, 1, 2)), least
        own = xp.nonzero(xp.any(seen, axis=(0, 1, 2)) & ~shared)[0]
        if xp.any(shared):
            values = rows.v if xp.all(shared) else rows.v[:, :, shared]
            least = xp.minimum(least, xp.min(values, axis=2, keepdims=True))
            most = xp.maximum(most, xp.max(values, axis=2, keepdims=True))
        step = max(1, _RANGE_ELEMENTS // math.prod(least.shape))
        for keys in (own[start : start + step] for start in range(0, own.shape[0], step)):
            sees, values = seen[..., keys][..., None], rows.v[:, :, keys][:, :, None]
            least = xp.minimum(least, xp.min(xp.where(sees, values, np.inf), axis=3))
            most = xp.maximum(most, xp.max(xp.where(sees, values, -np.inf), axis=3))
        low[:, :, some], high[:, :, some] = least, most
    return low, high


def _underflow(rows: Rows, weights: Tensor, profile: Profile) -> tuple[Tensor | float, Tensor | float]:
    """Twice the most that a weight loses to underflow: as it is, and once it has taken in its key's `v_scale`."""
    xp, scale = rows.xp, rows.heads.scale_of("v", rows.keys)
    plain = profile.underflow / FP8_GAIN * rowmax(weights) if profile.is_fp8 else profile.underflow
    if scale is None or not rows.width:
        return plain, plain
    sizes = abs(scale)
    least = xp.min(xp.where(sizes == 0, np.inf, sizes), axis=-1)[:, :, None]
    # FP8 has a fixed gain, so there the scales are taken relative to the largest.
    most = rowmax(xp.where(rows.seen[..., : rows.width], rowmax(sizes).mT, 0.0) if profile.is_fp8 else weights)
    shrinking = xp.broadcast_to(at_least(most / least, 1.0), rows.products.shape)
    return plain, plain * rows.with_sink(shrinking, 1.0)


class ForwardError:
    """The terms of the budget for rows whose inputs are finite. `profile` is that of the arithmetic."""

    def __init__(self, rows: Rows, profile: Profile, stored: Profile, oddities: Oddities, lost: Dequantising) -> None:
        self.rows, self.profile, self.lost, xp = rows, profile, lost, rows.xp
        self.scores = ScoreError(rows, profile, oddities, lost)
        self.softmax = Softmax(rows)
        self.count = wide(xp.count_nonzero(rows.seen, axis=-1))[..., None]
        self.lse_size = abs(xp.where(rows.empty, 0.0, rows.lse))

        # Shares of each weight. Dropout's rescaling may come after the rounding, and be rounded too.
        self.roundings = 2 if rows.gain is not None and not profile.is_fp8 else 1
        self.scaling = 2 * W * ("v" in rows.heads.scales) + (rows.rescale + 2) * W * (rows.gain is not None)
        self.fp8_steps = FP8_STEP * (at_most(self.count, FP8_SPAN) / FP8_PRODUCTS + 1) if profile.is_fp8 else 0.0
        self.summation = (self.count + 8) * W + self.scaling + self.fp8_steps  # of a sum over the keys, in any order

        moved = self.softmax.weight_error(self.scores.delta)
        weights = rows.p + moved
        self.plain_underflow, self.underflow = _underflow(rows, weights, profile)
        self.underflows = bool(xp.any((rows.p < self.underflow * _NEGLIGIBLE) & rows.seen))
        errors = (moved, weights, *([at_most(2 * weights, self.underflow)] if self.underflows else []))
        self.out_from_scores, self.out_magnitude, *from_underflow = self.through_out(*errors)
        self.out_from_underflow = sum(from_underflow)
        self.out_from_flush: Tensor | float = 0.0
        self.flushed_k, self.flushed_v = (
            None if x is None else x[:, :, rows.keys] for x in (oddities.flushed_k, oddities.flushed_v)
        )
        if self.flushed_v is not None:
            self.out_from_flush = weighted(rows.dropped(weights), self.flushed_v)
        self.out_from_values = self._most_from_values = 0.0
        if lost.v and rows.width:
            bound = lost.v.bound[:, :, rows.keys]
            self.out_from_values = weighted(rows.dropped(weights), bound, wide)
            self._most_from_values = rows.rescale * wide(xp.max(bound, axis=2, keepdims=True))
        self.lse_from_scores = self.softmax.lse_error(self.scores.delta)
        self.total_from_underflow = rowsum(at_most(2 * rows.p, self.plain_underflow)) if self.underflows else 0.0

        squares = rows.weights**2
        of_weights, second_moment = each_weighted((squares, rows.dropped(rows.weights)), rows.v, xp.square)
        of_total = rowsum(squares if rows.gain is None else rows.p**2)
        of_out = at_least(of_total, (stored.u / profile.u) ** 2) * rows.out**2
        self.variance = {"out": of_out + self.roundings * of_weights, "lse": of_total}  # in units of u²

        # The furthest value is dear to find. It lies at least a standard deviation away, so most rows need not look.
        self._deviation = xp.sqrt(at_least(second_moment - (1 + 2.0**-40) * rows.out**2, 0.0))
        self._total_weight = rowsum(weights) if profile.is_fp8 else 1.0
        low, high = _value_range(rows, self._from_weights(profile.u) > self._deviation)
        if rows.gain is not None:  # each value counts as 0, or as rescaled
            low, high = at_most(low * rows.rescale, 0.0), at_least(high * rows.rescale, 0.0)
        self.spread, self.largest = xp.maximum(rows.out - low, high - rows.out), xp.maximum(high, -low)

        self.out_of_range = ~xp.isfinite(rows.total) | self.scores.out_of_range  # a bias or sink of NaN or +inf
        if oddities.values_may_overflow:
            self.out_of_range |= xp.any(weighted(wide(rows.seen), rows.v, abs) >= RANGE, axis=-1, keepdims=True)

    def through_out(self, *weight_errors: Tensor) -> Iterator[Tensor]:
        """An error of a weight enters both the numerator and the denominator."""
        rows = self.rows
        numerators, size = each_weighted(map(rows.dropped, weight_errors), rows.v, abs), abs(rows.out)
        return (numerator + rowsum(errors) * size for numerator, errors in zip(numerators, weight_errors, strict=True))

    def _from_weights(self, u: float) -> Tensor:
        rounding = self.roundings * u * self.out_magnitude
        scale = self.rows.heads.scales.get("v")
        rounded_as_they_are = self.rows.gain is None and (scale is None or scale.shape[2:] == (1, 1))
        if u and self.profile.is_fp8 and rounded_as_they_are:
            # At 2^-4 it pays to tell the designs apart: the denominator has the numerator's errors, or has none.
            numerator = self.out_magnitude - self._total_weight * abs(self.rows.out)
            both = (self._deviation + self.out_from_scores) / (1 - u)
            apart = u * self.rows.xp.maximum(numerator, both) + self.profile.part_rounding * numerator
            rounding = at_most(rounding, apart)
        sums = self.summation * self.out_magnitude
        return self.out_from_scores + rounding + sums + self.out_from_underflow + self.out_from_values

    def _of_total(self, u: float) -> Tensor:
        return self.rows.xp.where(self.rows.empty, 0.0, u + self.summation) + self.total_from_underflow

    def out(self, u: float) -> Tensor:
        """The worst case before out itself is rounded, when rounding a weight costs `u`."""
        xp, error = self.rows.xp, self._from_weights(u)
        slack = 2 * self._of_total(self.roundings * u) * self.largest + self._most_from_values
        furthest = self.spread + slack  # out stays a mean of the values
        if "v" in self.rows.heads.scales:  # but a weight may underflow in the numerator alone
            furthest = furthest + self.out_from_underflow
        error = xp.where(furthest < error, furthest, error)
        return error + self.out_from_flush + merging(self.lse_size) * (abs(self.rows.out) + error)

    def lse(self, u: float) -> Tensor:
        return self.lse_from_scores + self._of_total(u) + 4 * W * self.lse_size
