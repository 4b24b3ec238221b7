"""The main job asks a port of the first contract nothing beyond it."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support import first_contract

from tilewise.conformance import test_catalogue as catalogue_tests
from tilewise.conformance import test_drawn as drawn_tests
from tilewise.conformance import test_paths as path_tests
from tilewise.conformance import test_vectors as vector_tests
from tilewise.conformance.checker.selection import list_cases, with_history
from tilewise.conformance.job import paths, table
from tilewise.conformance.job.port import Port
from tilewise.conformance.targets import Declaration, Target
from tilewise.conformance.targets.declaration import PACKING
from tilewise.reference.cases import WHOLE, catalogue
from tilewise.reference.cases.covering import covering
from tilewise.reference.contract.options import FIRST_OPTIONS

DECLARED = Declaration.of({"options": (*FIRST_OPTIONS, *PACKING), "freed_pages": False, "backward": True})


class StandIn(Target):
    """It computes nothing, and fails on a call that the port would refuse, or whose freed pages it might read."""

    declared = DECLARED

    def run(self, call):
        if reason := self.declared.refusal(call):
            raise NotImplementedError(reason)
        assert first_contract.is_inside(call)
        return {"out": np.zeros(1)}

    forward = backward = run


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(paths, "runnable", lambda: ["cuda:sm90"])
    monkeypatch.setattr(paths, "golden", lambda call: None)
    monkeypatch.setattr(Port, "judge", lambda *arguments: None)
    monkeypatch.setattr(catalogue_tests, "golden", catalogue_tests.golden.__wrapped__)
    monkeypatch.setattr(drawn_tests, "_golden", {})
    return Port("first", StandIn(), lambda name, value: None)


def outcomes(test, items, port):
    """How many ran, under None, and how many were skipped for each reason."""
    counts = Counter()
    for item in items:
        try:
            test(item, port)
            counts[None] += 1
        except pytest.skip.Exception as skip:
            counts[str(skip)] += 1
    return counts


def test_vectors_that_need_more_are_skipped_with_a_reason(port):
    names = vector_tests.ids_of("attention", "attention_backward")
    counts = outcomes(vector_tests.test_vector, names, port)
    assert counts.pop(None) == sum(not vector_tests.VECTORS[name].needs for name in names) > 150
    assert all(any(need in reason for reason in counts) for need in ("freed_pages", "qv", "dropout"))


def test_cases_that_need_more_are_skipped_and_the_others_still_cover_combinations(port):
    cases = catalogue_tests.chosen()
    counts = outcomes(catalogue_tests.test_case, cases, port)
    assert counts.pop(None) == sum(not case.needs for case in cases)
    assert "needs freed_pages, which this port does not know" in counts
    assert sum(case.family == "combination" and not case.needs for case in cases) > 20


@pytest.mark.parametrize("dtype", DECLARED.dtypes)
def test_drawn_calls_keep_to_the_first_contract(port, dtype):
    drawn_tests.test_drawn_calls(0, dtype, port)


def test_paths_are_compared_inside_the_first_contract():
    assert path_tests.COMPARED and all(first_contract.is_inside(case.build(2)) for case in path_tests.COMPARED)


def test_the_checker_lists_nothing_new_for_it():
    cases = [*with_history(list_cases(DECLARED, False), DECLARED, False), *covering(DECLARED.limits, 0, quick=True)]
    assert len(cases) > 2000 and not any(case.needs for case in cases if case.applies(DECLARED.limits))


def test_a_case_with_freed_pages_says_so():
    """No declaration refuses such a call, so only `needs` keeps it from the port."""
    cases = itertools.chain(catalogue(WHOLE), covering(WHOLE, 0, quick=True))
    windowed = (case for case in cases if case.options >= {"window", "page_table"} and case.dtype == "float16")
    freed = [case for case in windowed if first_contract.has_freed_pages(case.build(0))]
    assert len(freed) >= 9 and all("freed_pages" in case.needs for case in freed)


def test_a_skip_has_its_row_in_the_closing_table():
    said = {}
    with pytest.raises(pytest.skip.Exception, match="needs freed_pages"):
        Port("first", StandIn(), said.__setitem__).skip_unless_it_knows(["freed_pages"], "float16")
    assert said == {table.DTYPE: "float16"}
