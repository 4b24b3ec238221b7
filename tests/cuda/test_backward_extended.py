"""The CUDA backward kernels with scales, mixed formats, key ranges, dropout and wide heads."""

import numpy as np
import pytest
from support.gpu import needs
from support.gradients import (
    DENSE,
    DTYPES,
    GENERAL,
    GENERAL_KERNELS,
    HQ,
    NK,
    NQ,
    PLAIN,
    B,
    check,
    everything,
    garbage_past_kv_lens,
    with_bias,
)

import tilewise

torch = pytest.importorskip("torch")

PACKED = ([130, 0, 3, 0, 64, 9, 57], [100, 0, 5, 40, 1, 0, 150])


def scale_for(x, tensor, runs=1):
    return x.rng.uniform(0.5, 1.5, (*tensor.shape[:-1], runs)).astype(np.float32)


def scaled(x):
    return x.set(q_scale=-0.7, k_scale=scale_for(x, x.k, 4), v_scale=scale_for(x, x.v))


def garbage_scales(x):
    garbage_past_kv_lens(scaled(x))
    for name in ("k_scale", "v_scale"):
        x.options[name][0, :, 131:] = x.options[name][1] = np.nan
    return x


def beyond_float16(x):
    """The exact keys and the gradient of the exact queries do not fit float16, but every tensor of the call does."""
    return x.set(q_scale=2.0**-20, k_scale=2.0**20, causal=True)


def other_out(x):
    return x.set(out_dtype=np.dtype(DTYPES["bfloat16" if x.dtype == np.float32 else "float32"]))


def narrow_keys(x):
    x.kv_dtype = np.float16 if x.dtype == np.float32 else x.dtype
    return x


def dropped(x):
    return x.set(dropout=0.3, dropout_seed=-5)


def ranged(x):
    """Two ranges at random for each query; some are empty or reach past the keys."""
    rows, keys = (x.q.shape[:1], 150) if x.q.ndim == 3 else ((x.q.shape[0], x.nq), x.nk)
    return x.set(key_ranges=np.sort(x.rng.integers(-9, keys + 9, (*rows, 2, 2))))


def documents(x, length=100):
    """Each query also sees the first three keys, so hidden tiles lie between visible ones."""
    start = np.arange(x.nq, dtype=np.int32) // length * length
    ranges = np.stack([np.stack([0 * start, 0 * start + 3], -1), np.stack([start, start + 2 * length], -1)], 1)
    return x.set(key_ranges=ranges[None])


def all_at_once(x):
    return dropped(ranged(other_out(narrow_keys(scaled(everything(x))))))


# What the Hopper kernel for wide heads takes too.
MASKS = {
    "dropout": lambda x: dropped(x).set(causal=True),
    "dropout-and-bias": lambda x: dropped(with_bias(NQ, NK)(x)).set(sinks=x.normal(HQ)),
    "ranges": ranged,
    "documents": documents,
    "ranges-and-dropout": lambda x: dropped(ranged(everything(x))),
    "low-bias-in-ranges": lambda x: ranged(x).set(bias=np.full((x.nq, x.nk), -2000, np.float32)),
}
FORMATS = {
    "scales": scaled,
    "query-scales": lambda x: with_bias(NQ, NK, wide=False)(x).set(q_scale=scale_for(x, x.q, 2)),
    "garbage-scales": garbage_scales,
    "beyond-float16": beyond_float16,
    "out-dtype": lambda x: other_out(x).set(sinks=x.normal(HQ)),
    "narrow-keys": narrow_keys,
    "dropout-and-bias-per-key": lambda x: dropped(with_bias(B, 1, 1, NK)(x)),
    "all-at-once": all_at_once,
}
EXTENDED = MASKS | FORMATS


@pytest.mark.parametrize(
    ("kernel", "d"),
    [
        ("f32", 40),
        ("f32", 200),
        ("f32", 264),
        ("sm80-f16", 64),
        ("sm80-f16", 264),
        ("sm80-bf16", 128),
        ("sm80-bf16", 200),
    ],
)
@pytest.mark.parametrize("name", EXTENDED)
def test_extended_options(name, kernel, d):
    check(kernel, EXTENDED[name], d)


@pytest.mark.parametrize("out_dtype", ["float32", "float16"])
@pytest.mark.parametrize(("kernel", "d"), [("sm80-bf16", 37), ("sm90-bf16", 64), ("sm90-bf16", 264)])
def test_bfloat16_rounds_a_dout_of_another_dtype(kernel, d, out_dtype):
    def scenario(x):
        return x.set(out_dtype=np.dtype(out_dtype), causal=True)

    check(kernel, lambda x: scenario(with_bias(NQ, NK)(x)), d, heads=(2, 1), statistical=True)
    check(kernel, scenario, d, lengths=PACKED, heads=(2, 1))


@pytest.mark.parametrize("kernel", GENERAL_KERNELS)
def test_packed_sequences(kernel):
    check(kernel, lambda x: dropped(ranged(x)), 32, lengths=PACKED)
    check(kernel, lambda x: other_out(scaled(x)).set(causal=True), 32, lengths=PACKED)


@pytest.mark.parametrize(("kernel", "d"), [("f32", 8), ("sm80-bf16", 8), ("sm90-bf16", 264)])
def test_more_tiles_outside_the_ranges_than_a_warp_has_lanes(kernel, d):
    def scenario(x):
        ranges = np.tile(np.array([[0, 3], [x.nk - 70, x.nk]]), (1, x.nq, 1, 1))
        ranges[:, 70:-70] = 0
        return x.set(key_ranges=ranges)

    check(kernel, scenario, d, 8, nq=4300, nk=130, batch=1, heads=(1, 1))
    check(kernel, scenario, d, 8, nq=130, nk=2400, batch=1, heads=(1, 1))


@pytest.mark.parametrize(("d", "dv"), [(1024, 1024), (257, 3), (8, 770)])
@pytest.mark.parametrize("kernel", GENERAL_KERNELS)
def test_wide_heads_on_mma_sync(kernel, d, dv):
    check(kernel, PLAIN["causal"], d, dv, nq=70, nk=100, heads=(2, 1), statistical=True)
    check(kernel, GENERAL["bias-per-query"], d, dv, nq=70, nk=33, batch=1, arrange=lambda x: x.mT.contiguous().mT)


@pytest.mark.parametrize(("d", "dv"), [(512, 512), (264, 264), (384, 448), (8, 512), (320, 64)])
@pytest.mark.parametrize("kernel", ["sm90-f16", "sm90-bf16"])
def test_wide_heads_on_hopper(kernel, d, dv):
    def arrange(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    check(kernel, PLAIN["causal"], d, dv, batch=1, heads=(2, 1), statistical=True, arrange=arrange)


ON_HOPPER = PLAIN | DENSE | MASKS | {name: GENERAL[name] for name in ("small-blocks", "lowest-bias", "everything")}


@pytest.mark.parametrize("name", ON_HOPPER)
def test_options_with_wide_heads_on_hopper(name):
    check("sm90-bf16", ON_HOPPER[name], 264, 72)


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize(("kernel", "d", "dv"), [("sm90-bf16", 192, 128), ("sm90-f16", 136, 72)])
def test_narrow_values_on_hopper(kernel, d, dv, name):
    check(kernel, PLAIN[name], d, dv)


@pytest.mark.parametrize(
    ("kernel", "d", "dv"), [("f32", 264, 264), ("sm80-f16", 264, 264), ("sm90-bf16", 264, 264), ("sm90-bf16", 192, 128)]
)
def test_wide_heads_in_parts_and_packed(kernel, d, dv):
    def neighbours(x):
        x.q[130:133] = x.dout[130:133] = x.k[100:105] = x.v[100:105] = x.k[-50:] = x.v[-50:] = np.nan
        return x.set(causal=True, kv_lens=np.array([100, 0, 5, 40, 1, 0, 100]))

    check(kernel, neighbours, d, dv, lengths=PACKED, heads=(2, 1))
    check(kernel, PLAIN["full"], d, dv, nq=1030, nk=40, batch=1, heads=(2, 1))


@pytest.mark.parametrize(("batch", "nq", "nk"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (1, 1, 1)])
@pytest.mark.parametrize("kernel", ["f32", "sm80-f16", "sm90-bf16"])
def test_lengths_with_wide_heads(kernel, batch, nq, nk):
    check(kernel, lambda x: dropped(ranged(x)), 512, batch=batch, nq=nq, nk=nk, heads=(1, 1))


@pytest.mark.parametrize(
    ("path", "dtype"), [("cuda:f32", "float32"), ("cuda:sm80", "float16"), ("cuda:sm90", "float16")]
)
def test_wide_rows_with_a_huge_lse_keep_their_total(path, dtype):
    """The budget allows such rows almost anything, but their weights must add up to 1."""
    needs(path)
    q, k, v, dout = (torch.randn(1, 2, 150, 384, device="cuda").to(getattr(torch, dtype)) for _ in range(4))
    q, k, dout = q * 300, k * 300, dout.abs()
    k[:, :, 1::2] = k[:, :, ::2]  # each key has a twin, so no total is 1
    out, lse = tilewise.attention(q, k, v, causal=True, return_lse=True, backend="reference")
    dv = tilewise.attention_backward(dout, q, k, v, out, lse - 1, causal=True, backend=path).dv
    torch.testing.assert_close(dv.double().sum(2), dout.double().sum(2), rtol=2e-3, atol=0)
