"""One path under test: it runs calls, judges them, and tells the closing table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tilewise.conformance.job import paths, table
from tilewise.conformance.judging.misfit import describe
from tilewise.conformance.judging.outcome import judge_results
from tilewise.conformance.targets import Results, Target
from tilewise.reference.budget.verdict import Expected, judge
from tilewise.reference.contract.call import Call


@dataclass(frozen=True)
class Port:
    path: str
    target: Target
    record: Callable[[str, object], None]

    @contextmanager
    def asked(self, dtype: str, operation: str = "attention") -> Iterator[Target]:
        """Put this test in the row of `dtype`. A refusal skips it, if this path may refuse."""
        self.record(table.DTYPE, dtype)
        try:
            yield self.target
        except NotImplementedError as refusal:
            if paths.may_refuse(self.path, operation):
                pytest.skip(str(refusal))
            pytest.fail(f"{self.path} must take this call, but refused it: {refusal}", pytrace=False)

    def skip_unless_it_knows(self, needs: Sequence[str], dtype: str) -> None:
        """`needs` is what a case asks beyond the first contract. A path that lacks anything else refuses the call."""
        if "freed_pages" in needs and not self.target.declared.limits.freed_pages:
            self.record(table.DTYPE, dtype)
            pytest.skip("needs freed_pages, which this port does not know")

    def run(self, call: Call, repeats: int = 1) -> Results:
        with self.asked(call.q.dtype.name, "attention" if call.dout is None else "attention_backward") as target:
            results = target.run(call)
            for _ in range(repeats - 1):
                again = target.run(call)
                if differing := [name for name, x in results.items() if x.tobytes() != again[name].tobytes()]:
                    pytest.fail(f"the bits of {', '.join(differing)} changed when the call was repeated", pytrace=False)
        return results

    def judge(self, call: Call, results: Results, expected: Mapping[str, Expected], statistical: bool = False) -> None:
        __tracebackhide__ = True
        outcome = judge_results(call, results, expected, statistical=statistical)
        self.record(table.USED, outcome.used)
        if not outcome.passed:
            raise AssertionError(describe(outcome, results, expected))
        if "lse" not in results:
            raise AssertionError("lse is missing")

    def judge_parts(self, results: Results, expected: Mapping[str, Expected]) -> None:
        """For the results of `merge` and `merge_block`, which belong to no call."""
        __tracebackhide__ = True
        for name, answer in expected.items():
            verdict = judge(results[name], answer)
            self.record(table.USED, verdict.used)
            if not verdict.passes():
                raise AssertionError(
                    f"{name} used {verdict.used:.3g} of its budget: {results[name]}, not {answer.want}"
                )
