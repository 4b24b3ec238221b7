"""The zoo's reported faults are real, and the judging of their triggers can fail."""

import pytest
from zoo import BY_NAME, REPORTED
from zoo.reported import blind, eighth, fifth, fourth, second, seventh, sixth, third
from zoo.trial import Question


@pytest.mark.parametrize("fault", [each for each in REPORTED if not each.cases], ids=str)
def test_the_example_shows_the_fault_and_passes_a_right_kernel(fault):
    question = Question(fault.example(), tier=fault.tier)
    fault.memory.clear()
    if fault.earlier:
        assert Question(fault.earlier()).ask(fault)[0] is None
    assert question.ask(fault)[0] and question.ask(BY_NAME["plain"])[0] is None
    assert fault.objections(fault.trigger) == []


@pytest.mark.parametrize("group", [blind, second, third, fourth, fifth, sixth, seventh, eighth])
def test_thirty_faults_come_from_thirty_other_reports(group):
    sources = {each.source for each in group.REPORTED}
    assert len(sources) == 30 and sum(each.source in sources for each in REPORTED) == 30


@pytest.mark.parametrize(
    ("told", "objection"),
    [
        ({"sinks": True}, "lacks queries"),
        ({"sinks": True, "queries": {"min": 2, "max": 9}}, "queries is {'min': 2, 'max': 8}"),
        ({"sinks": True, "queries": {"min": 2, "max": 8}, "causal": False}, "causal does not matter"),
        ({"sinks": True, "queries": {"min": 2, "max": 8}, "keys": {"min": 500}}, "the example fails outside its keys"),
    ],
)
def test_a_wrong_trigger_is_objected_to(told, objection):
    assert BY_NAME["only_first_query_has_sink"].objections(told) == [objection]
