"""Putting one case to a target."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from tilewise.conformance.examining import sampling
from tilewise.conformance.examining.devices import golden_device
from tilewise.conformance.examining.follow_ups import FollowUp
from tilewise.conformance.examining.history import HistoryCase
from tilewise.conformance.examining.production import ProductionCase, lacks_room
from tilewise.conformance.examining.screening import Screen
from tilewise.conformance.examining.workbook import Workbook, steps
from tilewise.conformance.judging.excuses import excuse_empty_rows
from tilewise.conformance.judging.outcome import Outcome, judge_results
from tilewise.conformance.judging.traits import traits_of
from tilewise.conformance.reports.model import CaseResult, Status
from tilewise.conformance.running.patience import Patience
from tilewise.conformance.targets import Results, Target, TargetFault
from tilewise.reference.budget.verdict import Expected
from tilewise.reference.cases import FAMILIES, Case
from tilewise.reference.cases.covering import is_screened
from tilewise.reference.cases.draw import Draw
from tilewise.reference.cases.drawn import DrawnCase
from tilewise.reference.contract.call import Call

_FAR_OFF = 10  # budgets: a marginal fault fails some calls and passes others, whatever came before


@dataclass(frozen=True)
class Attempt:
    """How a case went. A failed one has a `fault`, or the `outcome` and `traits` of the call `step` that failed."""

    case: Case
    status: Status
    message: str = ""
    outcome: Outcome | None = None
    fault: TargetFault | None = None
    traits: frozenset[str] = field(default_factory=frozenset)
    step: int = 0
    refused: bool = False  # by the target itself, although its declarations allow the case
    skipped: bool = False  # failed without being run
    stale: bool = False  # failed because of an earlier call of the case
    seconds: float = 0.0

    @property
    def result(self) -> CaseResult:
        case = self.case
        used = self.outcome.used if self.outcome and math.isfinite(self.outcome.used) else None
        family = case.id.partition("/")[0]
        return CaseResult(case.id, case.tier, self.status, used, family, case.dtype, self.message, self.seconds)


def fingerprint(results: Results) -> bytes:
    """Equal for forward results with equal bits. Gradients may differ from run to run."""
    return hashlib.sha1(b"".join(results[name].tobytes() for name in ("out", "lse") if name in results)).digest()


class Examiner:
    """Runs cases on one target, and remembers enough to notice a replayed answer or a target that keeps hanging.

    With `quick` or fixed sizes, it judges only some rows of a case that is too large, and notes its id in `sampled`.
    """

    def __init__(self, target: Target, workbook: Workbook, precision: str, *, quick: bool = False) -> None:
        self.target, self.workbook, self.precision, self.quick = target, workbook, precision, quick
        self.sampled: set[str] = set()
        self.patience = Patience()
        self._right_answers: dict[bytes, str] = {}

    def attempt(self, case: Case) -> Attempt:
        declared = self.target.declared
        if not case.applies(declared.limits):
            missing = sorted(case.options - {*declared.options, "block_size"})
            return Attempt(case, "unsupported", f"needs {', '.join(missing) or 'packed sequences'}")
        if fault := self.patience.forecast(case):
            return Attempt(case, "failed", str(fault), fault=fault, skipped=True)
        start = time.perf_counter()
        try:
            for step in steps(case):
                large = isinstance(case, ProductionCase) and step > 0
                attempt = self._attempt_large(case) if large else self._attempt_call(case, step)
                if attempt.status == "failed":
                    attempt = self._with_history(attempt)
                    break
            if isinstance(case, FollowUp) and attempt.status == "passed":
                case.examine(self.target, self.workbook.seed, self.precision)
            if attempt.outcome and not attempt.outcome.malformed:
                self.patience.record(case, None)
        except NotImplementedError as refusal:
            attempt = Attempt(case, "unsupported", str(refusal) or "raised NotImplementedError", refused=True)
        except TargetFault as fault:
            fault.__cause__ = fault.__context__ = fault.__traceback__ = None  # they would keep its tensors alive
            self.patience.record(case, fault)
            attempt = Attempt(case, "failed", str(fault), fault=fault)
        return replace(attempt, seconds=time.perf_counter() - start)

    def _attempt_large(self, case: Case) -> Attempt:
        """No experiment is made at this size, so a failure is a fault that names its own cause."""
        assert isinstance(case, ProductionCase)
        try:
            attempt = self._attempt_call(case, 1)
        except TargetFault as fault:
            if lacks_room(fault):
                return Attempt(case, "unsupported", f"is too large for the target, which {fault}")
            raise case.blamed(f"it {fault}", fault.detail) from None
        if attempt.status == "failed":
            raise case.blamed(attempt.message)
        return attempt

    def _with_history(self, attempt: Attempt) -> Attempt:
        """A failed step of a history case, as a fault of its own if the earlier steps show that they caused it."""
        case, outcome = attempt.case, attempt.outcome
        if not isinstance(case, HistoryCase) or attempt.fault or not outcome or outcome.malformed or not attempt.step:
            return attempt
        if case.change == "contents":
            stale = all(self._attempt_call(case, step).status == "failed" for step in (0, attempt.step - 1))
            words = (
                f"is right only for its first calls with one shape: from call {attempt.step + 1} on, it fails those too"
            )
        else:
            stale = case.twin is not None and attempt.step > 1 and outcome.used > _FAR_OFF
            words = (
                f"is wrong after a call with the same shapes that differed in its {case.difference}, "
                "and right when either of the two comes first"
            )
        fault = TargetFault("nondeterministic", words)
        return replace(attempt, message=str(fault), fault=fault, stale=True) if stale else attempt

    def _attempt_call(self, case: Case, step: int) -> Attempt:
        call = self.workbook.call(case, step)
        results, expected = self._run_and_expect(case, step, call)
        expected = excuse_empty_rows(call, expected, case.tier, self.target.declared)
        outcome = judge_results(call, results, expected, statistical=case.statistical)
        bits = fingerprint(results)
        if not outcome.passed:
            earlier = self._right_answers.get(bits)
            if earlier and "out" in outcome.failed:
                fault = TargetFault("nondeterministic", f"replayed its answer to earlier inputs, those of {earlier}")
                return Attempt(case, "failed", str(fault), outcome, fault, step=step)
            return Attempt(case, "failed", str(outcome), outcome, traits=traits_of(call, expected, outcome), step=step)
        out = np.nan_to_num(results["out"].astype(np.float32))
        if np.any(out != out[..., :1, :]):  # constant answers may well be equal, as may those that are all NaN
            self._right_answers[bits] = case.id
        for repeat in range(2, case.repeats + 1):
            if fingerprint(self.target.run(call)) != bits:
                fault = TargetFault("nondeterministic", f"gave other bits on repeat {repeat} of the same call")
                return Attempt(case, "failed", str(fault), outcome, fault, step=step)
        return Attempt(case, "passed", outcome=outcome)

    def _run_and_expect(self, case: Case, step: int, call: Call) -> tuple[Results, Mapping[str, Expected]]:
        if not self.target.isolated:  # the answer must not exist yet while the target could look for it
            results, expected = self.target.run(call), self._expect(case, step, call)
        else:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(self._expect, case, step, call)
                results, expected = self.target.run(call), pending.result()
        return results, expected.expected(results) if isinstance(expected, Screen) else expected

    def _expect(self, case: Case, step: int, call: Call) -> Mapping[str, Expected] | Screen:
        declared = self.target.declared
        if isinstance(case, ProductionCase) and step:
            self.sampled.add(case.id)
            draw, finite = Draw(case.id, self.workbook.seed), declared.empty_row == "zero"
            return sampling.expect_some_rows(call, self.precision, draw, finite=finite, all_heads=False, rows=4)
        on_gpu = golden_device(call, declared.device)
        if on_gpu or isinstance(case, DrawnCase) or not sampling.is_too_large(case, self.quick):
            if FAMILIES[case.family].even and is_screened(case.shape) and not (on_gpu or self.workbook.keep):
                return Screen(call, self.precision)
            return self.workbook.expected(case, step, call, self.precision, declared.device)
        self.sampled.add(case.id)
        finite = case.tier == "core" and declared.empty_row == "zero"
        draw = Draw(case.id, self.workbook.seed)
        return sampling.expect_some_rows(call, self.precision, draw, finite=finite, all_heads=not case.limits.sized)
