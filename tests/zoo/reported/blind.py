"""Thirty reported faults that were written down without sight of the cases.

Where a report names a path and not its threshold, such as that for split keys, the threshold is a usual one.
"""

import numpy as np

from ..backward import TrainableKernel
from ..faults.addressing import dense, strided_as
from ..faults.modifiers import first_batch_of
from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F, Kernel, State
from .example import coins, example, normal, transposed
from .report import Reported
from .shared import ONE, SEVERAL, SIXTEEN_BITS, group, has_a_keyless_sequence, has_left, is_dense, values_to_end_of_page


def keep_state(k, state, i, starts):
    k.left_over = state
    return state


def start_from_left_over(k, fresh, i):
    if k.first_key(i) < k.tile or not hasattr(k, "left_over"):
        return fresh
    return State(*(x[:, np.arange(len(i)) % x.shape[1]] for x in k.left_over))


def scattered(rows, places):
    """`rows` stored at `places` in a buffer like them. What is never written is NaN."""
    buffer, inside = np.full_like(rows, np.nan), places < len(rows)
    buffer[places[inside]] = rows[inside]
    return buffer


def rows_a_token_apart(k, _, out, lse):
    b, h, n, d = out.shape
    row = np.arange(b * h * n)
    return scattered(out.reshape(-1, d), row // 4 * 4 + row % 4 * h).reshape(b, n, h, d).swapaxes(1, 2), lse


def rows_at_padded_places(k, _, out, lse):
    rows = np.diff(k.options["cu_seqlens_q"])
    return scattered(out, np.concatenate([b * rows.max() + np.arange(n) for b, n in enumerate(rows)])), lse


def group_walks_the_batch(k, _, b):
    head, member = np.divmod(np.arange(k.hq), group(k))
    k.q = k.inputs["q"][(b + member) % k.batch, head]


def dq_from_first_channels(k, right):
    k.dout = k.dout * (np.arange(k.dv) < k.d)
    return TrainableKernel.sweep(k)[0], *right[1:]


def four_rows_a_request(k, _, b):
    q = k.inputs["q"]
    tokens = q if k.packed else q.swapaxes(1, 2).reshape(-1, k.hq, k.d)
    k.q = tokens.take(4 * b + np.arange(k.nq), 0, mode="wrap").swapaxes(0, 1)


def spill_into_next_head(k, out, *_):
    width = min(k.d - k.dv, k.dv)
    out[1:, :, :width] = out[:-1, :, :width].copy()
    return out


def empty_lse_at_padded_place(k, _, out, lse):
    starts = k.options["cu_seqlens_q"]
    rows = np.diff(starts)
    for b in np.flatnonzero(k.options["kv_lens"] == 0):
        lse[:, starts[b] : starts[b + 1]] = np.nan
        places = (b * k.hq + np.arange(k.hq)[:, None]) * rows.max() + np.arange(rows[b])
        lse.put(places[places < lse.size], -INF)
    return out, lse


def note_empty_first_part(k, parts, i):
    k.twice = not parts[0] and any(parts)
    return parts


def sink_by_flat_row(k, _):
    return k.options["sinks"][(np.arange(k.hq)[:, None] * k.nq + k.i) % k.hq, None]


def planned_scale(k, scale):
    return k.memory.setdefault((k.dtype, k.given["q"].shape, k.given["k"].shape), scale)


def bias_columns_skip(k, _, i, j):
    return Kernel.bias(k, i, (j + j[0] * ((k.hq - 1) // 32)) % k.nk)


def wrap_columns(k, _, i, j):
    return Kernel.bias(k, i, j.astype(np.int16).astype(int) % k.nk)


REPORTED = [
    # With a window, decoding weighs the unused rows of the last page by zero, and 0 times NaN is NaN.
    Reported(
        "window_reads_whole_last_page",
        "openvinotoolkit/openvino#37377",
        "garbage-read",
        {"page_table": True, "window": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 64, page_size=16, unused=np.nan, window=(20, 0)),
        {"fetch": values_to_end_of_page},
        also=has_left,
        besides="page_size",
    ),
    # The window is never passed to the kernel that decodes from pages.
    Reported(
        "paged_decode_ignores_window",
        "EricLBuehler/mistral.rs#2094",
        "window-edge",
        {"page_table": True, "window": True, "queries": ONE},
        example(1, 2, 2, 1, 50, 64, page_size=16, window=(20, 0)),
        {"band": lambda k, band: (FAR, band[1])},
    ),
    # The state is cleared in tile 0 alone, so rows whose window starts later go on from the rows before them.
    Reported(
        "state_cleared_in_tile_zero",
        "vllm-project/tpu-inference#1954",
        "rescale running-max garbage-read window-edge",
        {"packed": True, "page_table": True, "window": True},
        example(2, 2, 2, 4, 300, 64, rows=[4, 3], page_size=16, window=(40, 0)),
        {"tile": 128, "walk": keep_state, "start": start_from_left_over},
        besides="batch queries",
    ),
    # The kernel for heads of 64 skips the tiles before the window, and masks nothing in the tile at its edge.
    Reported(
        "window_by_whole_tiles",
        "vllm-project/tpu-inference#1185",
        "window-edge",
        {"page_table": True, "window": True, "head_dim": between(64, 64)},
        example(1, 2, 2, 4, 100, 64, page_size=16, window=(20, 0)),
        {"in_band": lambda k, _, i, j: k.ahead(i, j) <= k.right, "freed": lambda k, _: 0},
    ),
    # The step that merges splits walks the output's rows by a token's stride, and leaves others unwritten.
    Reported(
        "merge_stores_a_token_apart",
        "flagos-ai/FlagGems#5235",
        "unwritten-output strides split-merge",
        {"views": True, "heads": SEVERAL, "queries": between(2, 64), "keys": at_least(512)},
        example(1, 4, 4, 4, 512, 64, then=transposed),
        {"result": rows_a_token_apart},
        also=lambda call: is_dense(call) and call.q.strides[2] > call.q.strides[1],
        besides="packed page_table",
    ),
    # One query's group of heads is turned into rows, but Q keeps its old strides, so those rows are other sequences'.
    Reported(
        "group_as_rows_keeps_strides",
        "pytorch/pytorch#186434",
        "gqa-mapping strides",
        {"queries": ONE, "group": SEVERAL},
        example(2, 8, 2, 1, 40, 128),
        {"enter": group_walks_the_batch},
        also=is_dense,
        besides="packed page_table",
    ),
    # The same trick, with split keys and packed sequences, stores `lse` in another order.
    Reported(
        "split_lse_in_token_order",
        "vllm-project/flash-attention#87",
        "lse-base",
        {"packed": True, "queries": ONE, "group": SEVERAL, "keys": at_least(257)},
        example(2, 4, 2, 1, 300, 64, rows=[1, 1]),
        {"result": lambda k, _, out, lse: (out, lse.T.reshape(lse.shape))},
        besides="batch",
        invented=True,
    ),
    # The step that merges splits takes every packed sequence to be as long as the longest.
    Reported(
        "merge_assumes_equal_sequences",
        "Dao-AILab/flash-attention#1217",
        "unwritten-output strides split-merge",
        {"packed": True, "page_table": True, "keys": at_least(513)},
        example(2, 2, 2, 5, 600, 64, rows=[2, 5], page_size=256),
        {"result": rows_at_padded_places},
        besides="batch queries",
    ),
    # The mask divides each row's index by the group size, although the heads were never stacked into rows.
    Reported(
        "causal_rows_divided_by_group",
        "Dao-AILab/flash-attention#2528",
        "gqa-mapping causal-leak causal-alignment",
        {"causal": True, "group": SEVERAL},
        example(1, 4, 2, 16, 16, 64, causal=True),
        {"in_band": lambda k, _, i, j: Kernel.in_band(k, i // group(k), j)},
        besides="queries",
    ),
    # The pass that makes dq reads only D channels of V and of dout.
    Reported(
        "dq_takes_d_for_dv",
        "XunhaoLai/native-sparse-attention-triton#27",
        "gradient",
        {"packed": True},
        example(2, 2, 2, 20, 20, 64, dv=128, rows=[20, 9], backward=True),
        {"sweep": dq_from_first_channels},
        also=lambda call: call.dv > call.d,
        besides="head_dim",
    ),
    # The kernel for few queries follows the strides of K and V, and takes Q to be contiguous.
    Reported(
        "few_queries_assume_dense_q",
        "pytorch/pytorch#163597",
        "strides",
        {"views": True, "queries": at_most(8), "head_dim": between(64, 128)},
        example(1, 4, 4, 5, 30, 64, then=transposed),
        strided_as("q", dense),
        also=lambda call: is_dense(call) and call.d in (64, 96, 128),
        besides="heads packed page_table",
    ),
    # That kernel then takes the stride of a sequence to be that of all its heads.
    Reported(
        "few_queries_assume_batch_stride",
        "pytorch/pytorch#181133",
        "strides",
        {"views": True, "batch": SEVERAL, "queries": at_most(8), "head_dim": at_least(64)},
        example(3, 3, 3, 3, 3, 64, then=transposed),
        strided_as("qkv", lambda strides, shape, k: (strides[1] * shape[1], *strides[1:])),
        also=is_dense,
        besides="heads packed page_table",
    ),
    # It also misplaces a bias that has a batch axis and is shared by the heads.
    Reported(
        "shared_bias_of_first_sequence",
        "pytorch/pytorch#184180",
        "bias",
        {"bias": True, "batch": SEVERAL, "heads": SEVERAL, "queries": at_most(8)},
        example(2, 4, 4, 8, 8, 64, bias=normal(2, 1, 8, 8)),
        {"plane": first_batch_of("bias")},
        also=lambda call: call.options["bias"].shape[-3:-2] == (1,),
        invented=True,
    ),
    # In 16 bits, four rows at a time share the causal mask of the last of them.
    Reported(
        "causal_by_four_rows",
        "pytorch/pytorch#195910",
        "causal-leak",
        {"causal": True, "dtype": SIXTEEN_BITS},
        example(1, 4, 4, 64, 64, 64, causal=True),
        {
            "in_band": lambda k, seen, i, j: seen | (k.ahead(i, j) > 0) & (k.ahead(i | 3, j) <= 0),
            "end_key": lambda k, end, i: min(end + 3, k.n),
        },
        besides="queries",
    ),
    # The padding of the last tile is hidden before the cap, which lifts it to -softcap. A mask hides it again.
    Reported(
        "cap_lifts_padding",
        "ggml-org/llama.cpp#29034",
        "softcap tile-tail finite-mask",
        {"softcap": True, "mask": False, "causal": False},
        example(1, 2, 2, 8, 65, 64, softcap=1.0),
        {"scores": lambda k, s, i, j: np.where(j < k.n, s, F(-k.options["softcap"]))},
    ),
    # Decoding with grouped heads goes wrong once the keys are split. Here a group shares its first head's weights.
    Reported(
        "group_shares_split_weights",
        "ml-explore/mlx#4022",
        "split-merge gqa-mapping",
        {"queries": ONE, "group": SEVERAL, "keys": at_least(1024)},
        example(1, 8, 2, 1, 1024, 128),
        {"splits": 8, "share": lambda k, share, *_: share[:, k.kv_heads() * group(k)]},
        invented=True,
    ),
    # The kernel for many queries holds the bias's column in 16 bits.
    Reported(
        "bias_column_in_int16",
        "ml-explore/mlx#3360",
        "index-overflow bias",
        {"bias": True, "queries": at_least(9), "keys": at_least(2**15 + 1)},
        example(1, 1, 1, 9, 40000, 16, bias=normal(1, 1, 1, 40000, times=3)),
        {"tile": 256, "bias": wrap_columns},
    ),
    # The splits of a tile of rows cover the left window and the tile, and so lose the keys to its right.
    Reported(
        "splits_end_at_the_diagonal",
        "flashinfer-ai/flashinfer#4992",
        "window-edge split-merge tile-tail",
        {"page_table": True, "window": True, "causal": False},
        example(1, 2, 1, 300, 600, 64, page_size=16, window=(100, None)),
        {"rows": 128, "end_key": lambda k, end, i: min(end, k.first_key(i) + -(-(k.left + 128) // 256) * 256)},
        also=lambda call: has_left(call) and call.right is None,
        besides="queries",
    ),
    # With five or more draft tokens over a long cache, the requests after the first are looked for at other rows.
    Reported(
        "draft_rows_of_other_requests",
        "flashinfer-ai/flashinfer#4382",
        "strides garbage-read split-merge",
        {"page_table": True, "batch": SEVERAL, "queries": between(5, 16), "keys": at_least(4096)},
        example(2, 2, 1, 6, 4096, 64, page_size=16),
        {"tile": 256, "enter": four_rows_a_request},
        invented=True,
    ),
    # Decoding stores D columns for each head, so with narrower values it overwrites the start of the next head.
    Reported(
        "store_spills_into_next_head",
        "ROCm/aiter#3698",
        "head-size gqa-mapping strides",
        {"page_table": True, "queries": ONE, "heads": SEVERAL},
        example(1, 4, 2, 1, 50, 192, dv=128, page_size=16),
        {"divide": spill_into_next_head},
        also=lambda call: call.dv < call.d,
        besides="head_dim",
    ),
    # The scale is compiled into a plan that is looked up by the shapes alone.
    Reported(
        "plan_keeps_first_scale",
        "flashinfer-ai/flashinfer#4014",
        "nondeterministic",
        {"history": True, "page_table": True},
        example(1, 2, 2, 4, 50, 128, page_size=16, scale=0.25),
        {"scale": planned_scale},
        earlier=example(1, 2, 2, 4, 50, 128, page_size=16),
        besides="scale",
    ),
    # The early exit for a sequence without keys stores its `lse` where a padded call would have it.
    Reported(
        "empty_lse_at_padded_place",
        "Dao-AILab/flash-attention#2842",
        "empty-row lse-base unwritten-output",
        {"packed": True, "page_table": True, "batch": SEVERAL},
        example(2, 2, 2, 3, 40, 64, rows=[3, 2], lengths=[0, 40], page_size=16),
        {"result": empty_lse_at_padded_place},
        also=has_a_keyless_sequence,
        besides="heads queries",
    ),
    # The kernel for D = 192 and Dv = 128 writes nothing for a packed sequence without keys.
    Reported(
        "keyless_sequence_unwritten",
        "ROCm/aiter#1442",
        "empty-row unwritten-output",
        {"packed": True, "head_dim": between(192, 192)},
        example(2, 2, 2, 3, 40, 192, dv=128, rows=[3, 2], lengths=[0, 40]),
        {"divide": lambda k, out, *_: out if k.n else out + np.nan},
        also=lambda call: call.dv == 128 and has_a_keyless_sequence(call),
        besides="batch",
    ),
    # The keys of a packed sequence without queries get NaN for their gradients.
    Reported(
        "queryless_sequence_gives_nan",
        "Dao-AILab/flash-attention#2421",
        "gradient",
        {"packed": True},
        example(2, 2, 2, 5, 20, 64, rows=[0, 5], backward=True),
        {"sum_group": lambda k, total, x: total if k.nq else total + np.nan},
        also=lambda call: (call.rows == 0).any(),
        besides="batch",
    ),
    # Decoding from pages applies the mask to the first 512 keys only.
    Reported(
        "mask_ends_at_512_keys",
        "vllm-project/vllm-ascend#15503",
        "bias",
        {"page_table": True, "mask": True, "queries": ONE, "keys": at_least(513)},
        example(1, 2, 2, 1, 640, 64, page_size=128, mask=coins(1, 1, 1, 640)),
        {"mask": lambda k, seen, i, j: seen | (j >= 512)},
    ),
    # A first split that the window leaves empty passes on the sink, and the first split with keys adds it again.
    Reported(
        "sink_twice_after_empty_split",
        "ROCm/rocm-libraries#12227",
        "sinks split-merge",
        {"sinks": True, "window": True, "keys": at_least(513)},
        example(1, 2, 2, 1, 600, 64, window=(30, 0), sinks=np.full(2, 3, F)),
        {"splits": 4, "parts": note_empty_first_part, "sinks": lambda k, sinks: sinks + F(np.log(2) * k.twice)},
    ),
    # The sink is picked by the row's flat index modulo the heads, which is right for one query.
    Reported(
        "sink_by_flat_row",
        "modular/modular#6591",
        "sinks",
        {"sinks": True, "queries": SEVERAL, "heads": SEVERAL},
        example(1, 4, 4, 6, 20, 64, sinks=normal(4, times=3)),
        {"sinks": sink_by_flat_row},
    ),
    # Decoding from pages masks the end of the last tile only when it is causal.
    Reported(
        "paged_tail_masked_only_if_causal",
        "flashinfer-ai/flashinfer#3716",
        "tile-tail garbage-read",
        {"page_table": True, "queries": ONE, "causal": False},
        example(1, 8, 8, 1, 100, 128, page_size=16),
        {"tile": 256, "exists": lambda k, seen, j: np.ones_like(seen)},
    ),
    # With more than one tile of 32 heads, decoding steps through the bias by that many tiles of keys at a time.
    Reported(
        "bias_skips_tiles_with_many_heads",
        "tenstorrent/tt-metal#38004",
        "bias",
        {"bias": True, "queries": ONE, "heads": at_least(33), "causal": False},
        example(1, 64, 8, 1, 200, 64, bias=normal(1, 64, 1, 200)),
        {"bias": bias_columns_skip},
    ),
    # The row of the block mask is divided by the group size, although the heads were never stacked into rows.
    Reported(
        "block_row_divided_by_group",
        "pytorch/pytorch#171271",
        "window-edge gqa-mapping",
        {"block_mask": True, "group": SEVERAL},
        example(1, 2, 1, 256, 256, 64, block_mask=np.tri(2, dtype=bool)),
        {"blocks": lambda k, _, i, j: Kernel.blocks(k, i // group(k), j)},
        besides="queries",
    ),
]
