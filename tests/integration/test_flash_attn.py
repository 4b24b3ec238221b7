"""FlashAttention's dense and varlen functions, its padding helpers and its rotary embedding."""

import inspect

import numpy as np
import pytest
from support.inputs import normal

import tilewise
from tilewise.reference import cache as golden
from tilewise.reference.contract.arrays import to_numpy

torch = pytest.importorskip("torch")
from tilewise import flash_attn as fa  # noqa: E402
from tilewise.flash_attn import bert_padding  # noqa: E402
from tilewise.flash_attn.layers.rotary import apply_rotary_emb  # noqa: E402
from tilewise.torch import direct  # noqa: E402

# FlashAttention's options, and ours for the same call.
OPTIONS = {
    "plain": ({}, {}),
    "off": ({"window_size": [-1, -7], "softcap": -1.0, "dropout_p": 0}, {}),
    "causal": ({"causal": True, "softmax_scale": 0.4}, {"causal": True, "scale": 0.4}),
    "left": ({"window_size": (3, -1)}, {"window": (3, None)}),
    "right": ({"window_size": (-1, 2), "softcap": 1.5}, {"window": (None, 2), "softcap": 1.5}),
    "causal window": ({"causal": True, "window_size": (4, 5), "deterministic": True}, {"window": (4, 0)}),
}


def random(device, *shapes, dtype="float32"):
    drawn = (torch.from_numpy(normal(seed, *shape)) for seed, shape in enumerate(shapes))
    return [x.to(device, getattr(torch, dtype)).requires_grad_() for x in drawn]


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def gradients(out, *inputs):
    dout = torch.from_numpy(normal(99, *out.shape)).to(out)
    return dout, *torch.autograd.grad(out, inputs, dout)


def our_lse(lse):
    assert lse.is_contiguous() and lse.dtype == torch.float32 and not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -torch.inf)


def test_the_signatures_are_those_of_flash_attn():
    def spelled(function):
        parameters = inspect.signature(function).parameters.values()
        assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    band = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
    rest = f"dropout_p=0.0 {band} alibi_slopes=None deterministic=False return_attn_probs=False"
    bounds = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert {name: spelled(getattr(fa, name)) for name in fa.__all__ if name.startswith("flash")} == {
        "flash_attn_func": f"q k v {rest}",
        "flash_attn_kvpacked_func": f"q kv {rest}",
        "flash_attn_qkvpacked_func": f"qkv {rest}",
        "flash_attn_varlen_func": f"q k v {bounds} {rest} block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q kv {bounds} {rest}",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {rest}",
        "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        f"cache_batch_idx=None cache_leftpad=None block_table=None {band} rotary_interleaved=True alibi_slopes=None "
        "num_splits=0 return_softmax_lse=False",
    }


@pytest.mark.parametrize(("nq", "nk", "dtype"), [(9, 21, "bfloat16"), (21, 9, "float32")])
@pytest.mark.parametrize("name", OPTIONS)
def test_dense_results_and_gradients(device, name, nq, nk, dtype):
    theirs, ours = OPTIONS[name]
    q, k, v = random(device, (2, nq, 4, 16), (2, nk, 2, 16), (2, nk, 2, 16), dtype=dtype)
    slopes = {"alibi_slopes": torch.tensor([0.5, 0.2, 0.1, 0.05], device=device)} if "causal" in name else {}
    out, lse, probs = fa.flash_attn_func(q, k, v, **theirs, **slopes, return_attn_probs=True)
    assert out.is_contiguous() and probs.shape == (0,) and probs.dtype == q.dtype
    assert torch.equal(out, fa.flash_attn_func(q, k, v, **theirs, **slopes))
    named = zip(("out", "q", "k", "v", "dout", "dq", "dk", "dv"), (out, q, k, v, *gradients(out, q, k, v)), strict=True)
    tilewise.assert_close(**{name: x.transpose(1, 2) for name, x in named}, lse=our_lse(lse), **ours, **slopes)


@pytest.mark.parametrize("unused", [(0, 0), (2, 3)])
@pytest.mark.parametrize("name", ["plain", "right", "causal window"])
def test_varlen_results_and_gradients_whatever_the_unused_tokens_hold(device, name, unused):
    theirs, ours = OPTIONS[name]
    cu_q, cu_k = ints(device, [0, 7, 7, 12, 20]), ints(device, [0, 3, 8, 8, 25])
    q, k, v = random(device, (20, 4, 16), (25, 2, 16), (25, 2, 16), dtype="float16")
    slopes = torch.linspace(0.05, 0.5, 16, device=device).view(4, 4)
    padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, *unused), value=torch.nan) for x in (q, k, v)]
    bounds = cu_q + unused[0], cu_k + unused[0], 8, 17
    out, lse, _ = fa.flash_attn_varlen_func(*padded, *bounds, **theirs, alibi_slopes=slopes, return_attn_probs=True)
    assert out.is_contiguous()
    used = {}
    for key, x in zip(("out", "dout", "dq", "dk", "dv"), (out, *gradients(out, *padded)), strict=True):
        before, used[key], after = x.split([unused[0], len(x) - sum(unused), unused[1]])
        assert key == "dout" or not (before.any() or after.any())
    lse = our_lse(lse)[:, unused[0] : unused[0] + 20]
    tilewise.assert_close(
        q=q, k=k, v=v, lse=lse, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, alibi_slopes=slopes, **used, **ours
    )


def test_varlen_with_blocks(device):
    q, k, v = random(device, (9, 4, 16), (5, 4, 2, 16), (5, 4, 2, 16))
    cu_q, table = ints(device, [0, 3, 9]), ints(device, [[4, 1, -1], [0, 3, 2]])
    out = fa.flash_attn_varlen_func(q, k, v, cu_q, ints(device, [0, 6, 17]), 6, 11, causal=True, block_table=table)
    pages = {"page_table": table, "kv_lens": ints(device, [6, 11]), "cu_seqlens_q": cu_q}
    tilewise.assert_close(out, q, k.transpose(1, 2), v.transpose(1, 2), causal=True, **pages)
    with pytest.raises(ValueError, match="the backward pass does not take it"):
        out.sum().backward()


@pytest.mark.parametrize("varlen", [False, True])
def test_the_packed_forms_pass_on_every_argument(device, varlen):
    (qkv,) = random(device, (18, 3, 2, 8) if varlen else (2, 9, 3, 2, 8))
    rest = 0.0, 0.3, True, (3, 2), 2.0, torch.tensor([0.3, 0.1], device=device), True, True
    cu, prefix = ints(device, [0, 5, 18]), "flash_attn_varlen_" if varlen else "flash_attn_"
    own, both = ((cu, 13), (cu, cu, 13, 13)) if varlen else ((), ())
    q, k, v = qkv.unbind(-3)
    wanted, *others = (
        (out, lse, gradients(out, qkv)[1])
        for out, lse, _ in (
            getattr(fa, f"{prefix}func")(q, k, v, *both, *rest),
            getattr(fa, f"{prefix}kvpacked_func")(q, qkv[..., 1:, :, :], *both, *rest),
            getattr(fa, f"{prefix}qkvpacked_func")(qkv, *own, *rest),
        )
    )
    for got in others:
        assert got[0].is_contiguous() and all(map(torch.equal, got, wanted))


def test_deterministic_reaches_the_backward_pass_with_the_gradient_of_lse(device, monkeypatch):
    asked, attend = [], direct.attend

    def spy(arguments, *rest):
        if "dout" in arguments:
            asked.append(arguments["deterministic"])
        return attend(arguments, *rest)

    monkeypatch.setattr(direct, "attend", spy)
    q, k, v = random(device, *[(2, 9, 2, 8)] * 3)
    found = []
    for deterministic in (False, True):
        out, lse, _ = fa.flash_attn_func(q, k, v, deterministic=deterministic, return_attn_probs=True)
        found.append(torch.autograd.grad(out.sum() + lse.square().sum(), (q, k, v)))
    assert asked == [False, True]
    torch.testing.assert_close(*found)


def test_deterministic_works_with_transforms_and_refuses_a_second_derivative(device):
    def loss(x, deterministic=True):
        return fa.flash_attn_func(x, x, x, deterministic=deterministic).sin().sum()

    (x,) = random(device, (2, 1, 5, 2, 8))
    wanted = torch.autograd.grad(loss(x[:, 0], False), x)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x), wanted)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss(x[0]), x, create_graph=True)[0].sum().backward()


def test_autocast_leaves_the_dtype_alone(device):
    (q,) = random(device, (1, 5, 2, 8), dtype="float16")
    with torch.autocast(device, torch.bfloat16):
        out = fa.flash_attn_func(q, q, q)
    assert out.dtype == torch.float16 and torch.equal(out, fa.flash_attn_func(q, q, q))


@pytest.mark.parametrize("deterministic", [False, True])
def test_compiled_whole_with_changing_lengths(device, deterministic):
    def model(x, cu, cos):
        x = apply_rotary_emb(x, cos, cos.flip(0), cu_seqlens=cu)
        options = {"window_size": (4, -1), "causal": True, "softcap": 3.0, "deterministic": deterministic}
        options["alibi_slopes"] = cos[0]
        out, lse, _ = fa.flash_attn_varlen_func(x, x, x, cu, cu, 9, 9, **options, return_attn_probs=True)
        return fa.flash_attn_func(out[None], x[None], x[None], **options) + lse[0, 0]

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((11, "default"), (14, "fail_on_recompile")):
        x, cos = random(device, (tokens, 2, 8), (20, 2))
        given = x, ints(device, [0, 4, tokens - 1]), cos.detach()
        with torch.compiler.set_stance(stance):
            got, wanted = compiled(*given), model(*given)
        torch.testing.assert_close((got, gradients(got, x)), (wanted, gradients(wanted, x)))


X, CU = torch.zeros(2, 5, 4, 8), torch.tensor([0, 2, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 1.0}, "dropout_p is 1.0; it must be at least 0 and under 1"),
        ({"q": X[0]}, r"q has shape \[5, 4, 8\]; it must be \[batch_size, seqlen, nheads, headdim\]"),
        ({"q": X.numpy()}, "q has type ndarray"),
        ({"k": X[:1]}, r"k has shape \[1, 5, 4, 8\]; it must be \[2, seqlen_k, nheads_k, 8\]"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, "its 3 heads must divide the 4 heads of q"),
        ({"v": X.half()}, "v has dtype float16"),
        ({"v": X.to("meta")}, "v is on meta"),
        ({"window_size": 5}, "window_size is 5"),
        ({"window_size": (1, 2, 3)}, r"window_size is \(1, 2, 3\)"),
        ({"softcap": float("nan")}, "softcap is nan"),
        ({"softmax_scale": "1"}, "softmax_scale is '1'"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \[3\]; it must be \[4\]"),
    ],
)
def test_bad_dense_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa.flash_attn_func(**{"q": X, "k": X, "v": X} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": -0.1}, "dropout_p is -0.1"),
        ({"cu_seqlens_q": torch.tensor([0, 2, 6])}, r"cu_seqlens_q\[2\] is 6"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 2])}, r"cu_seqlens_k\[2\] is 2"),
        ({"cu_seqlens_k": CU[:2]}, r"cu_seqlens_k has shape \[2\]; it must be \[3\]"),
        ({"cu_seqlens_q": CU.float()}, "cu_seqlens_q has dtype float32"),
        ({"k": X, "v": X, "block_table": torch.tensor([[0], [2]])}, r"block_table\[1, 0\] is 2"),
        ({"k": X[:, :2], "v": X[:, :2], "block_table": torch.tensor([[0], [1]])}, r"cu_seqlens_k\[2\] is 5"),
    ],
)
def test_bad_varlen_arguments_are_named(change, message):
    given = {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": CU, "cu_seqlens_k": CU}
    with pytest.raises((TypeError, ValueError), match=message):
        fa.flash_attn_varlen_func(**given | change, max_seqlen_q=3, max_seqlen_k=3)


def test_unpadding_and_padding(device):
    (x,) = random(device, (3, 4, 2))
    mask, unused = ints(device, [[0, 1, 1, 1], [0] * 4, [1, 1, 0, 0]]), ints(device, [[0] * 4, [0] * 4, [0, 0, 1, 0]])
    tokens, indices, cu, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), cu.tolist(), longest, used.tolist()) == ([1, 2, 3, 8, 9], [0, 3, 3, 5], 3, [3, 0, 2])
    assert cu.dtype == used.dtype == torch.int32 and type(longest) is int
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    dout, dx = gradients(padded, x)
    assert torch.equal(padded, x * mask[..., None]) and torch.equal(dx, dout * mask[..., None])

    _, indices, cu, _, used = bert_padding.unpad_input(x, mask.bool(), unused.bool())
    assert (indices.tolist(), cu.tolist(), used.tolist()) == ([1, 2, 3, 8, 9, 10], [0, 3, 3, 6], [3, 0, 2])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 3\]"):
        bert_padding.unpad_input(x, mask[:, :3])

    rows, whole = bert_padding.index_first_axis_residual(x, indices[:1])
    assert torch.autograd.grad(rows.sum() + whole.sum(), x)[0][:, 0, 0].tolist() == [1, 2, 1]


def test_unpadding_concatenated_sequences(device):
    (x,) = random(device, (2, 4, 2))
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    tokens, indices, cu, longest = unpad(x, ints(device, [[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (indices.tolist(), cu.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(tokens, x.flatten(0, 1)[indices])
    with pytest.raises(ValueError, match="add up to at most 4"):
        unpad(x, ints(device, [[3, 2, 0, 0], [4, 0, 0, 0]]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_emb(device, interleaved):
    x, cos, sin = random(device, (2, 5, 3, 8), (12, 3), (12, 3))

    def assert_rotated(got, source, starts, sign=1):
        wanted = golden.rotate(to_numpy(source), to_numpy(cos), sign * to_numpy(sin), starts, interleaved)
        np.testing.assert_allclose(to_numpy(got).reshape(x.shape), wanted, atol=2e-6)

    assert_rotated(apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=3), x, [3, 3])
    offsets, copy = ints(device, [7, 0]), x.clone()
    assert apply_rotary_emb(copy, cos, sin, interleaved, True, offsets) is copy
    assert_rotated(copy, x, [7, 0])
    dout, dx = gradients(copy, x)
    assert_rotated(dx, dout, [7, 0], sign=-1)
    packed = torch.nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 0, 0, 20))
    packed = apply_rotary_emb(
        packed, cos, sin, interleaved, False, ints(device, [7, 9, 0]), ints(device, [0, 5, 5, 10])
    )
    assert_rotated(packed[:10], x, [7, 0])
    with pytest.raises(ValueError, match=r"token \[4\] is 12; it must be one of the 12 rows"):
        apply_rotary_emb(x.cpu(), cos.cpu(), sin.cpu(), seqlen_offsets=8)


def assert_explains(weights, out, q, k, v):
    """The signs of one sequence's weights give its mask, and with that mask plain attention gives the same."""
    nq, nk = len(q), len(k)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / 4
    plain = scores.masked_fill(
        ~torch.ones(nq, nk, dtype=torch.bool, device=q.device).tril(nk - nq), -torch.inf
    ).softmax(-1)
    torch.testing.assert_close(weights.abs(), torch.nn.functional.pad(plain, (0, 256 - nk, 0, 128 - nq)))
    kept = weights[:, :nq, :nk] >= 0
    assert 0.6 < kept[plain > 0].float().mean() < 0.9
    want = torch.einsum("hqk,khd->qhd", plain * kept / 0.75, v.repeat_interleave(2, 1))
    torch.testing.assert_close(out, want)
    return want


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_dropout_and_its_returned_weights(device, packed, deterministic):
    options = {"dropout_p": 0.25, "causal": True, "deterministic": deterministic, "return_attn_probs": True}
    torch.manual_seed(0)
    if packed:
        inputs = q, k, v = random(device, (20, 4, 16), (170, 2, 16), (170, 2, 16))
        out, _, weights = fa.flash_attn_varlen_func(
            *inputs, ints(device, [1, 10, 17]), ints(device, [2, 142, 165]), 9, 140, **options
        )
        parts = (slice(1, 10), slice(2, 142)), (slice(10, 17), slice(142, 165))
    else:
        inputs = q, k, v = random(device, (2, 9, 4, 16), (2, 140, 2, 16), (2, 140, 2, 16))
        out, _, weights = fa.flash_attn_func(*inputs, **options)
        parts = (0, 0), (1, 1)
    assert weights.shape == (2, 4, 128, 256) and not weights.requires_grad
    want = [assert_explains(weights[b], out[rows], q[rows], k[keys], v[keys]) for b, (rows, keys) in enumerate(parts)]
    got = [out[rows] for rows, _ in parts]
    torch.testing.assert_close(*(gradients(torch.cat(x), *inputs) for x in (got, want)))
