"""The budget of scales, FP8, `out_dtype`, `qv`, indices and dropout accepts right kernels, and keeps its power."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.designs import RIGHT, Design, quantised
from support.inputs import extended_sets, is_forward_only, normal, qkv
from support.ties import TIES, tied_call

from tilewise import reference
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import judge
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import ALL_DTYPES, DTYPES, FP8, round_to
from tilewise.reference.contract.slicing import part, with_options


def drawn(seed):
    """One of the tied inputs, with a random choice of formats and options."""
    rng, name = np.random.default_rng(seed), list(TIES)[seed % len(TIES)]

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    backward = rng.random() < 0.3 and name != "saturated cap"
    dtype = one_of(*DTYPES, *[FP8] * 2 * (not backward))
    nq, nk = one_of((8, 600), (600, 24), (40, 40)) if backward else (8, one_of(8, 40, 200, 1100, 4100))
    nq, size = min(nq, nk) if "causal" in name else nq, one_of(1, 1, 1, 1e-3, 100)
    call = tied_call(name, "float32" if dtype == FP8 else dtype, nq, nk, one_of(32, 64), seed, backward)
    call = replace(call, v=(call.v.astype(np.float32) * size).astype(call.v.dtype))
    if dtype == FP8:
        call = quantised(call, FP8, one_of("tensor", "token"), names="qkv")
    elif rng.random() < 0.8:
        codes = one_of(dtype, *["bfloat16"] * (dtype == "float32")) if backward else one_of(FP8, "int8")
        call = quantised(call, codes, one_of("tensor", "token", "group"), power_of_two=rng.random() < 0.15)
        call = quantised(call, dtype, one_of("tensor", "token"), names="q") if rng.random() < 0.3 else call
    if rng.random() < 0.3:
        call = with_options(call, dropout=one_of(0.1, 0.5, 0.9), dropout_seed=seed)
    if rng.random() < 0.3:
        call = with_options(call, out_dtype=one_of(*DTYPES))
    if backward:
        return replace(call, dout=round_to(1.01 * call.dout.astype(np.float32), call.formats.out.dtype))
    if rng.random() < 0.2 and size <= 1:
        call = with_options(call, qv=call.q[..., ::-1])
    if rng.random() < 0.2 and "causal" not in name:
        call = with_options(call, key_indices=rng.integers(one_of(nk, 3), size=(1, 1, nq, one_of(5, 70, 600))))
    return call


def assert_accepted(call, designs=RIGHT):
    expected = expect(call)
    for design in designs:
        for name, got in (design(call) | ({} if call.dout is None else design.backward(call))).items():
            assert judge(got, expected[name]).passes(), (design, name)


@pytest.mark.parametrize("seeds", [range(830, 880), pytest.param(range(830), marks=pytest.mark.slow)], ids=str)
def test_right_designs_pass_on_tied_inputs(seeds):
    for seed in seeds:
        assert_accepted(drawn(seed))


def from_few_codes(seed):
    """Two codes and two scales, so that dequantising has only a few different errors, and they line up with q and v."""
    rng = np.random.default_rng(seed)
    dtype, nk, d = ("bfloat16", "float16", FP8)[seed % 3], rng.choice([2, 30, 700, 3000]), rng.choice([32, 128])
    side, channel = rng.integers(2, size=(1, 1, nk, 1)), np.arange(d) % 2

    def two(low, high, which):
        """The values are nearly equal, or nearly opposite, or unrelated."""
        first = rng.uniform(low, high)
        return np.array([first, rng.choice([1.03 * first, -1.03 * first, -first, rng.uniform(low, high)])])[which]

    def pattern():
        return np.broadcast_to(
            (side, channel, side ^ channel, rng.integers(2, size=(nk, d)))[rng.integers(4)], (1, 1, nk, d)
        )

    q = round_to(np.stack([two(0.3, 2, channel) for _ in range(8)])[None, None], ALL_DTYPES[dtype])
    k, v = (round_to(two(20, 120, pattern()), ALL_DTYPES[FP8 if dtype == FP8 else "int8"]) for _ in "kv")
    scales = {
        name: two(0.002, 0.02, side if rng.random() < 0.5 else [0]).astype(np.float32)
        for name in ("k_scale", "v_scale")
    }
    if rng.random() < 0.3:  # the bias undoes v_scale, so that the folded weights are tied
        scales["v_scale"] = np.exp(rng.uniform(-8, 0, (nk, 1))).astype(np.float32)
        scales["bias"] = -np.log(scales["v_scale"].T) + np.float32(rng.uniform(0, 0.1)) * side[0, 0].T.astype(
            np.float32
        )
    return Call(q, k, v, scales | {"out_dtype": "float32"})


@pytest.mark.parametrize("seeds", [range(30), [691], pytest.param(range(30, 1000), marks=pytest.mark.slow)], ids=str)
def test_right_designs_pass_where_the_roundings_of_dequantising_are_tied(seeds):
    for seed in seeds:
        assert_accepted(from_few_codes(seed))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e3])
def test_right_designs_pass_with_tiny_and_huge_scales(dtype, size):
    call = quantised(tied_call("sharp", dtype, 8, 600), "int8", "token")
    scales = {name: call.options[name] * np.float32(size) for name in ("k_scale", "v_scale")}
    assert_accepted(with_options(call, **scales, scale=0.2 / size, out_dtype="float32"))


@pytest.mark.parametrize("dtype", [*DTYPES, FP8])
def test_right_designs_pass_the_statistical_test(dtype):
    call = tied_call("sharp", "float32" if dtype == FP8 else dtype, 128, 200)
    call = quantised(call, FP8, "token", names="qkv" if dtype == FP8 else "kv")
    for options in ({}, {"out_dtype": "float32"}, {"out_dtype": "bfloat16", "dropout": 0.2, "dropout_seed": 1}):
        each = with_options(call, **options)
        expected = expect(each)["out"]
        assert all(judge(design(each)["out"], expected).passes(statistical=True) for design in RIGHT)


@pytest.mark.parametrize("nk", [1, 40, 700])
@pytest.mark.parametrize("d", [32, 128, 256])
def test_right_fp8_designs_pass_where_one_channel_dwarfs_the_others(d, nk):
    """The tensor core drops the small products. Half of the keys have none, and half have them of one sign."""
    rng = np.random.default_rng(d + nk)
    q, k = np.full((1, 1, 8, d), 1.875), np.full((1, 1, nk, d), 2.0) * (np.arange(nk) % 2 == 0)[:, None]
    q[..., 0], k[..., 0] = 256, 128
    q, k, v = (round_to(x, ALL_DTYPES[FP8]) for x in (q, k, rng.standard_normal((1, 1, nk, d))))
    assert_accepted(Call(q, k, v, {"scale": 2.0**-9}))


@pytest.mark.parametrize("lift", [8.9, 9.1, 9.6])
def test_right_fp8_designs_pass_where_one_weight_dwarfs_the_others(lift):
    call = quantised(tied_call("flat, one sign", "float32", 4, 256), FP8, "tensor", names="qkv")
    assert_accepted(with_options(call, bias=np.float32(lift) * (np.arange(256) == 0), out_dtype="float32"))


@pytest.mark.parametrize("name", ["one sign", "flat, one sign"])
def test_a_short_fp8_accumulator_is_rejected(name):
    call = quantised(tied_call(name, "float32", 4, 4096, d=128), FP8, "tensor", names="qkv")
    expected = expect(call)["out"]
    assert judge(Design()(call)["out"], expected).passes()
    assert not judge(round_to(expected.want * (1 - 0.076), "bfloat16"), expected).passes()


def test_fp8_weights_that_underflow_or_saturate_are_rejected():
    call = quantised(tied_call("flat, one sign", "float32", 4, 2048), FP8, "tensor", names="qkv")
    for design, key, lift in ((Design(gain=1), 0, 8), (Design(lazy=8), 2000, 7)):
        each = with_options(call, bias=np.float32(lift) * (np.arange(2048) == key))
        assert_accepted(each)
        assert not judge(design(each)["out"], expect(each)["out"]).passes()


@pytest.mark.parametrize(("dtype", "nk", "lost"), [("bfloat16", 32768, 128), ("float16", 32768, 16), (FP8, 4096, 128)])
def test_zeros_and_lost_keys_are_rejected_on_long_rows(dtype, nk, lost):
    call = tied_call("random", "float32" if dtype == FP8 else dtype, 1, nk, d=128)
    call = quantised(call, FP8, "token", names="qkv" if dtype == FP8 else "kv")
    expected = expect(call)["out"]
    assert judge(expected.want * 0, expected).used > 3
    assert not judge(
        reference.attention(call.q, call.k, call.v, **call.options, kv_lens=[nk - lost])[0], expected
    ).passes()


def test_gradients_of_scaled_16_bit_tensors_keep_their_power():
    call = quantised(tied_call("sharp", "bfloat16", 64, 300, d=128, backward=True), "bfloat16", "token", names="qkv")
    for name, expected in expect(call).items():
        assert name == "lse" or not judge(expected.want / 4, expected).passes(), name


def test_the_budget_of_one_scaled_key_by_hand():
    q, k = np.zeros((1, 1, 1, 4), np.float16), np.zeros((1, 1, 1, 4), np.int8)
    v, u = np.full((1, 1, 1, 1), 64, np.int8), 2.0**-11
    budgets = [
        expect(Call(q, k, v, {"v_scale": s, "out_dtype": "float32"}))["out"].budget / (64 * s) for s in (0.5, 0.3)
    ]
    assert_allclose(budgets[0], 2 * u, rtol=0.01)  # the weight's rounding, in the numerator and in the denominator
    assert_allclose(budgets[1], 4 * u, rtol=0.01)  # and those of the scale and of the product


@pytest.mark.parametrize(
    ("dtype", "codes"), [("float32", "bfloat16"), ("float16", "float16"), ("bfloat16", "int8"), (FP8, FP8)]
)
@pytest.mark.parametrize("name", extended_sets())
def test_rounded_golden_answers_pass_and_half_of_them_fails(name, dtype, codes):
    options, (q, k, v) = extended_sets(dtype)[name], qkv()
    call = Call(round_to(q, ALL_DTYPES[dtype]), *(round_to(x, ALL_DTYPES[codes]) for x in (k, v)), options)
    golden = dict(zip(("out", "lse"), reference.attention(call.q, call.k, call.v, **options), strict=True))
    if not is_forward_only(options) and call.k.itemsize > 1:
        call = replace(call, dout=normal(1, 2, 4, 9, 5, dtype=dtype))
        golden |= reference.attention_backward(call.dout, call.q, call.k, call.v, **options)._asdict()
    for result, expected in expect(call).items():
        stored = {"out": call.formats.out.name, "dq": dtype, "dk": codes, "dv": codes}.get(result, "float32")
        assert_allclose(expected.want, golden[result], atol=1e-13)
        assert judge(round_to(expected.want, stored), expected).passes(), result
        assert not judge(expected.want / 2, expected).passes(), result


@pytest.mark.parametrize("seed", range(12))
def test_torch_gives_the_same_budget(seed):
    pytest.importorskip("torch")
    call = drawn(seed)
    for ours, theirs in zip(expect(call).values(), expect(call, device="cpu").values(), strict=True):
        assert_allclose(theirs.want, ours.want, rtol=1e-9, atol=1e-9 * np.abs(ours.want).max())
        assert_allclose(theirs.budget, ours.budget, rtol=0.02)


def test_a_repeated_index_has_the_budget_of_repeated_keys():
    q, k, v = qkv(b=1, hq=1, hkv=1, nq=1, nk=5, dtype="bfloat16")
    listed = np.sort(np.random.default_rng(0).integers(5, size=600))
    got = expect(Call(q, k, v, {"key_indices": listed.reshape(1, 1, 1, -1)}))
    assert_allclose(got["out"], expect(Call(q, k[:, :, listed], v[:, :, listed]))["out"], rtol=1e-6)


def test_a_part_gets_the_mask_of_the_whole_from_its_origin():
    call = Call(*qkv(), extended_sets()["all-forward"])
    cut = part(call, batch=slice(1, 2), heads=slice(2, 4), queries=slice(3, 9))
    assert_allclose(expect(cut, origin=(1, 2, 3, 0))["out"].want, expect(call)["out"].want[1:, 2:, 3:], atol=1e-13)


def test_a_nan_key_binds_only_the_queries_that_list_it():
    q, k, v = qkv(b=1, hq=2, hkv=2, nq=2)
    k[0, 0, 7] = np.nan
    expected = expect(Call(q, k, v, {"key_indices": np.array([[[[7, 1], [2, -1]]]])}))["lse"]
    assert_array_equal(np.isinf(expected.budget[0]), [[0, 1], [0, 0]])
    assert_array_equal(np.isnan(expected.want[0]), [[1, 0], [0, 0]])


def test_a_result_that_does_not_fit_its_dtype_is_not_judged():
    q, k, v = qkv(nk=1, dv=2)
    v[...] = 60000, 70000
    budget = expect(Call(q, k, v, {"out_dtype": "float16"}))["out"].budget
    assert np.isfinite(budget[..., 0]).all() and np.isinf(budget[..., 1]).all()
