"""A seventh thirty reported faults, written down before any of them met a case. Their kinds are model-labelled.

A threshold that the report does not give is a usual one. A size that is scaled down says so.
"""

from dataclasses import replace

import numpy as np

from ..features import at_least, at_most, between
from ..kernel import INF, F
from .example import coins, example, normal, transposed
from .report import FP8, Reported, ReportedExtended
from .shared import ONE, SEVERAL, SIXTEEN_BITS, abort, axes_of, has_a_keyless_sequence, is_power_of_two

BUILT_HEAD_SIZES = (64, 128, 256)
MASK_OFFSETS = 2**16  # scaled down from 32 bits
SUBGROUP = 16
FIRST_SLOTS = 32

# Conditions that a trigger cannot state.


def has_head_size_between_the_built_ones(call):
    return call.d < max(BUILT_HEAD_SIZES) and call.d not in BUILT_HEAD_SIZES


def has_large_mask_plane(call):
    _, _, rows, columns = axes_of(call, "mask")
    return rows * columns > MASK_OFFSETS


def has_keys_and_values_in_two_layouts(call):
    k, v = call.k, call.v
    if call.packed or call.paged or k.shape != v.shape or not k.size:
        return False
    return any(n > 1 and a != b for n, a, b in zip(k.shape, k.strides, v.strides, strict=True))


def has_one_row_of_bias(call):
    _, _, rows, columns = axes_of(call, "bias")
    return rows == 1 and columns > 1


def is_plain_with_bfloat16_output(call):
    plain = not any(call[name] for name in ("causal", "window", "page_table", "packed", "dropout"))
    return plain and np.dtype(call.options.get("out_dtype", "bfloat16")).name == "bfloat16"


def has_padding_in_a_block(call):
    size = call.options.get("block_size", (128, 128))[1]
    return bool(((call.lengths % size > 0) & (call.lengths < call.k.shape[2])).any())


def has_left_window_over_a_cache(call):
    return call.left is not None and bool((call.lengths > call.rows).any())


def has_more_queries_than_its_window(call):
    return call.left is not None and call["queries"] > call.left + 1


def has_queries_and_an_idle_sequence(call):
    return bool(call.rows.any() and not call.rows.all())


def takes_vector_kernel_with_a_partial_tile(call):
    return call.d in (64, 96, 128) and call["queries"] <= call["keys"] and bool((call.lengths % 32).any())


def has_fp8_cache_with_one_scale(call):
    return call.k.dtype.name == FP8 and np.size(call.options["k_scale"]) == 1


# Damage.


def later_heads_lack_a_prefix(k, out, _):
    """As many columns are missing as the head size falls short of the next built one."""
    missing = min(size for size in BUILT_HEAD_SIZES if size > k.d) - k.d
    out = out.copy()
    out[1:, :, :missing] = 0
    return out


def stale_channels_join_the_product(k, scores, *_):
    """The channels up to the next power of two hold other numbers at every load."""
    k.memory["loads"] = k.memory.get("loads", 0) + 1
    padding = 2 ** k.d.bit_length() - k.d
    return scores + np.random.default_rng(k.memory["loads"]).standard_normal(scores.shape, F) * F(padding**0.5)


def nan_query_sees_nothing(k, scores, i, j):
    return np.where(np.isnan(k.q[:, i]).any(-1, keepdims=True), -INF, scores)


def mask_at_a_wrapped_offset(k, _, i, j):
    plane = k.plane("mask")
    heads, rows, columns = plane.shape
    offsets = i.clip(0, rows - 1)[:, None] * columns + j.clip(0, columns - 1)
    return plane.reshape(heads, -1)[:, offsets % MASK_OFFSETS]


def values_by_the_strides_of_the_keys(k, x, name, _):
    """An address that belongs to no value reads as 0."""
    if name != "v":
        return x
    axes = np.indices(x.shape, sparse=True)
    wanted, held = (
        sum(axis * stride for axis, stride in zip(axes, k.given[each].strides, strict=True)).ravel() for each in "kv"
    )
    order = np.argsort(held)
    found = order[np.searchsorted(held, wanted, sorter=order).clip(0, x.size - 1)]
    return np.where(held[found] == wanted, x.ravel()[found], 0).reshape(x.shape)


def bias_with_a_row_for_each_query(k, _, i, j):
    """Query `i` reads the row of the head that is `i` further on, and zeros after the last head."""
    rows = k.plane("bias")[:, 0].astype(F)
    row = np.arange(len(rows))[:, None, None] + i[:, None]
    return np.where(row < len(rows), rows[row.clip(0, len(rows) - 1), j.clip(0, rows.shape[1] - 1)], 0)


def values_of_the_tile_before(k, right, x, j):
    return x[:, j - k.tile] if x is k.v and j[0] else right


def abort_going_back(k, *_):
    raise RuntimeError("no plan for the backward pass of a single row")


def inside_the_last_block(k, _, j):
    size = k.block_size()[1]
    return j < min(-(-k.n // size) * size, k.nk)


def causal_edge_in_the_last_tile_only(k, inside, i, j):
    return inside if j[0] + k.tile >= k.end_key(i) else k.ahead(i, j) >= -k.left


def cache_under_the_first_window(k, inside, i, j):
    return inside | ((j < k.shift) & (j >= k.shift - k.left))


def one_window_of_rows(k, tiles):
    """The float32 loop covers the first rows, and the float16 loop the last ones."""
    first = 0 if k.dtype == F else k.nq - k.left - 1
    covered = (i[(i >= first) & (i <= first + k.left)] for i in tiles)
    return [i for i in covered if len(i)]


def maximum_fixed_by_the_first_slots(k, state, _):
    """Where those slots name no key, the maximum stays at -inf and every later weight is infinite."""
    unset = (k.indices()[:, k.i, :FIRST_SLOTS] < 0).all(-1, keepdims=True)
    unset = unset if len(unset) == 1 else unset[k.kv_heads()]
    return state._replace(total=np.where(unset & (state.total > 0), F(np.nan), state.total))


def early_exit_writes_a_padded_lse(k, result, *_):
    """A sequence without keys puts its `lse` where a `[B, H, longest]` array has it, and leaves its own place alone."""
    out, right = result
    starts = k.options["cu_seqlens_q"].astype(np.int64)
    rows, empty = np.diff(starts), np.asarray(k.options["kv_lens"]) == 0
    lse = np.where(np.repeat(empty, rows), F(0), right)
    for b in np.flatnonzero(empty):
        places = (b * k.hq + np.arange(k.hq)[:, None]) * rows.max() + np.arange(rows[b])
        inside = places < lse.size
        lse.flat[places[inside]] = right[:, starts[b] : starts[b + 1]][inside]
    return out, lse


def whatever_follows_the_keys(k, _, x, j):
    """The next KV head lies after this one, and the first one stands in after the last."""
    following = np.roll(x, -(k.hq // k.hkv), axis=0)
    return np.where((j < k.nk)[:, None], x[:, j % k.nk], following[:, j % k.nk])


def total_of_the_kept_weights(k, _, total, correction, p):
    return total * correction + k.thinned(p).sum(-1, keepdims=True)


def nan_where_all_is_dropped(k, state, _):
    return state._replace(total=np.where((state.total == 0) & (state.m > -INF), F(np.nan), state.total))


# Inputs.


def with_nan_queries(call):
    return replace(call, q=np.full_like(call.q, np.nan))


def with_transposed_values(call):
    return replace(call, v=transposed(call).v)


def indices_after_empty_slots(rng):
    keys = np.stack([rng.permutation(96)[:16] for _ in range(4)])
    return np.concatenate([np.full((4, FIRST_SLOTS), -1), keys], 1)[None, None].astype(np.int32)


REPORTED = [
    Reported(
        "packed_heads_of_other_sizes_lack_a_prefix",
        "Dao-AILab/flash-attention#1214",
        "unwritten-output head-size",
        {"packed": True, "heads": SEVERAL},
        example(1, 16, 16, 3, 7, 192, dtype="float16", rows=[3], lengths=[7], causal=True),
        {"finish": later_heads_lack_a_prefix},
        also=has_head_size_between_the_built_ones,
        besides="head_dim",
        invented=True,
    ),
    Reported(
        "paged_decode_scores_half_of_256_channels",
        "flashinfer-ai/flashinfer#1993",
        "head-size",
        {"page_table": True, "queries": ONE, "head_dim": between(256, 256)},
        example(2, 4, 2, 1, 96, 256, page_size=16),
        {"dot": lambda k, _, q, keys: q[..., :128] @ keys[..., :128].mT},
        invented=True,
    ),
    Reported(
        "padded_channels_hold_stale_memory",
        "turboderp-org/exllamav3#316",
        "nondeterministic head-size",
        {"dtype": SIXTEEN_BITS},
        example(1, 2, 2, 64, 64, 72, dtype="float16"),
        {"dot": stale_channels_join_the_product},
        also=lambda call: not is_power_of_two(call.d),
        besides="head_dim",
    ),
    Reported(
        "paged_decode_skips_an_empty_cache",
        "flashinfer-ai/flashinfer#363",
        "empty-row unwritten-output",
        {"page_table": True, "queries": ONE},
        example(3, 4, 2, 1, 48, 64, page_size=16, lengths=[48, 0, 20]),
        {"blank": lambda k, zeros, _: zeros + 1, "row_tiles": lambda k, tiles: tiles if k.n else []},
        also=has_a_keyless_sequence,
        invented=True,
    ),
    Reported(
        "nan_query_passes_for_a_masked_row",
        "pytorch/pytorch#141128",
        "nan-swallowed",
        {"dtype": ["float32"]},
        example(2, 4, 4, 16, 16, 8, dtype="float32", then=with_nan_queries),
        {"scores": nan_query_sees_nothing},
        also=lambda call: bool(np.isnan(call.q).any()),
        invented=True,
    ),
    Reported(
        "offset_into_a_large_mask_wraps",
        "pytorch/pytorch#162588",
        "index-overflow bias strides garbage-read",
        {"mask": True},
        example(1, 1, 1, 288, 288, 32, mask=coins(1, 1, 288, 288)),
        {"mask": mask_at_a_wrapped_offset},
        also=has_large_mask_plane,
        besides="queries",
        invented=True,
    ),
    Reported(
        "decode_reads_values_in_the_layout_of_the_keys",
        "ml-explore/mlx#1558",
        "strides garbage-read",
        {"views": True, "queries": ONE},
        example(1, 4, 4, 1, 48, 64, then=with_transposed_values),
        {"load": values_by_the_strides_of_the_keys},
        also=has_keys_and_values_in_two_layouts,
        besides="batch heads group packed page_table",
    ),
    Reported(
        "groups_with_another_value_size_abort",
        "microsoft/onnxruntime#28357",
        "crash",
        {"group": SEVERAL, "queries": at_least(4)},
        example(1, 8, 1, 4, 16, 64, dv=128, dtype="float16"),
        abort("expanding the KV heads needs one head size for keys and values"),
        also=lambda call: call.d != call.dv,
        besides="head_dim",
    ),
    Reported(
        "one_row_of_bias_is_loaded_as_a_tile",
        "openvinotoolkit/openvino#30758",
        "bias strides",
        {"bias": True, "queries": SEVERAL},
        example(2, 4, 4, 16, 48, 64, bias=normal(2, 4, 1, 48, times=2)),
        {"bias": bias_with_a_row_for_each_query},
        also=has_one_row_of_bias,
        invented=True,
    ),
    Reported(
        "paged_prefill_of_64_channels_has_no_sink",
        "openvinotoolkit/openvino#36039",
        "sinks empty-row head-size",
        {"sinks": True, "page_table": True, "queries": SEVERAL, "head_dim": between(64, 64)},
        example(1, 4, 2, 32, 48, 64, page_size=16, causal=True, sinks=np.full(4, 3, F)),
        {"add_sink": lambda k, _, state: state},
    ),
    Reported(
        "late_partitions_take_the_shares_of_early_ones",
        "openvinotoolkit/openvino#27433",
        "split-merge",
        {"page_table": True, "queries": ONE, "keys": at_least(SUBGROUP * 256 + 1)},
        example(1, 2, 1, 1, 8192, 64, page_size=16, scale=0.5),
        {
            "tile": 256,
            "parts": lambda k, _, i: [[start] for start in k.tiles(i)] or [[]],
            "share": lambda k, share, *_: share[np.arange(len(share)) % SUBGROUP],
        },
        besides="window",
        invented=True,
    ),
    ReportedExtended(
        "fp8_values_of_64_channels_arrive_a_tile_late",
        "ROCm/composable_kernel#3423",
        "strides head-size",
        {"dtype": [FP8], "head_dim": between(64, 64), "keys": at_least(65)},
        example(1, 1, 1, 128, 128, 64, dtype=FP8, scale=0.5),
        {"fetch": values_of_the_tile_before},
        invented=True,
    ),
    Reported(
        "backward_of_a_single_row_aborts",
        "NVIDIA/cudnn-frontend#1071",
        "crash",
        {"batch": ONE, "heads": ONE, "queries": ONE},
        example(1, 1, 1, 1, 128, 64, backward=True),
        {"in_backward": True, "backward": abort_going_back},
    ),
    ReportedExtended(
        "long_fp8_prefill_stores_float16_bits",
        "NVIDIA/cudnn-frontend#414",
        "unexplained",
        {"dtype": [FP8], "queries": SEVERAL, "keys": at_least(4096)},
        example(1, 1, 1, 16, 4096, 128, dtype=FP8, scale=0.5),
        {"store": lambda k, out, x: x.astype(np.float16).view(out.dtype)},
        also=is_plain_with_bfloat16_output,
        besides="out_dtype causal window page_table packed dropout",
    ),
    Reported(
        "tiles_of_a_right_window_end_at_the_diagonal",
        "tile-ai/TileOPs#1616",
        "window-edge causal-alignment",
        {"window": True, "causal": False, "group": SEVERAL},
        example(1, 8, 2, 192, 192, 64, window=(64, 64)),
        {"end_key": lambda k, end, i: min(end, i[-1] + k.shift + 1)},
        also=lambda call: bool(call.right),
        besides="queries q_offset",
        invented=True,
    ),
    Reported(
        "sparse_backward_counts_the_padding_of_a_block",
        "hao-ai-lab/FastVideo#925",
        "gradient garbage-read tile-tail",
        {"block_mask": True, "kv_lens": True},
        example(
            1, 2, 2, 64, 128, 64, lengths=[80], block_mask=np.ones((1, 1, 1, 2), bool), block_size=(64, 64),
            backward=True,
        ),
        {
            "exists": inside_the_last_block,
            "fetch": lambda k, _, x, j: np.where(k.exists(j)[:, None], x[:, j.clip(0, k.nk - 1)], 0),
        },
        also=has_padding_in_a_block,
        besides="causal window",
    ),
    Reported(
        "short_queries_raise_in_groups_of_six",
        "pytorch/pytorch#151359",
        "crash",
        {"group": at_least(3), "queries": at_most(127)},
        example(1, 12, 2, 1, 256, 16, dtype="float32"),
        abort("the decoding kernel takes only groups that are a power of two"),
        also=lambda call: not is_power_of_two(call["group"]),
    ),
    Reported(
        "tiles_of_keys_counted_from_the_queries",
        "jax-ml/jax#24491",
        "tile-tail",
        {"causal": False, "keys": at_least(129)},
        example(1, 2, 2, 128, 512, 64, dtype="float16"),
        {"tile": 128, "end_key": lambda k, end, _: min(end, k.nq)},
        also=lambda call: bool((call.lengths > call.rows).any()),
        besides="queries",
        invented=True,
    ),
    Reported(
        "bias_by_sequence_gets_no_gradient",
        "jax-ml/jax#30593",
        "gradient unwritten-output",
        {"bias": True, "batch": SEVERAL},
        example(2, 2, 2, 16, 48, 64, bias=normal(2, 2, 16, 48), backward=True),
        {"dbias": lambda k, dbias, *_: np.zeros_like(dbias)},
        also=lambda call: axes_of(call, "bias")[0] > 1,
        invented=True,
    ),
    Reported(
        "chunk_across_two_tiles_masks_only_the_last",
        "pytorch/executorch#9105",
        "causal-leak",
        {"causal": True, "queries": at_least(3), "keys": at_least(513)},
        example(1, 2, 2, 32, 520, 64, dtype="float32", causal=True),
        {"rows": 32, "tile": 512, "in_band": causal_edge_in_the_last_tile_only},
        besides="q_offset kv_lens",
        invented=True,
    ),
    ReportedExtended(
        "unsplit_latent_decode_of_32_heads_aborts",
        "ROCm/aiter#2983",
        "crash",
        {"qv": True, "heads": between(32, 32), "queries": ONE, "keys": at_most(256)},
        example(1, 32, 1, 1, 48, 64, dv=128, qv=normal(1, 32, 1, 128, dtype="bfloat16")),
        abort("a single split writes through a null pointer"),
    ),
    Reported(
        "chunk_sees_the_cache_through_its_first_window",
        "pytorch/executorch#21857",
        "window-edge",
        {"window": True, "queries": SEVERAL},
        example(1, 2, 2, 16, 64, 64, causal=True, window=(15, 0)),
        {"in_band": cache_under_the_first_window, "first_key": lambda k, *_: max(k.shift - k.left, 0)},
        also=has_left_window_over_a_cache,
        besides="q_offset",
    ),
    Reported(
        "prefill_computes_one_window_of_rows",
        "nntrainer/nntrainer#3989",
        "unwritten-output",
        {"window": True, "causal": True, "queries": SEVERAL, "dtype": ["float32", "float16"]},
        example(1, 2, 2, 623, 623, 32, dtype="float32", causal=True, window=(511, 0)),
        {"row_tiles": one_window_of_rows},
        also=has_more_queries_than_its_window,
    ),
    ReportedExtended(
        "sparse_prefill_follows_a_negative_index",
        "vllm-project/vllm#58058",
        "crash",
        {"key_indices": True, "queries": SEVERAL},
        example(1, 4, 1, 4, 96, 64, key_indices=indices_after_empty_slots),
        abort("a key before the start of the cache was read"),
        also=lambda call: bool((np.asarray(call.options["key_indices"]) < 0).any()),
    ),
    ReportedExtended(
        "sparse_maximum_fixed_by_empty_slots",
        "AMD-AGI/Primus-Turbo#417",
        "running-max",
        {"key_indices": True, "dtype": ["bfloat16"]},
        example(1, 4, 1, 4, 96, 64, key_indices=indices_after_empty_slots),
        {"combine": maximum_fixed_by_the_first_slots},
        also=lambda call: np.shape(call.options["key_indices"])[-1] > FIRST_SLOTS,
    ),
    Reported(
        "packed_decode_raises_beside_an_idle_sequence",
        "Dao-AILab/flash-attention#1537",
        "crash",
        {"packed": True, "queries": ONE, "group": SEVERAL},
        example(4, 9, 3, 1, 5, 64, rows=[0, 1, 0, 1], lengths=[0, 3, 0, 5], causal=True),
        abort("the queries cannot be reshaped to one for each sequence"),
        also=has_queries_and_an_idle_sequence,
        besides="batch",
    ),
    Reported(
        "early_exit_writes_lse_in_the_padded_layout",
        "Dao-AILab/flash-attention#2573",
        "empty-row lse-base strides unwritten-output",
        {"packed": True, "page_table": True, "batch": SEVERAL},
        example(3, 4, 2, 6, 48, 64, page_size=16, rows=[6, 2, 3], lengths=[48, 0, 20]),
        {"result": early_exit_writes_a_padded_lse},
        also=has_a_keyless_sequence,
        besides="heads queries",
    ),
    Reported(
        "vector_kernel_reads_past_its_last_key",
        "pytorch/pytorch#169222",
        "tile-tail garbage-read head-size",
        {"queries": at_most(8), "causal": False},
        example(1, 4, 4, 1, 38, 64),
        {"tile": 32, "exists": lambda k, inside, j: np.ones_like(inside), "fetch": whatever_follows_the_keys},
        also=takes_vector_kernel_with_a_partial_tile,
        besides="head_dim window",
    ),
    ReportedExtended(
        "causal_total_is_summed_after_dropout",
        "aws-neuron/nki-samples#80",
        "dropout",
        {"dropout": True, "causal": True},
        example(1, 2, 2, 48, 48, 64, causal=True, dropout=0.25, dropout_seed=7),
        {"add_to_total": total_of_the_kept_weights, "combine": nan_where_all_is_dropped},
        besides="dropout_seed",
    ),
    ReportedExtended(
        "paged_fp8_cache_is_never_descaled",
        "lightseekorg/tokenspeed#759",
        "quant-scale scale",
        {"page_table": True, "k_scale": True},
        example(2, 4, 2, 4, 96, 64, kv_dtype=FP8, page_size=16, k_scale=0.5, v_scale=2.0),
        {"factors": lambda k, x, name: x if name == "q" else np.ones_like(x)},
        also=has_fp8_cache_with_one_scale,
        besides="kv_dtype v_scale",
    ),
]  # fmt: skip
