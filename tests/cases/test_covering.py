"""The cases that change with the seed: what they cover, that they keep to the limits, and what they expose."""

import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.combinations import EVERYTHING, TAKEN, features, reached, recorded

import tilewise
from tilewise.conformance.examining.screening import Screen
from tilewise.conformance.judging.outcome import judge_results
from tilewise.conformance.targets import Declaration, open_target
from tilewise.reference.budget.expect import expect
from tilewise.reference.cases import WHOLE, Limits
from tilewise.reference.cases.covering import covering
from tilewise.reference.cases.drawn import from_id
from tilewise.reference.cases.families.twists import TWISTS
from tilewise.reference.contract import slicing
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import FP8
from tilewise.reference.contract.problem import Problem


def test_a_quick_check_reaches_the_pairs():
    calls = []

    def kernel(q, k, v, causal=False, scale=None):
        calls.append(features(q, k, v, causal=causal, scale=scale))
        return tilewise.attention(q, k, v, causal=causal, scale=scale)

    assert tilewise.check(kernel, quick=True, cases=["combination"], seed=5).conforms
    assert reached(calls, 2, ("causal", "scale"), ("dense",)) >= 0.95


def test_with_every_option_they_reach_the_pairs_triples_and_fours():
    cases = covering(EVERYTHING, 6)
    calls = recorded(cases, 6)
    assert [case for case in cases if case.quick] == covering(EVERYTHING, 6, quick=True)
    assert reached([call for call, case in zip(calls, cases, strict=True) if case.quick], 2) >= 0.97
    assert reached(calls, 3) >= 0.98 and reached(calls, 4) >= 0.8


@pytest.mark.parametrize(("quick", "calls", "scores", "elements"), [(True, 95, 5e6, 27e6), (False, 760, 43e6, 240e6)])
def test_the_work_stays_affordable(quick, calls, scores, elements):
    """The time of a check follows these three amounts."""
    shapes = [case.shape for case in covering(EVERYTHING, 6, quick)]
    assert len(shapes) <= calls and sum(s.scores for s in shapes) <= scores
    assert sum(s.b * (s.hq * s.nq + s.hkv * s.nk) * (s.d + s.dv) for s in shapes) <= elements


def test_wide_groups_meet_causal_drafts_in_every_dtype_with_and_without_pages():
    limits = Limits(("bfloat16", FP8), options=frozenset(TAKEN), backward=False)
    cases = [case for case in covering(limits, 2) if 2 <= case.shape.nq <= 4 and "causal" in case.options]
    met = {(case.shape.hq // case.shape.hkv, case.dtype, "page_table" in case.options) for case in cases}
    assert met >= set(product((16, 32, 64, 128), limits.dtypes, (False, True)))


def test_extreme_scores_meet_each_option_and_last_tile_in_both_passes():
    cases, options = covering(Limits(), 2), ("causal", "window", "mask", "bias", "sinks", "kv_lens")
    low = [case for case in cases if case.variant.arguments.get("level", 0) < 0 and "softcap" not in case.options]
    met = {(case.backward, name, case.shape.nk % 128) for case in low for name in case.options}
    assert met >= set(product((False, True), options, (0, 64)))
    huge = [case for case in cases if "spikes" in case.variant.arguments.get("twist", ()) and "softcap" in case.options]
    assert {case.dtype for case in huge if "page_table" in case.options} == set(Limits().dtypes)
    assert any(case.backward for case in huge)


def test_the_shapes_change_with_the_seed():
    first, second = ({case.shape for case in covering(EVERYTHING, seed, quick=True)} for seed in (1, 2))
    assert len(first & second) < len(first) / 20


SMALL = {"options": TAKEN, "packed": True, "backward": True, "head_dims": [8, 24], "max_length": 300}


@pytest.mark.parametrize(
    "keys",
    [
        {"always": ["causal"], "causal_align": "top-left", "equal_heads": True},
        {"max_queries": 1, "heads": 6, "contiguous": True},
        {"batch": 3, "heads": 4, "kv_heads": 2, "queries": 40, "keys": 96},
        {"always": ["causal", "page_table", "packed"], "page_size": 16, "max_queries": 8},
        {"equal_lengths": True, "length_multiple": 16, "equal_dims": True},
        {"always": TAKEN, "length_multiple": 8},
        {"max_length": 1},
    ],
    ids=str,
)
def test_every_case_is_legal_and_inside_the_declarations_and_follows_from_its_id(keys):
    declared = Declaration.of(SMALL | keys)
    cases = covering(declared.limits, 3, quick=True)
    assert len(cases) >= 10
    for case in cases:
        call = case.build(3)
        Problem(call)  # raises if the call is not legal
        assert declared.refusal(call) is None, case.id
        assert case.options <= set(call.options) <= case.options | {"q_offset"} and case.packed == call.packed, case.id
        assert from_id(case.id, declared.limits).build(3).k.tobytes() == call.k.tobytes(), case.id


@pytest.mark.parametrize(
    "keys",
    [
        {"always": ["causal"], "causal_align": "top-left"},
        {"batch": 3, "heads": 4, "kv_heads": 2, "queries": 40, "keys": 96},
        {"always": ["causal", "page_table", "packed"], "page_size": 16, "max_queries": 8},
        {"equal_lengths": True, "length_multiple": 16, "equal_dims": True},
    ],
    ids=str,
)
def test_a_twisted_case_is_legal_too(keys):
    declared = Declaration.of(SMALL | keys | {"dtypes": ["float16"]})
    cases = [case for case in covering(declared.limits, 3) if "twist" in case.variant.arguments]
    assert len(cases) >= 100
    for case in cases:
        call = case.build(3)
        Problem(call)
        assert declared.refusal(call) is None, case.id
        assert from_id(case.id, declared.limits).tier == case.tier, case.id


@pytest.mark.parametrize(
    "case_id",
    [
        "corner-combination/float32/b1-h2-q1-k70-d64/twist=far-below+kv=float16",
        "corner-combination/float16/b2-h1-q3-k15-d512/causal+qv+twist=far-below",
        "combination/float16/b1-h2-q16-k75-d32/scale+twist=scale-tiny,peaked",
    ],
)
def test_no_twist_overflows_float16_and_so_voids_the_budget(case_id):
    call = from_id(case_id, WHOLE).build(5)
    assert np.isfinite(call.q).all() and np.isfinite(call.k).all()
    assert np.isfinite(expect(call)["out"].budget).all()


def test_every_twist_changes_the_call_and_needs_what_it_changes():
    first = {}
    for case in sorted(covering(WHOLE, 0), key=lambda case: (case.shape.nk < 100, case.shape.b < 3, case.shape.scores)):
        for name in case.variant.arguments.get("twist", ()):
            first.setdefault(name, []).append(case)
    assert first.keys() == TWISTS.keys()

    def changes(name, case):
        others = tuple(each for each in case.variant.arguments["twist"] if each != name)
        plain = replace(case, variant=replace(case.variant, arguments={**case.variant.arguments, "twist": others}))
        vars(plain)["id"] = case.id  # so that it gets the same random numbers
        return pickle.dumps(plain.build(0)) != pickle.dumps(case.build(0))

    assert [name for name, cases in first.items() if not any(changes(name, case) for case in cases)] == []
    start = "combination/float32/b2-h1-q3-k70-d16/"
    assert from_id(start + "kv_lens+twist=keyless-first", Limits())
    for label in ("twist=keyless-first", "kv_lens+twist=whole,roomy", "twist=huge", "twist=none"):
        assert from_id(start + label, Limits()) is None


def test_an_id_is_found_under_another_seed_but_not_outside_the_limits():
    wanted = "combination/float32/b2-h4on2-q3-k70-d16/causal+view=bnhd"
    report = tilewise.check(lambda q, k, v, causal: tilewise.attention(q, k, v, causal=causal), cases=[wanted])
    assert report.conforms and [case.id for case in report.cases] == [wanted]
    assert from_id(wanted, Limits(contiguous=True)) is from_id(wanted, Limits(max_queries=2)) is None
    for old, new in (("causal", "causal=2"), ("causal", "mask+packed"), ("on2", "on0"), ("k70", "k7000000000")):
        assert from_id(wanted.replace(old, new), Limits()) is None


def lose_a_value(call, rng):
    v = call.v.copy()
    b = rng.integers(len(v))
    v[b, rng.integers(v.shape[1]), rng.integers(max(slicing.key_counts(call)[b], 1))] = 0
    return replace(call, v=v)


def misplace_some_keys(call, rng):
    k = call.k.copy()
    b = rng.integers(len(k))
    start = rng.integers(max(slicing.key_counts(call)[b] - 16, 1))
    k[b, -1, start : start + 8] = k[b, -1, start + 7 : start + 15].mean(0)
    return replace(call, k=k)


def lose_a_sink(call, rng):
    return slicing.without(call, "sinks")


def test_damage_in_one_place_shows_even_in_bfloat16_and_without_lse():
    """Only one row of the damaged answer is kept: the one that the damage moved furthest, or for a sink any row."""
    rng, shown = np.random.default_rng(0), {lose_a_value: [], misplace_some_keys: [], lose_a_sink: []}
    cases = [case for case in covering(EVERYTHING, 7, quick=True) if case.shape.nk > 16]
    cases = [case for index, case in enumerate(cases) if index % 2 or "sinks" in case.options]
    with open_target("cpu") as target:
        for case in cases:
            call = slicing.unpaged(slicing.unpacked(case.build(7)))
            screen, right = Screen(call, "fused"), target.run(call)["out"]
            assert judge_results(call, {"out": right}, screen.expected({"out": right})).passed, case.id
            for damage, outcomes in shown.items():
                wrong = target.run(damage(call, rng))["out"]
                moved = np.nan_to_num(abs(wrong.astype(float) - right.astype(float))).max(-1)
                if moved.any():
                    row = np.argmax(rng.random(moved.shape) * (moved > 0) if damage is lose_a_sink else moved)
                    results = {"out": np.where((np.arange(moved.size) == row).reshape(*moved.shape, 1), wrong, right)}
                    outcomes.append(not judge_results(call, results, screen.expected(results)).passed)
    assert all(len(outcomes) > 10 and np.mean(outcomes) >= 0.9 for outcomes in shown.values())


@pytest.mark.parametrize("packed", [False, True])
def test_a_screen_finds_the_wrong_row_among_listed_keys(packed):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in ((2, 6, 3, 8), (2, 2, 40, 8), (2, 2, 40, 8)))
    call = Call(q, k, v, {"key_indices": rng.integers(0, 40, (2, 2, 3, 5), np.int32)})
    call = slicing.packed(call, np.array([3, 2]), np.array([40, 40])) if packed else call
    screen = Screen(call, "fused")
    results = {"out": screen.out.astype(np.float32)}
    assert judge_results(call, results, screen.expected(results)).passed
    results["out"][(4, 5) if packed else (1, 5, 1)] += 0.01
    assert not judge_results(call, results, screen.expected(results)).passed
