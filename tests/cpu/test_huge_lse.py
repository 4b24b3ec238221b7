"""Gradients of rows whose lse is so large that float32 rounds away its log(total)."""

import numpy as np
import pytest
from support.inputs import normal, qkv

import tilewise
from tilewise import reference

LOWEST = np.finfo(np.float32).min
NAMES = ("dq", "dk", "dv", "dbias", "dsinks")


def gradients(path, q, k, v, **options):
    out, lse = tilewise.attention(q, k, v, **options, return_lse=True, backend=path)
    dout = normal(9, *out.shape).astype(out.dtype)
    return dout, tilewise.attention_backward(dout, q, k, v, out, lse, **options, backend=path)


def assert_weights_sum_to_one(dout, dv, tolerance=2e-5):
    of_keys = dv.astype(np.float64).sum((1, 2))
    of_rows = dout.astype(np.float64).sum((1, 2))
    np.testing.assert_allclose(of_keys, of_rows, rtol=0, atol=tolerance * np.abs(of_rows).max())


def assert_all_near(got, want, tolerance=1e-4):
    for name in NAMES:
        if getattr(want, name) is not None:
            scale = np.abs(getattr(want, name)).max()
            np.testing.assert_allclose(getattr(got, name), getattr(want, name), atol=tolerance * scale, err_msg=name)


def padding(level, nq, nk):
    """Every third row sees `level` on all of its keys, and the others only on the last few."""
    bias = np.zeros((2, 1, nq, nk), np.float32)
    bias[..., -3:] = bias[:, :, ::3] = level
    return bias


def exact_inputs(nq, nk):
    """Small integers, so that the scores are the same in float32 in any order of summation."""
    q, k, v = qkv(nq=nq, nk=nk, d=16)
    return np.round(q), np.round(k), v


@pytest.mark.parametrize("level", [-200, -1e4, -1e6, -3e7, -1e9, 1e9, LOWEST])
@pytest.mark.parametrize("nq, nk", [(1, 70), (70, 300)])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_all_gradients_match_float32_autograd(path, level, nq, nk, with_sinks):
    torch = pytest.importorskip("torch")
    inputs = [*exact_inputs(nq, nk), padding(level, nq, nk), np.float32([level, level, level, 0.5])]
    options = {"bias": inputs[3]} | ({"sinks": inputs[4]} if with_sinks else {})
    dout, got = gradients(path, *inputs[:3], **options)

    q, k, v, bias, sinks = leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    scores = q @ k.repeat_interleave(2, 1).mT / 4 + bias
    if with_sinks:
        scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, nq, 1)], -1)
    (scores.softmax(-1)[..., :nk] @ v.repeat_interleave(2, 1)).backward(torch.tensor(dout))
    assert_all_near(got, type(got)(*(None if x.grad is None else x.grad.numpy() for x in leaves)))


def test_the_golden_gradients_agree_on_a_row_that_sees_only_the_lowest_float(path):
    inputs, options = (
        qkv(nq=20, nk=150),
        {"bias": padding(LOWEST, 20, 150), "sinks": np.full(4, LOWEST), "causal": True},
    )
    dout, got = gradients(path, *inputs, **options)
    assert_all_near(got, reference.attention_backward(dout, *inputs, **options))


CAUSES = {
    "bias": {"bias": np.float32([-1e9])},
    "bias that rounds lse up": {"bias": np.float32([-1e7])},
    "bias under a softcap": {"bias": np.float32([-1e6]), "softcap": 3.0},
    "bias in a window": {"bias": np.float32([LOWEST]), "window": (100, 3), "kv_lens": [170, 120]},
    "large scores": {"scale": 1e3},
    "huge scores": {"scale": 1.1e9},
    "huge scores of a negative scale": {"scale": -1.1e9},
    "far ALiBi": {"alibi_slopes": np.float32([1, 0.3, 0.01, 1e-4]), "q_offset": 10**9 + 7},
}


@pytest.mark.parametrize("options", CAUSES.values(), ids=CAUSES)
@pytest.mark.parametrize("nq, nk", [(1, 2500), (70, 170)], ids=["split keys", "panels"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float16", 5e-3), ("bfloat16", 5e-2)])
def test_the_weights_of_every_row_sum_to_one(path, options, nq, nk, dtype, tolerance):
    dout, got = gradients(path, *qkv(nq=nq, nk=nk, d=64, dtype=dtype), **options)
    assert_weights_sum_to_one(dout, got.dv, tolerance)


def test_far_alibi_gives_the_bias_the_weights_that_the_forward_pass_used(path):
    """Then the gradients of a row's scores sum to zero."""
    options = CAUSES["far ALiBi"] | {"bias": np.zeros((2, 4, 70, 300), np.float32)}
    dbias = gradients(path, *qkv(nq=70, nk=300), **options)[1].dbias
    assert np.abs(dbias.sum(-1)).max() < 1e-4 < np.abs(dbias).max()


def test_packed_rows_keep_their_own_weights(path):
    q, k, v = (x[0].swapaxes(0, 1) for x in qkv(nq=90, nk=200))
    bounds, options = ([0, 1, 1, 90], [0, 60, 70, 200]), CAUSES["far ALiBi"] | {"backend": path}
    out, lse = tilewise.attention_varlen(q, k, v, *bounds, **options, return_lse=True)
    dout = normal(9, *out.shape)
    dv = tilewise.attention_backward(
        dout, q, k, v, out, lse, cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1], **options
    ).dv
    assert_weights_sum_to_one(dout[None, :1], dv[None, :60])
    assert_weights_sum_to_one(dout[None, 1:], dv[None, 70:])


@pytest.mark.parametrize("level, tolerance", [(-300, 1e-4), (-1e4, 3e-3)])
def test_a_part_of_the_keys_gets_its_share_of_a_merged_lse(path, level, tolerance):
    (q, k, v), options = exact_inputs(20, 100), {"bias": np.float32([level]), "backend": path}
    out, lse = tilewise.attention(q, k, v, **options, return_lse=True)
    whole = tilewise.attention_backward(out, q, k, v, out, lse, **options)
    for keys in (slice(0, 10), slice(10, 100)):
        part = tilewise.attention_backward(out, q, k[:, :, keys], v[:, :, keys], out, lse, **options)
        np.testing.assert_allclose(part.dv, whole.dv[:, :, keys], atol=tolerance * np.abs(whole.dv).max())


@pytest.mark.parametrize("level", [-1e9, LOWEST])
def test_a_forward_pass_that_splits_its_keys_gives_the_mean_of_the_values(path, level):
    q, k, v = qkv(nq=1, nk=3500)
    out = tilewise.attention(q, k, v, bias=np.float32([level]), backend=path)
    np.testing.assert_allclose(out, v.mean(2, keepdims=True).repeat(2, 1), atol=1e-6)
