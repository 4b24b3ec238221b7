"""Reported faults, and faults of released kernels, that the cases were designed in sight of."""

from dataclasses import replace

import ml_dtypes
import numpy as np

import tilewise

from ..faults.addressing import strided_as
from ..features import at_least, at_most, between
from ..kernel import FAR, INF, F, Kernel
from ..sparse import SparseKernel
from ..specimen import Healthy
from .example import example, normal, transposed
from .report import FP8, Reported, ReportedExtended
from .shared import ONE, SEVERAL, SIXTEEN_BITS, group, is_dense, values_to_end_of_page

SERVING = {"always": ["causal", "page_table", "packed"], "page_size": 16}


def values_of_first_half(k, *_):
    k.v = k.v[:, np.arange(k.nk) & ~32]


def last_value_is_zero(k, *_):
    k.v[:, -1] = 0


def values_slip(k, *_):
    k.v = np.roll(k.v, 1, 1)


def expanded(call):
    return replace(call, **{name: np.broadcast_to(x[:, :1], x.shape) for name, x in (("k", call.k), ("v", call.v))})


def planned_strides(strides, shape, k):
    return k.memory.setdefault((k.dtype, *(x.shape for x in k.given.values())), strides)


def only_first_row_has_sink(k, sinks):
    return np.where(k.i[:, None] == 0, sinks, F(-1e30))


def late_heads_take_early_rows(k, out, *_):
    h = np.arange(k.hq)
    return out[h - h % group(k) + h % group(k) % 8]


def low_scores(call):
    """The first channel takes 24 from every score."""
    call.q[..., 0], call.k[..., 0] = 12, -16
    return call


def half(x):
    return x.astype(np.float16).astype(F)


def float16_products(k, _, i, j):
    return half(half(k.dot(half(k.q[:, i]), half(k.fetch(k.k, j)))) * half(k.scale()))


def stored_at_first_sequence(k, _, out, lse):
    out[0], out[1:] = out[-1], np.nan
    return out, lse


def first_page_freed(call):
    call.k[call.options["page_table"][:, 0]] = call.v[call.options["page_table"][:, 0]] = np.nan
    return call


def late_heads_read_next_key(k, copies, i, j):
    return np.where(np.arange(k.hq)[:, None, None] < k.hq / 2, copies, SparseKernel.copies(k, i, (j - 1) % k.nk))


class FlatIndexWraps(Reported):
    """NumPy is too slow for 2^32 scores, so this runs on the CPU port. Late rows get the results of early ones."""

    options, cases = (), ("production/*/b1-h8-*",)

    def __call__(self, q, k, v):
        out = tilewise.attention(q, k, v)
        rows, keys = out.reshape(-1, out.shape[3]), max(k.shape[2], 1)
        return rows[np.arange(len(rows)) * keys % 2**32 // keys].reshape(out.shape)


class AppendsAtFirstLength(Reported):
    """A step with a KV cache, which puts every sequence's new tokens where those of the first belong."""

    options, cases = (), ("cache-step",)

    def __init__(self, *arguments, **keys):
        super().__init__(*arguments, **keys)
        del self.__signature__

    def __call__(self, q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, softmax_scale=None, causal=False):
        lengths = np.broadcast_to(k_cache.shape[1] if cache_seqlens is None else cache_seqlens, len(q))
        if k is not None:
            new = slice(lengths[0], lengths[0] + k.shape[1])
            k_cache[:, new], v_cache[:, new], lengths = k, v, lengths + k.shape[1]
        options = {"kv_lens": lengths, "scale": softmax_scale, "causal": causal}
        return Healthy(*(x.swapaxes(1, 2) for x in (q, k_cache, v_cache)), options).forward()[0].swapaxes(1, 2)


REPORTED = [
    Reported(
        "values_from_first_half_of_tile",
        "NVIDIA/TensorRT-LLM#18244",
        "page-addressing",
        {"page_table": True, "page_size": at_most(63), "queries": at_most(8), "head_dim": at_least(256)},
        example(2, 8, 2, 1, 110, 256, page_size=32),
        {"enter": values_of_first_half},
    ),
    Reported(
        "expanded_values_end_in_zero",
        "pytorch/pytorch#191937",
        "strides tile-tail",
        {"views": True, "mask": True},
        example(2, 8, 8, 289, 289, 256, mask=np.ones((289, 289), bool), then=expanded),
        {"enter": last_value_is_zero},
        also=lambda call: is_dense(call) and call.k.strides[1] == call.v.strides[1] == 0 and call.k.shape[2] % 32 == 1,
        besides="heads packed page_table",
        invented=True,
    ),
    FlatIndexWraps(
        "flat_index_wraps",
        "pytorch/pytorch#179592",
        "index-overflow",
        {},
        example(1, 8, 8, 8320, 65536, 16),
        {},
        besides="batch heads queries",
        declared={"head_dims": [16]},
    ),
    Reported(
        "columns_permuted",
        "Dao-AILab/flash-attention#2553",
        "strides",
        {"dtype": SIXTEEN_BITS},
        example(1, 4, 4, 128, 128, 64),
        {"divide": lambda k, out, *_: out[..., np.arange(k.dv) ^ 2 * (k.dv % 4 == 0)]},
        besides="head_dim",
    ),
    Reported(
        "values_slip_by_a_row",
        "ROCm/aiter#2229",
        "strides",
        {"packed": True, "queries": ONE},
        example(1, 8, 8, 1, 512, 64, rows=[1]),
        {"enter": values_slip},
        also=lambda call: call.d != 128 and call.rows.all(),
        besides="head_dim",
        invented=True,
    ),
    Reported(
        "plan_keeps_first_strides",
        "flashinfer-ai/flashinfer#4270",
        "nondeterministic",
        {"history": True},
        example(2, 8, 8, 64, 128, 128, then=transposed),
        strided_as("k", planned_strides),
        earlier=example(2, 8, 8, 64, 128, 128),
        besides="views heads",
    ),
    Reported(
        "only_first_query_has_sink",
        "NVIDIA/TensorRT-LLM#15739",
        "sinks",
        {"sinks": True, "queries": between(2, 8)},
        example(4, 64, 8, 4, 128, 64, sinks=normal(64, times=3)),
        {"sinks": only_first_row_has_sink},
    ),
    Reported(
        "late_heads_take_early_rows",
        "NVIDIA/TensorRT-LLM#6573",
        "gqa-mapping",
        {"queries": at_most(8), "group": at_least(9)},
        example(2, 32, 2, 1, 256, 128),
        {"divide": late_heads_take_early_rows},
    ),
    Reported(
        "slot_wraps_at_128",
        "flashinfer-ai/flashinfer#4347",
        "page-addressing",
        {"page_table": True, "page_size": at_least(129)},
        example(2, 8, 2, 1, 700, 128, page_size=256),
        {"slot": lambda k, slot, j, size: slot % 128},
        invented=True,
    ),
    # An open side of the window, which its convention spells -1, is taken as a bound.
    Reported(
        "open_window_is_minus_one",
        "NVIDIA/TransformerEngine#3528",
        "window-edge",
        {"window": True},
        example(1, 2, 2, 16, 16, 64, window=(None, 3)),
        {"band": lambda k, band: tuple(-1 if side == FAR else side for side in band)},
        also=lambda call: (call.left is None) != (call.right is None),
        besides="causal",
    ),
    Reported(
        "freed_pages_read",
        "vllm-project/vllm#30887",
        "garbage-read",
        {"page_table": True, "window": True},
        example(1, 2, 2, 1, 100, 64, page_size=16, window=(60, 0), then=first_page_freed),
        {"freed": lambda k, _: 0},
        besides="queries",
    ),
    ReportedExtended(
        "paged_decode_misreads_fp8",
        "vllm-project/vllm#41651",
        "code-format",
        {"page_table": True, "queries": ONE},
        example(2, 8, 2, 1, 100, 128, kv_dtype=FP8, page_size=16),
        {"load": lambda k, right, name, x: x.view(ml_dtypes.float8_e5m2).astype(F) if name in ("k", "v") else right},
        also=lambda call: call.k.dtype.name == FP8,
        besides="kv_dtype",
        invented=True,
    ),
    # Latent decoding of more than four draft tokens takes them four at a time, each four as if they were the last.
    ReportedExtended(
        "drafts_folded_by_four",
        "ROCm/aiter#5679",
        "causal-leak causal-alignment",
        {"qv": True, "causal": True, "queries": between(5, 8)},
        example(1, 16, 1, 8, 40, 64, dv=512, causal=True, qv=normal(1, 16, 8, 512, dtype="bfloat16")),
        {"in_band": lambda k, _, i, j: Kernel.in_band(k, k.nq - 1 - (k.nq - 1 - i) % 4, j)},
        invented=True,
    ),
    # Unless their number is a power of two, all draft tokens get the answer of the first.
    ReportedExtended(
        "drafts_share_first_answer",
        "ROCm/aiter#2720",
        "strides latent",
        {"qv": True, "queries": between(3, 7)},
        example(1, 16, 1, 3, 40, 64, dv=512, qv=normal(1, 16, 3, 512, dtype="bfloat16")),
        {"scores": lambda k, s, i, j: np.broadcast_to(s[:, :1], s.shape)},
        also=lambda call: call["queries"] != 4,
    ),
    ReportedExtended(
        "late_heads_read_next_key",
        "ROCm/aiter#4638",
        "key-indices gqa-mapping",
        {"dtype": [FP8], "qv": True, "key_indices": True},
        example(1, 32, 1, 1, 40, 64, dv=512, dtype=FP8, qv=normal(1, 32, 1, 512, dtype=FP8),
                key_indices=np.array([[[[30, 3, 17, -1]]]], np.int32)),
        {"copies": late_heads_read_next_key},
        besides="heads",
        invented=True,
    ),
    AppendsAtFirstLength(
        "appends_at_first_length",
        "microsoft/onnxruntime#27791",
        "cache-append",
        {},
        example(2, 2, 2, 1, 40, 64, lengths=[30, 9]),
        {},
        besides="batch",
        invented=True,
        declared={"arrays": "numpy", "convention": "flash-attn-2", "dtypes": ["float16"], "head_dims": [32]},
    ),
    # No tile before the window is skipped, and one that is wholly hidden leaves the running maximum at 0.
    Reported(
        "hidden_tile_resets_max",
        "vLLM 0.10.1.1, unified_attention",
        "running-max",
        {"window": True},
        example(1, 2, 2, 4, 150, 64, dtype="float16", rows=[4], page_size=16, causal=True, window=(20, None),
                then=low_scores),
        {"first_key": lambda k, _, i: 0, "new_max": lambda k, m, *_: np.where(m == -INF, 0, m)},
        declared=SERVING,
        besides="dtype",
    ),
    Reported(
        "last_page_read_whole",
        "vLLM 0.10.1.1, unified_attention",
        "garbage-read",
        {"page_table": True},
        example(1, 2, 2, 4, 50, 64, rows=[4], page_size=16, unused=np.nan, causal=True),
        {"fetch": values_to_end_of_page},
        declared=SERVING,
    ),
    Reported(
        "decodes_in_float16",
        "SGLang, decode_attention_fwd",
        "precision",
        {},
        example(2, 4, 2, 1, 200, 64, dtype="float16", page_size=1, scale=2.0),
        {"products": float16_products},
        declared={"always": ["page_table"], "page_size": 1, "max_queries": 1, "dtypes": ["float16"]},
    ),
    Reported(
        "batch_offset_left_out",
        "the Triton tutorial, with a wrong batch offset",
        "unwritten-output",
        {"batch": SEVERAL},
        example(2, 2, 2, 64, 64, 64),
        {"result": stored_at_first_sequence},
        declared={"options": ["causal", "scale"], "packed": False, "equal_lengths": True, "equal_heads": True},
    ),
]  # fmt: skip
