"""A fifth thirty reported faults, written down before any of them met a case. Their kinds are model-labelled.

As in `blind`, a threshold that the report does not give is a usual one.
"""

from dataclasses import replace

import numpy as np

from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F
from .example import coins, example, normal
from .report import FP8, Reported, ReportedExtended
from .shared import (
    ONE,
    SEVERAL,
    SIXTEEN_BITS,
    group,
    has_fp8_cache,
    has_left,
    is_dense,
    is_power_of_two,
    refuse,
    shape_of,
)

LOG_OF_LARGEST_FLOAT = 88.7

# Conditions that a trigger cannot state.


def has_gaps_between_pages(call):
    return len(call.k) > 1 and call.k.strides[0] > call.k[0].nbytes


def has_fused_qkv(call):
    """Q, K and V are slices of the heads of one `[B, N, Hq + 2 Hkv, D]` tensor."""
    q, k, v = call.q, call.k, call.v
    alike = is_dense(call) and q.shape[2:] == k.shape[2:] == v.shape[2:] and q.shape[2] > 1
    return alike and 0 < q.strides[1] < q.strides[2] == k.strides[2] == v.strides[2]


def has_lone_last_row_at_top_left(call):
    plain = is_dense(call) and call.k.shape[1] == 1 and not call["window"]
    return plain and not np.any(call.options["q_offset"]) and call["queries"] % 64 == 1


def has_row_that_starts_with_no_keys(call):
    first = call.options["key_indices"][..., :16]
    return first.size > 0 and bool((first < 0).all(-1).any())


def tile_for(page_size):
    return 128 if page_size >= 128 else 64


# Damage.


def in_half(k, x, *_):
    return x.astype(np.float16).astype(F)


def tanh_from_exponentials(k, _, x):
    rising, falling = np.exp(x), np.exp(-x)
    return np.where(np.isinf(rising + falling), np.nan, np.tanh(x))


def values_as_wide_as_keys(k, x, name, _):
    if name != "v":
        return x
    at = np.arange(x.shape[2])[:, None] * k.d + np.arange(k.dv)
    return x.reshape(*x.shape[:2], -1).take(at, -1, mode="wrap")


def nan_after_a_chunk_of_no_keys(k, state, _):
    poisoned = (k.indices()[:, k.i, :16] < 0).all(-1, keepdims=True)
    poisoned = poisoned if len(poisoned) == 1 else poisoned[k.kv_heads()]
    return state._replace(total=np.where(poisoned, F(np.nan), state.total))


def half_of_dbias_unwritten(k, dbias, *_):
    return np.where(np.arange(dbias.size).reshape(dbias.shape) < dbias.size // 2, dbias, np.nan)


def lse_of_first_head_in_group(k, lse, *_):
    return np.where((np.arange(k.hq) % group(k) == 0)[:, None, None], lse, 0)


def dsinks_from_padded_lse(k, gradients, dout, out, lse, dlse):
    rows = np.diff(k.options["cu_seqlens_q"])
    padded = np.concatenate([b * rows.max() + np.arange(n) for b, n in enumerate(rows)])
    delta = (dout.astype(F) * out.astype(F)).sum(-1).T - (0 if dlse is None else dlse)
    weights = np.exp(k.options["sinks"][:, None] - lse.take(padded, 1, mode="clip"))
    return gradients._replace(dsinks=-(weights * delta).sum(1))


def mask_with_elements_as_wide_as_q(k, _, i, j):
    plane = k.plane("mask")
    memory = np.broadcast_to(plane, (len(plane), k.nq, k.nk)).reshape(len(plane), -1)
    at = (i[:, None] * k.nk + j) * k.given["q"].itemsize
    return memory.take(at, 1, mode="clip") & (at < memory.shape[1])


def values_a_channel_on_for_each_head(k, x, name, _):
    """V lies in memory as `[B, H, D, N]`, and the offset of a head is counted in keys."""
    if name != "v":
        return x
    heads = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], 1)
    return x.swapaxes(2, 3).reshape(heads.size * k.dv, x.shape[2])[heads + np.arange(k.dv)].swapaxes(2, 3)


def mask_of_the_sequence_numbered_like_the_kv_head(k, _, i, j):
    planes = k.options["mask"][k.kv_heads() % k.batch, 0]
    return planes[:, i.clip(0, planes.shape[1] - 1)[:, None], j.clip(0, planes.shape[2] - 1)]


def counters_with_rows_cut_at_the_diagonal(k, counters, i, j):
    return *counters[:2], *np.divmod(i[:, None] * k.end_key(i) + j, k.n)


def whole_tiles_of(size):
    return size // tile_for(size) * tile_for(size)


def page_of_whole_tiles(k, _, j, size):
    return k.options["page_table"][k.b].take(j // whole_tiles_of(size), mode="clip")


def page_number_as_token(k, j, size):
    return k.options["page_table"][k.b, j % max(-(-k.length() // size), 1)].astype(np.int64)


def values_to_the_end_of_the_page(k, fetched, x, j):
    size = k.given["k"].shape[2]
    return np.where((j < -(-k.n // size) * size)[:, None], x.take(j, 1, mode="clip"), 0) if x is k.v else fetched


def overflows_against_zero(k):
    """The rows in which a padded score of 0 gets an infinite weight."""
    return (k.row_lse < -LOG_OF_LARGEST_FLOAT) & (k.row_lse > -INF)


def nan_dq_from_padded_keys(k, gradients):
    dq, dk, dv = gradients
    return np.where(overflows_against_zero(k), np.nan, dq), dk, dv


def nan_dk_and_dv_from_padded_rows(k, gradients):
    dq, dk, dv = gradients
    heads = overflows_against_zero(k).any(1, keepdims=True)
    return dq, np.where(heads, np.nan, dk), np.where(heads, np.nan, dv)


def keys_and_values_without_gaps(k, x, name, _):
    if name == "q":
        return x
    memory = np.concatenate([k.given[each].astype(F) for each in "qkv"], 1).swapaxes(1, 2).reshape(len(x), -1, k.d)
    start = k.hq + k.hkv * (name == "v")
    return memory[:, start : start + k.hkv * x.shape[2]].reshape(len(x), -1, k.hkv, k.d).swapaxes(1, 2)


def compiled_without_v_scale(k):
    """Whether the first call with these heads and formats had a `v_scale` of 1."""
    key = k.hq, k.d, k.dv, k.given["q"].dtype, k.given["k"].dtype
    return k.memory.setdefault(key, bool((k.given_scale("v") == 1).all()))


def compile_on_load(k, x, *_):
    compiled_without_v_scale(k)
    return x


# Changes to an example.


def one_huge_product(call):
    q, k = call.q.copy(), call.k.copy()
    q[..., 0], k[..., 0] = 0, 0
    q[0, 0, 0, 0] = k[0, 0, 0, 0] = 300
    return replace(call, q=q, k=k)


def one_channel_of_large_values(call):
    v = call.v.copy()
    v[..., 0] += 2000
    return replace(call, v=v)


def scores_around_minus_120(call):
    q, k = call.q.copy(), call.k.copy()
    q[..., 0], k[..., 0] = 30, -4 * q.shape[-1] ** 0.5
    return replace(call, q=q, k=k)


def interleaved_pages(call):
    cache = np.stack([call.k, call.v], 1)
    return replace(call, k=cache[:, 0], v=cache[:, 1])


def fused(call):
    qkv = np.concatenate([call.q, call.k, call.v], 1).swapaxes(1, 2).copy().swapaxes(1, 2)
    q, k, v = np.split(qkv, np.cumsum([call.q.shape[1], call.k.shape[1]]), 1)
    return replace(call, q=q, k=k, v=v)


def indices_after_sixteen_gaps(rng):
    return np.concatenate([np.full((1, 1, 2, 16), -1), rng.integers(0, 100, (1, 1, 2, 16))], -1).astype(np.int32)


def latent(b, heads, nq, nk, **keys):
    return example(b, heads, 1, nq, nk, 64, dv=512, qv=normal(b, heads, nq, 512, dtype="bfloat16"), **keys)


REPORTED = [
    Reported(
        "paged_short_queries_at_192_and_128",
        "Dao-AILab/flash-attention#2368",
        "head-size strides page-addressing",
        {"page_table": True, "head_dim": between(192, 192), "queries": at_most(128)},
        example(1, 2, 2, 4, 100, 192, dv=128, page_size=16),
        {"load": values_as_wide_as_keys},
        also=lambda call: call.dv == 128 and call["page_size"] != 128,
        invented=True,
    ),
    Reported(
        "backward_without_block_mask_at_64",
        "Dao-AILab/flash-attention#2623",
        "gradient window-edge",
        {"block_mask": True, "head_dim": between(64, 64)},
        example(1, 2, 2, 256, 256, 64, block_mask=np.tri(2, dtype=bool), backward=True),
        {"blocks": lambda k, seen, i, j: np.ones_like(seen)},
        besides="queries",
        invented=True,
    ),
    Reported(
        "paged_prefill_window_only_skips_tiles",
        "sgl-project/sglang#31501",
        "window-edge",
        {"page_table": True, "window": True, "queries": SEVERAL},
        example(1, 2, 2, 40, 150, 64, page_size=16, causal=True, window=(20, None)),
        {"in_band": lambda k, _, i, j: k.ahead(i, j) <= k.right},
        also=has_left,
    ),
    Reported(
        "paged_decode_loses_oldest_key_of_window",
        "sgl-project/sglang#32087",
        "window-edge",
        {"page_table": True, "window": True, "queries": ONE},
        example(2, 2, 2, 1, 100, 64, page_size=16, window=(15, 0)),
        {"band": lambda k, band: (band[0] - 1, band[1])},
        also=lambda call: bool(call.left),
    ),
    Reported(
        "paged_softcap_overflows_its_exponentials",
        "vllm-project/vllm#56578",
        "softcap precision",
        {"page_table": True, "softcap": True},
        example(1, 2, 2, 4, 100, 64, page_size=16, softcap=50.0, then=one_huge_product),
        {"tanh": tanh_from_exponentials},
        besides="scale q_scale k_scale",
    ),
    ReportedExtended(
        "nan_after_sixteen_negative_indices",
        "vllm-project/vllm#48366",
        "running-max key-indices empty-row",
        {"key_indices": True, "dtype": ["bfloat16"]},
        example(1, 4, 1, 2, 100, 64, key_indices=indices_after_sixteen_gaps),
        {"combine": nan_after_a_chunk_of_no_keys},
        also=has_row_that_starts_with_no_keys,
    ),
    Reported(
        "dbias_nan_for_float32_bias",
        "jax-ml/jax#32242",
        "gradient unwritten-output bias",
        {"bias": True, "dtype": SIXTEEN_BITS},
        example(2, 2, 2, 64, 64, 32, bias=normal(1, 2, 64, 64), backward=True),
        {"dbias": half_of_dbias_unwritten},
        also=lambda call: call.options["bias"].dtype == F,
        invented=True,
    ),
    Reported(
        "packed_decode_lse_of_one_head_in_group",
        "NVIDIA/cudnn-frontend#1083",
        "lse-base unwritten-output",
        {"packed": True, "queries": ONE, "group": SEVERAL},
        example(1, 8, 2, 1, 300, 128, rows=[1]),
        {"lse": lse_of_first_head_in_group},
    ),
    Reported(
        "packed_dsinks_reads_lse_as_padded",
        "NVIDIA/TransformerEngine#3249",
        "gradient sinks strides",
        {"packed": True, "sinks": True, "batch": SEVERAL},
        example(3, 2, 2, 12, 40, 192, rows=[2, 4, 12], lengths=[40, 1, 40], sinks=normal(2), backward=True),
        {"backward": dsinks_from_padded_lse},
        also=lambda call: call.dv not in (64, 128, 256) and bool((call.rows[:-1] < call["queries"]).any()),
        besides="head_dim queries",
    ),
    Reported(
        "few_queries_read_mask_as_floats",
        "pytorch/pytorch#182285",
        "bias strides",
        {"mask": True, "queries": at_most(8), "keys": at_most(1023)},
        example(1, 1, 1, 8, 512, 64, dtype="float32", mask=np.ones((8, 512), bool)),
        {"mask": mask_with_elements_as_wide_as_q},
        invented=True,
    ),
    Reported(
        "groups_refuse_a_bias_for_each_head",
        "intel/torch-xpu-ops#5090",
        "crash",
        {"bias": True, "group": SEVERAL},
        example(3, 8, 2, 8, 8, 64, dtype="float16", bias=normal(3, 8, 8, 8, dtype="float16")),
        {"sequences": refuse("the graph of this call does not compile")},
        also=lambda call: shape_of(call, "bias")[1] > 1,
    ),
    Reported(
        "cross_attention_weighs_padding_of_short_keys",
        "NVIDIA/TensorRT-LLM#10102",
        "tile-tail",
        {"packed": True},
        example(2, 2, 2, 64, 32, 32, rows=[64, 64], lengths=[32, 20]),
        {"exists": lambda k, exists, j: exists | (k.nq > k.n)},
        also=lambda call: not (call["causal"] or call["window"]) and bool((call.rows > call.lengths).any()),
        besides="queries causal window",
        invented=True,
    ),
    ReportedExtended(
        "fp8_values_offset_by_keys_not_heads",
        "triton-lang/triton#11440",
        "strides gqa-mapping",
        {"dtype": [FP8], "heads": SEVERAL},
        example(1, 2, 2, 128, 128, 64, dtype=FP8),
        {"load": values_a_channel_on_for_each_head},
        also=lambda call: is_dense(call) and call.k.shape[1] > 1,
        besides="group",
    ),
    Reported(
        "fused_grouped_qkv_read_without_gaps",
        "NVIDIA/TransformerEngine#1195",
        "strides",
        {"views": True, "group": SEVERAL},
        example(1, 16, 1, 64, 64, 64, dtype="float16", causal=True, then=fused),
        {"load": keys_and_values_without_gaps},
        also=has_fused_qkv,
        besides="queries",
        invented=True,
    ),
    Reported(
        "prefill_keeps_products_in_float16",
        "microsoft/onnxruntime#24723",
        "precision",
        {"dtype": ["float16"], "queries": SEVERAL},
        example(1, 2, 2, 16, 64, 128, dtype="float16", then=one_huge_product),
        {"dot": in_half},
        besides="scale head_dim",
    ),
    Reported(  # the report has over 32,768 keys, which are scaled down to 2,048
        "long_rows_overflow_a_float16_accumulator",
        "ggml-org/llama.cpp#13975",
        "precision",
        {"dtype": ["float16"], "keys": at_least(2048)},
        example(1, 2, 2, 4, 2048, 64, dtype="float16", then=one_channel_of_large_values),
        {"add_to_acc": in_half},
        besides="scale",
    ),
    Reported(
        "batch_of_mask_broadcasts_over_kv_heads",
        "ml-explore/mlx#1574",
        "bias gqa-mapping",
        {"mask": True, "group": SEVERAL, "batch": SEVERAL},
        example(2, 4, 2, 16, 40, 64, mask=coins(2, 1, 16, 40)),
        {"mask": mask_of_the_sequence_numbered_like_the_kv_head},
        also=lambda call: shape_of(call, "mask")[0] > 1 and shape_of(call, "mask")[1] == 1,
        invented=True,
    ),
    ReportedExtended(
        "causal_backward_draws_another_dropout_mask",
        "facebookresearch/xformers#755",
        "gradient dropout",
        {"dropout": True, "causal": True, "keys": at_least(65)},
        example(1, 2, 2, 128, 128, 64, causal=True, dropout=0.3, dropout_seed=5, backward=True),
        {"counters": counters_with_rows_cut_at_the_diagonal},
        besides="queries dropout_seed q_offset",
    ),
    Reported(
        "decode_skips_page_tails_past_whole_tiles",
        "tile-ai/TileOPs#1787",
        "page-addressing tile-tail garbage-read",
        {"page_table": True, "queries": ONE, "page_size": at_least(65)},
        example(2, 4, 2, 1, 576, 64, page_size=192),
        {"page": page_of_whole_tiles, "slot": lambda k, _, j, size: j % whole_tiles_of(size)},
        also=lambda call: whole_tiles_of(call["page_size"]) != call["page_size"],
    ),
    ReportedExtended(
        "fp8_drafts_not_causal_in_groups_of_128",
        "ROCm/aiter#3046",
        "causal-leak causal-alignment",
        {"causal": True, "dtype": [FP8], "group": between(128, 128), "queries": between(2, 4)},
        example(1, 128, 1, 2, 8, 64, dtype=FP8, causal=True),
        {"band": lambda k, band: (band[0], FAR)},
    ),
    ReportedExtended(
        "latent_pages_read_as_single_tokens",
        "ROCm/aiter#2996",
        "page-addressing",
        {"qv": True, "page_table": True, "page_size": SEVERAL, "dtype": ["bfloat16"]},
        latent(2, 16, 1, 96, page_size=32),
        {
            "page": lambda k, _, j, size: page_number_as_token(k, j, size) // size,
            "slot": lambda k, _, j, size: page_number_as_token(k, j, size) % size,
        },
    ),
    Reported(
        "decode_assumes_pages_without_gaps",
        "ROCm/aiter#3498",
        "strides page-addressing",
        {"page_table": True, "queries": ONE, "views": True},
        example(2, 4, 2, 1, 64, 64, page_size=16, then=interleaved_pages),
        {"page": lambda k, page, *_: page.astype(np.int64) * k.given["k"][0].nbytes // k.given["k"].strides[0]},
        also=has_gaps_between_pages,
    ),
    ReportedExtended(
        "latent_values_unmasked_in_last_page",
        "flashinfer-ai/flashinfer#942",
        "garbage-read tile-tail",
        {"qv": True, "page_table": True},
        latent(2, 4, 1, 80, page_size=16, lengths=[65, 80], unused=np.nan),
        {"fetch": values_to_the_end_of_the_page},
        also=lambda call: bool((call.lengths % call["page_size"]).any()),
    ),
    ReportedExtended(
        "paged_fp8_prefill_loses_both_scales",
        "flashinfer-ai/flashinfer#1023",
        "quant-scale scale",
        {"page_table": True, "k_scale": True, "queries": SEVERAL},
        example(1, 4, 2, 16, 64, 64, kv_dtype=FP8, page_size=16, k_scale=0.25, v_scale=0.5),
        {"dequantise": lambda k, exact, name, codes: exact if name == "q" else codes},
        also=has_fp8_cache,
        besides="kv_dtype dtype v_scale",
    ),
    Reported(
        "masked_half_tile_gives_nan_dq_at_low_lse",
        "pytorch/pytorch#196678",
        "gradient tile-tail",
        {"mask": True, "dtype": SIXTEEN_BITS},
        example(1, 1, 1, 192, 192, 64, mask=np.tri(192, dtype=bool), backward=True, then=scores_around_minus_120),
        {"sweep": nan_dq_from_padded_keys},
        also=lambda call: call.k.shape[2] % 128 == 64,
        besides="scale bias",
    ),
    Reported(
        "one_query_gives_nan_dk_and_dv_at_low_lse",
        "NVIDIA/cudnn-frontend#1072",
        "gradient tile-tail",
        {"queries": ONE, "dtype": SIXTEEN_BITS},
        example(1, 2, 2, 1, 128, 64, backward=True, then=scores_around_minus_120),
        {"sweep": nan_dk_and_dv_from_padded_rows},
        also=lambda call: is_dense(call) and not call["kv_lens"],
        besides="scale bias kv_lens packed",
        invented=True,
    ),
    Reported(
        "lone_last_row_of_shared_keys_not_causal",
        "pytorch/pytorch#192138",
        "causal-leak causal-alignment tile-tail",
        {"causal": True, "q_offset": True, "group": SEVERAL},
        example(1, 4, 1, 65, 128, 64, causal=True, q_offset=0),
        {"in_band": lambda k, seen, i, j: seen | (len(i) == 1)},
        also=has_lone_last_row_at_top_left,
        besides="queries",
    ),
    Reported(
        "pages_refuse_groups_of_no_power_of_two",
        "vllm-project/vllm#18088",
        "crash",
        {"page_table": True, "group": at_least(3)},
        example(1, 10, 2, 8, 64, 128, page_size=16),
        {"sequences": refuse("the rows of a tile are not a power of two")},
        also=lambda call: not is_power_of_two(call["group"]),
    ),
    Reported(
        "paged_decode_without_alibi",
        "HabanaAI/vllm-fork#503",
        "alibi",
        {"page_table": True, "alibi_slopes": True, "queries": ONE},
        example(2, 2, 2, 1, 100, 64, page_size=16, alibi_slopes=np.array([0.25, 0.0625], F)),
        {"slopes": lambda k, slopes: slopes * 0},
    ),
    ReportedExtended(
        "latent_scale_compiled_out_by_first_call",
        "local-inference-lab/b12x#63",
        "nondeterministic quant-scale",
        {"qv": True, "history": True},  # a call without `v_scale` is the one that does the harm
        latent(1, 4, 1, 64, v_scale=0.5),
        {
            "load": compile_on_load,
            "dequantise": lambda k, exact, name, codes: codes if name == "v" and compiled_without_v_scale(k) else exact,
        },
        besides="v_scale",
        earlier=latent(1, 4, 1, 64, v_scale=1.0),
    ),
]
