"""Hopper's kernels for heads of up to 192 with values of up to 128, as in the prefill of a latent model."""

import pytest
from support.gpu import ints

import tilewise
from tilewise._native import poisoned_outputs

torch = pytest.importorskip("torch")


@pytest.fixture(params=["bfloat16", "float16"])
def gpu(request, gpu_path):
    return gpu_path("cuda:sm90", request.param)


def check(gpu, kernels_of, q, k, v, **options):
    function, found = tilewise.attention_varlen if "cu_seqlens_q" in options else tilewise.attention, []
    with poisoned_outputs():
        kernels = kernels_of(lambda: found.extend(function(q, k, v, **options, return_lse=True, backend=gpu.backend)))
    assert any("NarrowValues" in kernel.name for kernel in kernels)
    gpu.assert_right({"out": found[0], "lse": found[1]}, q, k, v, **options)


@pytest.mark.parametrize(("d", "dv"), [(192, 128), (136, 72), (160, 8)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (70, 9)}], ids=str)
def test_prefill(gpu, kernels_of, d, dv, options):
    q, k, v = gpu.random(2, 4, 333, d), gpu.random(2, 2, 450, d), gpu.random(2, 2, 450, dv)
    check(gpu, kernels_of, 2 * q, k, v, **options)


def test_each_block_takes_several_tiles(gpu, kernels_of):
    check(gpu, kernels_of, gpu.random(1, 420, 70, 192), gpu.random(1, 4, 270, 192), gpu.random(1, 4, 270, 128))


@pytest.mark.parametrize("page", [16, 48, 400])
def test_pages_with_garbage_past_the_lengths(gpu, kernels_of, page):
    count = -(-300 // page)
    k, v = gpu.random(count, 2, page, 192), gpu.random(count, 2, page, 128)
    k[0, :, 299 % page + 1 :] = v[0, :, 299 % page + 1 :] = torch.nan
    paging = {"page_table": ints([range(count)[::-1]]), "kv_lens": ints([300])}
    check(gpu, kernels_of, gpu.random(1, 2, 200, 192), k, v, causal=True, **paging)


@pytest.mark.parametrize("keys", [(0, 130, 137, 400), (0, 900, 5000, 5400)], ids=["prompts", "chunks"])
def test_packed(gpu, kernels_of, keys):
    q, k, v = gpu.random(400, 2, 192), gpu.random(keys[-1], 2, 192), gpu.random(keys[-1], 2, 128)
    check(gpu, kernels_of, q, k, v, cu_seqlens_q=ints([0, 130, 137, 400]), cu_seqlens_k=ints(keys), causal=True)
