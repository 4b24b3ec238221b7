"""A sixth thirty reported faults, written down before any of them met a case. Their kinds are model-labelled.

A threshold that the report does not give is a usual one. A size that is scaled down says so.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F, State
from .example import coins, example, normal
from .report import FP8, Reported, ReportedExtended
from .shared import (
    FEW,
    HALF,
    ONE,
    SEVERAL,
    SIXTEEN_BITS,
    abort,
    axes_of,
    has_a_keyless_sequence,
    has_left,
    is_self_attention,
)

LARGEST_HALF = 65504
REACHABLE_SLOTS = 2048  # scaled down from a pool of production size
DECODE_SPLITS = 8

# Conditions that a trigger cannot state.


def has_large_pool(call):
    return len(call.k) * call.k.shape[2] > REACHABLE_SLOTS


def has_key_scales_along_the_sequence(call):
    return axes_of(call, "k_scale")[0 if call.k.ndim == 3 else 2] > 1


def has_fp8_cache_with_scales_by_head(call):
    return call.k.dtype.name == FP8 and axes_of(call, "k_scale")[1] > 1


def has_no_other_mask(call):
    return not any(call[name] for name in ("mask", "causal", "kv_lens", "packed"))


def has_bias_by_sequence_only(call):
    sequences, heads, _, _ = axes_of(call, "bias")
    return sequences > 1 and heads == 1


def has_whole_bias_plane(call):
    return min(axes_of(call, "bias")[2:]) > 1


def leaves_a_split_empty(n):
    return (n > 0) & (-(-n // DECODE_SPLITS) * (DECODE_SPLITS - 1) >= n)


def has_int8_keys_and_a_partial_tile(call):
    return call.k.dtype == np.int8 and bool((call.lengths % 128).any())


def has_window_longer_than_keys(call):
    return call.left is not None and call.left >= call["keys"]


def has_partial_block(call):
    return bool((call.lengths % call.options.get("block_size", (128, 128))[1]).any())


def has_tile_of_one_key(call):
    return bool(((call.lengths > 64) & (call.lengths % 64 == 1)).any())


# Damage.


def from_the_start_of_the_cache(k, _, x, j):
    """The tiles count from the window's first one, and the pointers from key 0."""
    skipped = k.first_key(k.i) // k.tile * k.tile
    return np.where((j < k.n)[:, None], x[:, (j - skipped).clip(0, k.nk - 1)], 0)


def note_parts(k, state, states):
    k.part_lses = np.stack([each.m + np.log(each.total) for each in states])
    return state


def lse_of_largest_part(k, lse, *_):
    return np.logaddexp(k.part_lses.max(0), k.sinks()) if "sinks" in k.options else k.part_lses.max(0)


def zeros_past_the_reachable_slots(k, keys, x):
    size = x.shape[2]
    j = np.arange(keys.shape[1])
    return np.where((k.page(j, size).astype(np.int64) * size + j % size >= REACHABLE_SLOTS)[:, None], 0, keys)


def padding_overflows_in_dq(k, dq, *_):
    """A padded key has the score 0. Its weight overflows float16 under a low `lse`, and then meets a key of zeros."""
    lse = k.row_lse[:, k.i]
    return np.where((k.j[-1] >= k.n) & (lse > -INF) & (np.exp(-lse) > LARGEST_HALF), F(np.nan), dq)


def queries_and_keys_in_e4m3(k, x, name, _):
    return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(F) if name in ("q", "k") else x


def bias_by_flat_head(k, plane, name):
    if name != "bias":
        return plane
    bias = k.options["bias"]
    return bias[(k.b * k.hq + np.arange(k.hq)) % len(bias), 0]


def bias_rows_as_long_as_the_sequence(k, _, i, j):
    plane = k.plane("bias")
    return plane.reshape(len(plane), -1)[:, i[:, None] * k.n + np.minimum(j, k.n - 1)].astype(F)


def without_causal_edge(k, band):
    right = k.options.get("window", (None, None))[1]
    return band[0], FAR if right is None else right


def merged_in_base_two(k, _, states):
    """The parts' `lse` are natural logarithms, and the merge takes them for those of base 2."""
    m, total, acc = map(np.stack, zip(*states, strict=True))
    lse = m + np.log(total)
    top = lse.max(0)
    share = np.exp2(lse - k.base(top))
    out = (share * np.where(total == 0, 0, acc / total)).sum(0) / np.maximum(share.sum(0), 1)
    merged = np.exp(np.log2(share.sum(0)))
    return State(top, merged, out * merged)


def nan_from_an_empty_split(k, state, _):
    return state._replace(total=state.total * F(np.nan)) if leaves_a_split_empty(k.n) else state


def keys_of_the_first_call(k, end, _):
    """The splits cover the longest sequence of the first call with these shapes, in whole tiles of 128."""
    lengths = k.options["kv_lens"] if k.paged else np.diff(k.options["cu_seqlens_k"])
    shapes = k.batch, k.given["q"].shape, k.given["k"].shape, k.given["q"].dtype
    return min(end, -(-k.memory.setdefault(shapes, int(lengths.max())) // 128) * 128)


def window_of_last_query(k, inside, i, j):
    return inside & (j >= k.nq - 1 + k.shift - k.left)


def nan_for_rows_without_keys(k, out, acc, total):
    return np.where(total == 0, F(np.nan), out)


def no_key_reads_the_first_slot(k, state, _):
    """A negative index fetches slot 0 of page 0, and gives it the weight 0."""
    padded = (k.indices()[:, k.i] < 0).any(-1, keepdims=True)
    padded = padded if len(padded) == 1 else padded[k.kv_heads()]
    first = k.inputs["v"][0, k.kv_heads(), :1] if len(k.inputs["v"]) else F(0)
    return state._replace(acc=state.acc + np.where(padded, 0 * first, 0))


def products_overflow_in_half(k, scores, q, keys):
    products = q[:, :, None] * keys[:, None]
    return scores + np.where(np.abs(products) > LARGEST_HALF, products * INF, 0).sum(-1)


def padding_of_last_block_exists(k, _, j):
    size = k.block_size()[1]
    return j < -(-k.n // size) * size


def nan_from_a_hidden_last_split(k, state, _):
    """The tile of one key is a split of its own, and the first query does not see that key."""
    hidden = (k.n > 64) & (k.n % 64 == 1) & (k.i + k.shift == k.n - 2)
    return state._replace(total=np.where(hidden[:, None], F(np.nan), state.total))


# Inputs.


def uniform(*shape):
    return lambda rng: rng.uniform(0.25, 2, shape).astype(F)


def with_nan_in_a_first_page(call):
    k, v = (np.concatenate([np.full_like(x[:1], np.nan), x]) for x in (call.k, call.v))
    return replace(call, k=k, v=v, options=call.options | {"page_table": call.options["page_table"] + 1})


def with_one_large_channel(call):
    q, k = call.q.copy(), call.k.copy()
    q[..., 0], k[..., 0] = 256, 256
    return replace(call, q=q, k=k)


def mask_with_an_empty_row(rng):
    mask = coins(1, 1, 4, 40)(rng)
    mask[..., 1, :] = False
    return mask


def padded_indices(rng):
    return np.concatenate([rng.permutation(96)[:24], np.full(8, -1)]).reshape(1, 1, 1, 32).astype(np.int32)


def image_among_text(_):
    """Tokens 10 to 109 see one another. All others see the past."""
    stop = np.arange(1, 129)
    stop[10:110] = 110
    return np.stack([np.zeros_like(stop), stop], -1)[None, :, None].astype(np.int32)


REPORTED = [
    Reported(
        "window_loads_from_the_first_key",
        "sgl-project/sgl-flash-attn#50",
        "window-edge strides causal-alignment",
        {"window": True, "head_dim": between(193, 256)},
        example(1, 2, 2, 1, 256, 256, window=(32, 0)),
        {"fetch": from_the_start_of_the_cache},
        also=has_left,
        besides="queries q_offset",
    ),
    Reported(
        "paged_decode_lse_from_one_split",
        "flashinfer-ai/flashinfer#58",
        "lse-base split-merge",
        {"page_table": True, "queries": ONE, "keys": at_least(513)},
        example(2, 2, 2, 1, 1024, 64, page_size=16),
        {"splits": 4, "combine": note_parts, "lse": lse_of_largest_part},
        invented=True,
    ),
    ReportedExtended(
        "latent_decode_reads_zeros_from_far_pages",
        "flashinfer-ai/flashinfer#3130",
        "index-overflow page-addressing",
        {"qv": True, "page_table": True, "queries": ONE},
        example(2, 4, 1, 1, 1536, 64, dv=128, page_size=64, scale=0.2, qv=normal(2, 4, 1, 128, dtype="bfloat16")),
        {"keys_of": zeros_past_the_reachable_slots},
        also=has_large_pool,
        besides="batch",
        invented=True,
    ),
    ReportedExtended(
        "head_of_512_aborts_in_groups_of_two",
        "ggml-org/llama.cpp#24526",
        "crash",
        {"head_dim": between(512, 512), "group": between(2, 2)},
        example(1, 4, 2, 4, 64, 512),
        abort("no kernel for this head size and group"),
    ),
    Reported(
        "dq_is_nan_over_few_packed_keys",
        "Dao-AILab/flash-attention#443",
        "gradient tile-tail precision",
        {"packed": True, "causal": True, "dtype": HALF},
        example(
            3, 1, 1, 146, 3, 32, dtype="float16", rows=[76, 34, 146], lengths=[1, 2, 3], causal=True, q_offset=0,
            scale=1.6, backward=True,
        ),
        {"add_to_dq": padding_overflows_in_dq},
        besides="scale queries q_offset alibi_slopes",
        invented=True,
    ),
    ReportedExtended(
        "sink_misses_the_gain_of_fp8_weights",
        "ROCm/rocm-libraries#11189",
        "sinks",
        {"dtype": [FP8], "sinks": True, "k_scale": True},
        example(1, 2, 2, 16, 48, 64, dtype=FP8, sinks=np.full(2, 4, F), k_scale=uniform(1, 2, 48, 1)),
        {"sinks": lambda k, sinks: sinks - F(np.log(256))},
        also=has_key_scales_along_the_sequence,
    ),
    ReportedExtended(
        "paged_fp8_scales_of_another_head",
        "ROCm/aiter#3894",
        "quant-scale",
        {"page_table": True, "k_scale": True, "queries": ONE},
        example(2, 8, 4, 1, 96, 64, kv_dtype=FP8, page_size=16, k_scale=uniform(1, 4, 1, 1)),
        {"factors": lambda k, x, name: x if name == "q" else np.roll(x, 1, axis=1)},
        also=has_fp8_cache_with_scales_by_head,
        besides="heads group kv_dtype v_scale",
        invented=True,
    ),
    Reported(
        "long_prefill_of_wide_heads_in_raw_fp8",
        "kekzl/imp#656",
        "precision",
        {"head_dim": between(256, 256), "keys": at_least(3500), "queries": SEVERAL},
        example(1, 1, 1, 16, 3584, 256, dtype="float16", causal=True, scale=0.25),
        {"load": queries_and_keys_in_e4m3},
        besides="dtype",
    ),
    Reported(
        "packed_sequence_without_keys_is_nan",
        "NVIDIA/cudnn-frontend#943",
        "empty-row",
        {"packed": True},
        example(3, 2, 2, 20, 40, 64, rows=[20, 7, 12], lengths=[40, 0, 25]),
        {"divide": lambda k, out, *_: out if k.n else np.full_like(out, np.nan)},
        also=has_a_keyless_sequence,
        besides="batch",
    ),
    Reported(
        "window_needs_another_mask",
        "jax-ml/jax#32300",
        "window-edge",
        {"window": True},
        example(1, 2, 2, 64, 96, 64, window=(0, 31)),
        {"band": lambda k, _: (FAR, FAR)},
        also=has_no_other_mask,
        besides="mask causal kv_lens packed page_table queries",
    ),
    Reported(
        "bias_shared_by_heads_has_wrong_offset",
        "microsoft/onnxruntime#24017",
        "bias strides",
        {"bias": True, "batch": SEVERAL, "heads": SEVERAL},
        example(3, 2, 2, 16, 48, 64, bias=normal(3, 1, 16, 48, times=2)),
        {"plane": bias_by_flat_head},
        also=has_bias_by_sequence_only,
        invented=True,
    ),
    Reported(
        "bias_stride_from_kv_lens",
        "microsoft/onnxruntime#29247",
        "bias strides garbage-read",
        {"bias": True, "kv_lens": True, "queries": SEVERAL},
        example(2, 2, 2, 16, 48, 64, lengths=[48, 30], bias=normal(2, 2, 16, 48, times=2)),
        {"bias": bias_rows_as_long_as_the_sequence},
        also=has_whole_bias_plane,
    ),
    ReportedExtended(
        "latent_drafts_see_the_future_in_16_bits",
        "lightseekorg/tokenspeed#469",
        "causal-leak causal-alignment",
        {"qv": True, "causal": True, "queries": FEW, "dtype": SIXTEEN_BITS},
        example(1, 4, 1, 8, 48, 64, dv=128, causal=True, qv=normal(1, 4, 8, 128, dtype="bfloat16")),
        {"band": without_causal_edge},
    ),
    ReportedExtended(
        "latent_shards_merged_in_base_two",
        "sgl-project/sglang#33064",
        "split-merge lse-base",
        {"qv": True, "page_table": True, "queries": ONE},
        example(1, 4, 1, 1, 256, 64, dv=128, page_size=64, scale=0.2, qv=normal(1, 4, 1, 128, dtype="bfloat16")),
        {"splits": 2, "combine": merged_in_base_two},
    ),
    Reported(
        "short_prompt_merges_an_empty_split",
        "sgl-project/sglang#2479",
        "split-merge running-max",
        {"page_table": True, "queries": ONE},
        example(2, 4, 2, 1, 48, 64, page_size=1, lengths=[7, 48]),
        {"combine": nan_from_an_empty_split},
        also=lambda call: bool(leaves_a_split_empty(call.lengths).any()),
        invented=True,
    ),
    Reported(
        "block_mask_by_head_raises_for_short_queries",
        "pytorch/pytorch#148527",
        "crash",
        {"block_mask": True, "heads": SEVERAL, "queries": at_most(127)},
        example(1, 4, 4, 8, 8, 128, block_mask=np.ones((1, 4, 1, 1), bool)),
        abort("the decoding kernel takes a block mask of one head"),
        also=lambda call: axes_of(call, "block_mask")[1] > 1,
    ),
    Reported(
        "splits_keep_the_first_longest_sequence",
        "Dao-AILab/flash-attention#1192",
        "nondeterministic split-merge tile-tail",
        {"history": True, "packed": True, "queries": ONE},
        example(2, 2, 2, 1, 380, 64, rows=[1, 1], lengths=[380, 20]),
        {"end_key": keys_of_the_first_call},
        earlier=example(2, 2, 2, 1, 380, 64, rows=[1, 1], lengths=[200, 200]),
        besides="batch page_table kv_lens",
        invented=True,
    ),
    Reported(
        "packed_gradients_are_zero_for_several_heads",
        "NVIDIA/cudnn-frontend#462",
        "gradient unwritten-output",
        {"packed": True, "heads": SEVERAL},
        example(2, 2, 2, 40, 40, 64, rows=[40, 25], lengths=[40, 25], backward=True),
        {"gradient_of": lambda k, gradient, *_: np.zeros_like(gradient)},
    ),
    Reported(
        "masked_out_row_is_nan_for_few_queries",
        "ml-explore/mlx#2406",
        "empty-row",
        {"mask": True, "queries": at_most(8)},
        example(1, 2, 2, 4, 40, 64, mask=mask_with_an_empty_row),
        {"divide": nan_for_rows_without_keys},
    ),
    ReportedExtended(
        "packed_groups_shift_the_dropout_stream",
        "ROCm/rocm-libraries#7221",
        "dropout",
        {"dropout": True, "group": SEVERAL, "batch": SEVERAL},
        example(2, 4, 2, 16, 48, 64, dropout=0.25, dropout_seed=7),
        {"counters": lambda k, right, i, j: (k.b * (k.hq // k.hkv), *right[1:])},
        also=lambda call: not (call["causal"] or call["window"]),
        besides="dropout_seed causal window",
    ),
    Reported(
        "drafts_share_the_last_window",
        "NVIDIA/TensorRT-LLM#6834",
        "window-edge",
        {"window": True, "page_table": True, "queries": FEW},
        example(2, 4, 2, 4, 96, 64, page_size=16, causal=True, window=(15, 0)),
        {"in_band": window_of_last_query},
        also=has_left,
        invented=True,
    ),
    ReportedExtended(
        "int8_keys_weigh_the_padding_of_their_tile",
        "NVIDIA/TensorRT-LLM#17648",
        "tile-tail",
        {"k_scale": True, "queries": SEVERAL},
        example(1, 2, 2, 16, 150, 64, kv_dtype="int8", k_scale=uniform(1, 2, 150, 1)),
        {"tile": 128, "exists": lambda k, inside, j: np.ones_like(inside)},
        also=has_int8_keys_and_a_partial_tile,
        besides="kv_dtype causal",
        invented=True,
    ),
    ReportedExtended(
        "causal_backward_draws_other_dropout",
        "facebookresearch/xformers#724",
        "dropout gradient",
        {"dropout": True, "causal": True},
        example(1, 2, 2, 128, 128, 64, dtype="float16", causal=True, dropout=0.1, dropout_seed=7, backward=True),
        {"in_backward": True, "counters": lambda k, right, i, j: (*right[:3], j + i[0])},
        besides="dropout_seed queries",
        invented=True,
    ),
    ReportedExtended(
        "no_key_gathers_the_null_page",
        "vllm-project/vllm#57156",
        "garbage-read key-indices",
        {"key_indices": True, "page_table": True},
        example(1, 4, 1, 1, 96, 64, page_size=32, key_indices=padded_indices, then=with_nan_in_a_first_page),
        {"combine": no_key_reads_the_first_slot},
    ),
    ReportedExtended(
        "tiles_of_a_prefix_chosen_causally",
        "vllm-project/vllm#30974",
        "key-ranges causal-alignment",
        {"key_ranges": True, "page_table": True, "queries": SEVERAL},
        example(1, 2, 2, 128, 128, 64, page_size=16, key_ranges=image_among_text),
        {"rows": 16, "tile": 32, "end_key": lambda k, end, i: min(end, i[-1] + k.shift + 1)},
        besides="causal q_offset",
    ),
    Reported(
        "vector_kernel_multiplies_in_half",
        "ggml-org/llama.cpp#17558",
        "precision",
        {"dtype": HALF, "queries": ONE},
        example(1, 2, 2, 1, 48, 64, dtype="float16", then=with_one_large_channel),
        {"dot": products_overflow_in_half},
    ),
    Reported(
        "unused_window_turns_causal_off",
        "tlc-pack/libflash_attn#11",
        "causal-leak causal-alignment window-edge",
        {"causal": True, "window": True, "queries": SEVERAL},
        example(1, 2, 2, 48, 48, 64, causal=True, window=(4096, 0)),
        {"band": lambda k, _: (FAR, FAR)},
        also=has_window_longer_than_keys,
    ),
    Reported(
        "sparse_blocks_weigh_their_padding",
        "Tencent-Hunyuan/flex-block-attn#2",
        "tile-tail",
        {"block_mask": True},
        example(1, 2, 2, 16, 150, 64, block_mask=np.ones((1, 1, 1, 2), bool)),
        {"tile": 128, "exists": padding_of_last_block_exists},
        also=has_partial_block,
        besides="causal",
    ),
    ReportedExtended(
        "first_of_two_drafts_meets_a_hidden_split",
        "pengcuo/FlashMLA-ETAP#2",
        "split-merge running-max",
        {"queries": between(2, 2), "causal": True, "page_table": True, "head_dim": at_least(513)},
        example(1, 8, 1, 2, 192, 576, dv=512, page_size=64, lengths=[129], causal=True),  # scaled down from 32,768 keys
        {"combine": nan_from_a_hidden_last_split},
        also=has_tile_of_one_key,
        invented=True,
    ),
    Reported(
        "self_attention_reads_bias_as_a_mask",
        "pytorch/pytorch#107084",
        "bias",
        {"bias": True},
        example(1, 2, 2, 32, 32, 64, bias=normal(1, 1, 32, 32)),
        {"bias": lambda k, bias, i, j: np.where(bias == 0, F(0), -INF), "divide": nan_for_rows_without_keys},
        also=is_self_attention,
        besides="queries page_table",
    ),
]  # fmt: skip
