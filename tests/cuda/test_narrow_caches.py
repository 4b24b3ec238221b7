"""The kernels that keep an 8-bit cache as codes, in each of their shapes and with every way to join parts."""

import pytest

import tilewise
from tilewise._native import poisoned_outputs

torch = pytest.importorskip("torch")

LARGEST = {"int8": 127, "float8_e4m3fn": 448}

codes = pytest.mark.parametrize("code", LARGEST)


@pytest.fixture(params=["float16", "bfloat16"])
def gpu(request, gpu_path):
    return gpu_path("cuda:sm80", request.param)


def quantised(x, code, per):
    """Codes and scales. `per` is "head", or the number of columns that share a scale."""
    x = x.float() * torch.exp2(torch.randint(-2, 1, (*x.shape[:3], 1), device="cuda"))
    most = x.abs().amax((2, 3), keepdim=True) if per == "head" else x.unflatten(3, (-1, per)).abs().amax(4)
    scale = most / LARGEST[code]
    x = (x / scale.repeat_interleave(x.shape[3] // scale.shape[3], 3)).clamp(-LARGEST[code], LARGEST[code])
    return (x.round() if code == "int8" else x).to(getattr(torch, code)), scale


def check(gpu, q, k, v, **options):
    with poisoned_outputs():
        out, lse = tilewise.attention(q, k, v, return_lse=True, backend=gpu.backend, **options)
    gpu.assert_right({"out": out, "lse": lse}, q, k, v, **options)
    return out


@codes
@pytest.mark.parametrize("per", ["head", "token", 32])
@pytest.mark.parametrize(("nq", "nk", "d"), [(1, 1500, 64), (1, 50, 128), (3, 300, 128), (2, 700, 256), (30, 300, 96)])
def test_each_shape_with_each_grain_of_scales(gpu, code, per, nq, nk, d):
    q, k, v = gpu.inputs(nq, nk, d, heads=6)
    (k, k_scale), (v, v_scale) = (quantised(x, code, d if per == "token" else per) for x in (k, v))
    check(gpu, 6 * q, k, v, k_scale=k_scale, v_scale=v_scale, causal=True)


@codes
@pytest.mark.parametrize(("nq", "d", "per"), [(1, 64, 32), (1, 128, 128), (1, 256, 64), (20, 192, 32)])
def test_freed_and_unused_pages_may_hold_anything(gpu, code, nq, d, per):
    q = gpu.random(2, 4, nq, d)
    (k, k_scale), (v, v_scale) = (quantised(gpu.random(81, 2, 7, d), code, per) for _ in "kv")
    k_scale[0] = v_scale[0] = torch.nan
    k.view(torch.uint8)[0] = v.view(torch.uint8)[0] = 0x7F
    table = (torch.randperm(80, device="cuda") + 1).view(2, 40)
    lens, left = [280, 200], 150
    for b, keys in enumerate(lens):
        table[b, : (keys - nq - left) // 7] = table[b, -(-keys // 7) :] = 0
    lens = torch.tensor(lens, device="cuda")
    check(gpu, 6 * q, k, v, k_scale=k_scale, v_scale=v_scale, page_table=table, kv_lens=lens, window=(left, 0))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**-14, 2.0**20])
def test_values_may_lie_outside_the_range_of_float16(gpu, size):
    q, k, v = gpu.inputs(1, 900, 128)
    (k, k_scale), (v, v_scale) = (quantised(x, "int8", 32) for x in (k, v))
    options = {"k_scale": k_scale, "out_dtype": "float32"}
    usual, scaled = (check(gpu, 6 * q, k, v, v_scale=v_scale * x, **options) for x in (1, size))
    assert torch.equal(usual * size, scaled)


def test_a_hidden_key_may_have_a_huge_scale(gpu):
    q, k, v = gpu.inputs(1, 300, 128)
    (k, k_scale), (v, v_scale) = (quantised(x, "int8", 128) for x in (k, v))
    k_scale[:, :, ::2] = v_scale[:, :, ::2] = 2.0**90
    mask = torch.arange(300, device="cuda").view(1, 1, 1, -1) % 2 == 1
    check(gpu, 6 * q, k, v, k_scale=k_scale, v_scale=v_scale, mask=mask)


@pytest.mark.parametrize("dropout", [None, 2.0**-30], ids=["codes", "general"])
@codes
def test_every_code_is_read_exactly(gpu, code, dropout):
    v = torch.arange(256, device="cuda").to(torch.uint8).view(getattr(torch, code)).view(1, 1, 1, 256)
    k = torch.zeros_like(v.view(torch.uint8)).view(v.dtype)
    options = {"dropout": dropout, "dropout_seed": 1} if dropout else {}
    out = tilewise.attention(gpu.random(1, 1, 1, 256), k, v, backend=gpu.backend, **options)
    torch.testing.assert_close(out.float(), v.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("nq", [1, 40])
def test_an_fp8_query(gpu_path, nq):
    gpu = gpu_path("cuda:sm80", "bfloat16")
    q, k, v = gpu.inputs(nq, 500, 128)
    (q, q_scale), (k, k_scale), (v, v_scale) = (quantised(x, "float8_e4m3fn", 128) for x in (8 * q, k, v))
    check(gpu, q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
