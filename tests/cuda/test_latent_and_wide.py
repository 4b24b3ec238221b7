"""Hopper's kernel for latent attention, for listed keys, and for heads of up to 512."""

import itertools
import math

import pytest
from support.gpu import ints

import tilewise
from tilewise._native import poisoned_outputs

torch = pytest.importorskip("torch")

FORMS = pytest.mark.parametrize("form", ["latent", "wide"])


@pytest.fixture
def gpu(gpu_path):
    made = gpu_path("cuda:sm90", "bfloat16")
    torch.manual_seed(0)
    return made


def starts(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def inputs(gpu, form, rows, keys, d=None, dv=512):
    """The arguments of a call, given the shapes of q and k without their last axis."""
    if form == "wide":
        return {"q": gpu.random(*rows, d or 512), "k": gpu.random(*keys, d or 512), "v": gpu.random(*keys, dv)}
    cache = gpu.random(*keys, dv + (d or 64))
    return {"q": gpu.random(*rows, d or 64), "k": cache[..., dv:], "v": cache[..., :dv], "qv": gpu.random(*rows, dv)}


def run(gpu, call, **options):
    function = tilewise.attention_varlen if "cu_seqlens_q" in options else tilewise.attention
    with poisoned_outputs():
        return function(**call, **options, return_lse=True, backend=gpu.backend)


def check(gpu, call, **options):
    out, lse = run(gpu, call, **options)
    gpu.assert_right({"out": out, "lse": lse}, **call, **options)


def spoil(call, *place):
    call["k"][place] = call["v"][place] = math.nan


def paged(gpu, form, rows, lengths, page_size):
    """A call whose pages are shuffled, with NaN in every row that holds no key."""
    most = -(-max(lengths) // page_size)
    call = inputs(gpu, form, rows, (len(lengths) * most, 1, page_size))
    table = torch.randperm(len(lengths) * most, device="cuda").view(len(lengths), most)
    for b, length in enumerate(lengths):
        unused = torch.arange(length, most * page_size, device="cuda")
        spoil(call, table[b, unused // page_size], 0, unused % page_size)
    return call, {"page_table": table, "kv_lens": ints(lengths)}


@FORMS
@pytest.mark.parametrize(("heads", "nq"), [(16, 1), (20, 5), (128, 1), (64, 3), (128, 2)])  # one to four tiles
def test_decoding_splits_keys_by_their_real_lengths(gpu, form, heads, nq):
    lengths = [1500, 0, 1, 64, 333]
    call = inputs(gpu, form, (5, heads, nq), (5, 1, 1536))
    for b, length in enumerate(lengths):
        spoil(call, b, 0, slice(length, None))
    check(gpu, call, causal=True, kv_lens=ints(lengths), sinks=gpu.random(heads).float() + 4)


@FORMS
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (70, 9)}, {"causal": True, "q_offset": -100}])
def test_prefill(gpu, form, options):
    check(gpu, inputs(gpu, form, (2, 4, 210), (2, 2, 250)), **options)


@pytest.mark.parametrize(
    ("form", "d", "dv"),
    [("latent", 32, 256), ("latent", 8, 8), ("wide", 264, 264), ("wide", 64, 320), ("wide", 504, 72)],
)
def test_narrower_heads(gpu, form, d, dv):
    check(gpu, inputs(gpu, form, (2, 6, 17), (2, 1, 700), d, dv), causal=True)


@pytest.mark.parametrize(("form", "d", "dv"), [("latent", 64, 256), ("wide", 320, 320), ("wide", 264, 448)])
def test_the_padding_of_narrower_heads_keeps_nothing_of_an_earlier_tile(gpu, form, d, dv):
    """Rows pass through the buffers of the keys on their way out, and each block takes several tiles."""
    call = inputs(gpu, form, (2, 64, 192), (2, 4, 192), d, dv)
    clean = run(gpu, call)[0]
    call["q"][0] = math.nan
    assert torch.equal(run(gpu, call)[0][1], clean[1])
    gpu.assert_right({"out": clean[1:, :16]}, **{name: x[1:, : x.shape[1] // 4] for name, x in call.items()})


@FORMS
@pytest.mark.parametrize("options", [{"scale": -0.1}, {"scale": 0.0}, {"scale": 40.0}, {"scale": 0.3, "softcap": 5.0}])
def test_any_scale(gpu, form, options):
    check(gpu, inputs(gpu, form, (1, 8, 2), (1, 1, 500)), causal=True, **options)


@FORMS
def test_float16_and_rising_scores(gpu_path, form):
    gpu = gpu_path("cuda:sm90", "float16")
    call = inputs(gpu, form, (1, 4, 40), (1, 1, 256))
    call["k"] *= torch.linspace(0, 30, 256, device="cuda").view(-1, 1)  # every block moves m
    check(gpu, call)


@FORMS
@pytest.mark.parametrize("page_size", [1, 16, 64, 100, 128])
def test_pages_before_the_window_are_never_read(gpu, form, page_size):
    lengths, left = [900, 5, 517], 400
    call, options = paged(gpu, form, (3, 40, 3), lengths, page_size)
    for b, length in enumerate(lengths):
        freed = options["page_table"][b, : max(length - 3 - left, 0) // page_size]
        spoil(call, freed.clone())
        freed.fill_(1 << 30)
    check(gpu, call, window=(left, 0), **options)


@FORMS
@pytest.mark.parametrize(("queries", "keys"), [([1, 0, 3, 1], [700, 9, 130, 0]), ([150, 1, 0, 40], [150, 70, 3, 20])])
def test_packed_sequences(gpu, form, queries, keys):
    call = inputs(gpu, form, (sum(queries), 12), (sum(keys), 2))
    check(gpu, call, cu_seqlens_q=starts(queries), cu_seqlens_k=starts(keys), causal=True)


def test_packed_queries_on_pages(gpu):
    call, options = paged(gpu, "latent", (7, 32), [600, 64, 200], 64)
    check(gpu, call, cu_seqlens_q=starts([1, 4, 2]), cu_seqlens_k=None, causal=True, **options)


def test_v_may_be_a_view_of_the_first_columns_of_k(gpu):
    k = gpu.random(2, 1, 300, 576)
    check(gpu, {"q": gpu.random(2, 16, 2, 576), "k": k, "v": k[..., :512]}, causal=True)


@FORMS
@pytest.mark.parametrize(("heads", "nq", "count"), [(128, 3, 200), (10, 20, 64), (160, 1, 700), (16, 2, 0)])
def test_listed_keys_may_be_negative_repeated_or_hidden(gpu, form, heads, nq, count):
    call = inputs(gpu, form, (2, heads, nq), (2, 2, 300))
    spoil(call, 1, slice(None), slice(170, None))
    indices = torch.randint(-30, 300, (2, 2, nq, count), device="cuda")
    indices[0, 0, 0] = -1
    check(gpu, call, key_indices=indices, kv_lens=ints([300, 170]), causal=True, sinks=gpu.random(heads).float())


@pytest.mark.parametrize("page_size", [1, 64])
def test_listed_keys_on_pages(gpu, page_size):
    call, options = paged(gpu, "latent", (6, 128), [500, 90], page_size)
    indices = torch.randint(-1, 500, (6, 1, 384), device="cuda", dtype=torch.int32)
    check(gpu, call, cu_seqlens_q=starts([4, 2]), cu_seqlens_k=None, key_indices=indices, window=(300, 0), **options)


@FORMS
@pytest.mark.parametrize("kind", ["causal", "ragged", "packed", "listed", "shares"])
def test_a_block_takes_many_tiles(gpu, form, kind):
    batch, heads, nq, nk = (300, 64, 2, 400) if kind == "shares" else (6, 16, 500, 200)
    call, options = inputs(gpu, form, (batch, heads, nq), (batch, 1, nk)), {"causal": True, "q_offset": 30}
    if kind in ("ragged", "shares"):
        options = {"kv_lens": torch.randint(0, nk, (batch,), device="cuda")}
    if kind == "listed":
        options["key_indices"] = torch.randint(-1, nk, (batch, 1, nq, 70), device="cuda")
    if kind == "packed":
        call = {name: x.transpose(1, 2).flatten(0, 1) for name, x in call.items()}
        options |= {"cu_seqlens_q": starts([1, 999, 0, 1700, 300]), "cu_seqlens_k": starts([200, 300, 100, 590, 10])}
    out, lse = run(gpu, call, **options)
    tilewise.assert_close(out, lse=lse, **call, **options)
    assert torch.equal(run(gpu, call, **options)[0], out)


@pytest.mark.parametrize(
    ("d", "options", "reason"),
    [(128, {}, "D must be at most 64"), (64, {"alibi_slopes": [1.0] * 4}, "alibi_slopes"), (12, {}, "multiples of 8")],
)
def test_a_refusal_names_the_limit(gpu, d, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        run(gpu, inputs(gpu, "latent", (1, 4, 1), (1, 1, 64), d), **options)


@pytest.mark.parametrize(("heads", "nk"), [(3, 900), (3, 5000), (70, 9000), (3, 40000)])
def test_a_tile_may_have_a_part_on_every_multiprocessor(gpu, heads, nk):
    call = inputs(gpu, "latent", (1, heads, 1), (1, 1, nk))
    out, lse = run(gpu, call, scale=0.15)
    tilewise.assert_close(out, lse=lse, **call, scale=0.15)


def in_codes(call, dtype, scales):
    """The call with its cache in 8 bits. Its NaN stay in FP8 codes, and in scales for each token."""
    cache = torch.cat([call["v"], call["k"]], -1).float()
    step = cache.abs().amax(-1, keepdim=True) / 127 if scales == "token" else torch.full((1,), 0.043, device="cuda")
    codes = cache / step
    codes = (codes.nan_to_num().round().clamp(-128, 127) if dtype == "int8" else codes).to(getattr(torch, dtype))
    dv, step = call["v"].shape[-1], 0.043 if scales == "number" else step
    return call | {"k": codes[..., dv:], "v": codes[..., :dv], "k_scale": -2 * step, "v_scale": step}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize("scales", ["number", "tensor", "token"])
def test_codes_on_pages(gpu, dtype, scales):
    call, options = paged(gpu, "latent", (3, 40, 2), [900, 5, 517], 16)
    check(gpu, in_codes(call, dtype, scales), causal=True, **options)


@pytest.mark.parametrize(("d", "dv"), [(64, 512), (16, 208)])
def test_codes_of_listed_keys(gpu, d, dv):
    call = in_codes(inputs(gpu, "latent", (2, 70, 3), (2, 1, 300), d, dv), "float8_e4m3fn", "token")
    check(gpu, call, key_indices=torch.randint(-30, 300, (2, 1, 3, 400), device="cuda"))


def test_codes_of_which_v_is_a_view(gpu):
    k = gpu.random(2, 1, 300, 576).to(torch.float8_e4m3fn)
    check(gpu, {"q": gpu.random(2, 16, 2, 576), "k": k, "v": k[..., :512]}, k_scale=0.7, v_scale=0.7)
