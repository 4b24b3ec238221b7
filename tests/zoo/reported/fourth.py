"""A fourth thirty reported faults, written down before any of them met a case.

As in `blind`, a threshold that the report does not give is a usual one.
"""

from dataclasses import replace
from math import gcd

import numpy as np

from ..features import at_least, at_most, between
from ..kernel import INF, F, Kernel
from .example import example, normal, transposed
from .report import FP8, Reported, ReportedExtended
from .shared import (
    ONE,
    SEVERAL,
    SIXTEEN_BITS,
    SPLIT,
    group,
    has_a_keyless_sequence,
    has_fp8_cache,
    is_dense,
    is_power_of_two,
    only_scale_of_q,
    refuse,
    rubbish,
    shape_of,
)


def has_misaligned_values(call):
    half_d, half_dv = (-(-width // 16) * 8 for width in (call.d, call.dv))
    return half_dv % gcd(32, half_d) != 0


def has_gaps_between_bias_rows(call):
    bias = call.options["bias"]
    return min(shape_of(call, "bias")[2:]) > 1 and bias.strides[-2] > bias.shape[-1] * bias.strides[-1] > 0


def has_only_v_transposed(call):
    contiguous = call.q.flags.c_contiguous and call.k.flags.c_contiguous
    return is_dense(call) and contiguous and 0 < call.v.strides[1] < call.v.strides[2]


def has_k_scale_for_each_page(call):
    return (1, 1, 1, 1, *np.shape(call.options["k_scale"]))[-4] > 1


def divide_by_zero(k, _, acc, total):
    return acc / total


def late_columns_of_dv_slip(k, gradients):
    dq, dk, dv = gradients
    dv[..., -8:] = np.roll(dv, 8, -1)[..., -8:]
    return dq, dk, dv


def bias_rows_without_gaps(k, _, i, j):
    x = k.plane("bias")
    memory = np.pad(x, ((0, 0), (0, 0), (0, x.strides[1] // x.strides[2] - x.shape[2])))
    return memory.reshape(len(x), -1).take(i[:, None] * x.shape[2] + j, 1, mode="clip").astype(F)


def values_with_strides_of_keys(k, x, name, _):
    return x.swapaxes(1, 2).reshape(x.shape) if name == "v" else x


def colliding_heads_unwritten(k, out, *_):
    block = np.arange(k.hq)
    out[~np.isin(block, block % group(k) * group(k) + block // group(k))] = np.nan
    return out


def heads_of_keys_a_query_length_apart(k, _, x):
    rows = (k.b * k.hkv + np.arange(k.hkv))[:, None] * k.given["q"].shape[2] + np.arange(x.shape[2])
    return x.reshape(-1, x.shape[3]).take(rows, 0, mode="wrap")


def key_scale_of_two_tiles_on(k, s, i, j):
    size, scales = k.given["k"].shape[2], k.factors("k")[..., 0, 0]
    own, later = (scales[k.page(x.clip(0, k.n - 1), size).clip(0, len(scales) - 1)].T for x in (j, j + 2 * k.tile))
    return s * np.where(own == 0, 1, later / own)[k.kv_heads(), None]


def value_rows_as_wide_as_keys(k, tile, x, j):
    if x is not k.v:
        return tile
    places = np.arange(k.tile)[:, None] * k.d + np.arange(k.dv)
    return tile.reshape(k.hq, -1).take(places, 1, mode="wrap")


def last_four_columns_lost(k, out, *_):
    out[..., -4:] = 0
    return out


def padded_bias(rng):
    return rng.standard_normal((8, 51), F)[:, :50]


REPORTED = [
    # The loop over the columns of V runs D / 64 times, which is never for a small head.
    Reported(
        "small_heads_skip_the_values",
        "vllm-project/vllm#34570",
        "unwritten-output head-size",
        {"page_table": True, "queries": ONE, "head_dim": at_most(63)},
        example(1, 2, 2, 1, 50, 32, page_size=16),
        {"divide": lambda k, out, *_: out + np.nan},
    ),
    # The bias is added before the cap, which also lifts its -inf to -softcap.
    Reported(
        "bias_goes_under_the_cap",
        "microsoft/onnxruntime#28379",
        "softcap finite-mask",
        {"bias": True, "softcap": True},
        example(1, 2, 2, 8, 50, 64, softcap=2.0, bias=normal(8, 50)),
        {
            "cap": lambda k, _, s: Kernel.cap(k, s + Kernel.bias(k, k.i, k.j)),
            "bias": lambda k, bias, i, j: np.zeros_like(bias),
        },
    ),
    # The backward pass takes each query head to have a KV head of its own, so a group is never summed.
    Reported(
        "backward_knows_no_groups",
        "ooples/AiDotNet.Tensors#633",
        "gradient",
        {"group": SEVERAL},
        example(1, 4, 2, 16, 16, 64, backward=True),
        {"sum_group": lambda k, _, x: x[: k.hkv]},
    ),
    # dv is stored in pieces that were sized for dk, which misplaces a few columns unless they divide its width.
    Reported(
        "dv_stored_in_pieces_of_dk",
        "Dao-AILab/flash-attention#2552",
        "gradient",
        {"head_dim": at_least(128), "dtype": SIXTEEN_BITS},
        example(1, 2, 2, 16, 16, 128, dv=96, backward=True),
        {"sweep": late_columns_of_dv_slip},
        also=has_misaligned_values,
    ),
    # The rows of a bias are found by its width and not by its stride.
    Reported(
        "bias_rows_found_by_their_width",
        "uxlfoundation/oneDNN#4618",
        "bias strides",
        {"bias": True, "queries": SEVERAL},
        example(1, 2, 2, 8, 50, 64, bias=padded_bias),
        {"bias": bias_rows_without_gaps},
        also=has_gaps_between_bias_rows,
        besides="views",
    ),
    # V is a transposed view, and Q and K are contiguous. Here V is read as if it were too.
    Reported(
        "only_values_are_transposed",
        "ROCm/pytorch#3230",
        "strides",
        {"views": True, "heads": SEVERAL},
        example(1, 2, 2, 62, 62, 128, then=lambda call: replace(call, v=transposed(call).v)),
        {"load": values_with_strides_of_keys},
        also=has_only_v_transposed,
        besides="packed page_table group",
        invented=True,
    ),
    # The split kernels for up to four queries subtract a constant in place of the maximum.
    Reported(
        "splits_subtract_a_constant",
        "pytorch/executorch#22133",
        "running-max split-merge",
        {"queries": at_most(4), "keys": SPLIT},
        example(1, 2, 2, 1, 600, 64, scale=8.0),
        {"splits": 4, "new_max": lambda k, m, *_: np.full_like(m, 5)},
        besides="scale bias alibi_slopes",
    ),
    # Latent decoding divides 0 by 0 for the empty sequences that pad a batch.
    ReportedExtended(
        "latent_padding_gives_nan",
        "vllm-project/vllm#57094",
        "empty-row",
        {"qv": True, "page_table": True, "queries": ONE},
        example(2, 2, 1, 1, 50, 64, page_size=16, lengths=[50, 0], qv=normal(2, 2, 1, 64, dtype="bfloat16")),
        {"divide": divide_by_zero},
        also=has_a_keyless_sequence,
        besides="batch",
    ),
    # The kernel for prompts starts the diagonal at the top left, also for a chunk at the end of a cache.
    Reported(
        "chunk_starts_at_the_top_left",
        "gittensor-ai-lab/sparkinfer#3",
        "causal-alignment",
        {"causal": True, "queries": SEVERAL},
        example(1, 2, 2, 8, 50, 64, causal=True),
        {"offset": lambda k, _: 0},
        also=lambda call: is_dense(call) and not call["q_offset"],
        besides="packed page_table q_offset",
    ),
    # One query's group of heads is turned into rows, whose order the sinks do not follow.
    Reported(
        "sinks_of_a_group_out_of_order",
        "sgl-project/sgl-kernel-xpu#254",
        "sinks gqa-mapping",
        {"sinks": True, "queries": ONE, "group": SEVERAL},
        example(1, 4, 2, 1, 20, 64, sinks=np.arange(4, dtype=F)),
        {"sinks": lambda k, sinks: np.roll(sinks.reshape(k.hkv, -1), 1, 1).reshape(sinks.shape)},
        invented=True,
    ),
    # A block finds its head with the group size in place of the number of KV heads, so some heads have no block.
    Reported(
        "blocks_collide_on_heads",
        "HazyResearch/HipKittens#22",
        "unwritten-output gqa-mapping",
        {"group": SEVERAL, "dtype": ["bfloat16"]},
        example(1, 8, 2, 16, 16, 64),
        {"divide": colliding_heads_unwritten},
        also=lambda call: call["heads"] != call["group"] ** 2,
    ),
    # Past 1,024 keys, decoding falls back to a kernel that has no sinks.
    Reported(
        "long_decode_has_no_sinks",
        "chrishayuk/larql#237",
        "sinks",
        {"sinks": True, "queries": ONE, "keys": at_least(1025)},
        example(1, 2, 2, 1, 1100, 64, sinks=np.full(2, 7, F)),
        {"add_sink": lambda k, _, state: state},
    ),
    # Decoding multiplies the bias by the scale too.
    Reported(
        "decode_scales_the_bias",
        "tenstorrent/tt-metal#55337",
        "bias",
        {"bias": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 64, bias=normal(1, 50)),
        {"bias": lambda k, bias, i, j: np.where(bias == -INF, bias, bias * k.scale())},
    ),
    # Decoding from pages calls a kernel that divides the scale by the root of D once more.
    Reported(
        "decode_divides_by_the_root_twice",
        "flagos-ai/vllm-plugin-FL#400",
        "scale",
        {"page_table": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 128, page_size=16),
        {"scale": lambda k, scale: scale * F(k.d**-0.5)},
    ),
    # A tile is as long as a page, and the compiler takes only powers of two.
    Reported(
        "odd_page_size_does_not_compile",
        "ROCm/aiter#2393",
        "crash",
        {"page_table": True},
        example(1, 2, 2, 1, 100, 64, page_size=48),
        {"load": refuse("the length of a tile must be a power of two")},
        also=lambda call: not is_power_of_two(call["page_size"]),
    ),
    # A row whose whole window lies in masked padding gives NaN.
    Reported(
        "window_inside_padding_gives_nan",
        "huggingface/transformers#45511",
        "empty-row",
        {"window": True, "mask": True},
        example(1, 2, 2, 50, 50, 64, window=(4, 4), mask=np.arange(50) < 20),
        {"divide": divide_by_zero},
        besides="queries",
    ),
    # K and V step from head to head by the stride of Q, which is right only with as many keys as queries.
    Reported(
        "keys_step_by_the_query_length",
        "thu-ml/SageAttention#26",
        "strides gqa-mapping garbage-read",
        {"heads": SEVERAL, "dtype": SIXTEEN_BITS},
        example(1, 2, 2, 8, 50, 64),
        {"keys_of": heads_of_keys_a_query_length_apart},
        also=lambda call: is_dense(call) and call.q.shape[2] != call.k.shape[2],
        besides="packed page_table queries group batch",
        invented=True,
    ),
    # In FP8 with a scale for each page, that of a tile of keys is overwritten by that of the tile after the next.
    ReportedExtended(
        "page_scale_comes_two_tiles_early",
        "ROCm/rocm-libraries#6054",
        "quant-scale",
        {"dtype": [FP8], "page_table": True, "k_scale": True, "queries": SEVERAL},
        example(1, 2, 2, 4, 256, 64, dtype=FP8, page_size=128, k_scale=np.array([1, 3], F).reshape(2, 1, 1, 1)),
        {"products": key_scale_of_two_tiles_on},
        also=has_k_scale_for_each_page,
    ),
    # Decoding from an FP8 cache applies its scales only when the keys are split.
    ReportedExtended(
        "unsplit_decode_has_no_scales",
        "sgl-project/sgl-kernel-xpu#305",
        "quant-scale scale",
        {"page_table": True, "queries": ONE, "keys": at_most(512), "k_scale": True},
        example(1, 2, 2, 1, 50, 64, kv_dtype=FP8, page_size=16, k_scale=0.25, v_scale=0.5),
        {"given_scale": only_scale_of_q},
        also=has_fp8_cache,
        besides="kv_dtype dtype",
    ),
    # A packed prompt over an FP8 cache is wrong for D = 192 and Dv = 128. Here a tile of V has rows of D.
    ReportedExtended(
        "fp8_value_rows_as_wide_as_keys",
        "flashinfer-ai/flashinfer#4976",
        "head-size strides",
        {"packed": True, "head_dim": between(192, 192)},
        example(1, 2, 2, 20, 99, 192, dv=128, kv_dtype=FP8, rows=[20]),
        {"fetch": value_rows_as_wide_as_keys},
        also=lambda call: has_fp8_cache(call) and call.dv == 128,
        besides="kv_dtype dtype",
        invented=True,
    ),
    # The backward pass applies dropout to the weights, and not to their gradients.
    ReportedExtended(
        "dropout_on_the_wrong_factor",
        "aws-neuron/nki-samples#81",
        "gradient dropout",
        {"dropout": True},
        example(1, 2, 2, 16, 16, 64, dropout=0.2, dropout_seed=1, backward=True),
        {"dweights": lambda k, _, dp: dp, "probabilities": lambda k, p, *_: k.thinned(p)},
        also=lambda call: call.options["dropout"] > 0,
        besides="dropout_seed",
    ),
    # The forward pass has sinks, and the backward pass gives them no gradient.
    Reported(
        "sinks_get_no_gradient",
        "Dao-AILab/flash-attention#1973",
        "gradient",
        {"sinks": True},
        example(1, 2, 2, 16, 16, 64, sinks=np.full(2, 2, F), backward=True),
        {"add_to_dsinks": lambda k, _, dsinks: dsinks},
    ),
    # ALiBi's term is built for as many keys as queries. For one query that is a zero, which broadcasts.
    Reported(
        "one_query_has_no_alibi",
        "keras-team/keras-hub#2862",
        "alibi",
        {"alibi_slopes": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 64, alibi_slopes=np.array([0.5, 0.25], F)),
        {"distance": lambda k, distance, i, j: 0 * distance},
    ),
    # A prompt over pages pads its head size to a power of two, except in the kernel for ALiBi.
    Reported(
        "alibi_prompt_refuses_odd_heads",
        "vllm-project/vllm#4573",
        "crash",
        {"alibi_slopes": True, "page_table": True, "queries": SEVERAL},
        example(1, 2, 2, 8, 50, 96, page_size=16, alibi_slopes=np.array([0.5, 0.25], F)),
        {"load": refuse("the head size must be a power of two")},
        also=lambda call: not is_power_of_two(call.d),
        besides="head_dim",
        invented=True,
    ),
    # The kernels for prompts give an empty cache a wrong `lse`. Here it is the number at which the maximum starts.
    Reported(
        "empty_cache_has_a_finite_lse",
        "flashinfer-ai/flashinfer#440",
        "empty-row finite-mask lse-base",
        {"page_table": True, "queries": SEVERAL},
        example(2, 2, 2, 4, 50, 64, page_size=16, lengths=[50, 0]),
        {"lse": lambda k, lse, *_: lse if k.n else np.maximum(lse, F(-5e4))},
        also=has_a_keyless_sequence,
        besides="batch",
        invented=True,
        tier="strict",
    ),
    # A short prompt's group of heads is stacked into a tile, which is refused if it outgrows a block of the mask.
    Reported(
        "stacked_group_outgrows_its_block",
        "pytorch/pytorch#185349",
        "crash",
        {"block_mask": True, "group": SEVERAL, "queries": at_most(127)},
        example(1, 4, 2, 100, 100, 64, block_mask=np.ones((1, 1), bool)),
        {"load": refuse("no tile of rows divides a block of the mask")},
        also=lambda call: call["queries"] * call["group"] > call.options.get("block_size", (128, 128))[0],
    ),
    # Decoding is wrong with a block mask that the heads share. Here the later heads read past its end.
    Reported(
        "decode_steps_past_shared_blocks",
        "pytorch/pytorch#163314",
        "window-edge",
        {"block_mask": True, "queries": ONE, "heads": SEVERAL},
        example(1, 4, 4, 1, 512, 64, block_mask=np.array([[True, True, True, False]])),
        {
            "blocks": lambda k, seen, i, j: np.where(
                np.arange(k.hq)[:, None, None], rubbish(k, i, j // k.block_size()[1]) > 0, seen
            )
        },
        also=lambda call: shape_of(call, "block_mask")[1] == 1,
        invented=True,
    ),
    # With values narrower than 32, the spare threads of decoding all write to the last four columns.
    Reported(
        "spare_threads_spoil_last_columns",
        "microsoft/onnxruntime#29593",
        "head-size unwritten-output",
        {"queries": ONE, "head_dim": at_most(31)},
        example(1, 2, 2, 1, 50, 8),
        {"divide": last_four_columns_lost},
        also=lambda call: call.dv < 32 and call.dv % 4 == 0,
    ),
    # Grouped heads of 256 over quantised values give rubbish. Here the upper columns repeat the lower ones.
    ReportedExtended(
        "wide_int8_values_repeat",
        "ggml-org/llama.cpp#26195",
        "head-size strides",
        {"head_dim": between(256, 256), "group": SEVERAL},
        example(1, 4, 2, 4, 50, 256, kv_dtype="int8"),
        {"fetch": lambda k, tile, x, j: tile[..., np.arange(k.dv) % 128] if x is k.v else tile},
        also=lambda call: call["kv_dtype"] == "int8" and call.dv == 256,
        besides="kv_dtype",
        invented=True,
    ),
    # The split kernel for grouped heads of 256 gives NaN. Here the merge reads one split more than was written.
    Reported(
        "merge_reads_an_unwritten_split",
        "infinigence/ApxInf#82",
        "split-merge unwritten-output head-size",
        {"queries": at_most(64), "group": SEVERAL, "head_dim": between(256, 256), "keys": at_least(257)},
        example(1, 4, 1, 10, 400, 256),
        {"splits": 4, "combine": lambda k, state, _: state._replace(acc=state.acc + np.nan)},
        invented=True,
    ),
]
