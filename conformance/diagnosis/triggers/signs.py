"""Whether a call shows the fault that is looked for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.lab import NOTICEABLE, Answer, Lab, Trial, golden
from tilewise.conformance.diagnosis.limits import Search
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.judging.traits import ORDINARY_SCORE, largest, views
from tilewise.reference.contract.options import OPTIONS
from tilewise.reference.contract.slicing import without

_MAY_HIDE_NOTHING = ("window", "mask", "block_mask", "kv_lens", "q_offset", "key_ranges", "key_indices")


class Sign(ABC):
    """With `ordinary`, the fault needs no special values, so every call gets fresh ones."""

    ordinary: bool = True
    row: tuple[int, int, int] = (0, 0, 0)  # where it shows most
    slight: bool = False  # whether coarser rounding could hide it

    @abstractmethod
    def strength(self, call: Neutral) -> float | None:
        """Over 1 if the call shows the fault, and None if the target does not take it."""

    def chances(self, call: Neutral) -> set[str]:
        """What the call offers a fault. Its passing tells nothing if it lacks something that the failing call had."""
        return {*views(call.stored())}

    def is_same(self, call: Neutral) -> bool:
        """Whether this failing call has the same cause."""
        return True


class WrongAnswer(Sign):
    """The same result is wrong as in `trial`. `has_same_cause` examines another one."""

    def __init__(
        self, lab: Lab, trial: Trial, ordinary: bool, has_same_cause: Callable[[Trial], bool] = lambda trial: True
    ) -> None:
        self._lab, self._result, self._has_same_cause = lab, trial.result, has_same_cause
        self.ordinary, self.row = ordinary, trial.worst_row
        wrong = trial.wrong_rows
        self.in_empty_rows = trial.result in ("out", "lse") and bool(wrong.any() and trial.empty_rows[wrong].all())
        self._statistical = trial.outcome.verdicts[trial.result].used <= 1
        self._gross = ordinary and trial.result == "out" and trial.gross
        coarsest = trial.call.formats.arithmetic.roundoff / 2.0**-8  # of the budget of bfloat16, this one is that share
        self.slight = not trial.gross and trial.outcome.verdicts[trial.result].used * min(coarsest, 1) < 10

    def strength(self, call: Neutral) -> float | None:
        if any(each.gradient == self._result and name not in call.options for name, each in OPTIONS.items()):
            return 0.0  # there is no such gradient to get wrong
        answer = self._lab.answer(call)
        if answer is None or self._result not in answer.results:
            return None
        if self._gross:  # it takes no budget to see that, and a slighter fault elsewhere is not mistaken for it
            return answer.error / NOTICEABLE
        trial = self._lab.judge(answer.call, answer.results)
        if self._statistical:
            return math.inf if self._result in trial.outcome.failed else None
        used = trial.used(self._result)
        if self._result in ("out", "lse"):
            used = used[trial.empty_rows == self.in_empty_rows]
        return float(used.max(initial=0))

    def chances(self, call: Neutral) -> set[str]:
        answer = Answer(call, {})
        out, lse = answer.want(), answer.want("lse")
        found = {
            "an empty row": self.in_empty_rows and answer.empty_rows.any(),
            "a row with keys": not self.in_empty_rows and (~answer.empty_rows & call.real_rows).any(),
            "NaN": np.isnan(out).any(),
            "no NaN": not np.isnan(out).any(),
        }
        found |= {f"groups in {name}": np.shape(x)[-1:] > (1,) for name, x in call.options.items() if "_scale" in name}
        if not self.ordinary:
            found |= {f"scores past {level}": largest(lse) > level for level in (ORDINARY_SCORE / 2, 80, 6e4)}
        for name in _MAY_HIDE_NOTHING:
            if name in call.given:
                found[name] = not np.array_equal(golden(without(call, name))["lse"], lse, equal_nan=True)
        return super().chances(call) | {name for name, present in found.items() if present}

    def is_same(self, call: Neutral) -> bool:
        trial = self._lab.trial(call)
        return trial is None or trial.passed or self._has_same_cause(trial)


@dataclass
class NoAnswer(Sign):
    """It crashes, or gives a result that cannot be judged."""

    search: Search
    ordinary: bool

    def strength(self, call: Neutral) -> float | None:
        answers = self.search.answers(call.stored())
        return None if answers is None else 0.0 if answers else math.inf


@dataclass
class AfterAnotherCall(Sign):
    """One of `calls` calls with the same shapes is grossly wrong. `change` makes every other one from the first.

    A kernel that keeps a plan for each shape is wrong for one of the two forms, whichever of them it met first.
    """

    lab: Lab
    change: Callable[[Neutral], Neutral]
    calls: int

    def _changed(self, call: Neutral) -> Neutral | None:
        try:
            return self.change(call)
        except KeyError:  # the option that it changes is gone
            return None

    def strength(self, call: Neutral) -> float | None:
        other, worst = self._changed(call), 0.0
        for turn in range(self.calls if other else 0):
            each = other if other and turn % 2 else call
            if (answer := self.lab.answer(replace(each, v=designs.normal(f"v {turn}", each.v)))) is None:
                return None
            if (worst := max(worst, answer.error / NOTICEABLE)) > 1:
                break
        return worst

    def chances(self, call: Neutral) -> set[str]:
        other = self._changed(call)
        return super().chances(other) if other else set()
