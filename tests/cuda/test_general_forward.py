"""The kernel that takes any forward call, where it cuts heads into slices, keys into parts and groups into tiles."""

import pytest

import tilewise
from tilewise._native import poisoned_outputs

torch = pytest.importorskip("torch")


@pytest.fixture(params=[("cuda:sm80", "bfloat16"), ("cuda:sm80", "float16"), ("cuda:f32", "float32")], ids="-".join)
def gpu(request, gpu_path):
    return gpu_path(*request.param)


def check(gpu, q, k, v, **options):
    attention = tilewise.attention_varlen if "cu_seqlens_q" in options else tilewise.attention
    with poisoned_outputs():
        out, lse = attention(q, k, v, return_lse=True, backend=gpu.backend, **options)
    gpu.assert_right({"out": out, "lse": lse}, q, k, v, **options)


@pytest.mark.parametrize(("d", "dv"), [(64, 512), (1024, 1024), (300, 259)])
@pytest.mark.parametrize("nk", [100, 700])
def test_slices_of_a_latent_head_with_and_without_parts(gpu, d, dv, nk):
    q, qv = (2 * gpu.random(1, 5, 2, width) for width in (d, dv))
    k, v = (gpu.random(1, 1, nk, width) for width in (d, dv))
    check(gpu, q, k, v, qv=qv, causal=True, sinks=gpu.random(5).float() + 4)


def test_a_list_of_keys_for_more_heads_than_a_tile_has_rows(gpu):
    q, k, v = gpu.random(5, 70, 64), gpu.random(900, 1, 64), gpu.random(900, 1, 64)
    bounds = {"cu_seqlens_q": [0, 2, 2, 5], "cu_seqlens_k": [0, 400, 500, 900]}
    bounds = {name: torch.tensor(x, device="cuda") for name, x in bounds.items()}
    check(gpu, 3 * q, k, v, key_indices=torch.randint(-50, 400, (5, 1, 300), device="cuda"), **bounds)


def test_every_option_is_looked_up_at_a_listed_key(gpu):
    q, k, v = gpu.inputs(3, 500, heads=6)
    check(
        gpu, 3 * q, k, v,
        key_indices=torch.randint(-50, 500, (2, 2, 3, 280), device="cuda"),
        key_ranges=torch.tensor([[0, 150], [200, 499]], device="cuda").expand(1, 3, 2, 2),
        window=(450, 0),
        softcap=20.0,
        bias=gpu.random(1, 6, 3, 500),
        mask=gpu.random(2, 6, 3, 500) > -1,
        block_mask=gpu.random(1, 6, 2, 10) > -1,
        block_size=(2, 50),
        alibi_slopes=gpu.random(6).float().abs() / 100,
        k_scale=gpu.random(2, 2, 500, 1).float(),
        dropout=0.2,
        dropout_seed=5,
    )  # fmt: skip


def test_tiles_outside_the_ranges_are_not_read(gpu):
    q, k, v = gpu.inputs(70, 2048)
    ranges = torch.tensor([[0, 4], [1500, 1600]], device="cuda").expand(1, 70, 2, 2)
    clean = tilewise.attention(q, k, v, key_ranges=ranges, backend=gpu.backend)
    gpu.assert_right({"out": clean}, q, k, v, key_ranges=ranges)
    v[:, :, 128:1408] = v[:, :, 1600:] = torch.nan  # a weight of 0 would not remove it
    assert torch.equal(tilewise.attention(q, k, v, key_ranges=ranges, backend=gpu.backend), clean)


def test_an_index_past_the_keys_is_hidden(gpu):
    q, k, v = gpu.inputs(2, 100)
    listed = torch.randint(0, 100, (2, 1, 2, 20), device="cuda")
    wild, none = listed.clone(), listed.clone()
    wild[..., :3], none[..., :3] = torch.tensor([100, 2**32 + 5, -(2**40)], device="cuda"), -1
    assert torch.equal(*(tilewise.attention(q, k, v, key_indices=x, backend=gpu.backend) for x in (wild, none)))
