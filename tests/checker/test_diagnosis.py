"""The first finding names the right kind, or none, for the zoo and for kernels that are not in it."""

import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zoo
from checker.kernels import right
from checker.reported import REPORTED, UNKNOWN
from checker.strangers import STRANGERS, dense, split, tiled
from zoo import naming
from zoo.stored import only_packed, only_paged

import tilewise
from tilewise.conformance.checker.run import run_check
from tilewise.conformance.checker.settings import Settings
from tilewise.conformance.diagnosis import explain, inquiry
from tilewise.conformance.diagnosis.examination import Examination
from tilewise.conformance.diagnosis.rules import RULES
from tilewise.conformance.diagnosis.triggers import Trigger
from tilewise.conformance.targets import Declaration, FunctionTarget
from tilewise.reference.cases import catalogue
from tilewise.reference.contract.call import Call

QUICK = {"quick": True, "dtypes": ["float32"], "seed": 1}
ONE_OF_EACH_KIND = {kind: name for name, (_, kind, keys) in reversed(STRANGERS.items()) if not keys}


@pytest.fixture(autouse=True)
def no_triggers(monkeypatch):
    """They take most of the experiments, and test_triggers.py has them."""
    monkeypatch.setattr(Examination, "trigger", Trigger(known=False))


def check(kernel, cases=(), quick=True, dtype="bfloat16", **keys):
    target = FunctionTarget(kernel, dtypes=[dtype], **keys)
    return run_check(target, Settings(tuple(cases), quick), workbook=naming.workbook())


@pytest.mark.parametrize("kind", sorted(ONE_OF_EACH_KIND))
def test_one_stranger_of_each_kind(kind):
    found = naming.findings(ONE_OF_EACH_KIND[kind])
    assert found[0].kind == kind and found[0].evidence and len(found) <= 3


@pytest.mark.parametrize("kernel", [dense, tiled, split])
def test_a_stranger_without_its_fault_conforms(kernel):
    report = check(kernel)
    assert report.conforms, str(report)


NEED_THEIR_OWN_RULE = """
    always_causal keys_for_values values_of_first_tile keys_of_first_tile queries_of_first_tile never_divided
    acc_overwritten acc_kept_between_row_tiles parts_not_divided parts_weighed_by_maxima empty_part_has_lse_zero
    future_counts_in_total hides_by_multiplying scores_clamped log2e_to_three_digits
    packed_group_takes_wrong_rows mask_replaces_causal few_queries_skip_causal
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NEED_THEIR_OWN_RULE)
def test_a_quick_run_names_the_kind_without_lse(name):
    fault = getattr(zoo, name)
    report = check(lambda *qkv, **options: fault(*qkv, **options)[0], options=["causal", "mask"])
    assert report.findings[0].kind == fault.kind


def test_a_position_that_wraps_is_not_taken_for_an_alignment():
    report = tilewise.check(zoo.key_position_in_int16, dtypes=["float32"], seed=7, cases=["far-index/*/causal"])
    assert report.findings[0].kind == "index-overflow"


@pytest.mark.slow
def test_every_fault_is_caught_and_named_but_for_the_known_misses():
    assert naming.regressions({name: naming.first_kind(name) for name in naming.ENTRIES}) == []


def test_one_lost_rule_fails_that_test(monkeypatch):
    monkeypatch.setattr(inquiry, "RULES", [rule for rule in RULES if rule.models.__name__ != "nan_is_dropped"])
    named = {name: kind for name, (_, kind, _) in naming.ENTRIES.items()} | naming.KNOWN_MISSES
    assert naming.regressions(named) == []
    named["nan_row_is_zero"] = naming.first_kind("nan_row_is_zero")
    assert naming.regressions(named) == ["nan_row_is_zero is nan-swallowed, but got unexplained"]
    rows = {kind: cells for _, kind, *cells in map(str.split, naming.confusion_matrix(named).splitlines()[2:])}
    assert rows["nan-swallowed"][list(rows).index("unexplained")] == "1"


ANY_STORAGE = """
    top_left sees_next_key left_exclusive drops_key_tail padding_leaks no_scale lse_in_base_2 acc_not_rescaled
    parts_averaged heads_interleaved cap_is_a_clamp sink_scaled values_of_first_tile row_tail_unwritten
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ANY_STORAGE)
@pytest.mark.parametrize(
    ("wrap", "cases"), [(only_paged, ["pair/*page_table*", "pages/*h4on2*"]), (only_packed, ["*/*/*/*packed"])]
)
def test_a_kernel_that_takes_only_pages_or_only_packed_sequences_gets_the_same_cause(wrap, cases, name):
    fault = getattr(zoo, name)
    assert check(wrap(fault), cases, quick=False, dtype="float32").findings[0].kind == fault.kind


@pytest.mark.parametrize("name", ["drops_key_tail", "sees_next_key", "parts_averaged", "acc_not_rescaled"])
def test_an_option_that_the_kernel_always_needs_is_not_blamed_for_another_fault(name):
    fault = getattr(zoo, name)
    report = check(fault, ["plain", "last-key", "ramp", "causal-edge"], dtype="float32", always=["causal"])
    assert report.findings[0].kind == fault.kind


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_fault_gets_its_own_cause(name):
    kernel, cases, kind = REPORTED[name]
    assert [finding.kind for finding in check(kernel, cases, quick=False).findings] == [kind]


@pytest.mark.parametrize(
    "name, case, kind",
    [
        ("one_thread_group_adds_values", "combination/bfloat16/b1-h1-q8-k160-d128/kv=int8", "rescale"),
        ("prompt_head_size_rounded_down", "combination/bfloat16/b1-h1-q8-k70-d24", "head-size"),
        ("sink_overflows_for_a_draft", "window-edge/*page_table*", "running-max"),
        (
            "far_window_starts_from_rubbish",
            "combination/bfloat16/b1-h1-q4-k8448-d16/kv_lens+window+page_table+page_size=128+packed",
            "rescale",
        ),
        pytest.param(
            "drafts_share_split_statistics",
            "combination/float32/b3-h7on1-q7-k323-d320/scale+kv_lens+causal+window+mask+block_size+block_mask"
            "+alibi_slopes+bias+sinks+page_table+q_scale+k_scale+v_scale+qv+key_indices+dropout+dropout_seed"
            "+page_size=48+garbage+kv=int8+view=latent",
            "unexplained",
            marks=pytest.mark.slow,
        ),
        (
            "first_scale_serves_all_heads",
            "combination/float32/b5-h1-q4-k69-d32/kv_lens+q_offset+causal+block_size+block_mask+page_table+q_scale"
            "+v_scale+key_ranges+key_indices+page_size=4+gaps+kv=float8_e4m3fn+view=unaligned",
            "quant-scale",
        ),
    ],
)
def test_a_fault_is_not_taken_for_one_that_looks_like_it(name, case, kind):
    kernel, dtype = zoo.BY_NAME[name], "float32" if "float32" in case else "bfloat16"
    keys = {key: x for key, x in kernel.declared.items() if key != "dtypes"}
    assert [finding.kind for finding in check(kernel, [case], False, dtype, **keys).findings] == [kind]


def test_one_value_that_never_reaches_acc_is_named():
    def kernel(q, k, v):
        return right(q, k, np.where(np.arange(v.shape[2])[:, None] < 512, v, 0))[0]

    (finding,) = check(kernel, ["combination/float32/b1-h1-q1-k513-d64"], False, "float32").findings
    assert finding.message == "Some keys count in total, but their values never reach acc."


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_fault_that_no_model_reproduces_is_unexplained(name, dtype):
    report = check(UNKNOWN[name], ["plain", "last-key", "ramp", "level-scores", "causal-edge"], dtype=dtype)
    assert [finding.message for finding in report.findings] == [
        "No model of a known fault reproduces the wrong answer."
    ]


def test_no_cause_is_named_on_evidence_alone(monkeypatch):
    def right_answer(rule):
        return replace(rule, models=lambda w: (replace(model, call=None, results={}) for model in rule.models(w)))

    assert check(zoo.acc_not_rescaled, ["ramp"]).findings[0].kind == "rescale"
    monkeypatch.setattr(inquiry, "RULES", list(map(right_answer, RULES)))
    assert check(zoo.acc_not_rescaled, ["ramp"]).findings[0].kind == "unexplained"


def test_the_order_of_the_table_does_not_matter(monkeypatch):
    def messages():
        faults = (zoo.drops_key_tail, zoo.parts_averaged, zoo.empty_row_is_nan, zoo.scale_ignored, zoo.causal_ignored)
        cases = ["plain", "causal-align", "given-scale"]
        return [[finding.message for finding in check(fault, cases).findings] for fault in faults]

    before = messages()
    monkeypatch.setattr(inquiry, "RULES", random.Random(0).sample(RULES, len(RULES)))
    assert messages() == before and all(before)


def two_faults(q, k, v, causal=False):
    return dense((q * 1.5).astype(q.dtype), k, v, causal, fault="top-left")


@pytest.mark.parametrize(
    "kernel", [zoo.acc_not_rescaled, zoo.hides_with_minus_1e4, zoo.table_ignored, zoo.raises_on_one_query, two_faults]
)
def test_a_finding_is_that_of_its_first_case_run_alone_and_pictures_it(kernel):
    findings = check(kernel).findings
    for finding in findings:
        again = check(kernel, finding.cases[:1], quick=False).findings[0]
        assert (again.kind, again.message, again.cases) == (finding.kind, finding.message, finding.cases[:1])
        assert len(finding.pictures) == (0 if finding.kind == "crash" else 2)
        for picture, other in zip(finding.pictures, again.pictures, strict=True):
            assert picture.case == finding.cases[0] and np.array_equal(picture.got, other.got, equal_nan=True)
    assert findings


LIMITS = {
    "--length-multiple 2.": lambda q, k, v: k.shape[2] % 2 == 0,
    "--length-multiple 32.": lambda q, k, v: q.shape[2] % 32 == 0,
    "--length-multiple 96.": lambda q, k, v: k.shape[2] % 96 == 0,
    "--length-multiple 512.": lambda q, k, v: k.shape[2] % 512 == 0,
    "--head-dim.": lambda q, k, v: q.shape[3] <= 64,
    "--equal-lengths.": lambda q, k, v: q.shape[2] == k.shape[2],
    "--max-length, of which 512 is safe.": lambda q, k, v: k.shape[2] <= 512,
    "`unsupported`.": lambda q, k, v: q.shape[2] != 1,
}


@pytest.mark.parametrize("hint", LIMITS)
def test_a_hint_about_a_limit_names_the_size_that_matters(hint):
    def kernel(q, k, v):
        assert LIMITS[hint](q, k, v)
        return right(q, k, v)

    (finding,) = check(kernel, ["plain", "last-key", "head-size", "ramp"]).findings
    assert finding.kind == "crash" and finding.hint.endswith(hint) and finding.hint.count("--") == 1


def test_gradients_of_packed_sequences_with_spare_keys_are_examined():
    fault = zoo.dq_not_scaled
    (finding,) = check(fault, ["gradient-packed/*kv_lens*"], quick=False, backward=fault.backward).findings
    assert "the factor scale is missing" in finding.message


def test_zero_times_garbage_is_not_taken_for_an_ignored_length():
    (finding,) = check(zoo.zero_times_garbage, ["cache-garbage"]).findings
    assert finding.message == "What lies past kv_lens reaches the result."


def test_a_slightly_wrong_scale_is_named_with_one_query():
    assert check(zoo.scale_one_percent_off, max_queries=1, options=[]).findings[0].kind == "scale"


def test_one_complaint_past_two_limits_is_one_finding():
    (finding,) = check(zoo.raises_without_keys, ["empty-tensor"]).findings
    assert "Nk = 0" in finding.evidence[0] and "a batch of 0" in finding.evidence[1]


def test_a_fault_of_the_scores_does_not_hide_one_of_the_mask():
    report = tilewise.check(two_faults, **QUICK, cases=["plain", "causal-*"])
    assert [finding.kind for finding in report.findings] == ["scale", "causal-alignment"]


def attend(q, k, v, **options):
    return tilewise.attention(q, k, v, **options, backend="reference")


ONLY_SOMETIMES = {
    "odd-scale": (lambda q, k, v, scale=None: attend(q, k, v, scale=scale or None), "It ignores scale=0."),
    "window-edge": (
        lambda q, k, v, window=(None, None): attend(q, k, v, window=(window[0], window[1] or None)),
        "A right bound of 0 is ignored.",
    ),
    "mask-shape": (
        lambda q, k, v, mask=None: attend(q, k, v, mask=None if np.ndim(mask) == 2 else mask),
        "It ignores mask of shape [35, 70].",
    ),
    "causal-align": (
        lambda q, k, v, causal=False: attend(q, k, v, causal=causal and q.shape[2] > 2),
        "With Nq = 2 and Nk = 257, it ignores causal: queries see the future.",
    ),
    "offset": (
        lambda q, k, v, causal=False, q_offset=None: attend(
            q, k, v, causal=causal, q_offset=q_offset if np.any(q_offset) else None
        ),
        "Given q_offset=0, it aligns bottom-right: the last query stands at the last key.",
    ),
}


@pytest.mark.parametrize("family", ONLY_SOMETIMES)
def test_a_finding_claims_only_the_value_or_shape_that_was_tried(family):
    kernel, message = ONLY_SOMETIMES[family]
    (finding,) = tilewise.check(kernel, dtypes=["float32"], seed=1, cases=[family]).findings
    assert finding.message == message and "--causal-align" not in finding.hint


def test_two_causes_of_one_kind_are_both_stated():
    def kernel(q, k, v, window=None, block_mask=None):
        return attend(q, k, v)

    (finding,) = tilewise.check(kernel, **QUICK, cases=["window-edge", "block-sparse"]).findings
    assert "It ignores window=" in finding.message and "It ignores block_mask" in finding.evidence[-1]


def one_element(out):
    out[..., 5:6, 3:4] += np.float32(0.01)
    return out


@pytest.mark.parametrize("spoil", [one_element, lambda out: out + np.float32(1e-3), lambda out: out * np.float32(1.02)])
def test_a_small_error_that_is_not_rounding_is_left_unexplained(spoil):
    report = tilewise.check(lambda q, k, v: spoil(right(q, k, v)[0]), **QUICK, cases=["plain"])
    (finding,) = report.findings
    assert finding.kind == "unexplained" and "elements fail" in finding.evidence[0]
    assert finding.pictures[0].used.max() > 1


def test_the_recovered_weights_are_those_that_the_kernel_used():
    report = tilewise.check(STRANGERS["dense: two ahead"][0], **QUICK, cases=["causal-edge"])
    weights = report.findings[0].pictures[1]
    ahead = weights.columns.edges[:-1] - weights.rows.edges[:-1, None]
    assert weights.expected[ahead > 0].sum() == 0
    assert weights.got[ahead == 2].sum() > 0 and weights.got[ahead > 2].sum() == 0


def test_results_alone_are_explained_by_a_hypothesis():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 40, 16), np.float32)
    call = Call(q[:, :, :9], k, v, {"causal": True})
    assert explain(Declaration(), call, {"out": dense(call.q, k, v, True)}) is None
    finding = explain(Declaration(), call, {"out": dense(call.q, k, v, True, fault="top-left")})
    assert finding.kind == "causal-alignment"


EXPERIMENTS = """
import numpy as np, tilewise
from tilewise import reference
from tilewise.conformance.diagnosis import explain
from tilewise.conformance.targets import Declaration, FunctionTarget
from tilewise.reference.contract.call import Call

def forward(q, k, v, **options):
    print(*options)
    return tilewise.attention(q, k, v, **options, backend="reference")

def backward(dout, q, k, v, out, lse, **options):
    return [2 * x.astype(q.dtype) for x in reference.attention_backward(dout, q, k, v, **options)[:3]]

x, each = np.random.default_rng(0).standard_normal((1, 2, 8, 8), np.float32), np.float32([0.5, 0.25])
options = {"causal": True, "softcap": 5.0, "bias": x, "alibi_slopes": each, "sinks": each}
wrong = FunctionTarget(lambda q, k, v, **o: forward(-q, k, v, **o), options=list(options))
print(explain(wrong, Call(x, x, x, options), wrong.run(Call(x, x, x, options))))
del options["bias"], options["sinks"]
target, call = FunctionTarget(forward, options=list(options), backward=backward), Call(x, x, x, options, dout=x)
print(explain(target, call, target.run(call)), Declaration.of({"dtypes": {"float32", "float16", "bfloat16"}}))
"""


def test_the_order_of_experiments_does_not_follow_the_hash_seed():
    printed = {
        subprocess.check_output([sys.executable, "-c", EXPERIMENTS], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "0123"
    }
    assert len(printed) == 1 and b"kind='gradient'" in printed.pop()


def test_the_docs_list_every_kind():
    page = (Path(__file__).parents[2] / "docs" / "diagnosis.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| `([a-z0-9-]+)` \|", page.partition("## Kinds")[2], re.MULTILINE))
    caught = {kind for case in catalogue() for kind in case.catches} | {"cache-append", "rotary"}  # of a cache step
    assert listed == {rule.kind for rule in RULES} | caught | {fault.kind for fault in zoo.FAULTY} | {"unexplained"}
