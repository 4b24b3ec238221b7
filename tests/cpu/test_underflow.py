"""Sums whose terms are subnormal, which a flush to zero would lose, and the other end of the range."""

import numpy as np
import pytest
from support.inputs import assert_within_budget, normal

import tilewise
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import ALL_DTYPES

each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
each_loop = pytest.mark.parametrize("nq", [1, 40], ids=["decode", "prefill"])
D = 64


def with_scores(scores, nq, dtype):
    """q and k that give every row these scores, with a scale of 1."""
    q, k = np.zeros((1, 1, nq, D), ALL_DTYPES[dtype]), np.zeros((1, 1, len(scores), D), ALL_DTYPES[dtype])
    q[..., 0], k[..., 0] = 1, scores
    return q, k


def positive(seed, n, size, dtype):
    return (size * (1 + abs(normal(seed, 1, 1, n, D)) / 4)).astype(ALL_DTYPES[dtype])


def check(path, q, k, v, dout=None, **options):
    options = {"scale": 1.0, **options}
    out, lse = tilewise.attention(q, k, v, **options, return_lse=True, backend=path)
    results = {"out": out, "lse": lse}
    if dout is not None:
        results |= tilewise.attention_backward(dout, q, k, v, out, lse, **options, backend=path)._asdict()
    results = {name: x for name, x in results.items() if x is not None}
    for name, expected in assert_within_budget(Call(q, k, v, options, dout=dout), **results).items():
        assert name in results
        assert np.isfinite(expected.budget).all(), f"{name} is outside the contract"


@each_dtype
@each_loop
@pytest.mark.parametrize("dropout", [{}, {"dropout": 0.9, "dropout_seed": 1}], ids=["all", "dropout"])
def test_faint_keys_with_small_values(path, dtype, nq, dropout):
    q, k = with_scores([5.5] + [0] * 999, nq, dtype)
    v = positive(0, 1000, 1e-36, dtype)
    v[:, :, 0] = 0
    check(path, q, k, v, **dropout)


@each_dtype
@each_loop
@pytest.mark.parametrize("nk", [768, 4096], ids=["whole", "split"])
@pytest.mark.parametrize("top", ["key", "sink"])
def test_weights_over_1_outlive_a_factor_that_underflows(path, dtype, nq, nk, top):
    """The running maximum stays at 0 beside scores of 2.5, until one of 87.5 comes."""
    scores = np.where(np.arange(nk) % 1024 < 256, 0, 2.5)
    v = positive(0, nk, 2.0**40, dtype)
    if top == "key":
        scores[-1], v[:, :, -1] = 87.5, 0
    sinks = {"sinks": np.float32([87.5])} if top == "sink" else {}
    check(path, *with_scores(scores, nq, dtype), v, **sinks)


@each_dtype
@pytest.mark.parametrize(("values", "dout", "nk"), [(1, 1e-36, 512), (1e-19, 5e-20, 2)], ids=["dv", "dP"])
def test_gradients_with_subnormal_terms(path, dtype, values, dout, nk):
    q, k = with_scores(np.arange(nk) % 2, 512, dtype)
    v = positive(0, nk, values, dtype)
    v[:, :, ::2] *= -1
    options = {"bias": np.zeros((1, 1, 1, nk), np.float32), "sinks": np.float32([0])}
    check(path, q, k, v, positive(1, 512, dout, dtype), **options)


@each_dtype
@pytest.mark.parametrize("dout", [2.0**96, 2.0**101, 2.0**110])
def test_huge_gradients(path, dtype, dout):
    q, k = with_scores(np.arange(24) % 2, 40, dtype)
    v = normal(0, 1, 1, 24, D, dtype=dtype)
    check(path, q, k, v, positive(1, 40, dout, dtype), bias=np.zeros((1, 1, 1, 1), np.float32))


@each_dtype
@each_loop
@pytest.mark.parametrize("stored", ["plain", "int8", "float8_e4m3fn"])
def test_the_largest_values_of_the_contract_under_the_largest_weight(path, dtype, nq, stored):
    q, k = with_scores([0] * 256 + [2.75], nq, dtype)
    v, options = np.zeros(k.shape, ALL_DTYPES.get(stored, k.dtype)), {}
    if stored == "plain":
        v[:, :, -1] = 0.99 * 2.0**100
    else:
        v[:, :, -1] = least = 1 if stored == "int8" else 2.0**-9
        k, scales = k.astype(v.dtype), np.ones((1, 1, 257, 1), np.float32)
        scales[:, :, -1] = 0.99 * 2.0**100 / least
        options = {"k_scale": np.ones_like(scales), "v_scale": scales}
    check(path, q, k, v, **options)
