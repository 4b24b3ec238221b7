"""Generated cases: the quick ones and the longest of each family, or with TILEWISE_FULL=1 the whole catalogue."""

import functools
import itertools

import pytest

from tilewise.conformance.job import paths
from tilewise.reference.cases import WHOLE, Limits, catalogue
from tilewise.reference.cases.covering import covering
from tilewise.reference.contract.formats import DTYPES

SEED = 1  # not that of the vectors, so that a case in both has other inputs here


def longest_of_each_family():
    """The families take turns with the dtypes. Of several long cases, the one with the most keys is taken.

    A case of the first contract is preferred, since every port runs it.
    """
    families = itertools.groupby(catalogue(WHOLE), key=lambda case: case.family)
    for (_, cases), dtype in zip(families, itertools.cycle(DTYPES)):
        yield max(cases, key=lambda case: (not case.needs, case.long, case.dtype == dtype, case.shape.nk))


def chosen():
    """The Hopper path refuses most of the whole contract's covering array, so it gets one for the first contract."""
    contracts = [WHOLE, *[Limits()] * ("cuda:sm90" in paths.runnable())]
    drawn = [case for limits in contracts for case in covering(limits, SEED, quick=not paths.full())]
    drawn = [case for case in drawn if paths.full() or case.shape.scores * case.shape.d < 2**23]
    if paths.full():
        fixed = catalogue(WHOLE)
    else:
        extended = (case for case in catalogue(WHOLE, quick=True) if case.needs)
        fixed = [*catalogue(quick=True), *extended, *longest_of_each_family()]
    return list({case.id: case for case in (*fixed, *drawn)}.values())


@functools.lru_cache(maxsize=1)  # the paths of one case run one after another
def golden(case):
    call = case.build(SEED)
    return call, paths.golden(call)


@pytest.mark.parametrize("path", paths.runnable())
@pytest.mark.parametrize("case", chosen(), ids=lambda case: case.id)
def test_case(case, port):
    port.skip_unless_it_knows(case.needs, case.dtype)
    call, expected = golden(case)
    port.judge(call, port.run(call, case.repeats), expected, case.statistical)
