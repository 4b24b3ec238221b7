"""A second thirty reported faults, written down before any of them met a case.

As in `blind`, a threshold that the report does not give is a usual one.
"""

from dataclasses import replace

import numpy as np

from ..faults.addressing import dense, strided_as
from ..faults.modifiers import cap_last
from ..features import at_least, between
from ..kernel import INF, F, Kernel
from .example import coins, example, normal, transposed
from .report import FP8, Reported, ReportedExtended
from .shared import ONE, SEVERAL, SIXTEEN_BITS, has_a_keyless_sequence, has_left, is_dense

SLOPES = np.array([0.5, 0.25, 0.125, 0.0625], F)


def stats_of_first_row(k, share, m_part, m):
    return np.broadcast_to(share[:, :, :1], share.shape)


def last_row_of_first_head_sees_all(k, seen, i, j):
    odd_one = (np.arange(k.hq) == 0)[:, None, None] & (i == k.nq - 1)[:, None]
    return seen | odd_one & (k.ahead(i, j) <= k.right)


def padded_rows_spill(k, right):
    dq, dk, dv = right
    dv[1:, : min(-k.n % 64, k.n)] = 0
    return dq, dk, dv


def every_second_page_is_next(k, _, j, size):
    return Kernel.page(k, j // (2 * size) * 2 * size, size) + j // size % 2


def leading_empty_rows_are_nan(k, out, acc, total):
    return np.where(np.logical_and.accumulate(k.no_keys, 1) & (k.i[0] == 0), np.nan, out)


def note_rows_without_keys(k, right, state):
    k.no_keys = state.total == 0
    return right


def empty_part_is_nan(k, right, states):
    """Only parts that were walked: the others are skipped."""
    spoilt = sum((state.total == 0) * bool(part) for state, part in zip(states, k.parts(k.i), strict=True))
    return right._replace(acc=np.where(spoilt, np.nan, right.acc))


def hidden_by_mask_or_replaced(k, _, i, j):
    s = k.modify(k.products(i, j), i, j) - F(1e4) * ~k.mask(i, j)
    s = np.where(k.blocks(i, j), s, -INF) if "block_mask" in k.options else s
    return np.where(k.exists(j), np.where(k.in_band(i, j), s, F(-1e4)), -INF)


def heads_of_mask_as_batch(k, right, name):
    x = k.options[name]
    return x[None, k.b % len(x)] if name == "mask" and x.ndim == 3 else right


def old_max_scaled_again(k, _, m, m_new):
    factor = k.keys_of(k.factors("k")[..., :1])[k.kv_heads()][:, :, 0]
    now, before = (factor[:, min(max(j, 0), k.n - 1), None, None] for j in (k.j[0], k.j[0] - k.tile))
    return Kernel.correction(k, m * np.where(before == 0, 1, now / before), m_new)


def reads_whole_buffer(k, tile, x, j):
    return x[:, j.clip(0, k.nk - 1)] if x is k.v else tile


def every_other_channel(call):
    return replace(call, q=call.q.repeat(2, 3)[..., ::2])


REPORTED = [
    # The step that merges the splits of a few draft tokens finds the first token's statistics for all of them.
    ReportedExtended(
        "drafts_share_split_statistics",
        "flashinfer-ai/flashinfer#3393",
        "split-merge",
        {"page_table": True, "queries": between(5, 8), "group": SEVERAL, "head_dim": at_least(257)},
        example(1, 8, 1, 6, 300, 512, page_size=16),
        {"splits": 2, "share": stats_of_first_row},
    ),
    # The kernel for an int8 cache was written for heads of 128, and computes only that many columns.
    ReportedExtended(
        "int8_decode_has_128_columns",
        "gittensor-ai-lab/sparkinfer#425",
        "head-size unwritten-output",
        {"page_table": True, "queries": ONE, "head_dim": between(256, 256)},
        example(1, 8, 2, 1, 100, 256, kv_dtype="int8", page_size=16),
        {"divide": lambda k, out, *_: out * (np.arange(k.dv) < 128)},
        also=lambda call: call["kv_dtype"] == "int8",
        besides="kv_dtype",
    ),
    # Decoding from an 8-bit cache returns early, and writes nothing, at a head size that it has no kernel for.
    ReportedExtended(
        "unserved_head_size_unwritten",
        "kekzl/imp#1674",
        "unwritten-output head-size",
        {"page_table": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 80, kv_dtype=FP8, page_size=16),
        {"divide": lambda k, out, *_: out + np.nan},
        also=lambda call: call.narrow_cache and call.d not in (64, 96, 128, 256),
        besides="kv_dtype dtype head_dim",
    ),
    # Decoding takes a page to hold a whole tile of 32 keys.
    Reported(
        "small_pages_taken_for_a_tile",
        "tenstorrent/tt-metal#37927",
        "page-addressing",
        {"page_table": True, "page_size": between(16, 16), "queries": ONE},
        example(1, 2, 2, 1, 50, 64, page_size=16),
        {"page": lambda k, _, j, size: Kernel.page(k, j, 32)},
        invented=True,
    ),
    # With draft tokens over an FP8 cache, one row of one head forgets the window.
    ReportedExtended(
        "one_draft_row_forgets_window",
        "flashinfer-ai/flashinfer#3864",
        "window-edge",
        {"page_table": True, "window": True, "queries": between(5, 8)},
        example(1, 4, 2, 8, 100, 64, kv_dtype=FP8, page_size=16, window=(20, 0)),
        {"in_band": last_row_of_first_head_sees_all, "first_key": lambda k, _, i: 0},
        also=lambda call: has_left(call) and call["kv_dtype"] == FP8 and not call.fp8,
        besides="kv_dtype dtype",
        invented=True,
    ),
    # Decoding from pages measures the distance from one key past the end.
    Reported(
        "paged_alibi_one_too_far",
        "vllm-project/vllm#945",
        "alibi lse-base",
        {"page_table": True, "alibi_slopes": True, "queries": ONE},
        example(1, 4, 4, 1, 50, 64, page_size=16, alibi_slopes=SLOPES),
        {"distance": lambda k, distance, i, j: distance + 1},
    ),
    # One query's group of heads is turned into rows, which then share one slope.
    Reported(
        "group_as_rows_shares_a_slope",
        "Dao-AILab/flash-attention#540",
        "alibi gqa-mapping",
        {"alibi_slopes": True, "queries": ONE, "group": SEVERAL},
        example(1, 4, 2, 1, 50, 64, alibi_slopes=SLOPES),
        {"slopes": lambda k, slopes: slopes[k.kv_heads()]},
        invented=True,
    ),
    # Without a window, the loop over the keys starts at the offset of the queries.
    Reported(
        "keys_start_at_the_offset",
        "openai/gpt-oss#196",
        "causal-alignment window-edge split-merge",
        {"causal": True, "q_offset": True, "window": False},
        example(1, 2, 2, 16, 100, 64, causal=True, q_offset=70),
        {"in_band": lambda k, seen, i, j: seen & (j >= k.shift)},
    ),
    # Under a cap the scores are scaled already, but the split kernel still scales the sink.
    Reported(
        "capped_split_scales_the_sink",
        "ROCm/rocm-libraries#12229",
        "sinks",
        {"sinks": True, "softcap": True, "keys": at_least(513)},
        example(1, 2, 2, 1, 600, 64, softcap=20.0, sinks=np.full(2, 6, F)),
        {"sinks": lambda k, sinks: sinks * k.scale()},
    ),
    # Prompts with other heads than 128 take a path that has no cap.
    Reported(
        "prompt_fallback_has_no_cap",
        "kekzl/imp#688",
        "softcap",
        {"softcap": True, "queries": SEVERAL},
        example(1, 2, 2, 16, 16, 256, softcap=1.0),
        {"cap": lambda k, _, s: s},
        also=lambda call: call.d != 128,
        besides="head_dim",
    ),
    # Decoding from pages hides keys first, and caps afterwards.
    Reported(
        "paged_decode_caps_after_hiding",
        "flashinfer-ai/flashinfer#350",
        "softcap finite-mask tile-tail",
        {"softcap": True, "page_table": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 64, page_size=16, softcap=1.0),
        {"hide": lambda k, _, s, seen: np.where(seen, s, F(-k.options["softcap"]))},
    ),
    # The cap is applied to the sum of the product and ALiBi's term.
    Reported(
        "cap_after_alibi",
        "NVIDIA/TransformerEngine#3391",
        "softcap alibi",
        {"softcap": True, "alibi_slopes": True},
        example(1, 4, 4, 16, 50, 64, softcap=2.0, alibi_slopes=SLOPES),
        {"modify": cap_last},
    ),
    # The paged kernel is always told that there is no cap.
    Reported(
        "paged_kernel_gets_no_cap",
        "vllm-project/vllm-metal#666",
        "softcap",
        {"softcap": True, "page_table": True},
        example(1, 2, 2, 4, 50, 64, page_size=16, softcap=1.0),
        {"cap": lambda k, _, s: s},
    ),
    # The padding of each head's last tile of dv is stored over the first keys of the next head.
    Reported(
        "dv_padding_spills_into_next_head",
        "flagos-ai/FlagGems#898",
        "gradient",
        {"heads": SEVERAL},
        example(1, 2, 2, 100, 100, 64, backward=True),
        {"sweep": padded_rows_spill},
        also=lambda call: (call.lengths % 64).any(),
    ),
    # With fewer queries than keys, the backward pass starts the diagonal at the top left.
    Reported(
        "backward_diagonal_top_left",
        "xlite-dev/ffpa-attn#300",
        "gradient",
        {"causal": True},
        example(1, 4, 2, 20, 50, 64, causal=True, backward=True),
        {"in_band": lambda k, seen, i, j: seen & (j <= i[:, None]) if k.going_back else seen},
        also=lambda call: (call.rows < call.lengths).any() and not call["q_offset"],
        besides="q_offset queries",
    ),
    # A packed causal call ends its loop as if each sequence had as many keys as queries.
    Reported(
        "packed_loop_ends_at_own_length",
        "tile-ai/tilelang#1530",
        "causal-alignment tile-tail split-merge",
        {"packed": True, "causal": True},
        example(2, 2, 2, 5, 200, 64, rows=[5, 3], causal=True),
        {"end_key": lambda k, end, i: min(end, k.nq + i[-1] + 1)},
        besides="queries",
    ),
    # The kernel takes the channels of a row to be adjacent. It runs only where D = Dv.
    Reported(
        "channels_taken_to_be_adjacent",
        "pytorch/pytorch#187504",
        "strides",
        {"views": True},
        example(1, 2, 2, 8, 20, 64, then=every_other_channel),
        strided_as("qkv", lambda strides, *_: (*strides[:3], 1)),
        also=lambda call: is_dense(call) and call.d == call.dv,
        besides="packed page_table head_dim",
    ),
    # Decoding in two passes reads its float32 partial sums as if they had 16 bits, and so finds those of other splits.
    Reported(
        "second_pass_reads_other_splits",
        "pytorch/pytorch#174861",
        "split-merge",
        {"queries": ONE, "keys": at_least(1024), "dtype": SIXTEEN_BITS},
        example(1, 32, 2, 1, 1024, 128),
        {"splits": 8, "share": lambda k, share, *_: share[np.arange(len(share)) // 2]},
        invented=True,
    ),
    # A prompt is given a page table, and reads the pool as if each sequence lay in order.
    Reported(
        "prompt_ignores_page_table",
        "golang-design/accel#10",
        "page-addressing",
        {"page_table": True, "queries": SEVERAL},
        example(2, 2, 2, 8, 50, 64, page_size=16),
        {"page": lambda k, _, j, size: k.b * k.options["page_table"].shape[1] + j // size},
    ),
    # Decoding takes two pages at a time, and looks up only the first.
    Reported(
        "two_pages_at_a_time",
        "hw-native-sys/pypto#470",
        "page-addressing",
        {"page_table": True, "queries": ONE},
        example(2, 2, 2, 1, 100, 64, page_size=16),
        {"page": every_second_page_is_next},
        besides="batch",
    ),
    # With heads of 512 and sinks, rows that the mask leaves empty give NaN if they come first.
    ReportedExtended(
        "leading_empty_rows_give_nan",
        "ikawrakow/ik_llama.cpp#2344",
        "empty-row",
        {"mask": True, "sinks": True, "head_dim": between(512, 512)},
        example(1, 2, 1, 4, 20, 512, mask=np.tri(4, 20, -1, bool), sinks=np.ones(2, F)),
        {"add_sink": note_rows_without_keys, "divide": leading_empty_rows_are_nan},
        besides="queries",
    ),
    # In FP8, only a causal call keeps the maximum of an empty tile above -inf.
    ReportedExtended(
        "fp8_keyless_sequence_gives_nan",
        "ROCm/aiter#5364",
        "empty-row",
        {"dtype": [FP8], "packed": True, "causal": False},
        example(2, 2, 2, 3, 40, 64, dtype=FP8, rows=[3, 2], lengths=[0, 40]),
        {"divide": lambda k, out, *_: out if k.n else out + np.nan},
        also=has_a_keyless_sequence,
        besides="batch",
    ),
    # In latent decoding of draft tokens, a split that the causal mask hides from one token gives it NaN.
    ReportedExtended(
        "hidden_split_spoils_a_draft",
        "ROCm/aiter#4711",
        "split-merge running-max empty-row",
        {"qv": True, "causal": True, "queries": between(2, 8)},
        example(1, 16, 1, 8, 260, 64, dv=128, causal=True, qv=normal(1, 16, 8, 128, dtype="bfloat16")),
        {"parts": lambda k, _, i: [[start] for start in k.tiles(i)] or [[]], "combine": empty_part_is_nan},
    ),
    # Sparse decoding merges the splits of a row without keys into NaN.
    ReportedExtended(
        "empty_sparse_row_gives_nan",
        "vllm-project/vllm#49054",
        "empty-row",
        {"key_indices": True, "queries": ONE},
        example(1, 2, 1, 1, 40, 64, key_indices=np.full((1, 1, 1, 4), -1, np.int32)),
        {"divide": lambda k, _, acc, total: acc / total},
    ),
    # The mask adds -10000 and the causal rule stores -10000, so a row that the mask leaves empty sees the future.
    Reported(
        "masked_row_sees_the_future",
        "microsoft/onnxruntime#14363",
        "finite-mask empty-row",
        {"mask": True, "causal": True},
        example(1, 2, 2, 7, 7, 37, causal=True, mask=np.array([[0, 1, 1, 0, 0, 1, 0]], bool)),
        {"scores": hidden_by_mask_or_replaced, "end_key": lambda k, _, i: k.n},
        besides="queries",
    ),
    # Decoding a batch weighs the unused end of each cache by zero.
    Reported(
        "batched_decode_reads_unused_cache",
        "microsoft/onnxruntime#20521",
        "garbage-read",
        {"kv_lens": True, "queries": ONE, "batch": SEVERAL, "page_table": False},
        example(2, 2, 2, 1, 40, 64, lengths=[40, 9], then=lambda call: call.v[1, :, 9:].fill(np.nan) or call),
        {"fetch": reads_whole_buffer},
        invented=True,
    ),
    # With a window, the first axis of a mask with three axes is taken for the batch and not for the heads.
    Reported(
        "window_takes_mask_heads_for_batch",
        "onnx/onnx#8108",
        "bias",
        {"mask": True, "window": True, "heads": SEVERAL},
        example(2, 2, 2, 16, 16, 64, window=(8, 0), mask=coins(2, 16, 16)),
        {"plane": heads_of_mask_as_batch},
        also=lambda call: call.options["mask"].ndim == 3,
    ),
    # In FP8 with a scale for each block of keys, the old maximum is in the units of another block.
    ReportedExtended(
        "old_maximum_in_other_units",
        "tile-ai/TileOPs#1511",
        "rescale running-max quant-scale",
        {"dtype": [FP8], "k_scale": True},
        example(1, 2, 2, 8, 128, 64, dtype=FP8, k_scale=np.repeat(np.array([1, 2], F), 64).reshape(1, 1, 128, 1)),
        {"correction": old_max_scaled_again},
    ),
    # For a few queries, every row reads the first row of the mask.
    Reported(
        "few_queries_share_a_mask_row",
        "ggml-org/llama.cpp#7903",
        "bias",
        {"mask": True, "queries": between(2, 8)},
        example(1, 2, 2, 4, 40, 64, mask=coins(4, 40)),
        {"mask": lambda k, _, i, j: Kernel.mask(k, 0 * i, j)},
        invented=True,
    ),
    # Padding to a multiple of 64 makes the inputs contiguous. Lengths that need none are read as if they were.
    Reported(
        "only_padding_makes_views_dense",
        "torch-spyre/torch-spyre#4331",
        "strides",
        {"views": True},
        example(1, 2, 2, 64, 64, 64, then=transposed),
        strided_as("qkv", dense),
        also=lambda call: is_dense(call) and call.q.shape[2] % 64 == call.k.shape[2] % 64 == 0,
        besides="heads queries packed page_table",
    ),
]
