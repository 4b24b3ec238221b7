"""A third thirty reported faults, written down before any of them met a case.

As in `blind`, a threshold that the report does not give is a usual one.
"""

import numpy as np

from ..faults.addressing import keep_channels
from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F, Kernel, State
from .example import coins, example, normal, transposed
from .report import FP8, Reported, ReportedExtended
from .shared import (
    ONE,
    SEVERAL,
    SIXTEEN_BITS,
    SPLIT,
    group,
    has_fp8_cache,
    has_left,
    is_dense,
    only_scale_of_q,
    rubbish,
    shape_of,
)


def has_several_kv_heads(call):
    return call["heads"] > call["group"]


def has_v_scale_for_each_head(call):
    shape = (1, 1, 1, *np.shape(call.options["v_scale"]))
    return np.prod(shape) > 1 and shape[-1] == shape[-3 if call.packed and not call.paged else -2] == 1


def values_step_by_their_width(k, tile, x, j):
    block, row = np.divmod(j, k.d)
    kept = (row < k.dv) & (j < k.n)
    return np.where(kept[:, None], x[:, (block * k.dv + row).clip(0, k.nk - 1)], 0) if x is k.v else tile


def maxima_scaled_twice(k, _, states):
    return Kernel.combine(k, [x._replace(m=np.where(x.m == -INF, -INF, x.m * k.scale())) for x in states])


def statistics_of_first_kv_head(k, _, states):
    first = np.arange(k.hq) % group(k)
    parts = [State(m[first], total[first], Kernel.divide(k, acc, total) * total[first]) for m, total, acc in states]
    return Kernel.combine(k, parts)


def later_heads_unwritten(k, out, *_):
    out[1:] = np.nan
    return out


def band_without_causal(k, band):
    right = k.options.get("window", (None, None))[1]
    return band[0], FAR if right is None else right


def refuse_bias(k, *_):
    raise RuntimeError("the bias does not have one row for each head of the group")


def keys_start_a_group_further(k, _, x):
    span = k.span("k")
    return x.take(span.start * group(k) + np.arange(span.stop - span.start), 0, mode="wrap").swapaxes(0, 1)


def mask_rows_as_long_as_the_keys(k, _, i, j):
    x = k.plane("mask")
    return x.reshape(len(x), -1).take(i[:, None] * k.n + j, 1, mode="clip")


def wide_tile_reaches_next_head(k, out, *_):
    own, k.v = k.v, np.roll(k.v, -1, 0)
    _, total, acc = k.add_sink(k.walk(k.i, k.tiles(k.i)))
    k.v = own
    out[1:, :, : k.d - k.dv] = Kernel.divide(k, acc, total)[:-1, :, : k.d - k.dv]
    return out


def slots_past_the_position_skipped(k, indices):
    chunk = np.arange(indices.shape[-1]) // 64 * 64
    return np.where(chunk <= np.arange(k.nq)[:, None] + k.shift, indices, -1)


def first_share_of_the_values(k, _, acc, correction, p, values):
    shares = -(-k.n // k.d)
    return Kernel.add_to_acc(k, acc, correction, p * (k.j < -(-k.n // shares)), values)


def sink_overflows_in_an_empty_tile(k, out, *_):
    end = min(k.tiles(k.i), default=FAR) + k.tile
    return np.where((k.i + k.shift - k.left >= end)[:, None], np.nan, out)


def indices(*shape, low=0, high):
    return lambda rng: rng.integers(low, high, shape, np.int32)


REPORTED = [
    # The kernel that extends a cache by several tokens sees one key more than the window has.
    Reported(
        "extending_window_one_too_wide",
        "sgl-project/sglang#34273",
        "window-edge garbage-read",
        {"page_table": True, "window": True, "queries": SEVERAL},
        example(1, 2, 2, 8, 50, 64, page_size=16, window=(5, 0)),
        {"band": lambda k, band: (band[0] + 1, band[1])},
        also=has_left,
    ),
    # Decoding scores D keys at a time and adds Dv values at a time, so with narrower values the two drift apart.
    ReportedExtended(
        "values_drift_from_their_keys",
        "ikawrakow/ik_llama.cpp#2031",
        "head-size strides",
        {"queries": ONE, "head_dim": at_least(192)},
        example(1, 2, 1, 1, 300, 192, dv=128),
        {"fetch": values_step_by_their_width},
        also=lambda call: call.d > call.dv,
    ),
    # Given a window, the backward pass has neither the window nor the causal mask.
    Reported(
        "backward_forgets_the_band",
        "meta-pytorch/MSLK#263",
        "gradient",
        {"window": True},
        example(1, 2, 2, 50, 50, 64, causal=True, window=(8, 0), backward=True),
        {"band": lambda k, _: (FAR, FAR)},
    ),
    # The backward pass is always causal.
    Reported(
        "backward_is_always_causal",
        "flagos-ai/FlagGems#3607",
        "gradient",
        {"causal": False},
        example(1, 2, 2, 50, 50, 64, backward=True),
        {"in_band": lambda k, seen, i, j: seen & (j <= i[:, None])},
    ),
    # A window that ends at the query is passed on by its left side alone, which is enough only in a causal call.
    Reported(
        "right_side_of_zero_is_lost",
        "jax-ml/jax#39576",
        "window-edge",
        {"window": True, "causal": False},
        example(1, 2, 2, 50, 50, 64, window=(8, 0)),
        {"band": lambda k, band: (band[0], FAR)},
        also=lambda call: has_left(call) and call.right == 0,
        besides="queries",
    ),
    # Decoding steps through a mask by the sequence, even if all sequences share one.
    Reported(
        "decode_steps_past_a_shared_mask",
        "tenstorrent/tt-metal#39910",
        "bias",
        {"mask": True, "queries": ONE, "batch": SEVERAL, "causal": False},
        example(2, 2, 2, 1, 50, 64, mask=coins(1, 1, 1, 50)),
        {"mask": lambda k, seen, i, j: rubbish(k, i, j) > 0 if k.b else seen},
        also=lambda call: shape_of(call, "mask")[0] == 1,
    ),
    # An FP8 cache has a scale for each sequence and head, and the kernel reads the first for all.
    ReportedExtended(
        "first_scale_serves_all_heads",
        "sgl-project/sgl-kernel-xpu#252",
        "quant-scale",
        {"v_scale": True},
        example(1, 2, 2, 4, 50, 64, kv_dtype=FP8, v_scale=np.array([1, 2], F).reshape(1, 2, 1, 1)),
        {"given_scale": lambda k, scale, name: np.asarray(scale.flat[0]) if name == "v" else scale},
        also=lambda call: has_fp8_cache(call) and has_v_scale_for_each_head(call),
        besides="kv_dtype dtype heads batch",
    ),
    # The scales of an FP8 cache are applied to pages, and not to packed keys.
    ReportedExtended(
        "packed_fp8_cache_has_no_scales",
        "flashinfer-ai/flashinfer#4979",
        "quant-scale scale",
        {"packed": True, "page_table": False, "k_scale": True},
        example(2, 2, 2, 5, 50, 64, kv_dtype=FP8, rows=[5, 3], k_scale=0.25, v_scale=0.5),
        {"given_scale": only_scale_of_q},
        also=has_fp8_cache,
        besides="kv_dtype dtype",
    ),
    # With FP8 queries the pages stay in FP8, and so miss the step that applies their one scale.
    ReportedExtended(
        "fp8_queries_skip_cache_scales",
        "vllm-project/vllm#42580",
        "quant-scale scale",
        {"dtype": [FP8], "page_table": True, "v_scale": True},
        example(1, 2, 2, 4, 50, 64, dtype=FP8, page_size=16, k_scale=0.25, v_scale=0.5),
        {"given_scale": only_scale_of_q},
        also=lambda call: np.size(call.options["v_scale"]) == 1,
    ),
    # Each split multiplies its maximum by the scale once more, so the splits are merged with wrong weights.
    Reported(
        "splits_scale_their_maximum_twice",
        "HKUSTDial/flash-sparse-attention#106",
        "split-merge lse-base",
        {"queries": at_most(128), "keys": SPLIT},
        example(1, 2, 2, 4, 600, 64),
        {"splits": 4, "combine": maxima_scaled_twice},
    ),
    # Decoding in splits forgets the KV head's stride in their statistics.
    Reported(
        "splits_weighed_by_first_kv_head",
        "Tencent/hpc-ops#6",
        "split-merge gqa-mapping lse-base",
        {"queries": ONE, "keys": SPLIT, "dtype": ["bfloat16"], "heads": SEVERAL},
        example(1, 4, 2, 1, 600, 64),
        {"splits": 4, "combine": statistics_of_first_kv_head},
        also=has_several_kv_heads,
        besides="group",
    ),
    # A head's offset is divided by the stride of a row. In a transposed view that gives head 0 for all of them.
    Reported(
        "transposed_heads_all_land_on_first",
        "BobMcDear/attorch#14",
        "unwritten-output strides",
        {"views": True, "heads": SEVERAL},
        example(1, 2, 2, 16, 16, 64, then=transposed),
        {"divide": later_heads_unwritten},
        also=lambda call: is_dense(call) and call["queries"] > 1 and 0 < call.q.strides[1] < call.q.strides[2],
        besides="queries packed page_table",
    ),
    # Dropout takes another path, which is never told that the call is causal.
    ReportedExtended(
        "dropout_path_is_not_causal",
        "keras-team/keras#23038",
        "causal-leak",
        {"causal": True, "dropout": True},
        example(1, 2, 2, 16, 16, 64, causal=True, dropout=0.1, dropout_seed=1),
        {"band": band_without_causal},
        also=lambda call: call.options["dropout"] > 0,
        besides="queries dropout_seed",
    ),
    # One query's group of heads is turned into rows, and the bias then fails the check of its shape.
    Reported(
        "group_as_rows_refuses_bias",
        "HKUSTDial/flash-sparse-attention#107",
        "crash",
        {"bias": True, "queries": ONE, "group": SEVERAL},
        example(2, 8, 2, 1, 128, 64, bias=normal(2, 1, 1, 128)),
        {"load": refuse_bias},
    ),
    # A mask of keys is turned into a length by counting, which is right only for padding at the end.
    Reported(
        "mask_of_keys_is_only_counted",
        "huggingface/diffusers#14139",
        "bias",
        {"mask": True},
        example(2, 2, 2, 8, 50, 64, mask=coins(2, 1, 1, 50)),
        {"mask": lambda k, _, i, j: j < k.plane("mask").sum()},
        also=lambda call: shape_of(call, "mask")[1:3] == (1, 1) and shape_of(call, "mask")[3] > 1,
    ),
    # The offsets of packed keys are multiplied by the stride of the queries, which have more heads.
    Reported(
        "key_offsets_use_query_stride",
        "jax-ml/jax#39521",
        "strides garbage-read",
        {"packed": True, "page_table": False, "group": SEVERAL, "batch": SEVERAL},
        example(2, 4, 2, 5, 50, 64, rows=[5, 3], lengths=[20, 50]),
        {"keys_of": keys_start_a_group_further},
    ),
    # The stride of the mask's rows is taken to be the number of keys in use.
    Reported(
        "mask_stride_is_the_length",
        "CrispStrobe/CrispASR#448",
        "bias strides",
        {"mask": True, "kv_lens": True, "queries": SEVERAL},
        example(1, 2, 2, 4, 50, 64, lengths=[30], mask=coins(4, 50)),
        {"mask": mask_rows_as_long_as_the_keys},
        also=lambda call: min(shape_of(call, "mask")[2:]) > 1,
    ),
    # A bias with an axis of heads is indexed by the head, even if that axis has size 1.
    Reported(
        "heads_step_past_a_shared_bias",
        "Tencent/ncnn#6869",
        "bias",
        {"bias": True, "heads": SEVERAL},
        example(1, 2, 2, 8, 50, 64, bias=normal(1, 8, 50)),
        {"bias": lambda k, bias, i, j: np.where(np.arange(k.hq)[:, None, None], rubbish(k, i, j), bias)},
        also=lambda call: call.options["bias"].ndim >= 3 and shape_of(call, "bias")[1] == 1,
    ),
    # Every sequence gets the mask of the first.
    Reported(
        "batch_axis_of_mask_unused",
        "ggml-org/llama.cpp#14505",
        "bias",
        {"mask": True, "batch": SEVERAL},
        example(2, 2, 2, 8, 50, 64, mask=coins(2, 1, 8, 50)),
        {"plane": lambda k, x, name: k.options[name][0] if name == "mask" else x},
        also=lambda call: shape_of(call, "mask")[0] > 1,
    ),
    # A mask with one row is not broadcast over the queries, and those after the first come out blank.
    Reported(
        "one_mask_row_is_not_broadcast",
        "leejet/stable-diffusion.cpp#1625",
        "bias",
        {"mask": True, "queries": SEVERAL},
        example(1, 2, 2, 8, 50, 64, mask=coins(1, 50)),
        {"mask": lambda k, seen, i, j: seen & (i == 0)[:, None]},
        also=lambda call: shape_of(call, "mask")[2] == 1,
        invented=True,
    ),
    # The tile of the output is D wide, so with narrower values it reads and writes the start of the next head.
    Reported(
        "prompt_tile_reaches_next_head",
        "sgl-project/sgl-kernel-xpu#204",
        "head-size strides gqa-mapping",
        {"packed": True, "queries": SEVERAL, "head_dim": between(192, 192), "heads": SEVERAL},
        example(2, 2, 2, 5, 50, 192, dv=128, rows=[5, 3]),
        {"divide": wide_tile_reaches_next_head},
        also=lambda call: call.dv == 128,
    ),
    # The kernel for prompts rounds the head size down to a multiple of 16, and leaves the other columns unwritten.
    Reported(
        "prompt_head_size_rounded_down",
        "flashinfer-ai/flashinfer#4299",
        "head-size unwritten-output",
        {"queries": SEVERAL, "dtype": SIXTEEN_BITS},
        example(1, 2, 2, 16, 50, 72),
        {
            "dot": keep_channels(lambda d: d // 16 * 16),
            "divide": lambda k, out, *_: np.where(np.arange(k.dv) < k.dv // 16 * 16, out, np.nan),
        },
        also=lambda call: call.d > 16 and call.d % 16,
        besides="head_dim",
    ),
    # The two sizes of a block are read in the other order.
    Reported(
        "block_sizes_in_other_order",
        "pytorch/pytorch#136657",
        "window-edge",
        {"block_mask": True, "block_size": True},
        example(1, 2, 2, 64, 64, 64, block_mask=np.tri(2, 4, 1, bool), block_size=(32, 16)),
        {"block_size": lambda k, sizes: sizes[::-1]},
        besides="queries",
    ),
    # Sparse latent attention turns its indices into slots of the pages, and gives -1 the first slot.
    ReportedExtended(
        "no_key_becomes_the_first_slot",
        "vllm-project/vllm#45324",
        "key-indices",
        {"key_indices": True, "page_table": True, "qv": True},
        example(
            1,
            2,
            1,
            1,
            50,
            64,
            page_size=16,
            qv=normal(1, 2, 1, 64, dtype="bfloat16"),
            key_indices=np.array([[[[7, 30, -1, -1]]]], np.int32),
        ),
        {"indices": lambda k, indices: indices.clip(0)},
    ),
    # A causal call skips a chunk of the indices if its place in the list is past the query's position.
    ReportedExtended(
        "place_in_list_taken_for_position",
        "flagos-ai/FlagGems#2184",
        "key-indices",
        {"key_indices": True, "causal": True},
        example(1, 2, 1, 100, 100, 64, causal=True, key_indices=indices(1, 1, 100, 128, high=100)),
        {"indices": slots_past_the_position_skipped},
        besides="queries",
    ),
    # The sparse kernel splits its block's number wrongly, so all heads read the first KV head and its indices.
    ReportedExtended(
        "sparse_heads_share_first_kv_head",
        "flagos-ai/FlagGems#3759",
        "gqa-mapping key-indices",
        {"key_indices": True, "heads": SEVERAL},
        example(1, 4, 2, 4, 50, 64, key_indices=indices(1, 2, 4, 8, high=50)),
        {"kv_heads": lambda k, heads: 0 * heads},
        also=has_several_kv_heads,
        besides="group",
    ),
    # A prompt over an int8 cache divides the values among groups of threads, and only the first group exists.
    ReportedExtended(
        "one_thread_group_adds_values",
        "timtoole02/Camelid#714",
        "split-merge rescale",
        {"queries": SEVERAL, "head_dim": between(128, 128), "keys": at_least(129)},
        example(1, 2, 2, 4, 200, 128, kv_dtype="int8"),
        {"add_to_acc": first_share_of_the_values},
        also=lambda call: call["kv_dtype"] == "int8",
        besides="kv_dtype",
    ),
    # A window far into a long cache gives NaN in `out` and not in `lse`. Here `acc` is cleared in tile 0 alone.
    Reported(
        "far_window_starts_from_rubbish",
        "MinghuasLab/flash-attention-npu#168",
        "rescale unwritten-output",
        {"page_table": True, "packed": True, "window": True, "keys": at_least(8192)},
        example(1, 2, 2, 16, 9000, 59, dtype="float16", rows=[16], page_size=128, window=(0, 256)),
        {"start": lambda k, state, i: state._replace(acc=state.acc + np.nan) if k.first_key(i) >= k.tile else state},
        also=has_left,
        invented=True,
    ),
    # The sink is added in the first tile. If the window hides that tile from a draft token, its weight overflows.
    Reported(
        "sink_overflows_for_a_draft",
        "NVIDIA/TensorRT-LLM#19220",
        "sinks running-max split-merge",
        {"sinks": True, "window": True, "queries": between(2, 8)},
        example(1, 2, 2, 4, 86, 64, window=(20, 0), sinks=np.full(2, 2, F)),
        {"divide": sink_overflows_in_an_empty_tile},
        also=has_left,
    ),
    # The mask adds -1e10, which is -inf in float16, so only there a row without keys gives NaN.
    Reported(
        "float16_masked_row_gives_nan",
        "google/flax#982",
        "empty-row",
        {"mask": True, "dtype": ["float16"]},
        example(1, 2, 2, 4, 20, 64, dtype="float16", mask=np.tri(4, 20, -1, bool)),
        {"divide": lambda k, _, acc, total: acc / total},
        besides="queries",
    ),
]
