"""`key_ranges`, dropout and freed pages on `cuda:sm90`, which skips what is hidden and masks only at the edges."""

import pytest
from support.gpu import ints, needs

import tilewise

torch = pytest.importorskip("torch")

PATH = "cuda:sm90"


@pytest.fixture(autouse=True)
def hopper():
    needs(PATH)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def inputs(nq, nk, d, batch=2, heads=4, kv_heads=2, dtype=torch.bfloat16):
    return random(batch, heads, nq, d, dtype=dtype), *random(2, batch, kv_heads, nk, d, dtype=dtype)


def ranges(pattern, nq, nk):
    """`[Nq, R, 2]`, for queries that stand at the end of the keys."""
    at = torch.arange(nq, device="cuda") + nk - nq
    cuts = ints([-nq, nk // 9, nk // 9 + 1, nk // 2 - 3, nk * 7 // 8, nk])
    document = torch.searchsorted(cuts, at, right=True)
    scattered = torch.randint(-20, nk + 20, (8, nq), device="cuda")
    spans = {
        "documents": [(cuts[document - 1], cuts[document])],
        "left padding": [(nk * 2 // 5, at + 1)],
        "prefix": [(0, nk // 3), (nk // 3, at + 1)],
        "chunks": [(at // 128 * 128, at // 128 * 128 + 128)],
        "sinks": [(0, 4), (at - 150, at + 1)],
        "reversed": [(nk - at - 70, nk - at)],
        "scattered": [(start, start + 5 * i) for i, start in enumerate(scattered)],
    }[pattern]
    found = torch.stack([torch.stack([at * 0 + end for end in span], -1) for span in spans], 1)
    return found.cummax(-1).values


PATTERNS = ["documents", "left padding", "prefix", "chunks", "sinks", "reversed", "scattered"]


def check(q, k, v, backward=True, deterministic=False, **options):
    attend = tilewise.attention_varlen if "cu_seqlens_q" in options else tilewise.attention
    out, lse = attend(q, k, v, return_lse=True, backend=PATH, **options)
    gradients = {}
    if backward:
        dout = torch.randn_like(out)
        found = tilewise.attention_backward(
            dout, q, k, v, out, lse, deterministic=deterministic, backend=PATH, **options
        )
        gradients = {name: x for name, x in found._asdict().items() if x is not None} | {"dout": dout}
    tilewise.assert_close(out, q, k, v, lse, **gradients, **options)


@pytest.mark.parametrize("d", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(pattern, d):
    check(*inputs(700, 901, d), key_ranges=ranges(pattern, 700, 901)[None], causal=d == 128)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("pattern", ["documents", "sinks"])
def test_long_sequences_with_wide_gaps(pattern, d):
    seen = ranges(pattern, 4500, 9000)[None].int()
    check(*inputs(4500, 9000, d, 1, 2, 1), deterministic=d == 64, key_ranges=seen, causal=True)


def other_options(name, nq, nk):
    return {
        "window": {"window": (200, 30), "kv_lens": ints([nk, nk // 2]), "q_offset": ints([nk - nq, -40])},
        "softcap": {"softcap": 5.0, "alibi_slopes": torch.rand(4, device="cuda") / 20, "sinks": random(4).float()},
        "mask": {"mask": random(2, 1, nq, nk) > -1},
        "bias": {"bias": random(1, 4, nq, nk)},
        "blocks": {"block_mask": random(2, 4, -(-nq // 128), -(-nk // 128)) > -1},
    }[name]


OTHERS = ["window", "softcap", "mask", "bias", "blocks"]


@pytest.mark.parametrize(("nq", "nk", "d"), [(400, 528, 64), (330, 400, 128), (1100, 104, 64)])
@pytest.mark.parametrize("name", OTHERS)
def test_ranges_with_other_options(name, nq, nk, d):
    seen = torch.stack([ranges("sinks", nq, nk), ranges("prefix", nq, nk)])
    check(*inputs(nq, nk, d, dtype=torch.bfloat16), key_ranges=seen, **other_options(name, nq, nk))


@pytest.mark.parametrize("dropout", [None, 0.2])
@pytest.mark.parametrize("lengths", [[(300, 300), (0, 9), (1, 70), (450, 520)], [(1, 5000), (3, 900), (200, 3000)]])
def test_packed_prompts_and_serving_batches(lengths, dropout):
    starts = [ints([0, *sizes]).cumsum(0) for sizes in zip(*lengths, strict=True)]
    q, (k, v) = random(int(starts[0][-1]), 8, 128), random(2, int(starts[1][-1]), 2, 128)
    options = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "causal": True}
    options |= {"dropout": dropout, "dropout_seed": 7} if dropout else {}
    check(q, k, v, key_ranges=torch.cat([ranges("sinks", *sizes) for sizes in lengths]), **options)


def test_keys_far_outside_the_ranges_are_not_loaded():
    """The specification lets them spoil a row, so a NaN there shows whether they were read."""
    q, k, v = inputs(512, 4096, 128)
    options = {"key_ranges": ranges("sinks", 512, 4096)[None], "backend": PATH}
    dout, results = torch.randn_like(q), []
    for _ in range(2):
        out, lse = tilewise.attention(q, k, v, return_lse=True, **options)
        results.append([out, *tilewise.attention_backward(dout, q, k, v, out, lse, deterministic=True, **options)[:3]])
        k[:, :, 128:3200] = v[:, :, 128:3200] = torch.nan
    assert all(map(torch.equal, *results))


def test_wild_ranges_are_clamped():
    q, k, v = inputs(200, 300, 64)
    wild = torch.tensor([[-(2**63), 40], [250, 2**63 - 1], [2**32, 2**32 + 99], [200, 100]], device="cuda")
    out = tilewise.attention(q, k, v, key_ranges=wild.expand(1, 200, 4, 2), backend=PATH)
    tilewise.assert_close(out, q, k, v, key_ranges=ints([[0, 40], [250, 300]]).expand(1, 200, 2, 2))


@pytest.mark.parametrize("page", [1, 16, 48, 256])
@pytest.mark.parametrize("nq", [3, 333])
@pytest.mark.parametrize("packed", [False, True])
def test_pages_before_the_window_are_never_read(packed, nq, page):
    keys, left = 1001, 100
    count, freed = -(-keys // page), (keys - nq - left) // page
    q, (k, v) = random(1, 4, nq, 128), random(2, count + 1, 2, page, 128)
    k[0] = v[0] = torch.nan
    table = torch.arange(1, count + 1, device="cuda")[None]
    table[:, :freed] = 0
    options = {"page_table": table, "kv_lens": ints([keys]), "window": (left, 0)}
    if packed:
        q, options = q[0].transpose(0, 1), options | {"cu_seqlens_q": ints([0, nq]), "cu_seqlens_k": None}
    check(q, k, v, backward=False, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("nq", "nk", "d"), [(300, 517, 64), (128, 128, 32), (260, 390, 80), (400, 400, 128)])
def test_dropout(nq, nk, d, dtype):
    seed = torch.tensor(-12345678901234, device="cuda") if d > 64 else 2**63 + 5
    check(*inputs(nq, nk, d, dtype=dtype), dropout=0.3, dropout_seed=seed, causal=d == 128)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("name", OTHERS)
def test_dropout_with_other_options(name, d):
    check(*inputs(330, 400, d), dropout=0.1, dropout_seed=3, **other_options(name, 330, 400))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "d"), [(128, 64), (1024, 40), (1152, 64), (300, 256)])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_every_shape_of_kernel(softcap, n, d, dtype):
    options = {"key_ranges": ranges("documents", n, n)[None], "softcap": softcap}
    if d < 256 and softcap:
        options |= {"dropout": 0.1, "dropout_seed": 1}
    check(*inputs(n, n, d, 1, 64 if n > 1000 else 2, dtype=dtype), backward=n < 1000, **options)


def test_calls_outside_the_limits_are_refused():
    with pytest.raises(NotImplementedError, match="the bias has the dtype of q"):
        tilewise.attention(*inputs(70, 70, 64), dropout=0.1, bias=random(70, 70).float(), backend=PATH)
    with pytest.raises(NotImplementedError, match="dropout only with head sizes up to 128"):
        tilewise.attention(*inputs(70, 70, 256), dropout=0.1, backend=PATH)
