"""Kernels whose answers depend on earlier calls."""

from collections import Counter

import numpy as np
import pytest
from checker.kernels import right
from zoo import BY_NAME, CORRECT

import tilewise
from tilewise.conformance.examining.attempt import Examiner
from tilewise.conformance.examining.workbook import Workbook
from tilewise.conformance.targets import FunctionTarget
from tilewise.conformance.targets.arrays import NumpyArrays
from tilewise.reference.cases.drawn import from_id

SMALL = {"dtypes": ["float32"], "head_dims": [16], "max_length": 130, "seed": 1}
PLAIN = BY_NAME["plain"]


def keeps_strides():
    plans = {}

    def kernel(q, k, v):
        planned = plans.setdefault((q.shape, k.shape), q.flags.c_contiguous)
        return PLAIN(q if planned == q.flags.c_contiguous else q.swapaxes(1, 2).reshape(q.shape), k, v)

    return kernel


def keeps(*names):
    def make():
        plans = {}

        def kernel(q, k, v, scale=None, kv_lens=None, cu_seqlens_q=None, cu_seqlens_k=None):
            given = {"scale": scale, "kv_lens": kv_lens, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
            plan = plans.setdefault((q.shape, k.shape, *(x is None for x in given.values())), given)
            return PLAIN(q, k, v, **given | {name: plan[name] for name in names})

        return kernel

    return make


def keeps_the_longest(side):
    def make():
        plans = {}

        def kernel(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None):
            if cu_seqlens_q is not None:
                longest = np.diff({"q": cu_seqlens_q, "k": cu_seqlens_k}[side]).max()
                q = q * (longest <= -(-plans.setdefault((q.shape, k.shape), longest) // 128) * 128)
            return PLAIN(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)

        return kernel

    return make


def tires(after, key):
    def make():
        calls = Counter()

        def kernel(q, k, v):
            calls[key(q, k)] += 1
            return right(q if calls[key(q, k)] <= after else np.zeros_like(q), k, v)

        return kernel

    return make


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (keeps_strides, "differed in its layout"),
        (keeps("scale"), "differed in its scale"),
        (keeps("kv_lens"), "differed in its lengths"),
        (keeps("cu_seqlens_q", "cu_seqlens_k"), "differed in its packing"),
        (tires(3, lambda q, k: (q.shape, k.shape)), "first calls with one shape"),
        (tires(20, lambda q, k: None), "right only for its first calls."),
    ],
)
def test_the_cause_is_the_earlier_calls_and_the_command_makes_them(make, words):
    report = tilewise.check(make(), quick=True, **SMALL)
    finding = report.findings[0]
    assert report.exit_status == 1 and {each.kind for each in report.findings} == {"nondeterministic"}
    assert words in finding.message and finding.trigger["history"] is True and "earlier calls" in finding.when
    again = eval(finding.command, {"tilewise": tilewise, "kernel": make()})
    assert again.exit_status == 1 and again.findings[0].message == finding.message


@pytest.mark.parametrize("side", "qk")
def test_a_grid_that_is_kept_for_the_longest_sequence(side):
    report = tilewise.check(keeps_the_longest(side)(), cases=["history"], **SMALL | {"max_length": 512})
    assert [each.kind for each in report.findings] == ["nondeterministic"]
    assert "differed in its longest sequence" in report.findings[0].message


def test_nan_is_not_taken_for_a_replay_of_a_right_nan():
    def kernel(q, k, v):
        return np.full_like(q, np.nan)

    rightly, wrongly = (
        "corner-combination/float32/b1-h1-q1-k70-d16/twist=nan-query",
        "combination/float32/b1-h1-q1-k71-d16",
    )
    target = FunctionTarget(kernel, dtypes=["float32"])
    examiner = Examiner(target, Workbook(1), "fused")
    first, second = (examiner.attempt(from_id(name, target.declared.limits)) for name in (rightly, wrongly))
    assert (first.status, second.status, second.fault) == ("passed", "failed", None)


def test_an_ordinary_fault_is_not_blamed_on_history():
    report = tilewise.check(lambda q, k, v, scale=None: right(q, k, v), cases=["history"], **SMALL)
    assert [finding.kind for finding in report.findings] == ["scale"]


@pytest.mark.parametrize(
    "keys",
    [{}, {"always": ["causal", "page_table", "packed"]}, {"equal_lengths": True, "length_multiple": 16}, {"keys": 40}],
    ids=str,
)
def test_right_kernels_pass(keys):
    report = tilewise.check(CORRECT[6], cases=["history"], seed=1, **keys)
    assert report.conforms and report.summary.passed == len(report.cases) >= 7


def test_a_result_that_is_written_after_the_call_returns(monkeypatch):
    """A stand-in for a side stream: its work is done only when the checker waits for the device."""
    pending = []

    def wait(self):
        while pending:
            np.copyto(*pending.pop())
        return True

    def kernel(q, k, v):
        answer = right(q, k, v)[0]
        pending.append((np.zeros_like(answer), answer))
        return pending[-1][0]

    monkeypatch.setattr(NumpyArrays, "wait", wait)
    assert tilewise.check(right, cases=["plain"], **SMALL).conforms
    finding = tilewise.check(kernel, cases=["plain"], **SMALL).findings[0]
    assert finding.kind == "nondeterministic" and "before its work on another stream was done" in finding.message


def test_a_fault_of_some_shapes_of_scale_is_not_taken_for_a_memory():
    fault = BY_NAME["scale_groups_interleaved"]
    report = tilewise.check(fault, dtypes=["float8_e4m3fn"], cases=["history/*/packing*", "history/*/layout"], seed=1)
    assert report.summary.passed and not report.findings
