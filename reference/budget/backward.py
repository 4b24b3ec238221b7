"""Bounds the error of each term that a block of rows adds to a gradient.

The backward pass is given the rounded out and the float32 lse, so it inherits their budgets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ..contract.arrays import Tensor, namespace, products, rowsum, wide
from ..gradients import RowGradients
from . import likely
from .dequantising import Lost, lost_in
from .estimate import FACTOR_FIELDS, TRIAL_FIELDS, Fields
from .flushing import flushed, may_flush
from .forward import ForwardError
from .precision import OVERFLOW, Profile, W


class Inherited(NamedTuple):
    """The errors of the forward pass."""

    out: Tensor
    usual_out: Tensor  # the size of an element's error, where many of them are summed
    float32_out: Tensor
    stored: Profile  # of out and dout


class Shift:
    """The error of `sum(dout * out)`. It is one number for a row, so it does not cancel along the keys."""

    def __init__(self, golden: RowGradients, forward: ForwardError, inherited: Inherited) -> None:
        rows, size = golden.rows, abs(golden.dout)
        profile = max(forward.profile, inherited.stored, key=lambda each: each.u)
        errors = golden.dout * _with_sign_of(rows.out, inherited.usual_out)
        phase = likely.level(abs(rows.out) + inherited.usual_out, profile) / likely.step_of(profile)
        self.squares, self.steady = rowsum(errors**2), rowsum(errors)
        self.trials = [2 * rowsum(errors * residue) for residue in likely.residues(phase)]
        self.bound = likely.smaller(
            rowsum(size * inherited.out), likely.spread(self.squares, self.trials) + abs(self.steady)
        )
        self.float32 = rowsum(size * inherited.float32_out)
        self.variance = rowsum(golden.dout**2 * forward.variance["out"])


class Terms:
    """One term of a gradient for each score. `error` is apart from the shift, which enters times `sway`."""

    def __init__(
        self,
        exact: Tensor,
        p: Tensor,
        sway: Tensor | None,
        profile: Profile,
        gain: float,
        errors: Callable[[bool], tuple[Tensor, Tensor]],
    ) -> None:
        self.exact, self.p, self.sway, self.profile, self.gain = exact, p, sway, profile, gain
        (self.error, self.highest), (self.float32_error, _) = errors(True), errors(False)

    @cached_property
    def steady(self) -> Tensor:
        return _with_sign_of(self.exact, self.error)

    @cached_property
    def _phases(self) -> list[Tensor]:
        """Terms are tied if their weights are, or if they are themselves."""
        levels = [likely.level(self.p, self.profile)]
        if self.exact is not self.p:
            levels.append(likely.level(abs(self.exact), self.profile, self.gain))
        return [each / likely.step_of(self.profile) for each in levels]

    @cached_property
    def _trials(self) -> list[Tensor]:
        return [self._trial(residues) for residues in zip(*map(likely.residues, self._phases), strict=True)]

    def _trial(self, residues: Sequence[Tensor]) -> Tensor:
        return 2 / math.sqrt(len(residues)) * self.steady * sum(residues[1:], residues[0])

    def trials(self, axis: int, start: int) -> list[Tensor]:
        """For a sum along `axis`, whose first term has the number `start`."""
        return [*self._trials, self._trial([likely.straddle(phase, axis, start) for phase in self._phases])]


class BackwardError:
    def __init__(self, golden: RowGradients, forward: ForwardError, inherited: Inherited) -> None:
        self.golden, self.forward, self.shift = golden, forward, Shift(golden, forward, inherited)
        rows, dout, profile = golden.rows, golden.dout, forward.profile
        magnitudes = rows.dropped(abs(dout) @ abs(rows.v).mT) + (rowsum(abs(dout * rows.out)) + abs(golden.dlse))
        excess_error = ((dout.shape[-1] + 2) * W + forward.scaling) * magnitudes
        excess_error = rows.xp.where(magnitudes > OVERFLOW, math.inf, excess_error)  # outside the contract
        self.lost_dout: Lost | None = None
        if profile.is_16_bit and inherited.stored.name != profile.name:
            self.lost_dout = lost_in(dout, None, profile)
            bound = wide(self.lost_dout.bound)
            excess_error += rows.dropped(bound @ abs(rows.v).mT) + rowsum(bound * abs(rows.out))
        if forward.lost.v:
            excess_error += rows.dropped(
                rows.with_sink(products(abs(dout), forward.lost.v.bound[:, :, rows.keys], wide))
            )
        self.flushed_dout = flushed(abs(dout)) if may_flush(abs(dout)) else None
        if self.flushed_dout is not None:
            excess_error += rows.dropped(self.flushed_dout @ abs(rows.v).mT) + rowsum(self.flushed_dout * abs(rows.out))
        if forward.flushed_v is not None:
            excess_error += rows.dropped(rows.with_sink(products(abs(dout), forward.flushed_v)))
        if not isinstance(golden.dlse, float):
            excess_error += flushed(abs(golden.dlse))
        self._excess_error = rows.xp.where(rows.seen, excess_error, 0.0)

        delta = forward.scores.probable
        spared = forward.lse_from_scores - forward.softmax.lse_error(delta) if forward.scores.trials else 0.0
        self._p_error = {}
        for rounded, each in ((True, profile), (False, profile.unrounded)):
            error = forward.softmax.growth(delta + (forward.lse(each.u) - spared))
            self._p_error[rounded] = error + each.rounding(rows.p + error)

    @cached_property
    def weights(self) -> Terms:
        rows, profile = self.golden.rows, self.forward.profile

        def errors(rounded: bool) -> tuple[Tensor, Tensor]:
            error = self._p_error[rounded]
            if rows.gain is not None:  # the rescaling may be rounded too
                error = rows.dropped(error + (profile.u * rounded + self.forward.scaling) * (rows.p + error))
            return error, rows.weights

        return Terms(rows.weights, rows.p, None, profile, rows.rescale, errors)

    @cached_property
    def dproducts(self) -> Terms:
        golden, p, slope_error = self.golden, self.golden.rows.p, self.forward.scores.softcap_slope
        errors = self._p_error
        if "softcap" in golden.rows.heads.options:
            errors = {key: golden.softcap_slope * error + slope_error * (p + error) for key, error in errors.items()}
        return self._terms(golden.dproducts, golden.softcap_slope * p, errors, golden.rows.heads.scale, slice(None))

    def dscores(self, columns: slice) -> Terms:
        return self._terms(self.golden.dscores, self.golden.rows.p, self._p_error, 1.0, columns)

    def _terms(
        self, exact: Tensor, weight: Tensor, weight_errors: dict[bool, Tensor], factor: float, columns: slice
    ) -> Terms:
        """For `factor * weight * excess`, rounded."""
        profile, gain = self.forward.profile, max(1.0, abs(factor)) * self.golden.rows.rescale
        for name in self.golden.rows.heads.scales.keys() & {
            "q",
            "k",
        }:  # the terms may take in these before they are rounded
            gain /= _least_nonzero(abs(self.golden.rows.heads.scales[name]))
        exact, sway, excess_error = exact[..., columns], factor * weight[..., columns], self._excess_error[..., columns]
        size, excess = abs(sway), abs(self.golden.excess[..., columns]) + excess_error

        def errors(rounded: bool) -> tuple[Tensor, Tensor]:
            shift = self.shift.bound if rounded else self.shift.float32
            error = abs(factor) * weight_errors[rounded][..., columns] * (excess + shift) + size * excess_error
            highest = abs(exact) + error + shift * size
            return error + (profile if rounded else profile.unrounded).rounding(highest, gain), highest

        return Terms(exact, self.golden.rows.p[..., columns], sway, profile, gain, errors)

    def along_keys(self, repeats: Tensor, split: Tensor) -> Fields:
        """The fields of dq. The shift reaches it through the weighted mean of k."""
        terms, shift, k = self.dproducts, self.shift, self.golden.rows.k
        size, squares, mean_k = abs(k), k**2, abs(terms.sway @ k)
        yield "want", terms.exact @ k
        yield "mass", terms.highest @ size
        yield "worst", terms.error @ size + shift.bound * mean_k
        yield "float32", terms.float32_error @ size + shift.float32 * mean_k
        yield "variance", terms.exact**2 @ squares + shift.variance * mean_k**2
        yield "squares", terms.error**2 @ (repeats * squares)
        yield "steady", terms.steady @ k
        trials = terms.trials(-1, self.golden.rows.keys.start)
        yield from ((field, trial @ k) for field, trial in zip(TRIAL_FIELDS, trials, strict=True))
        tied_excess = rowsum(self.golden.rows.p * self._excess_error)  # equal values give every key the same error
        yield "firm", (shift.bound + tied_excess) * mean_k + 2 * self.forward.profile.u * split

    def of_factor(self, terms: Terms, lost: Lost, repeats: Tensor, axis: int) -> Fields:
        """What the fields of a sum along `axis` gain when the factor of its terms has `lost` something."""
        exact, highest = (x[..., : self.golden.rows.width] for x in (terms.exact, terms.highest))
        exact, highest = (exact, highest) if axis == -1 else (exact.mT, highest.mT)
        bound = wide(lost.bound)
        worst = highest @ bound
        yield from (("worst", worst), ("float32", worst), ("squares", highest**2 @ (repeats * bound**2)))
        yield from ((field, exact @ wide(errors)) for field, errors in zip(FACTOR_FIELDS, lost.trials, strict=True))

    def of_flush(self, terms: Terms, lost: Tensor | None, axis: int) -> Fields:
        """The same when these magnitudes of the factor may be read as zero."""
        if lost is not None:
            highest = terms.highest[..., : self.golden.rows.width]
            worst = (highest if axis == -1 else highest.mT) @ lost
            yield from ((field, worst) for field in ("worst", "float32", "firm"))

    def along_rows(self, terms: Terms, repeats: Tensor | None, in_step: bool = False) -> Iterator[tuple[str, Tensor]]:
        """What each term adds to each field of a sum over rows. `repeats` counts each row's twins, if the sum is long.

        `in_step` says that the keys are summed too, over which a shift does not cancel.
        """
        shift, sway = self.shift, 0.0 if terms.sway is None else terms.sway
        yield "mass", terms.highest
        yield "worst", terms.error + shift.bound * abs(sway)
        yield "float32", terms.float32_error + shift.float32 * abs(sway)
        yield "variance", terms.exact**2 + shift.variance * (sway if in_step else sway**2)
        if repeats is None:
            return
        yield "squares", repeats * (terms.error**2 + shift.squares * sway**2)
        yield "steady", terms.steady
        if terms.sway is not None:
            yield "steady shift", shift.steady * sway
        trials = terms.trials(-2, self.golden.rows.rows.start)
        for field, trial, of_shift in zip(TRIAL_FIELDS, trials, [*shift.trials, 0.0], strict=True):
            yield field, trial + of_shift * sway
        yield "firm", (repeats - 1) * W * terms.highest  # equal terms are summed with equal errors


def _least_nonzero(sizes: Tensor) -> float:
    """Or 1, if that is less."""
    xp = namespace(sizes)
    return float(xp.min(xp.where((sizes > 0) & (sizes < 1), sizes, 1.0))) if math.prod(sizes.shape) else 1.0


def _with_sign_of(signed: Tensor, sizes: Tensor) -> Tensor:
    return namespace(signed).where(signed < 0, -sizes, sizes)
