"""How far a long sum of small errors is likely to reach. docs/budget.md explains each term by its name here.

The worst case lets every error point the same way, and on a long sum grows to the size of the answer. But equal
numbers round alike and different ones do not. So this measures how far the inputs at hand are tied, and needs no
promise that they are random.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..contract.arrays import Tensor, namespace, padded, rowsum, wide, zeros
from ..plain import Rows
from .precision import Profile, W, at_most

SIGMAS = 8  # how far out a right kernel's error may lie
TRIALS = 3  # how many times the error of a trial rounding a right kernel's may be
FINEST_STEP = 2.0**-10  # numbers that differ by a smaller share count as tied, even in float32
LANES = 16  # the most sums that a kernel keeps side by side, each of every so many keys

# In cycles for each step of the format. The high ones find numbers that lie close together, but on both sides of a tie.
FREQUENCIES = (1.0, 1.618, 5.3, 29.0, 170.0)
_STRADDLE = 0.4  # nearly the largest residue
_RESOLVED = 2.0**16  # float32 tells apart about so many numbers in a step
_GOLDEN = 0.6180339887


def step_of(profile: Profile) -> float:
    return max(2 * profile.u, FINEST_STEP)


def level(sizes: Tensor, profile: Profile, gain: Tensor | float = 1.0) -> Tensor:
    """A logarithm on which the format's numbers are evenly spaced, its subnormal ones too."""
    return namespace(sizes).log(sizes + gain * profile.underflow / (2 * profile.u))


def residue(phase: Tensor) -> Tensor:
    """From -1/2 to 1/2, and alike for like phases: a stand-in for the error of a rounding."""
    return phase - namespace(phase).round(phase)


def residues(phase: Tensor) -> Iterator[Tensor]:
    """One trial rounding at each frequency. Kernels round at different gains, as their running maxima differ."""
    return (residue(frequency * phase + (turn + 1) * _GOLDEN) for turn, frequency in enumerate(FREQUENCIES))


def straddle(phase: Tensor, axis: int, start: int) -> Tensor:
    """One more trial. Numbers may differ by ever so little and yet round apart: the larger up and the smaller down.

    Each is compared with the one before it along `axis`, whose first has the number `start`.
    """
    xp = namespace(phase)
    rise, place = phase - xp.roll(phase, 1, axis=axis), xp.arange(phase.shape[axis], device=phase.device)
    paired = (place > 0) & ((place + start) % LANES > 0)  # the same pairs, wherever a block begins
    close = (abs(rise) < 1) & (paired if axis == -1 else paired[:, None])
    return xp.where(close, xp.clip(rise * _RESOLVED, -_STRADDLE, _STRADDLE), 0.0)


def repeats(*parts: Tensor) -> Tensor:
    """For each row of `[sequence, head, row, ·]`, how many rows of its head are the same in all `parts`."""
    xp, hashes = namespace(parts[0]), 0.0
    for turn, x in enumerate(parts):
        weights = xp.sin(wide(xp.arange(x.shape[-1], device=x.device)) + turn * _GOLDEN + 1)
        hashes = hashes + wide(x) @ weights
    hashes = xp.astype(hashes, xp.float32)  # equal rows may differ in their last bits, by the order of the sum
    counts = zeros(hashes.shape, hashes)
    for head in np.ndindex(*hashes.shape[:2]):
        order = xp.argsort(hashes[head], stable=False)
        ordered = hashes[head][order]  # searching in order is several times as fast
        counts[head][order] = wide(xp.searchsorted(ordered, ordered, side="right") - xp.searchsorted(ordered, ordered))
    return counts[..., None]


def of_block(counts: Tensor, rows: Rows) -> Tensor:
    """The `repeats` of a block's keys, and of its sink."""
    return rows.with_sink(counts[:, :, rows.keys].mT, 1.0).mT


def spread(squares: Tensor, trials: Iterable[Tensor]) -> Tensor:
    """A bound on a sum of errors, from the sum of the `squares` of their bounds and from its value in a few `trials`.

    A few trials say little about one element, but much about a row, whose elements share their roundings.
    """
    xp, independent = namespace(squares), squares / 3
    ties, largest = xp.ones_like(squares[..., :1]), xp.zeros_like(squares)
    whole_row = xp.where(independent > 0, independent * squares.shape[-1], np.inf)
    for square in map(xp.square, trials):
        ties, largest = xp.maximum(ties, rowsum(square / whole_row)), xp.maximum(largest, square)
    return xp.sqrt(xp.maximum(SIGMAS**2 * ties * independent, TRIALS**2 * largest))


def stretch_of(length: int) -> int:
    """How many terms of a sum are taken as one when its partial sums are measured: about twice the root of `length`."""
    return max(128, 2 ** round(math.log2(2 * math.sqrt(max(length, 1)))))


def summing(count: Tensor, stretch: float, reach: Tensor, mass: Tensor) -> Tensor:
    """A float32 sum of `count` terms loses a share of its largest partial sum, not of the `mass` of its terms.

    `reach` is that partial sum as measured after each stretch, so the mass answers for what happens inside one.
    """
    xp = namespace(mass)
    return W * (2 * count * reach + (xp.maximum(xp.sqrt(count), at_most(count, stretch) / 2) + 8) * mass)


class Stretches(NamedTuple):
    """Cuts the keys of a block at the multiples of `size`, so that no result depends on where the block begins."""

    keys: slice
    size: int

    @classmethod
    def of(cls, rows: Rows) -> Stretches:
        return cls(rows.keys, stretch_of(rows.heads.k.shape[2]))

    def aligned(self, x: Tensor, axis: int, value: float = 0.0) -> Tensor:
        """Whole stretches of `x`, without the sink."""
        count = self.keys.stop - self.keys.start
        x = x[..., :count] if axis == -1 else x[..., :count, :]
        before = self.keys.start % self.size
        return padded(x, axis, before, -(before + count) % self.size if count else self.size - before, value)

    def own(self, x: Tensor) -> Tensor:
        """The reverse of `aligned`, for the last axis."""
        before = self.keys.start % self.size
        return x[..., before : before + self.keys.stop - self.keys.start]

    def partial_sums(self, terms: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """For `terms @ factors`: the largest partial sum in any usual order, and the size of the parts of a split."""
        xp, terms, factors = namespace(terms), self.aligned(terms, -1), self.aligned(factors, -2)

        def sums(size: int, order: tuple[int, ...]) -> Tensor:
            left = xp.permute_dims(xp.reshape(terms, (*terms.shape[:3], -1, size)), order)
            right = xp.reshape(factors, (*factors.shape[:2], -1, size, factors.shape[-1]))
            if order[-1] == 3:  # BLAS needs a contiguous axis
                left, right = xp.reshape(xp.reshape(left, (-1,)), left.shape), xp.permute_dims(right, (0, 1, 3, 2, 4))
            return left @ right

        parts, lanes = sums(self.size, (0, 1, 3, 2, 4)), sums(LANES, (0, 1, 4, 2, 3))
        reach = xp.max(abs(xp.cumulative_sum(parts, axis=2)), axis=2)
        split = xp.maximum(reach, xp.sqrt(xp.sum(parts**2, axis=2)))
        while (count := lanes.shape[2]) > 1:
            reach = xp.maximum(reach, xp.mean(abs(lanes), axis=2))
            lanes = lanes[:, :, : count // 2] + lanes[:, :, count // 2 :]
        return reach, split


def smaller(worst: Tensor, likely: Tensor) -> Tensor:
    """The worst case holds where the likely budget is larger or has overflowed, and where any answer is accepted."""
    return namespace(worst).where((likely < worst) & (worst < np.inf), likely, worst)
