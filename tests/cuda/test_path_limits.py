"""A named path refuses what lies outside its limits, and `cuda` takes it."""

import pytest

import tilewise

torch = pytest.importorskip("torch")


def assert_only_cuda_takes(gpu, reason, q, k, v):
    with pytest.raises(NotImplementedError, match=f"{gpu.backend} cannot run this call: .*{reason}"):
        tilewise.attention(q, k, v, backend=gpu.backend)
    gpu.assert_right({"out": tilewise.attention(q, k, v, backend="cuda")}, q, k, v)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cuda:sm80", "float32"), ("cuda:sm90", "float32"), ("cuda:f32", "float16"), ("cuda:f32", "bfloat16")],
)
def test_a_path_takes_only_its_dtypes(gpu_path, backend, dtype):
    gpu = gpu_path(backend, dtype)
    assert_only_cuda_takes(gpu, "float32", *gpu.inputs(40, 50))


def test_sm90_needs_head_sizes_in_eights(gpu_path):
    gpu = gpu_path("cuda:sm90", "bfloat16")
    assert_only_cuda_takes(gpu, "multiples of 8", *gpu.inputs(40, 50, d=37))


@pytest.mark.parametrize("columns", [slice(1, 65), slice(0, 128, 2)], ids=["unaligned", "spaced"])
def test_sm90_needs_aligned_rows(gpu_path, columns):
    gpu = gpu_path("cuda:sm90", "bfloat16")
    assert_only_cuda_takes(gpu, "16 bytes", *(x[..., columns] for x in gpu.inputs(40, 50, d=128)))


def test_sm90_names_the_arguments_that_it_takes_only_apart(gpu_path):
    gpu = gpu_path("cuda:sm90", "bfloat16")
    ranges = torch.tensor([0, 9], dtype=torch.int32, device="cuda").expand(1, 40, 1, 2)
    with pytest.raises(NotImplementedError, match="a head size over 256 together with key_ranges"):
        tilewise.attention(*gpu.inputs(40, 50, d=512), key_ranges=ranges, backend=gpu.backend)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("nq", [1, 70])
def test_every_path_takes_the_usual_head_sizes(gpu, nq, d):
    q, k, v = gpu.inputs(nq, 90, d)
    gpu.assert_right({"out": tilewise.attention(q, k, v, backend=gpu.backend)}, q, k, v)


def test_a_sequence_past_2_to_the_29_is_refused(gpu):
    q, k, _ = gpu.inputs(1, 1)
    k = k.expand(-1, -1, 2**29 + 1, -1)
    with pytest.raises(NotImplementedError, match=gpu.backend):
        tilewise.attention(q, k, k, backend=gpu.backend)


@pytest.mark.parametrize(("batch", "nq", "nk"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 200, 0)])
def test_empty_tensors(gpu, batch, nq, nk):
    out, lse = tilewise.attention(*gpu.inputs(nq, nk, batch=batch), return_lse=True, backend=gpu.backend)
    assert torch.equal(out, out.new_zeros(batch, 4, nq, 64))
    assert torch.equal(lse, lse.new_full((batch, 4, nq), -torch.inf))
