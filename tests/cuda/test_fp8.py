"""The FP8 kernels of Hopper: every shape of kernel, their scales, and the range and the sums of their weights."""

import itertools

import pytest

import tilewise
from tilewise._native import poisoned_outputs

torch = pytest.importorskip("torch")

WIDTHS = [64, 128, 256]


@pytest.fixture
def gpu(gpu_path):
    path = gpu_path("cuda:sm90", "float32")
    torch.manual_seed(0)
    return path


def codes(*tensors):
    return [x.to(torch.float8_e4m3fn) for x in tensors]


def scales(*shape):
    return 0.5 + torch.rand(shape, device="cuda")


def check(gpu, q, k, v, **options):
    function = tilewise.attention_varlen if "cu_seqlens_q" in options else tilewise.attention
    with poisoned_outputs():
        out, lse = function(q, k, v, return_lse=True, backend=gpu.backend, **options)
    tilewise.assert_close(out, q, k, v, lse=lse, **options)
    return out


@pytest.mark.parametrize(("d", "dv"), [(16, 16), (64, 64), (80, 48), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 30), "out_dtype": "float16"}], ids=str)
def test_every_width(gpu, d, dv, options):
    q, k, _ = gpu.inputs(333, 700, d)
    check(gpu, *codes(3 * q, k, gpu.random(2, 2, 700, dv)), **options)


@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("nq", [128, 384])
def test_a_block_works_through_many_tiles(gpu, d, nq):
    q, k, v = gpu.inputs(nq, 400, d, batch=8, heads=48, kv_heads=6)
    lengths = torch.tensor([400, 0, 1, 127, 128, 129, 257, 399], device="cuda")
    unused = (torch.arange(400, device="cuda") >= lengths[:, None])[:, None, :, None]
    k, v = (x.masked_fill(unused, torch.nan) for x in (k, v))
    factors = {"q_scale": scales(8, 48, 1, 1), "k_scale": scales(8, 6, 1, 1), "v_scale": scales(8, 6, 1, 1)}
    check(gpu, *codes(3 * q, k, v), causal=True, kv_lens=lengths, **factors)


@pytest.mark.parametrize("d", WIDTHS)
def test_each_key_meets_its_own_value(gpu, d):
    k = gpu.random(1, 1, 384, d).sign()
    q, k, v = codes(k.flip(2), k, gpu.random(1, 1, 384, d))
    out = tilewise.attention(q, k, v, scale=4.0, backend=gpu.backend)
    assert torch.equal(out, v.to(out.dtype).flip(2))


@pytest.mark.parametrize("d", WIDTHS)
def test_a_long_sum_of_one_sign_is_kept(gpu, d):
    q, k, v = gpu.inputs(70, 65536, d, batch=1, heads=1, kv_heads=1)
    q, k, v = codes(0 * q, k, 1.5 + v / 4)
    out = tilewise.attention(q, k, v, backend=gpu.backend)
    gpu.assert_right({"out": out}, q, k, v)
    assert (out.double() / v.double().mean(2, keepdim=True) - 1).abs().max() < 2**-8 + 9 * 2**-13


@pytest.mark.parametrize("slope", [-0.02, -0.004, 0.004])
@pytest.mark.parametrize("level", [-3000.0, -20.0, 0.0, 3000.0])
def test_weights_neither_saturate_nor_underflow_along_a_ramp(gpu, slope, level):
    q, k, v = gpu.inputs(40, 1500)
    q, k = q / 4, k / 4
    q[..., :2], k[..., 0], k[..., 1] = 1, (slope * torch.arange(1500, device="cuda")), 0
    if level:
        q[..., 1], k[..., 1] = abs(level) ** 0.5, level / abs(level) ** 0.5
    q, k, v = codes(q, k, v + torch.arange(1500, device="cuda")[:, None] / 500)
    gpu.assert_right({"out": tilewise.attention(q, k, v, scale=1.0, backend=gpu.backend)}, q, k, v, scale=1.0)


@pytest.mark.parametrize("d", WIDTHS)
def test_a_scale_on_the_device_may_be_zero_or_negative(gpu, d):
    factors = torch.tensor([1.5, -1.5, 0.0, 2.0**-70], device="cuda").view(4, 1, 1)
    q, k, v = gpu.inputs(150, 300, d, kv_heads=4)
    check(gpu, *codes(2 * q, k, v), causal=True, k_scale=factors, v_scale=factors.roll(1, 0), q_scale=0.75)


@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("scaled", ["q", "k", "qk", ""])
def test_scales_of_tokens_with_changed_scores(gpu, d, scaled):
    q, k, v = gpu.inputs(200, 900, d)
    options = {f"{name}_scale": scales(*x.shape[:3], 1) for name, x in (("q", q), ("k", k)) if name in scaled}
    if len(scaled) != 1:
        options |= {"softcap": 6.0, "alibi_slopes": scales(4) / 100, "sinks": 4 * scales(4)}
    check(gpu, *codes(3 * q, k, v), window=(500, 0), v_scale=0.3, **options)


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
@pytest.mark.parametrize("scale_rows", ["head", "page", "token"])
def test_packed_queries_on_pages_that_end_in_garbage(gpu, page_size, scale_rows):
    queries, lengths = [1, 200, 0, 70], torch.tensor([700, 333, 50, 70], device="cuda")
    starts = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device="cuda")
    pages = 768 // page_size
    table = torch.randperm(4 * pages, device="cuda").view(4, pages)
    unused = torch.empty(4 * pages, 1, page_size, 1, dtype=torch.bool, device="cuda")
    unused[table.flatten()] = (torch.arange(768, device="cuda") >= lengths[:, None]).view(unused.shape)
    k, v = (gpu.random(4 * pages, 2, page_size, 128).masked_fill(unused, torch.nan) for _ in "kv")
    k_scale = {
        "head": scales(2, 1, 1),
        "page": scales(4 * pages, 2, 1, 1),
        "token": scales(4 * pages, 2, page_size, 1).masked_fill(unused, torch.nan),
    }[scale_rows]
    q, k, v = codes(3 * gpu.random(sum(queries), 4, 128), k, v)
    options = {"page_table": table, "kv_lens": lengths, "causal": True, "k_scale": k_scale}
    check(gpu, q, k, v, cu_seqlens_q=starts, cu_seqlens_k=None, **options)


def test_an_empty_page_table_reads_no_scale(gpu):
    batch = 4096  # far more sequences than there are pages with a scale
    q, k, v = codes(gpu.random(batch, 2, 1, 64), *(gpu.random(1, 2, 16, 64) for _ in "kv"))
    empty = torch.zeros(batch, 0, dtype=torch.int32, device="cuda")
    options = {"page_table": empty, "kv_lens": empty.new_zeros(batch), "k_scale": scales(2, 2, 1, 1)[:1]}
    assert not check(gpu, q, k, v, **options).any()


@pytest.mark.parametrize("d", WIDTHS)
def test_a_block_mask(gpu, d):
    q, k, v = gpu.inputs(500, 700, d)
    check(gpu, *codes(3 * q, k, v), block_mask=gpu.random(2, 4, 4, 6) > 0, block_size=(128, 128))


@pytest.mark.parametrize(
    ("d", "options", "reason"),
    [
        (72, dict, "multiples of 16"),
        (64, lambda: {"out_dtype": "float32"}, "out_dtype"),
        (64, lambda: {"v_scale": scales(2, 2, 90, 1)}, "v_scale"),
        (64, lambda: {"k_scale": scales(2, 2, 90, 2)}, "along the head"),
        (64, lambda: {"bias": scales(90)}, "mask or bias"),
    ],
)
def test_a_refusal_names_its_cause(gpu, d, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        tilewise.attention(*codes(*gpu.inputs(80, 90, d)), backend=gpu.backend, **options())
