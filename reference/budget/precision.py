"""The roundings that a correct kernel is allowed to make."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes

from ..contract.arrays import Tensor, namespace
from ..contract.formats import FP8, Format

PRECISIONS = ("fused", "coarse", "tf32")

W = 2.0**-24  # the unit roundoff of float32
FAST_TANH = 2.0**-11  # the relative error of the GPU's tanh.approx, allowed for 16-bit inputs only
MERGE_LIMIT = 2.0**-6  # the most that merging parts by their float32 lse may cost, however large lse is
SMALLEST_NORMAL = 2.0**-126  # of float32 and bfloat16; an input below it may be read as zero
SMALLEST = 2.0**-149  # float32's least subnormal
OVERFLOW = 2.0**128  # where float32 ends
RANGE = 2.0**100  # sums of magnitudes from here up are outside the contract

FP8_STEP = 2.0**-13  # the last bit that an FP8 tensor core keeps, as a share of the largest term that it adds
FP8_PRODUCTS = 32  # that one such instruction adds
FP8_SPAN = 256  # the most keys that may be summed that way before the sum moves to float32
FP8_GAIN = 2.0**8  # what the largest weight of a row is raised to before the weights are rounded to e4m3
_COARSEST = 2.0**-8  # the unit roundoff of bfloat16; not even an FP8 kernel keeps a score or a sum in less


@dataclass(frozen=True)
class Profile:
    """What rounding to one format costs, under one of the `PRECISIONS`."""

    name: str  # of the format
    largest: float  # its largest finite number
    u: float  # the relative cost of a rounding
    underflow: float  # twice the most that it loses to underflow, or to a flush to zero
    tanh: float  # the relative error of tanh
    score_rounding: float  # the relative cost of rounding q, k or the scores; 0 in a fused kernel

    @classmethod
    def of(cls, to: Format, precision: str = "fused") -> Profile:
        if precision not in PRECISIONS:
            raise ValueError(f"precision is {precision!r}; it must be one of {', '.join(PRECISIONS)}")
        single = to.roundoff == W
        u = 2.0**-10 if precision == "tf32" and single else to.roundoff
        tanh, score_rounding = 4 * W if single else FAST_TANH, 0.0 if precision == "fused" else 2 * min(u, _COARSEST)
        largest = 127.0 if to.name == "int8" else float(ml_dtypes.finfo(to.dtype).max)
        return cls(to.name, largest, u, to.underflow, tanh, score_rounding)

    @property
    def is_fp8(self) -> bool:
        return self.name == FP8

    @property
    def is_16_bit(self) -> bool:
        return self.name in ("float16", "bfloat16")

    @property
    def part_rounding(self) -> float:
        """The relative cost of storing the result of a part of the keys."""
        return min(self.u, _COARSEST)

    def lost_to_underflow(self, x: Tensor, gain: float = 1.0) -> Tensor:
        """For magnitudes `x`. `gain` is what a kernel may multiply by after it has rounded."""
        return at_most(2 * x, self.underflow * gain)

    def rounding(self, x: Tensor, gain: float = 1.0) -> Tensor:
        """The cost of rounding magnitudes `x`."""
        return self.u * x + self.lost_to_underflow(x, gain)

    @property
    def unrounded(self) -> Profile:
        """With only the float32 part of each error left, and underflow."""
        return replace(self, u=0.0)


def at_most(x: Tensor, limit: Tensor | float) -> Tensor:
    return namespace(x).clip(x, None, limit) if isinstance(limit, (int, float)) else namespace(x).minimum(x, limit)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Many times faster than the library's, whose care for overflow float64 does not need here."""
    return namespace(a).sqrt(a * a + b * b)


def at_least(x: Tensor, limit: float) -> Tensor:
    return namespace(x).clip(x, limit, None)


def merging(lse: Tensor) -> Tensor:
    """The relative error of a part's weight, `exp(lse_part - lse)`, that comes from a float32 lse."""
    return at_most(4 * W * abs(lse), MERGE_LIMIT)
