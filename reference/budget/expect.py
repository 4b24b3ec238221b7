"""What is expected of a call: for every element of every result, a golden answer, a budget and a noise scale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..contract.arrays import Tensor, padded, to_numpy, to_torch, zeros
from ..contract.call import Call
from ..contract.heads import Heads
from ..contract.problem import Problem
from ..gradients import RowGradients
from ..plain import Rows
from . import likely
from .backward import BackwardError, Inherited
from .dequantising import Dequantising
from .estimate import Estimate, expected
from .forward import ForwardError
from .likely_forward import LikelyOut
from .precision import Profile
from .sums import KeySum, OptionSum
from .unspecified import Oddities
from .verdict import Expected

FEWEST_KEYS = 512  # for the likely budget of out; with fewer, the worst case is about as small
FEWEST_FP8_KEYS = 128


class Part(NamedTuple):
    """What is expected at `place` of the `Problem.view` of one result. A part of out or lse has its `rows`."""

    name: str
    place: tuple[slice, ...]
    expected: Expected
    squares: Tensor  # of the terms that each element sums; unlike the budget, it does not grow with the scores
    first_sequence: int = 0
    rows: Rows | None = None


def expect(
    call: Call, precision: str = "fused", device: Any = None, origin: Sequence[int] = (0, 0, 0, 0)
) -> dict[str, Expected]:
    """Return what is expected of `out` and `lse` and, if the call has `dout`, of each gradient.

    The arrays are of the kind of `q`. With a torch `device` the work is done there, and they are NumPy's.
    `origin` is for a part of a call with dropout, as in `Problem`.
    """
    problem = Problem(call if device is None else replace(call, q=to_torch(call.q, device)), origin)
    wholes = {
        name: Expected(*(zeros(shape, problem.q) for _ in Expected._fields)) for name, shape in problem.shapes.items()
    }
    views = {name: [problem.view(name, x) for x in whole] for name, whole in wholes.items()}
    with np.errstate(all="ignore"):
        for part in parts(problem, precision):
            for view, x in zip(views[part.name], part.expected, strict=True):
                view[part.place] = x
            del part
    return wholes if device is None else {name: Expected(*map(to_numpy, whole)) for name, whole in wholes.items()}


def parts(problem: Problem, precision: str) -> Iterator[Part]:
    """The same in blocks of bounded size. Each element comes once. Iterate under `np.errstate(all="ignore")`."""
    profiles = {name: Profile.of(each, precision) for name, each in problem.formats._asdict().items()}
    backward = None if problem.dout is None else _Backward(problem, profiles)
    for heads in problem.heads():
        forward = _Forward(heads, profiles, with_gradients=backward is not None)
        yield from forward.parts() if backward is None else backward.parts(forward)
        del heads, forward  # or two long heads would be in memory at once
    if backward is not None:
        yield from backward.last_parts()


class _Block:
    """The errors of out and lse for one block of rows."""

    def __init__(self, forward: _Forward, span: slice, keys: slice) -> None:
        oddities, arithmetic, stored = forward.oddities, forward.profiles["arithmetic"], forward.profiles["out"]
        self.golden = rows = Rows(oddities.clean, span, keys)
        self.error = error = ForwardError(rows, arithmetic, stored, oddities, forward.lost)
        self.unspecified = error.out_of_range | oddities.unlisted
        if oddities.found:
            self.golden = Rows(oddities.heads, span, keys)
            self.unspecified = self.unspecified | oddities.unspecified_rows(span)
        self.overflows = abs(rows.out) > stored.largest * (1 + 2.0**-40)

        def rounded(bound: Tensor, profile: Profile = stored) -> Tensor:
            return bound + profile.rounding(abs(rows.out) + bound)

        out = usual = rounded(error.out(arithmetic.u))
        if forward.repeats is not None:
            probable = LikelyOut(error, forward.repeats)
            usual = likely.smaller(out, rounded(probable.usual))
            out = likely.smaller(out, rounded(probable.bound)) if forward.long else out
        self.inherited = Inherited(out, usual, rounded(error.out(0), stored.unrounded), stored)

    def parts(self) -> Iterator[Part]:
        golden, error, inherited = self.golden, self.error, self.inherited
        for name, want, budget, float32, overflows in (
            ("out", golden.out, inherited.out, inherited.float32_out, self.overflows),
            ("lse", golden.lse, error.lse(error.profile.u), error.lse(0), False),
        ):
            budget = golden.xp.where(self.unspecified | overflows, np.inf, budget)
            answer = expected(want, budget, float32, error.variance[name], error.profile)
            yield Part(
                name, golden.heads.index(golden.rows), answer, error.variance[name], golden.heads.first_sequence, golden
            )


class _Forward:
    """What the blocks of some heads share."""

    def __init__(self, heads: Heads, profiles: dict[str, Profile], with_gradients: bool) -> None:
        self.oddities, self.profiles = Oddities(heads), profiles
        self.heads, arithmetic = self.oddities.clean, profiles["arithmetic"]
        self.lost = Dequantising(self.heads, arithmetic)
        fewest = 1 if self.lost.q or self.lost.k else FEWEST_FP8_KEYS if arithmetic.is_fp8 else FEWEST_KEYS
        self.long = heads.k.shape[2] >= fewest
        self.repeats = likely.repeats(self.heads.k, self.heads.v) if self.long or with_gradients else None

    def parts(self) -> Iterator[Part]:
        for span, keys in self.heads.blocks():
            yield from _Block(self, span, keys).parts()


class _Backward:
    def __init__(self, problem: Problem, profiles: dict[str, Profile]) -> None:
        self.problem, self.profiles, self.arithmetic = problem, profiles, profiles["arithmetic"]
        self.options = {gradient: OptionSum(problem, name) for gradient, name in problem.differentiable.items()}
        self.groups: dict[str, Estimate] = {}

    def parts(self, forward: _Forward) -> Iterator[Part]:
        heads, xp, sizes = forward.heads, forward.heads.xp, self.problem.sizes
        sums = {name: KeySum(heads, name) for name in "kv"}
        repeats = likely.repeats(heads.q, self.problem.view("dout", self.problem.dout)[heads.q_index])
        unspecified = forward.oddities.not_finite
        for span, keys in heads.blocks():
            block = _Block(forward, span, keys)
            yield from block.parts()
            golden = RowGradients(self.problem, block.error.rows)
            error = BackwardError(golden, block.error, block.inherited)
            yield self._dq(error, forward, block)
            lost_q, twins = forward.lost.q and forward.lost.q.at(span), repeats[:, :, span]
            sums["k"].add(error, error.dproducts, golden.rows.q, lost_q, block.error.scores.flushed_q, twins)
            sums["v"].add(error, error.weights, golden.dout, error.lost_dout, error.flushed_dout, twins)
            for option in self.options.values():
                option.add(error, twins)
            unspecified = unspecified | xp.any(block.error.out_of_range | block.overflows, axis=(2, 3), keepdims=True)

        for option in self.options.values():
            option.free(heads, unspecified)
        group, span = sizes.q_heads // sizes.kv_heads, heads.k_index[2]
        for name in "kv":
            joined = sums.pop(name).join(
                self.groups.pop(name, None), group, self.profiles[name], self.arithmetic, unspecified
            )
            if heads.q_index[1].stop % group:
                self.groups[name] = joined
            else:  # the keys past kv_lens must get exact zeros
                joined.free_overflows(self.profiles[name])
                rest = span.stop - span.start - heads.k.shape[2]
                answer = Expected(*(padded(x, -2, 0, rest) for x in joined.expected(self.arithmetic)))
                yield Part(
                    f"d{name}", heads.k_index, answer, padded(joined["variance"], -2, 0, rest), heads.first_sequence
                )

    def _dq(self, error: BackwardError, forward: _Forward, block: _Block) -> Part:
        assert forward.repeats is not None
        rows = error.golden.rows
        stretches = likely.Stretches.of(rows)
        reach, split = stretches.partial_sums(error.dproducts.exact, rows.k)
        estimate = Estimate(error.along_keys(likely.of_block(forward.repeats, rows), split))
        if forward.lost.k:
            lost, repeats = forward.lost.k.at(rows.keys), forward.repeats[:, :, rows.keys]
            for field, x in error.of_factor(error.dproducts, lost, repeats, -1):
                estimate[field] = estimate.get(field, 0.0) + x
        for field, x in error.of_flush(error.dproducts, error.forward.flushed_k, -1):
            estimate[field] = estimate[field] + x
        scales = rows.heads.scale_of("q", rows.rows), rows.heads.scale
        estimate.finish_sum(error.forward.count, stretches.size, reach, self.profiles["q"], self.arithmetic, *scales)
        unspecified = forward.oddities.not_finite | error.forward.out_of_range
        estimate.free(unspecified | rows.xp.any(block.overflows, axis=-1, keepdims=True))
        answer = estimate.expected(self.arithmetic)
        return Part("dq", rows.heads.index(rows.rows), answer, estimate["variance"], rows.heads.first_sequence)

    def last_parts(self) -> Iterator[Part]:
        for gradient, option in self.options.items():
            estimate = option.finish(self.arithmetic)
            yield Part(gradient, (slice(0, None),) * 4, estimate.expected(self.arithmetic), estimate["variance"])
