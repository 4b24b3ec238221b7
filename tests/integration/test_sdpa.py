"""`scaled_dot_product_attention` means what PyTorch's does."""

import importlib

import pytest

import tilewise

torch = pytest.importorskip("torch")

CALLS = {
    "causal is top-left": ((2, 4), (2, 4), (2, 4), None, {"is_causal": True}),
    "no batch or heads": ((), (), (), (5, 7), {"scale": 0.3}),
    "three axes": ((3,), (3,), (3,), (3, 1, 7), {}),
    "five axes": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1, 5, 7), {}),
    "broadcast batch and heads": ((1, 4), (2, 1), (4,), (2, 1, 1, 7), {}),
    "broadcast queries": ((2, 1), (2, 4), (2, 4), None, {}),
    "an empty batch of three axes": ((0,), (0,), (0,), (0, 5, 7), {}),
    "a scale without axes": ((2,), (2,), (2,), None, {"scale": torch.tensor(0.3)}),
    "grouped": ((2, 4), (2, 2), (2, 2), (4, 5, 7), {"enable_gqa": True}),
    "grouped unequally": ((2, 4), (2, 2), (2, 1), None, {"enable_gqa": True}),
}


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(("q", "k", "v", "mask", "keywords"), CALLS.values(), ids=CALLS)
def test_it_matches_pytorch_with_gradients(device, boolean, q, k, v, mask, keywords):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((*q, 5, 8), (*k, 7, 8), (*v, 7, 6))]
    mask = None if mask is None else torch.randn(mask, device=device)
    mask = mask > -0.5 if boolean and mask is not None else mask
    got = tilewise.scaled_dot_product_attention(*leaves, mask, **keywords)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(*leaves, mask, **keywords)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), leaves) for out in (got, want)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("kind", ["causal_upper_left", "causal_lower_right"])
def test_pytorchs_causal_bias_objects(kind):
    bias = getattr(importlib.import_module("torch.nn.attention.bias"), kind)(5, 7)
    given = (*(torch.randn(2, 4, n, 8) for n in (5, 7, 7)), bias)
    want = torch.nn.functional.scaled_dot_product_attention(*given)
    torch.testing.assert_close(tilewise.scaled_dot_product_attention(*given), want)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"enable_gqa": False}, ValueError, "grouped heads need enable_gqa=True"),
        ({"attn_mask": torch.ones(3, 3)}, ValueError, r"attn_mask has shape \[3, 3\]"),
        ({"attn_mask": torch.ones(2, 2, dtype=int)}, TypeError, "attn_mask has dtype int64"),
        ({"value": torch.ones(1, 2, 3, 8)}, ValueError, "value has shape .* that of key, 2"),
        ({"value": torch.ones(1, 2, 2, 257)}, ValueError, "value has shape .* 1 to 256"),
        ({"key": torch.ones(1, 2, 2, 8).half()}, TypeError, "key has dtype float16; it must be float32"),
        ({"attn_mask": torch.ones(2, 2).half()}, TypeError, "attn_mask has dtype float16; it must be float32"),
        ({"is_causal": "no"}, TypeError, "is_causal is 'no'"),
    ],
)
def test_errors(changes, error, message):
    q, k = torch.ones(1, 4, 2, 8), torch.ones(1, 2, 2, 8)
    with pytest.raises(error, match=message):
        tilewise.scaled_dot_product_attention(**{"query": q, "key": k, "value": k, "enable_gqa": True} | changes)
