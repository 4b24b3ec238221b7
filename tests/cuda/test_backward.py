"""The CUDA backward kernels against the golden gradients. They are given the golden `out` and `lse`, rounded."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.gpu import needs
from support.gradients import (
    DENSE,
    DEVICE,
    GENERAL,
    GENERAL_KERNELS,
    HQ,
    KERNELS,
    PLAIN,
    Inputs,
    additive,
    check,
    garbage_mask_and_bias,
    garbage_past_kv_lens,
    key_padding,
    on_gpu,
    run,
)

import tilewise
from tilewise import _native
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import judge
from tilewise.reference.contract.call import Call

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("kernel", KERNELS)
def test_plain_options(kernel, name, d):
    check(kernel, PLAIN[name], d, statistical=name in ("full", "causal"))


@pytest.mark.parametrize("d", [40, 128, 200])
@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.parametrize("kernel", GENERAL_KERNELS)
def test_general_options(kernel, name, d):
    check(kernel, GENERAL[name], d)


# The copy engine can load a mask or bias with rows of 272 keys, but not of 270.
DENSE_SIZES = {
    "f32": [(40, 270), (200, 270)],
    "sm80-f16": [(128, 272)],
    "sm80-bf16": [(40, 270), (200, 270)],
    "sm90-f16": [(64, 272), (96, 272), (128, 270)],
    "sm90-bf16": [(40, 270), (64, 272), (128, 272)],
}


@pytest.mark.parametrize(
    ("kernel", "d", "nk"), [(name, *size) for name, sizes in DENSE_SIZES.items() for size in sizes]
)
@pytest.mark.parametrize("name", DENSE)
def test_masks_and_biases(kernel, name, d, nk):
    check(kernel, DENSE[name], d, nk=nk)


@pytest.mark.parametrize("kernel", ["sm80-bf16", "sm90-bf16"])
def test_more_hidden_tiles_in_a_row_than_a_warp_has_lanes(kernel):
    def scenario(x):
        rows = np.arange(x.nq)[:, None]
        return x.set(mask=((rows < 70) | (rows > 2300)) & x.flags(0.9, x.nq, x.nk))

    check(kernel, scenario, 72, nq=2400, nk=4608, batch=1, heads=(1, 1))


@pytest.mark.parametrize("kernel", ["sm80-bf16", "sm90-bf16"])
def test_a_bias_for_each_key_that_needs_no_gradient(kernel):
    path, dtype, _ = KERNELS[kernel]
    needs(path)
    x = Inputs(dtype, 64, nk=272)
    x.dlse = None
    call = x.set(bias=additive(x, key_padding(x), -1e9)).call()
    leaves = [on_gpu(x).requires_grad_() for x in (call.q, call.k, call.v)]
    tilewise.attention(*leaves, bias=on_gpu(call.options["bias"]), backend=path).backward(on_gpu(call.dout))
    expected = expect(call)
    for name, leaf in zip(("dq", "dk", "dv"), leaves, strict=True):
        assert judge(leaf.grad.float().cpu().numpy(), expected[name]).passes(), name


SHORT = {
    "full": PLAIN["full"],
    "empty-rows": PLAIN["empty-rows"],
    "garbage": lambda x: garbage_past_kv_lens(x, (x.nk - 9, 0)),
    **{name: DENSE[name] for name in ("padded-causal", "padded-by-lowest", "bias-shared")},
}


@pytest.mark.parametrize(
    ("nq", "nk", "d", "dv"), [(49, 49, 32, 32), (150, 64, 40, 56), (1100, 77, 40, 40), (200, 128, 96, 128)]
)
@pytest.mark.parametrize("name", SHORT)
def test_one_tile_of_keys(name, nq, nk, d, dv):
    check("sm90-bf16-deterministic", SHORT[name], d, dv, nq=nq, nk=nk)


ONE_TILE = SHORT | DENSE | {name: PLAIN[name] for name in ("window", "zero-scale", "very-negative-scores")}
ONE_TILE["garbage-bias"] = lambda x: garbage_mask_and_bias(x, (x.nk - 9, 0))


@pytest.mark.parametrize(
    ("kernel", "nq", "nk", "d", "dv"), [("sm80-bf16", 49, 49, 32, 32), ("sm80-f16", 21, 64, 64, 40)]
)
@pytest.mark.parametrize("name", ONE_TILE)
def test_one_tile_of_scores(name, kernel, nq, nk, d, dv):
    check(kernel, ONE_TILE[name], d, dv, nq=nq, nk=nk, heads=(HQ, HQ))


@pytest.mark.parametrize("shape", [(), (3,), (300, 1)], ids=["shared", "per-head", "per-sequence"])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("kernel", ["sm80-bf16", "sm90-bf16"])
def test_a_bias_that_many_short_sequences_share(kernel, ragged, shape):
    def scenario(x):
        return x.set(bias=x.normal(*shape, 7, 9), **({"kv_lens": x.rng.integers(0, 10, 300)} if ragged else {}))

    check(kernel, scenario, 16, nq=7, nk=9, batch=300, heads=(3, 3))


@pytest.mark.parametrize(
    ("n", "names"), [(49, ["short"]), (100, ["prepare", "tile"]), (200, ["prepare", "tile", "round_dq"])]
)
def test_short_sequences_take_fewer_kernels(n, names, kernels_of):
    arguments = random_call("cuda:sm90", 2, 4, n, 32)
    launched = kernels_of(lambda: tilewise.attention_backward(*arguments))
    assert [re.search(r"(\w+)_kernel", kernel.name)[1] for kernel in launched] == names


@pytest.mark.parametrize(("nk", "d"), [(33, 24), (200, 64), (130, 256)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_many_queries_on_few_keys(kernel, nk, d):
    check(kernel, lambda x: x.set(causal=True, q_offset=-100), d, nq=1700, nk=nk, batch=1, heads=(2, 1))


@pytest.mark.parametrize(("d", "dv"), [(8, 8), (80, 80), (96, 96), (192, 128), (32, 256)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_head_sizes(kernel, d, dv):
    check(kernel, PLAIN["causal"], d, dv, arrange=lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))


@pytest.mark.parametrize(("d", "dv"), [(1, 1), (37, 3), (64, 64), (255, 129)])
@pytest.mark.parametrize("kernel", GENERAL_KERNELS)
def test_odd_head_sizes_and_strides(kernel, d, dv):
    check(kernel, PLAIN["causal"], d, dv, arrange=lambda x: x.repeat_interleave(2, -1)[..., 1::2])


@pytest.mark.parametrize(("batch", "nq", "nk"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (1, 1, 1), (1, 1, 700), (1, 700, 1)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_lengths(kernel, batch, nq, nk):
    check(kernel, lambda x: x.set(sinks=x.normal(1)), 64, batch=batch, nq=nq, nk=nk, heads=(1, 1))


@pytest.mark.parametrize(
    ("batch", "nq", "nk"), [(2, 100, 200), (2, 200, 200), (70, 130, 9)], ids=["whole", "split", "halves"]
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_groups_of_heads(kernel, batch, nq, nk):
    check(kernel, lambda x: x.set(causal=True, q_offset=0), 64, batch=batch, nq=nq, nk=nk, heads=(12, 3))


@pytest.mark.parametrize(("d", "heads"), [(64, (16, 2)), (128, (8, 2)), (96, (6, 2))])
def test_long_causal_groups_are_cut_up_even_on_a_full_gpu(d, heads):
    dout, q, k, v, _, _ = random_call("cuda:sm90", 40, heads[0], 700, d)
    k, v = k[:, : heads[1]], v[:, : heads[1]]
    out, lse = tilewise.attention(q, k, v, causal=True, return_lse=True)
    with _native.poisoned_outputs():
        gradients = tilewise.attention_backward(dout, q, k, v, out, lse, causal=True, backend="cuda:sm90")
    assert all(x.isfinite().all() for x in gradients[:3])
    last = [x[-1:].float().cpu().numpy().astype(ml_dtypes.bfloat16) for x in (q, k, v, dout)]
    expected = expect(Call(*last[:3], {"causal": True}, dout=last[3]))
    for name in ("dq", "dk", "dv"):
        assert judge(getattr(gradients, name)[-1:].float().cpu().numpy(), expected[name]).passes(), name


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("kernel", KERNELS)
def test_packed_sequences_do_not_see_their_neighbours(kernel, d):
    def scenario(x):
        x.q[130:133] = x.dout[130:133] = x.k[200:205] = x.v[200:205] = x.k[-50:] = x.v[-50:] = np.nan
        return x.set(causal=True, kv_lens=np.array([200, 0, 5, 40, 1, 0, 250]), sinks=x.normal(HQ))

    check(kernel, scenario, d, lengths=([130, 0, 3, 0, 64, 9, 257], [200, 0, 5, 40, 1, 0, 300]))


def random_call(path, *shape, dtype=None, **options):
    """The arguments of a backward call that is too large for the golden answer."""
    needs(path)
    dtype = dtype or (torch.float32 if path == "cuda:f32" else torch.bfloat16)
    dout, q, k, v = (torch.randn(*shape, device=DEVICE, dtype=dtype) for _ in range(4))
    return dout, q, k, v, *tilewise.attention(q, k, v, return_lse=True, **options)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("path", _native.PATHS["cuda"])
def test_deterministic_gives_the_same_bits(path, d):
    arguments = random_call(path, 2, 12, 1500, d, causal=True)
    runs = [tilewise.attention_backward(*arguments, causal=True, deterministic=True, backend=path) for _ in range(5)]
    assert all(torch.equal(x, y) for again in runs[1:] for x, y in zip(runs[0][:3], again[:3], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["cuda:sm80", "cuda:sm90"])
def test_tensors_past_2_to_the_31_elements(path):
    needs(path)
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("it needs 48 GB of free GPU memory")
    arguments = random_call(path, 2**13 + 1, 16, 128, 128)
    whole = tilewise.attention_backward(*arguments, backend=path)
    # With one tile of keys, even the sums of dQ have a single order.
    last = tilewise.attention_backward(*(x[-1:].clone() for x in arguments), backend=path)
    assert all(torch.equal(x[-1:], y) for x, y in zip(whole[:3], last[:3], strict=True))


@pytest.mark.parametrize(
    ("scenario", "d", "arrange", "limit"),
    [
        (DENSE["mask"], 192, lambda x: x, "mask"),
        (GENERAL["bias-per-key"], 64, lambda x: x, "dbias"),
        (GENERAL["small-blocks"], 64, lambda x: x, "multiples of 128"),
        (PLAIN["full"], 36, lambda x: x, "multiples of 8"),
        (PLAIN["full"], 64, lambda x: x.repeat_interleave(2, -1)[..., ::2], "contiguous rows"),
        (PLAIN["full"], 64, lambda x: torch.nn.functional.pad(x, (4, 4))[..., 4:-4], "16 bytes"),
    ],
)
def test_sm90_states_its_limits_and_cuda_goes_past_them(scenario, d, arrange, limit):
    needs("cuda:sm90")
    call = scenario(Inputs("bfloat16", d)).call()
    expected = expect(call)
    with pytest.raises(NotImplementedError, match=limit):
        run(call, expected, "cuda:sm90", arrange=arrange)
    assert judge(run(call, expected, "cuda", arrange=arrange).dq.float().cpu().numpy(), expected["dq"]).passes()
