"""A gradient's answer and errors while its terms are still being added up."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..contract.arrays import Tensor, namespace
from ..contract.scales import scaled
from . import likely
from .dequantising import scale_error
from .precision import OVERFLOW, SMALLEST, Profile, W, at_most
from .verdict import Expected

Fields = Iterable[tuple[str, Tensor]]
TRIAL_FIELDS = tuple(f"trial {turn}" for turn in range(len(likely.FREQUENCIES) + 1))  # the last is the straddle
STEADY_FIELDS = ("steady", "steady shift")
FACTOR_FIELDS = ("factor rounded once", "factor rounded twice")  # the trials of `Lost`
SIGNED_FIELDS = ("want", *STEADY_FIELDS, *FACTOR_FIELDS, *TRIAL_FIELDS)
SQUARED_FIELDS = ("variance", "squares")


class Estimate(dict[str, Tensor]):
    """Arrays of one shape. Every field of a whole is the sum of that field of its parts.

    `want` is the golden answer, `mass` the sum of the magnitudes of its terms, and `worst` the worst case. `float32` is
    what is left of that without the roundings to the arithmetic's format, and `variance` is theirs, in units of u².

    A long sum has the fields of the likely budget too: the `squares` of its terms' errors, their signed sums in a few
    trials and when all are steady, and the `firm` errors, which need not cancel.
    """

    def finish_sum(
        self,
        count: Tensor,
        stretch: float,
        reach: Tensor,
        stored: Profile,
        arithmetic: Profile,
        scale: Tensor | None = None,
        factor: float = 1.0,
    ) -> None:
        """Add the errors of summing `count` terms in float32, and of rounding the sum.

        It may be rounded twice, because a kernel may round before it scales, or before it sums a group of heads. A
        `scale` turns the gradient of an exact input into that of its codes, and may be rounded too. The terms include
        `factor`, which a kernel may leave until it has summed them.
        """
        self.free(self["mass"] > OVERFLOW * min(1.0, abs(factor)))
        underflow = at_most(self["mass"], count * SMALLEST * max(1.0, abs(factor)))  # of the products
        self.update({field: self[field] + underflow for field in ("worst", "float32", "firm") if field in self})
        if scale is not None:
            for field, x in self.items():
                self[field] = scaled(
                    x, scale if field in SIGNED_FIELDS else abs(scale) ** (1 + (field in SQUARED_FIELDS))
                )
            reach = scaled(reach, abs(scale))
        size, mass = abs(self["want"]), self.pop("mass")
        worst, float32 = (self[field] + (count + 8) * W * mass for field in ("worst", "float32"))
        rounding = 2 * stored.rounding(size + worst)
        self["float32"] = float32 + 2 * stored.unrounded.rounding(size + float32)
        if scale is not None:
            underflow = at_most(size + worst, scaled(namespace(size).ones_like(size), stored.underflow * abs(scale)))
            scaling = scaled(size + worst, scale_error(scale, arithmetic) + 2 * W) + underflow
            rounding, self["float32"] = rounding + scaling, self["float32"] + scaling
        self["worst"] = worst + rounding
        self["variance"] = self["variance"] + (max(1.0, stored.u / arithmetic.u) * size) ** 2
        if "firm" in self:
            self["firm"] = self["firm"] + likely.summing(count, stretch, reach, mass) + rounding
        self.free_overflows(stored)

    def free(self, where: Tensor) -> None:
        """Accept any answer there."""
        self["worst"] = namespace(self["worst"]).where(where, np.inf, self["worst"])

    def free_overflows(self, stored: Profile) -> None:
        """A gradient that does not fit its dtype is outside the contract, and so is one that only just does."""
        size = abs(self["want"])
        self.free(size + at_most(self["worst"], size / 16) > stored.largest)

    def expected(self, profile: Profile) -> Expected:
        budget = self["worst"]
        if "firm" in self:
            steady = sum(abs(self[field]) for field in (*STEADY_FIELDS, *FACTOR_FIELDS) if field in self)
            spread = likely.spread(self["squares"], (self[field] for field in TRIAL_FIELDS))
            budget = likely.smaller(budget, spread + steady + self["firm"])
        return expected(self["want"], budget, self["float32"], self["variance"], profile)


def expected(want: Tensor, budget: Tensor, float32: Tensor, variance: Tensor, profile: Profile) -> Expected:
    """A budget that is not a number has overflowed, and accepts any answer."""
    xp = namespace(want)
    binds = xp.isfinite(budget)
    noise = xp.sqrt(profile.u**2 * variance + float32**2)
    return Expected(want, xp.where(binds, budget, np.inf), xp.where(binds, noise, np.inf))
