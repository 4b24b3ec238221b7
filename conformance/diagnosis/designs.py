"""Calls designed to ask one question. Most keep a failing call's shapes, options and storage, but not its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilewise.conformance.diagnosis.codes import is_fp8, unit, with_exact
from tilewise.conformance.diagnosis.neutral import Neutral, changed
from tilewise.conformance.targets import Declaration
from tilewise.reference.cases import Limits, Shape
from tilewise.reference.cases.always import completed
from tilewise.reference.cases.draw import Draw
from tilewise.reference.contract.formats import Array, round_to
from tilewise.reference.contract.options import OPTIONS
from tilewise.reference.contract.slicing import key_counts, offsets, with_options

LARGEST_TILE = 256
TILES = (16, 32, 64, 128, 256)
HARMLESS = ("scale", "kv_lens", "window", "mask", "bias", "alibi_slopes")
"""The options that have a value with which no answer changes."""

KEPT = ("softcap", "sinks", "out_dtype")
"""The other options that a resized call keeps."""

_USUAL_SCALES = {"q_scale": 1.15, "k_scale": 0.65, "v_scale": 1.35}


def normal(name: str, like: Array, size: float = 1.0) -> Array:
    return round_to(size * _spread(like) * Draw(f"probe {name}", 0).normal(*like.shape).astype(np.float64), like.dtype)


def _spread(x: Array) -> float:
    """Whole numbers need a wider one."""
    return 8.0 if x.dtype == np.int8 else 1.0


def _usual_scale(name: str, scale: Any) -> Any:
    """Near 1, and different for each tensor. Entries that were equal stay so, since a target may need that."""
    if not isinstance(scale, np.ndarray):
        return _USUAL_SCALES[name]
    distinct, places = np.unique(scale, return_inverse=True)
    factors = Draw(f"probe {name}", 0).uniform(0.5, 1.5, len(distinct)) if len(distinct) > 1 else np.ones(1, np.float32)
    return np.asarray(factors[places] * np.float32(_USUAL_SCALES[name]))


def tame(call: Neutral) -> Neutral:
    """Random values, with scores of a few units, a bias that is small where it is not -inf, and sinks that matter."""
    size = math.sqrt(1.5 / (abs(call.scale) * math.sqrt(call.score_width) or 1))
    call = with_options(
        call, **{name: _usual_scale(name, x) for name, x in call.options.items() if name in _USUAL_SCALES}
    )
    if (qv := call.options.get("qv")) is not None:
        call = with_options(call, qv=normal("qv", qv, size**2 / _spread(call.v)))
    if (bias := call.options.get("bias")) is not None:
        call = with_options(call, bias=np.where(bias == -np.inf, bias, normal("bias", bias, 1.5)))
    if (sinks := call.options.get("sinks")) is not None:
        call = with_options(call, sinks=math.log(call.nk + 1) + 1 + normal("sinks", sinks))
    return replace(
        call, q=normal("q", call.q, size / _spread(call.k)), k=normal("k", call.k, size), v=normal("v", call.v)
    )


def inert(call: Neutral) -> Neutral:
    """The options stay, since a fault may need them, but they add nothing to a score."""
    added = {name: call.options[name] for name in ("bias", "alibi_slopes", "qv") if name in call.options}
    changes = {name: np.where(np.isneginf(x.astype(np.float32)), x, np.zeros_like(x)) for name, x in added.items()}
    if "sinks" in call.options:
        changes["sinks"] = np.full_like(call.options["sinks"], -1e30)
    return with_options(call, **changes)


def scored(call: Neutral, keys: ArrayLike, rows: ArrayLike = 1.0) -> Neutral:
    """The score of row `i` and key `j` is `rows[i] * keys[j]`, and V is random."""
    products = np.asarray(keys, np.float64) / (call.scale or 1)
    share = 2.0 ** round(math.log2(max(float(np.abs(products).max(initial=0)), 1)) / 2)  # so that both fit float16
    if call.k.itemsize == 1 and not is_fp8(call):
        share = unit(products, call.k.dtype)
    q, k = np.zeros(call.q.shape), np.zeros(call.k.shape)
    q[..., 0], k[..., 0] = np.asarray(rows) * share, products / share
    return with_exact(inert(call), q=q, k=k, v=normal("v", call.v).astype(np.float64))


def can_score(call: Neutral, level: float) -> bool:
    """Whether the dtype has the range for `scored` to reach this level."""
    dtypes = {call.q.dtype.name, *[call.k.dtype.name] * (call.k.itemsize > 1)}
    return abs(level / (call.scale or 1)) <= (2**16 if is_fp8(call) else 2**30 if "float16" in dtypes else math.inf)


def flat(call: Neutral) -> Neutral:
    """Equal scores: every key that the kernel sees gets the same weight."""
    return scored(call, 0.0)


def ramp(call: Neutral, rise: float, rows: ArrayLike = 1.0) -> Neutral:
    return scored(call, np.linspace(-rise / 2, rise / 2, call.nk), rows)


def with_values(call: Neutral, v: ArrayLike) -> Neutral:
    """V is `v`, broadcast. With 1, a row gives the sum of its weights."""
    small = with_exact(call, v=np.asarray(v, np.float64))
    return replace(small, v=np.broadcast_to(small.v, call.v.shape).copy())


def only_the_ends(call: Neutral) -> Neutral:
    """V is 0 but for the first and the last key of each sequence. However long the row, a fault in those shows."""
    j = np.arange(call.nk)[:, None]
    ends = (j == 0) | (j >= key_counts(call).reshape(-1, 1, 1, 1) - 1)
    return replace(call, v=np.where(ends, call.v, np.zeros_like(call.v)))


def of_shape(shape: Shape, dtype: np.dtype[Any], declared: Declaration, like: Neutral | None = None) -> Neutral:
    """An ordinary call, stored as `like` is, with no option but those that the target always needs."""
    sizes = ((shape.hq, shape.nq, shape.d), (shape.hkv, shape.nk, shape.d), (shape.hkv, shape.nk, shape.dv))
    of_keys = like.k.dtype if like is not None and like.q.dtype == dtype else dtype
    q, k, v = (np.zeros((shape.b, *each), x) for each, x in zip(sizes, (dtype, of_keys, of_keys), strict=True))
    call = (
        Neutral(q, k, v) if like is None else Neutral(q, k, v, pages=like.pages, packs=like.packs, layouts=like.layouts)
    )
    return tame(completed(call, declared.limits))


def resized(call: Neutral, declared: Declaration, nq: int, nk: int) -> Neutral:
    """An ordinary call at the nearest lengths that the target takes.

    The fault may need what shrinking has left of the call, so that stays, but no option hides a key or adds to a score.
    """
    limits = declared.limits
    nq, nk = limits.fit_queries(nk if declared.equal_lengths else nq), limits.fit_keys(nk)
    shape = Shape(len(call.q), call.q.shape[1], call.k.shape[1], nq, nk, call.q.shape[3], call.v.shape[3])
    kept = [name for name in HARMLESS if name in call.given]
    numbers = {name: call.given[name] for name in KEPT if name in call.given}
    return tame(with_options(reduce(with_idle, kept, of_shape(shape, call.q.dtype, declared, call)), **numbers))


def with_idle(call: Neutral, name: str) -> Neutral:
    """With as mild a value as the option has."""
    value = completed(call, Limits(always=(name,))).options[name]
    mild: dict[str, Callable[[Any], Any]] = {
        "alibi_slopes": np.zeros_like,
        "sinks": lambda x: np.full_like(x, -30),
        "softcap": lambda _: 50.0,
    }
    mild["bias"] = lambda x: x.astype(np.float32) if is_fp8(call) else x
    return with_options(call, **{name: mild[name](value) if name in mild else value})


def hiding_nothing(call: Neutral, name: str) -> Neutral:
    """An array keeps its shape, and a window its open sides. Any other option stays as it is."""
    value = call.options[name]
    if name == "window":
        reach = call.nq + call.nk + int(np.abs(offsets(call)).max(initial=0))
        value = tuple(None if side is None else reach for side in value)
    elif name == "bias":
        value = np.where(value == -np.inf, np.zeros_like(value), value)
    elif name in ("mask", "block_mask"):
        value = np.ones_like(value)
    elif name == "key_ranges":
        value = np.broadcast_to(np.array([0, call.nk], value.dtype), value.shape).copy()
    return with_options(call, **{name: value})


def with_head_size(call: Neutral, d: int) -> Neutral:
    q, k, v = (np.zeros((*x.shape[:3], d), x.dtype) for x in (call.q, call.k, call.v))
    scales = {name: x[..., :1] for name, x in call.options.items() if name in _USUAL_SCALES and np.ndim(x)}
    return tame(with_options(replace(call, q=q, k=k, v=v), **scales, qv=q if "qv" in call.options else None))


def with_equal_heads(call: Neutral, **heads: Array) -> Neutral:
    """Each query head gets its own copy of its KV head, or for a tensor that is named in `heads`, of that one."""

    def repeated(name: str, x: Array) -> Array:
        axes = ("B", "Hkv") if name in ("k", "v") else OPTIONS[name].axes(x) if name in OPTIONS else ()
        has_heads = "Hkv" in axes and (name in ("k", "v") or x.shape[axes.index("Hkv")] > 1)
        return x.take(heads.get(name, call.kv_heads), axes.index("Hkv")) if has_heads else x

    return changed(call, repeated)


def without_nan(call: Neutral) -> Neutral:
    q, k, v = (np.where(np.isnan(x), np.zeros_like(x), x) for x in (call.q, call.k, call.v))
    return replace(call, q=q, k=k, v=v)
