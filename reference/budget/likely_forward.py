"""The likely error of out for a block of rows. docs/budget.md explains each term by its name here."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from ..contract.arrays import Tensor, each_weighted, rowmax, rowsum, weighted, wide
from ..contract.listed import Listed
from . import likely
from .forward import ForwardError
from .precision import at_least, at_most, hypot, merging

_TILES = (16, 128)  # a kernel's weights are relative to its running maximum, so along a ramp every tile rounds alike
_LOWEST = -1000.0  # a finite stand-in for the logarithm of no weight


class LikelyOut:
    """`spread` bounds the errors that cancel, and `firm` those that need not. `repeats` counts each key's twins."""

    def __init__(self, forward: ForwardError, repeats: Tensor) -> None:
        rows, profile, xp = forward.rows, forward.profile, forward.rows.xp
        self.forward, self.size = forward, abs(rows.out)
        self.stretches = likely.Stretches.of(rows)
        repeats = likely.of_block(repeats, rows)

        from_scores = forward.softmax.growth(forward.scores.usual)
        share = rowsum(from_scores)
        from_scores /= at_least(1 - share, 0.0)  # the total may shrink by as much
        off = from_scores + forward.roundings * profile.u * rows.p + at_most(rows.p, forward.underflow / 2)

        squares = off**2 * repeats.mT
        squares = weighted(rows.dropped(rows.dropped(squares)), rows.v, xp.square) + rowsum(squares) * rows.out**2
        trials = self._trials(2 * off, at_least(share, likely.step_of(profile)))
        designs = (*forward.scores.trials, *forward.scores.folded)
        moved = (rows.p * xp.expm1(at_most(errors, 100.0)) for errors in designs)
        steady, *each = self._through([from_scores, *moved])  # errors of the scores may all have one sign
        if forward.scores.folded:  # a kernel folds the scale in or dequantises, not both
            each = [xp.maximum(sum(each[:-1]), each[-1])]
        steady = sum(each, steady)
        if forward.lost.v and rows.width:
            lost = forward.lost.v.at(rows.keys)
            squares += weighted(rows.weights**2 * repeats.mT, lost.bound, lambda x: wide(x) ** 2) / 2
            steady += sum(abs(weighted(rows.weights, errors, wide)) for errors in lost.trials)
        self.spread = likely.spread(squares, self._through(trials))

        reach, split = self._partial_sums()
        sums = likely.summing(forward.count, self.stretches.size, reach, forward.out_magnitude)
        sums += (forward.scaling + forward.fp8_steps) * forward.out_magnitude
        parts = (2 * profile.part_rounding + merging(forward.lse_size)) * split
        faint = sum(forward.through_out(rows.p * (rows.p < forward.underflow))) if forward.underflows else 0.0
        self.firm = steady + sums + parts + faint + forward.out_from_flush

    def _partial_sums(self) -> tuple[Tensor, Tensor]:
        rows, xp = self.forward.rows, self.forward.rows.xp
        reach, split = self.stretches.partial_sums(rows.weights, rows.v)
        if isinstance(rows.heads, Listed):  # a kernel may also visit the listed keys in the order of their numbers
            order = xp.argsort(rows.heads.key_numbers, axis=-1)
            queries = xp.arange(order.shape[1], device=order.device)[:, None]
            weights, v = xp.take_along_axis(rows.weights, order, axis=-1), rows.v[:, queries, order[0, :, 0]]
            reach, split = map(xp.maximum, (reach, split), self.stretches.partial_sums(weights, v))
        return reach, split

    def _through(self, several: Iterable[Tensor]) -> Iterator[Tensor]:
        """Signed errors of the weights, in the numerator and perhaps in the denominator."""
        rows, totals = self.forward.rows, deque[Tensor]()

        def noted(errors: Tensor) -> Tensor:
            totals.append(rowsum(errors))
            return rows.dropped(errors)

        for numerator in each_weighted(map(noted, several), rows.v):
            yield hypot(numerator, totals.popleft() * self.size)

    def _trials(self, off: Tensor, step: Tensor) -> Iterator[Tensor]:
        """The errors of the weights in each trial rounding. They reach half of `off`."""
        forward, rows, xp = self.forward, self.forward.rows, self.forward.rows.xp
        profile, scale = forward.profile, rows.heads.scale_of("v", rows.keys)
        levels = [likely.level(rows.p, profile, forward.plain_underflow / profile.underflow)]
        if scale is not None and rows.width:  # a weight may be rounded after it has taken in its key's scale
            shifts = xp.broadcast_to(
                at_least(xp.log(rowmax(abs(scale)).mT), _LOWEST), (*scale.shape[:2], 1, rows.width)
            )
            levels.append(likely.level(rows.p, profile, forward.underflow / profile.underflow) + rows.with_sink(shifts))
        for phase in (level / step for level in levels):
            for residue in chain(likely.residues(phase), [likely.straddle(phase, -1, rows.keys.start)]):
                yield off * residue
        phase = self.stretches.aligned(at_least(forward.softmax.log_p, _LOWEST), -1, _LOWEST) / step
        for size in _TILES:
            tiles = xp.reshape(phase, (*phase.shape[:3], -1, size))
            residue = xp.reshape(likely.residue(tiles - rowmax(tiles)), phase.shape)
            yield off * rows.with_sink(self.stretches.own(residue))

    @property
    def bound(self) -> Tensor:
        return self.spread + self.firm

    @property
    def usual(self) -> Tensor:
        """The bound of an evenly distributed error with this variance, for sums of many such errors."""
        return self.spread * (math.sqrt(3) / likely.SIGMAS) + self.firm
