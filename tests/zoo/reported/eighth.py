"""An eighth thirty reported faults, written down before any of them met a case. Their kinds are model-labelled.

A threshold that the report does not give is a usual one. A size that is scaled down says so.
"""

from dataclasses import replace

import numpy as np

from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F
from .example import coins, example, normal
from .report import FP8, Reported, ReportedExtended
from .shared import FEW, HALF, ONE, SEVERAL, SIXTEEN_BITS, abort, axes_of, is_self_attention

MASK_STRIDES = 2**16  # scaled down from 31 bits
BUILT_LIST_LENGTHS = (128, 512, 1024, 2048)
LOWEST_MAXIMUM = F(-5e4 * np.log(2))  # -5e4 in base 2
LARGE_LSE = 16

# Conditions that a trigger cannot state.


def has_keys_in_a_wider_block_than_values(call):
    """Blocks are powers of two. DeepSeek's 576 channels have a kernel of their own."""
    width = call.d + call.dv
    return width != 576 and (width - 1).bit_length() > (call.dv - 1).bit_length()


def has_partial_tile_and_no_window(call):
    return not call["window"] and bool((call.lengths % 64).any())


def has_a_row_masked_out(call):
    return not np.atleast_1d(call.options["mask"]).any(-1).all()


def has_mask_by_sequence(call):
    return axes_of(call, "mask")[0] > 1


def has_large_mask_by_sequence(call):
    return has_mask_by_sequence(call) and call.options["mask"][0].size >= MASK_STRIDES


def has_token_scales_in_padded_int8_pages(call):
    k = call.k
    return k.dtype == np.int8 and axes_of(call, "k_scale")[2] > 1 and len(k) > 1 and k.strides[0] > k[0].nbytes


def has_a_short_sequence_before_the_last(call):
    return bool((call.rows[:-1] < call["queries"]).any())


def extends_a_prefix_into_a_partial_tile(call):
    return bool(((call.lengths > call.rows) & (call.lengths % 64 > 0)).any())


# Damage.


def nan_where_the_index_turns_negative(k, scores, _, j):
    return np.where((j.astype(np.int16) < 0) & (scores > -INF), F(np.nan), scores)


def last_column_repeats(k, out, _):
    return np.concatenate([out[..., :-1], out[..., -2:-1]], -1)


def one_row_for_each_sequence(k, right, x):
    """Sequence `b` starts `b` rows into Q, K, V and `out`."""
    if x.ndim < 4:
        return right
    _, heads, rows, width = x.shape
    return x.reshape(-1, width)[k.b : k.b + heads * rows].reshape(heads, rows, width)


def band_of_the_window_alone(k, band):
    right = k.options.get("window", (None, None))[1]
    return band[0], FAR if right is None else right


def alibi_under_the_cap(k, _, s, i, j):
    s = k.cap(s - k.slopes() * k.distance(i, j))
    return s + k.bias(i, j) if "bias" in k.options else s


def infinite_where_the_plain_sum_overflows(k, state, _):
    return state._replace(total=np.where(np.isinf(np.exp(state.m) * state.total), INF, state.total))


def values_that_the_first_lane_may_load(k, right, x, j):
    """The first row of a subgroup decides for all whether a tile of values is causal."""
    return np.zeros_like(right) if x is k.v and j[0] > k.i[0] + k.shift else right


def scales_of_pages_without_gaps(k, factors, name):
    if name == "q" or k.given_scale(name).ndim < 4:
        return factors
    pages = k.given["k"]
    return factors[np.arange(len(pages)) * pages[0].nbytes // pages.strides[0]]


def sequences_stored_the_longest_apart(k, result, *_):
    right, lse = result
    starts = k.options["cu_seqlens_q"].astype(np.int64)
    rows, out = np.diff(starts), np.zeros_like(right)
    for b, count in enumerate(rows):
        place = out[b * rows.max() :][:count]
        place[:] = right[starts[b] :][: len(place)]
    return out, lse


def dq_cleared_at_other_offsets(k, gradients):
    """The sums lie at offsets padded to 64 rows, and are cleared at offsets padded to 128. Stale memory holds 1."""
    dq, dk, dv = gradients
    starts = k.options["cu_seqlens_q"].astype(np.int64)
    used, cleared = ((starts[:-1] + np.arange(k.batch) * tile) // tile * tile for tile in (64, 128))
    ends = cleared + -(-np.diff(starts) // 64) * 64
    places = used[k.b] + np.arange(k.nq)[:, None]
    stale = ~((cleared <= places) & (places < ends)).any(-1, keepdims=True)
    return dq + stale * k.scale(), dk, dv


def later_sequences_lose_delta_at_a_large_lse(k, delta, *_):
    return np.where(k.row_lse > LARGE_LSE, F(0), delta) if k.b else delta


def keys_and_values_transposed_again(k, x, name, _):
    return x.swapaxes(1, 2).reshape(x.shape) if name in ("k", "v") else x


def mask_outlives_its_call(k, x, name, _):
    """The mask of the first head is kept. In a later call without a mask it takes the place of the causal one."""
    mask = k.options.get("mask")
    if name == "q" and mask is not None and mask.size:
        k.memory["mask"] = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)[:, :1].copy()
    elif name == "q" and mask is None and "mask" in k.memory:
        k.options["mask"] = k.memory["mask"]
        k.options.pop("causal", None)
    return x


def partial_results_as_wide_as_the_keys(k, out, _):
    rows = np.arange(out.size // k.dv).reshape(*out.shape[:2], 1)
    return out.ravel()[(rows * k.d + np.arange(k.dv)) % out.size]


def mask_eight_times_too_far(k, right, name):
    """An offset in bits is taken for one in bytes. Zeros follow the last mask."""
    if name != "mask":
        return right
    masks = k.options["mask"]
    return masks[8 * k.b] if 8 * k.b < len(masks) else np.zeros_like(right)


def weights_read_at_the_width_of_the_tail(k, right, acc, correction, p, values):
    """The rows of weights are stored a whole tile apart, and read as if they held only the keys that exist."""
    heads, rows, _ = p.shape
    width = k.n - k.j[0]
    if width >= k.tile:
        return right
    misread = k.round(p).reshape(heads, -1)[:, : rows * width].reshape(heads, rows, width)
    return acc * correction + misread @ values[:, :width]


# Inputs.


def with_products_far_below_zero(call):
    return replace(call, q=np.full_like(call.q, -64), k=np.full_like(call.k, 64))


def with_padded_pages(call):
    def padded(x):
        return np.concatenate([x, x[:, :1]], 1)[:, :-1]

    return replace(call, k=padded(call.k), v=padded(call.v))


def token_scales(rng):
    return rng.uniform(0.5, 2, (6, 2, 16, 1)).astype(F)


def two_documents_and_a_gap(_):
    document = np.repeat([1, 0, 2], 16)
    return (document[:, None] == document) & (document > 0)


def some_of_256_keys(rng):
    return np.stack([rng.permutation(256)[:192] for _ in range(4)])[None, None].astype(np.int32)


REPORTED = [
    ReportedExtended(
        "latent_decode_needs_one_block_width",
        "sgl-project/sglang#27367",
        "crash head-size",
        {"qv": True, "queries": ONE, "group": SEVERAL},
        example(1, 4, 1, 1, 48, 64, dv=256, qv=normal(1, 4, 1, 256, dtype="bfloat16")),
        abort("the transposed keys are wider than the accumulator"),
        also=has_keys_in_a_wider_block_than_values,
        besides="head_dim",
    ),
    ReportedExtended(
        "latent_prefill_scales_the_bias",
        "tenstorrent/tt-metal#55333",
        "bias",
        {"qv": True, "bias": True, "queries": SEVERAL},
        example(1, 4, 1, 16, 48, 64, qv=normal(1, 4, 16, 64, dtype="bfloat16"), bias=normal(1, 1, 16, 48, times=2)),
        {"bias": lambda k, bias, *_: np.where(bias == -INF, bias, bias * k.scale())},
        besides="scale",
    ),
    Reported(
        "float32_keys_past_int16_give_nan",
        "facebookresearch/xformers#719",
        "index-overflow",
        {"dtype": ["float32"], "keys": at_least(2**15 + 1)},
        example(1, 1, 1, 2, 33728, 16, dtype="float32"),
        {"tile": 256, "scores": nan_where_the_index_turns_negative},
        besides="causal q_offset window",
        invented=True,
    ),
    ReportedExtended(
        "fp8_heads_of_256_repeat_a_column",
        "NVIDIA/cudnn-frontend#981",
        "head-size",
        {"dtype": [FP8], "head_dim": between(256, 256)},
        example(1, 4, 2, 16, 48, 256, dtype=FP8, scale=0.25),
        {"finish": last_column_repeats},
        also=lambda call: call.dv == 256,
        invented=True,
    ),
    Reported(
        "sequences_start_one_row_apart",
        "triton-lang/triton#6242",
        "strides unwritten-output garbage-read tile-tail",
        {"batch": SEVERAL, "group": ONE},
        example(2, 2, 2, 64, 64, 64, dtype="float16"),
        {"rows_of": one_row_for_each_sequence, "keys_of": one_row_for_each_sequence},
        also=is_self_attention,
        besides="queries packed page_table",
    ),
    Reported(
        "unpadded_kernel_of_128_takes_any_length",
        "ROCm/rocm-libraries#10309",
        "tile-tail head-size",
        {"dtype": SIXTEEN_BITS, "head_dim": between(128, 128), "causal": False},
        example(1, 2, 2, 16, 70, 128),
        {"exists": lambda k, inside, _: np.ones_like(inside)},
        also=has_partial_tile_and_no_window,
        besides="window kv_lens",
    ),
    Reported(
        "float16_is_causal_only_with_pages",
        "openvinotoolkit/openvino#31106",
        "causal-leak empty-row",
        {"causal": True, "page_table": False, "dtype": HALF},
        example(2, 4, 4, 10, 10, 64, dtype="float16", causal=True),
        {"band": band_of_the_window_alone},
        besides="queries q_offset window",
    ),
    Reported(
        "four_queries_cap_their_alibi",
        "ggml-org/llama.cpp#9187",
        "softcap head-size",
        {"softcap": True, "alibi_slopes": True, "queries": at_least(4), "head_dim": between(128, 128)},
        example(1, 2, 2, 4, 128, 128, dtype="float16", softcap=10.0, alibi_slopes=np.array([0.5, 0.125], F)),
        {"modify": alibi_under_the_cap},
        invented=True,
    ),
    Reported(
        "bfloat16_rows_between_documents_are_nan",
        "pytorch/pytorch#108503",
        "empty-row",
        {"mask": True, "dtype": ["bfloat16"]},
        example(1, 2, 2, 48, 48, 80, mask=two_documents_and_a_gap),
        {"divide": lambda k, _, acc, total: acc / total},
        also=has_a_row_masked_out,
        besides="sinks",
        invented=True,
    ),
    ReportedExtended(
        "latent_splits_overflow_their_lse",
        "NVIDIA/cutlass#2274",
        "split-merge running-max precision",
        {"qv": True, "queries": ONE, "keys": at_least(256)},
        example(1, 4, 1, 1, 256, 64, dv=128, dtype="float16", qv=normal(1, 4, 1, 128, times=100, dtype="float16")),
        {"splits": 2, "combine": infinite_where_the_plain_sum_overflows},
        besides="scale softcap bias q_scale k_scale v_scale",
        invented=True,
    ),
    Reported(
        "paged_decode_starts_from_a_finite_maximum",
        "flashinfer-ai/flashinfer#4450",
        "finite-mask running-max",
        {"page_table": True, "queries": ONE},
        example(1, 4, 2, 1, 32, 128, page_size=16, then=with_products_far_below_zero),
        {"start": lambda k, state, _: state._replace(m=np.full_like(state.m, LOWEST_MAXIMUM))},
        besides="scale softcap bias sinks alibi_slopes q_offset",
    ),
    Reported(
        "ragged_prefill_is_planned_without_its_cap",
        "sgl-project/sglang#33915",
        "softcap",
        {"softcap": True, "packed": True, "page_table": False, "queries": SEVERAL},
        example(2, 4, 2, 24, 24, 64, rows=[24, 9], lengths=[24, 9], causal=True, softcap=2.0, scale=0.5),
        {"cap": lambda k, _, s: s},
        besides="scale",
    ),
    Reported(
        "values_are_causal_by_another_lane",
        "microsoft/onnxruntime#23850",
        "tile-tail causal-leak",
        {"causal": True, "group": SEVERAL, "queries": at_least(17)},
        example(1, 6, 2, 24, 24, 64, dtype="float16", causal=True),
        {"rows": 32, "tile": 16, "fetch": values_that_the_first_lane_may_load},
        besides="q_offset",
        invented=True,
    ),
    Reported(
        "ungrouped_float32_is_staged_in_float16",
        "ggml-org/ggml#1536",
        "precision",
        {"dtype": ["float32"], "group": ONE},
        example(1, 2, 2, 32, 128, 128, dtype="float32", scale=0.5),
        {"load": lambda k, x, name, _: x if name == "v" else x.astype(np.float16).astype(F)},
        besides="scale",
    ),
    Reported(
        "stride_between_large_masks_turns_negative",
        "ggml-org/llama.cpp#24912",
        "crash",
        {"mask": True, "batch": SEVERAL},
        example(2, 1, 1, 128, 512, 32, mask=coins(2, 1, 128, 512)),
        abort("the scan for the last visible key read before the start of the mask"),
        also=has_large_mask_by_sequence,
        besides="queries heads",
    ),
    Reported(
        "vector_kernel_writes_only_the_first_draft",
        "huggingface/candle#3479",
        "unwritten-output tile-tail",
        {"queries": FEW, "packed": False, "page_table": False},
        example(1, 4, 4, 4, 48, 64, dtype="float32"),
        {"row_tiles": lambda k, tiles: [tiles[0][:1]]},
    ),
    Reported(
        "first_of_two_passes_stores_nothing",
        "EricLBuehler/candle#73",
        "split-merge unwritten-output tile-tail",
        {"queries": ONE, "keys": at_least(1024)},
        example(1, 4, 2, 1, 1024, 64, scale=0.5),
        {"parts": lambda k, *_: [[]]},
    ),
    ReportedExtended(
        "sparse_prefill_takes_four_list_lengths",
        "sgl-project/sglang#33134",
        "crash",
        {"key_indices": True, "queries": SEVERAL},
        example(1, 4, 1, 4, 256, 64, key_indices=some_of_256_keys),
        abort("no sparse prefill kernel was built for this number of indices"),
        also=lambda call: np.shape(call.options["key_indices"])[-1] not in BUILT_LIST_LENGTHS,
    ),
    ReportedExtended(
        "fp8_latent_decode_of_64_heads_aborts",
        "ROCm/aiter#4957",
        "crash",
        {"qv": True, "dtype": [FP8], "heads": between(64, 64), "queries": ONE},
        example(1, 64, 1, 1, 48, 64, dv=128, dtype=FP8, qv=normal(1, 64, 1, 128, dtype=FP8)),
        abort("the kernel for 64 heads touched memory that it does not own"),
    ),
    ReportedExtended(
        "token_scales_ignore_the_padding_of_pages",
        "vllm-project/vllm#49716",
        "quant-scale strides garbage-read",
        {"page_table": True, "k_scale": True, "views": True},
        example(
            2, 4, 2, 1, 48, 64, kv_dtype="int8", page_size=16, k_scale=token_scales, v_scale=token_scales,
            then=with_padded_pages,
        ),
        {"factors": scales_of_pages_without_gaps},
        also=has_token_scales_in_padded_int8_pages,
        besides="kv_dtype v_scale batch",
    ),
    Reported(
        "packed_paged_splits_store_by_a_batch_stride",
        "Dao-AILab/flash-attention#2550",
        "strides unwritten-output garbage-read tile-tail",
        {"packed": True, "page_table": True, "keys": at_least(257)},
        example(3, 4, 2, 6, 320, 64, page_size=16, rows=[2, 6, 3], lengths=[320, 300, 40]),
        {"result": sequences_stored_the_longest_apart},
        also=has_a_short_sequence_before_the_last,
        besides="batch queries",
        invented=True,
    ),
    Reported(
        "packed_dq_is_cleared_for_wider_tiles",
        "Dao-AILab/flash-attention#2337",
        "gradient head-size",
        {"packed": True, "batch": SEVERAL, "head_dim": at_most(64)},
        example(3, 2, 2, 24, 24, 64, rows=[24, 9, 17], lengths=[24, 9, 17], backward=True),
        {"sweep": dq_cleared_at_other_offsets},
        besides="queries",
    ),
    Reported(
        "batched_backward_of_256_fails_on_large_scores",
        "NVIDIA/TransformerEngine#3216",
        "gradient head-size",
        {"batch": SEVERAL, "head_dim": between(256, 256), "dtype": ["bfloat16"]},
        example(2, 4, 2, 32, 32, 256, causal=True, scale=0.75, backward=True),
        {"delta": later_sequences_lose_delta_at_a_large_lse},
        besides="scale softcap bias sinks",
        invented=True,
    ),
    Reported(
        "backward_transposes_keys_and_values_twice",
        "huggingface/diffusers#14338",
        "gradient strides gqa-mapping garbage-read",
        {"heads": SEVERAL, "group": ONE, "packed": False},
        example(1, 4, 4, 16, 16, 64, backward=True),
        {"load": keys_and_values_transposed_again},
        invented=True,
    ),
    Reported(
        "paged_prefill_keeps_an_earlier_mask",
        "flashinfer-ai/flashinfer#1028",
        "nondeterministic causal-leak bias empty-row",
        {"history": True, "page_table": True, "queries": SEVERAL},
        example(1, 4, 2, 8, 48, 64, page_size=16, causal=True),
        {"load": mask_outlives_its_call},
        earlier=example(1, 4, 2, 8, 48, 64, page_size=16, mask=coins(1, 1, 8, 48)),
        besides="mask causal",
    ),
    Reported(
        "small_masked_batches_merge_at_the_width_of_keys",
        "flashinfer-ai/flashinfer#860",
        "head-size strides",
        {"mask": True, "batch": at_most(8)},
        example(2, 4, 4, 37, 54, 192, dv=128, dtype="float16", mask=coins(2, 1, 37, 54)),
        {"finish": partial_results_as_wide_as_the_keys},
        also=lambda call: call.d != call.dv,
        besides="head_dim heads queries",
        invented=True,
    ),
    Reported(
        "offsets_of_packed_masks_stay_in_bits",
        "flashinfer-ai/flashinfer#2201",
        "bias strides",
        {"mask": True, "page_table": True, "batch": SEVERAL},
        example(2, 4, 2, 8, 48, 64, page_size=16, mask=coins(2, 1, 8, 48)),
        {"plane": mask_eight_times_too_far},
        also=has_mask_by_sequence,
    ),
    Reported(
        "paged_kernel_never_binds_its_sinks",
        "vllm-project/vllm-metal#212",
        "sinks empty-row",
        {"sinks": True, "page_table": True},
        example(2, 4, 2, 1, 48, 64, page_size=16, sinks=np.full(4, 2, F)),
        {"add_sink": lambda k, _, state: state},
    ),
    Reported(
        "grouped_extend_misreads_weights_of_the_last_tile",
        "sgl-project/sglang#25180",
        "tile-tail causal-leak",
        {"group": SEVERAL, "queries": SEVERAL},
        example(1, 4, 2, 20, 100, 64, causal=True),
        {"add_to_acc": weights_read_at_the_width_of_the_tail},
        also=extends_a_prefix_into_a_partial_tile,
        besides="kv_lens q_offset",
    ),
    Reported(
        "later_packed_sequences_read_past_the_slopes",
        "ai-bond/flash-attention-v100#34",
        "alibi strides",
        {"alibi_slopes": True, "packed": True, "batch": SEVERAL},
        example(2, 2, 2, 24, 24, 64, rows=[9, 24], lengths=[9, 24], alibi_slopes=np.array([0.5, 0.125], F)),
        {"slopes": lambda k, slopes: np.zeros_like(slopes) if k.b else slopes},
        also=lambda call: np.ndim(call.options["alibi_slopes"]) == 1,
    ),
]  # fmt: skip
