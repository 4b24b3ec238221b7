"""Both ends of the contract's range: sums of subnormal terms, and factors that are huge and tiny in turn."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from tilewise.conformance.job import paths
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import ALL_DTYPES, FP8

each_path = pytest.mark.parametrize("path", paths.runnable())
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
each_loop = pytest.mark.parametrize("nq", [1, 70], ids=["decode", "prefill"])
D = 64


def normal(seed, n, d=D):
    return np.random.default_rng(seed).standard_normal((1, 1, n, d))


def positive(seed, n, size, dtype, d=D):
    return (size * (1 + abs(normal(seed, n, d)) / 4)).astype(ALL_DTYPES[dtype])


def with_scores(scores, nq, v, dout=None, **options):
    """A call in which every row has these scores."""
    q, k = np.zeros((1, 1, nq, D), v.dtype), np.zeros((1, 1, len(scores), D), v.dtype)
    q[..., 0], k[..., 0] = 1, scores
    return Call(q, k, v, {"scale": 1.0, **options}, dout=dout)


@functools.lru_cache(maxsize=1)  # the paths of one call run one after another
def built(build, *arguments):
    call = build(*arguments)
    expected = paths.golden(call)
    assert all(np.isfinite(each.budget).all() for each in expected.values()), "the call is outside the contract"
    return call, expected


def check(port, build, *arguments):
    call, expected = built(build, *arguments)
    port.judge(call, port.run(call), expected)


def faint_keys(dtype, nq, dropout):
    v = positive(0, 1000, 1e-36, dtype)
    v[:, :, 0] = 0
    return with_scores([5.5] + [0] * 999, nq, v, **{"dropout": dropout, "dropout_seed": 1} if dropout else {})


@each_path
@each_dtype
@each_loop
@pytest.mark.parametrize("dropout", [0, 0.9])
def test_faint_keys_with_small_values(port, dtype, nq, dropout):
    check(port, faint_keys, dtype, nq, dropout)


def faint_codes(nq):
    v = np.full((1, 1, 600, D), 256, ALL_DTYPES[FP8])
    v[:, :, 0] = 0
    return with_scores([5.5] + [0] * 599, nq, v, v_scale=2.0**-125)


@each_path
@each_loop
def test_faint_keys_with_a_small_scale(port, nq):
    check(port, faint_codes, nq)


def late_top(dtype, nq, nk, dv, step, top):
    """The running maximum stays at 0 beside scores of `step`, until one of 87.5 comes. Kernels walk either way."""
    scores, v = np.where(np.arange(nk) % 1024 < 256, 0, step), positive(0, nk, 2.0**40, dtype, dv)
    if top == "sink":
        return with_scores(scores, nq, v, sinks=np.float32([87.5]))
    scores[-1], v[:, :, -1] = 87.5, 0
    return with_scores(scores, nq, v) if top == "last" else with_scores(scores[::-1], nq, v[:, :, ::-1].copy())


@each_path
@each_dtype
@each_loop
@pytest.mark.parametrize(("nk", "dv"), [(400, D), (768, D), (4096, D), (768, 320)])
@pytest.mark.parametrize("step", [2.5, 5.25])
@pytest.mark.parametrize("top", ["last", "first", "sink"])
def test_weights_over_1_outlive_a_factor_that_underflows(port, dtype, nq, nk, dv, step, top):
    check(port, late_top, dtype, nq, nk, dv, step, top)


def small_gradients(dtype, values, dout, nk):
    v = positive(0, nk, values, dtype)
    v[:, :, ::2] *= -1
    options = {"bias": np.zeros((1, 1, 1, nk), np.float32), "sinks": np.float32([0])}
    return with_scores(np.arange(nk) % 2, 512, v, positive(1, 512, dout, dtype), **options)


@each_path
@each_dtype
@pytest.mark.parametrize(("values", "dout", "nk"), [(1, 1e-36, 512), (1e-19, 5e-20, 2)], ids=["dv", "dP"])
def test_gradients_with_subnormal_terms(port, dtype, values, dout, nk):
    check(port, small_gradients, dtype, values, dout, nk)


def huge_gradients(dtype, bits):
    v, dout = normal(0, 24).astype(ALL_DTYPES[dtype]), positive(1, 40, 2.0**bits, dtype)
    return with_scores(np.arange(24) % 2, 40, v, dout, bias=np.zeros((1, 1, 1, 1), np.float32))


@each_path
@each_dtype
@pytest.mark.parametrize("bits", [96, 101, 110])
def test_huge_gradients(port, dtype, bits):
    check(port, huge_gradients, dtype, bits)


def largest_value(dtype, nq, stored, step):
    least = {"int8": 1, FP8: 2.0**-9}.get(stored, 0.99 * 2.0**100)
    v = np.zeros((1, 1, 513, D), ALL_DTYPES.get(stored, ALL_DTYPES[dtype]))
    v[:, :, 256] = least
    call = with_scores([0] * 256 + [step] + [0] * 256, nq, v.astype(ALL_DTYPES[dtype]))
    if stored == "plain":
        return call
    scales = np.ones((1, 1, 513, 1), np.float32)
    scales[:, :, 256] = 0.99 * 2.0**100 / least
    options = {**call.options, "k_scale": np.ones_like(scales), "v_scale": scales}
    return replace(call, k=call.k.astype(v.dtype), v=v, options=options)


@each_path
@each_dtype
@each_loop
@pytest.mark.parametrize("stored", ["plain", "int8", FP8])
@pytest.mark.parametrize("step", [2.75, 5.5])
def test_the_largest_value_under_the_largest_weight(port, dtype, nq, stored, step):
    check(port, largest_value, dtype, nq, stored, step)


def tilted(dtype, stored, nq, nk, d, tilt, backward=False):
    """A random call. `tilt` multiplies some of its inputs by powers of two, as in "q:120 k:-120"."""
    bits = dict(word.split(":") for word in tilt.split())
    inputs = {"scale": d**-0.5, "q": normal(0, nq, d), "k": normal(1, nk, d), "v": normal(2, nk, d)}
    if backward:
        inputs["dout"] = normal(3, nq, d)
    if stored in ("int8", FP8):  # codes use the range of their format
        for name in "kv" if dtype in ("float32", "bfloat16") else "qkv":
            inputs[name] *= 16
            inputs[f"{name}_scale"] = np.full(
                (1, 1, 1 if name == "v" else inputs[name].shape[2], 1), 1 / 16, np.float32
            )
    inputs |= {name: inputs.get(name, 1.0) * 2.0 ** int(power) for name, power in bits.items()}
    formats = {"q": dtype, "k": stored, "v": stored, "dout": dtype}
    tensors = {name: inputs.pop(name).astype(ALL_DTYPES[to]) for name, to in formats.items() if name in inputs}
    return Call(**tensors, options=inputs)


@each_path
@each_dtype
@pytest.mark.parametrize(("nq", "nk", "d"), [(5, 3, 8), (70, 400, D)], ids=["tiny", "prefill"])
@pytest.mark.parametrize(
    ("tilt", "backward"),
    [
        *itertools.product(
            ("q:121 k:-121", "q:-121 k:121", "k:-120 scale:120", "q:-62 k:-62 scale:124"), (False, True)
        ),
        ("v:86 dout:-120", True),
        ("q:-121 k:-121 v:40", True),
        ("q:75 q_scale:-109 k:-49 scale:83", True),
        ("q:-79 q_scale:124 k:26 scale:-71", True),
        ("k:-107 scale:107 dout:-31", True),
    ],
)
def test_huge_factors_meet_tiny_ones(port, dtype, nq, nk, d, tilt, backward):
    check(port, tilted, dtype, dtype, nq, nk, d, tilt, backward)


@each_path
@each_loop
@pytest.mark.parametrize(
    ("dtype", "stored", "tilt"),
    [
        *(
            (dtype, stored, tilt)
            for dtype in ("float32", "bfloat16")
            for stored in ("int8", FP8)
            for tilt in ("q:121 k_scale:-121", "q:-120 k_scale:124", "q:-100 q_scale:120 k_scale:-20")
        ),
        ("bfloat16", FP8, "q:100 q_scale:-124 k_scale:24"),
        ("float16", "int8", "q_scale:-121 k_scale:121"),
        (FP8, FP8, "q_scale:-121 k_scale:121"),
        (FP8, FP8, "q_scale:121 k_scale:-121"),
    ],
)
def test_huge_scales_meet_tiny_ones(port, dtype, stored, nq, tilt):
    check(port, tilted, dtype, stored, nq, 300, D, tilt)
