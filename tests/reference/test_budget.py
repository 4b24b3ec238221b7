"""The budget accepts what correct kernels do, rejects what they do not, and stays what the docs say."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.inputs import normal, option_sets, qkv

from tilewise import reference
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.steps import expect_merge, expect_steps
from tilewise.reference.budget.verdict import Expected, judge
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import DTYPES, round_to

W = 2.0**-24


def test_the_budget_of_two_equal_keys_by_hand():
    q, k = np.zeros((1, 1, 1, 4), np.float16), np.zeros((1, 1, 2, 4), np.float16)
    expected = expect(Call(q, k, np.float16([1, 3]).reshape(1, 1, 2, 1)))
    u, out, magnitude = 2.0**-11, 2, 4
    scores = 0.5 * 16 * W * (3 + out)  # the second key carries both keys' 8 w
    weights = (u + 10 * W) * magnitude + W * (4 + 2 * out)
    error = scores + weights + 4 * W * np.log(2) * out
    assert_allclose(expected["out"].budget, error + u * (out + error) + W, rtol=1e-5)
    assert_allclose(expected["lse"].budget, 8 * W + u + 10 * W + 2 * W + 4 * W * np.log(2), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", option_sets().values(), ids=option_sets())
def test_rounded_golden_answers_pass_and_ten_percent_more_fails(dtype, options):
    call = Call(*qkv(dtype=dtype), options, dout=normal(1, 2, 4, 9, 5, dtype=dtype), dlse=normal(2, 2, 4, 9))
    expected = expect(call)
    golden = dict(zip(("out", "lse"), reference.attention(call.q, call.k, call.v, **options), strict=True))
    golden |= reference.attention_backward(call.dout, call.q, call.k, call.v, dlse=call.dlse, **options)._asdict()
    assert set(expected) == {name for name, x in golden.items() if x is not None}
    for name, result in expected.items():
        assert_allclose(result.want, golden[name], atol=1e-13)
        assert judge(round_to(result.want, "float32" if name == "lse" else dtype), result).passes(), name
        assert not judge(result.want * (1.5 if name == "dsinks" else 1.1), result).passes(), name


def test_only_the_statistical_test_catches_truncation():
    expected = expect(Call(*qkv(nq=256, nk=4, dv=32, dtype="bfloat16"), {"scale": 3.0}))["out"]
    truncated = (expected.want.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert judge(round_to(expected.want, "bfloat16"), expected).passes(statistical=True)
    assert judge(truncated, expected).passes()
    assert not judge(truncated, expected).passes(statistical=True)


def test_huge_scores_keep_a_row_inside_the_values_that_it_sees():
    q = k = np.full((1, 1, 3, 64), 4096, DTYPES["bfloat16"])
    v = round_to(np.reshape([1, 1, 1000], (1, 1, 3, 1)), "bfloat16")
    budget = expect(Call(q, k, v, {"causal": True}))["out"].budget.ravel()
    assert budget[1] < 0.03 and budget[2] > 600


def test_wider_profiles_are_wider():
    budgets = [expect(Call(*qkv()), precision)["out"].budget for precision in ("fused", "coarse", "tf32")]
    assert (budgets[0] < budgets[1]).all() and (100 * budgets[1] < budgets[2]).all()
    with pytest.raises(ValueError, match="precision is 'loose'"):
        expect(Call(*qkv()), "loose")


def test_a_nan_key_binds_the_rows_that_see_it_and_frees_the_rest_of_its_head():
    q, k, v = qkv(b=1, hq=2, hkv=2, nq=4, nk=4)
    k[0, 0, 2, 0] = np.nan
    expected = expect(Call(q, k, v, {"causal": True}, dout=normal(0, 1, 2, 4, 5)))
    assert_array_equal(np.isinf(expected["lse"].budget[0]), [[1, 1, 0, 0], [0, 0, 0, 0]])
    assert not judge(np.nan_to_num(expected["out"].want), expected["out"]).passes()
    for name in ("dq", "dk", "dv"):
        assert np.isinf(expected[name].budget[0, 0]).all() and np.isfinite(expected[name].budget[0, 1]).all()


def test_garbage_past_kv_lens_changes_nothing():
    q, k, v = qkv()
    bias = normal(0, 13)
    clean = expect(Call(q, k, v, {"kv_lens": [6, 6], "bias": bias}))
    k[:, :, 6:] = v[:, :, 6:] = bias[6:] = np.nan
    assert_array_equal(expect(Call(q, k, v, {"kv_lens": [6, 6], "bias": bias}))["out"], clean["out"])


def test_subnormal_inputs_may_be_read_as_zero():
    q, k, v = qkv(nk=2, dv=1, dtype="bfloat16")
    v[:, :, 0], v[:, :, 1] = 2.0**-127, -(2.0**-125)
    flushed = np.where(np.abs(v) < 2.0**-126, np.zeros_like(v), v)
    assert judge(reference.attention(q, k, flushed)[0], expect(Call(q, k, v))["out"]).passes()


@pytest.mark.parametrize(
    ("sizes", "wrong"),
    [
        ({"q": 2.0**-124, "k": 2.0**100, "v": 2.0**20}, "dk"),
        ({"k": 2.0**-124, "q": 2.0**100, "v": 2.0**20}, "dq"),
        ({"v": 2.0**-124, "dout": 2.0**100}, "dq"),
        ({"dout": 2.0**-124, "v": 2.0**80}, "dq"),
    ],
)
def test_the_backward_pass_may_read_subnormal_inputs_as_zero_but_no_others(sizes, wrong):
    inputs = dict(zip("qkv", qkv(), strict=True), dout=normal(3, 2, 4, 9, 5))
    inputs |= {name: inputs[name] * np.float32(size) for name, size in sizes.items()}
    expected = expect(Call(**inputs))

    def failures(least):
        gradients = reference.attention_backward(**{name: x * (abs(x) >= least) for name, x in inputs.items()})
        return {name for name in ("dq", "dk", "dv") if not judge(getattr(gradients, name), expected[name]).passes()}

    assert not failures(2.0**-126)
    assert wrong in failures(2.0**-124)


@pytest.mark.parametrize(("bits", "passes"), [(-127, True), (-126, False)])
def test_a_subnormal_scale_may_be_read_as_zero(bits, passes):
    q, k, v = qkv()
    call = Call(q * np.float32(2.0**106), k * np.float32(2**20), v, {"k_scale": 2.0**bits})
    assert judge(reference.attention(q, 0 * k, v)[0], expect(call)["out"]).passes() == passes


def test_only_the_gradients_that_overflow_their_dtype_go_unjudged():
    q, k, v = qkv(nq=40, dtype="float16")
    call = Call(q, k, v * np.float16(30), dout=normal(3, 2, 4, 40, 5, dtype="float16") * np.float16(8000))
    expected = expect(call)
    for name in ("dq", "dk"):
        with np.errstate(over="ignore"):
            rounded = expected[name].want.astype(np.float16)
        assert np.isinf(rounded).any()
        assert judge(rounded, expected[name]).passes()
    assert np.isfinite(expected["dq"].budget[abs(expected["dq"].want) < 60_000]).all()


@pytest.mark.parametrize(
    ("got", "passes"),
    [
        ([1.05, -np.inf, np.nan, np.nan], True),
        ([1.2, -np.inf, np.nan, 0], False),
        ([np.nan, -np.inf, np.nan, 0], False),
        ([1, -1e38, np.nan, 0], False),
        ([1, -np.inf, 0, 0], False),
    ],
)
def test_judge(got, passes):
    budget = np.array([0.1, 0.1, 0.1, np.inf])
    assert judge(np.array(got), Expected(np.array([1, -np.inf, np.nan, 5]), budget, budget)).passes() == passes


def test_merge_and_step_budgets_reject_a_base_2_lse():
    parts = normal(0, 6, 3), normal(1, 6), normal(2, 6, 3), normal(3, 6)
    for expected in (expect_merge(*parts), expect_steps(normal(4, 6), parts[0])):
        assert all(judge(x.want.astype(np.float32), x).passes() for x in expected.values())
        assert not judge(expected["lse"].want / np.log(2), expected["lse"]).passes()


@pytest.mark.parametrize(("bits", "passes"), [(64, False), (100, False), (127, True)])
def test_products_may_be_lost_only_where_float32_underflows(bits, passes):
    q, k, v = qkv()
    small = np.float32(2 ** (-bits / 2 - 1))
    expected = expect(Call(q * small, k * small, v, {"scale": 2.0**bits}))
    flat, _ = reference.attention(q, k, v, scale=0)
    assert judge(flat.astype(np.float32), expected["out"]).passes() == passes


@pytest.mark.slow
@pytest.mark.parametrize(("nq", "nk"), [(128, 131072), (8192, 8192)])
def test_long_rows_stay_under_2_gb(nq, nk):
    tracemalloc.start()  # a child's ru_maxrss would start from the peak of pytest itself
    try:
        expect(Call(*(np.random.default_rng(n).standard_normal((1, 1, n, 128), np.float32) for n in (nq, nk, nk))))
        assert tracemalloc.get_traced_memory()[1] < 1.9e9
    finally:
        tracemalloc.stop()
