"""Storing a scene as codes and scales. A family arranges exact values, and need not know of their format."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ..contract.call import Call
from ..contract.formats import ALL_DTYPES, EIGHT_BIT, FP8, KV_DTYPES, Array, round_to
from ..contract.scales import SCALES, scaled
from .limits import Limits
from .recipe import Family, Variant
from .scene import Scene

# A scale's shape is named by its axes: batch, head, token, and then 1, g (32 channels), w (128) or d (each).
SHAPES = {
    "tensor": ("number",),
    "head": ("number", "bh11", "h11"),
    "any": ("number", "bh11", "h11", "bhn1", "bhng", "bhnw", "1h1d", "n1", "b111", "1"),
}
"""By the `scales` of a target's limits."""

_LARGEST_CODE = {FP8: 448, "int8": 127}
_LARGEST_HALF = float(np.finfo(np.float16).max)
_PLAIN_SIZE = {"q": 1.0, "k": 2.5, "v": 1.0}  # of a scale on a wider format: at least 1, so that no code overflows


def needs_codes(limits: Limits, options: Collection[str]) -> bool:
    """Whether a call with these options must have 8-bit K and V, for this target."""
    only = "k_scale" in limits.always and any(name in EIGHT_BIT for name in limits.kv_dtypes)
    return only or (limits.scales != "any" and ("k_scale" in options or "v_scale" in options))


def is_storable(limits: Limits, dtype: str, kv: str | None, options: Collection[str], backward: bool) -> bool:
    """Whether the contract and the target take these formats together. `kv` is None for that of q."""
    coded = (kv or dtype) in EIGHT_BIT
    return (
        (kv is None or (kv in KV_DTYPES[dtype] and (dtype == FP8 or (kv in limits.kv_dtypes and kv != dtype))))
        and not (coded and backward)
        and (coded or not needs_codes(limits, options))
        and (dtype == FP8 or limits.scales == "any" or "q_scale" not in options)
    )


def in_format(family: Family, variant: Variant, dtype: str, limits: Limits, turn: int) -> Variant | None:
    """The variant as the target gets it with a `q` of this dtype, or None if there is no such case.

    8-bit tensors get the scales that the target takes, unless the variant names its own. The families about the
    range and the precision of wider formats say nothing about them.
    """
    options, kv = {*variant.options, *variant.added}, variant.kv
    if kv is None and dtype != FP8 and needs_codes(limits, options):
        choices = [name for name in limits.kv_dtypes if name in EIGHT_BIT] or [FP8]
        kv = choices[turn % len(choices)]
    shapes = [value for name, value in variant.options.items() if name in SCALES.values() and isinstance(value, str)]
    if not is_storable(limits, dtype, kv, options, family.backward) or not set(shapes) <= set(SHAPES[limits.scales]):
        return None
    if (kv or dtype) not in EIGHT_BIT:
        return None if family.fp8 else variant
    if family.fp8 and dtype != FP8:
        return None
    if not (variant.kv or family.fp8) and (family.tier == "strict" or "precision" in family.catches):
        return None
    own = variant.options.keys() & SCALES.values()
    names = [SCALES[tensor] for tensor in ("q" * (dtype == FP8) + "kv" * (not own))]
    added = [name for name in names if limits.takes(name) and name not in options]
    return replace(variant, kv=kv, added=(*variant.added, *added))


def coded(scene: Scene, kv: str | None) -> Call:
    """The scene in its formats. Each scale among its options is a shape's name, a value, or None for any shape."""
    options, tensors = scene.options, {}
    for name, dtype in (("q", scene.format), ("k", kv or scene.format), ("v", kv or scene.format)):
        exact = {name: getattr(scene, name)} | ({"qv": _qv(scene)} if name == "q" and scene.latent else {})
        divisor = None
        if SCALES[name] in options:
            scale = options[SCALES[name]]
            if scale is None or isinstance(scale, str):
                axes = scale or scene.draw.one_of(*SHAPES[scene.limits.scales])
                scale = options[SCALES[name]] = _scale(scene, name, list(exact.values()), axes, dtype)
            divisor = np.atleast_1d(np.where(np.isfinite(scale) & (scale != 0), scale, 1)).astype(np.float32)
        for key, x in exact.items():
            x = np.asarray(x if divisor is None else scaled(x, 1 / divisor), np.float32)
            tensors[key] = to_codes(x, dtype)
    return Call(tensors.pop("q"), tensors.pop("k"), tensors.pop("v"), options | tensors)


def to_codes(x: Array, dtype: str) -> Array:
    """int8 has no NaN, so there garbage is its largest code. No finite value overflows: a budget would then be void."""
    if dtype == "float16":
        x = np.where(np.isinf(x), x, np.clip(x, -_LARGEST_HALF, _LARGEST_HALF))
    return round_to(np.nan_to_num(x, nan=127) if dtype == "int8" else x, ALL_DTYPES[dtype])


def _qv(scene: Scene) -> Array:
    """The family's own, or one that moves each score by about 1, however large the family has made the values."""
    if (own := scene.options.get("qv")) is not None:
        return np.asarray(own, np.float32)
    sizes = np.abs(np.nan_to_num(scene.v, nan=0, posinf=0, neginf=0))
    norm = np.sqrt(np.cumsum(np.square(sizes, dtype=np.float64), -1)[..., -1].max(initial=0))  # in one order anywhere
    return scene.draw.normal(*scene.q.shape[:3], scene.shape.dv) * np.float32(1 / (abs(scene.scale) * norm or 1))


def _scale(scene: Scene, name: str, tensors: list[Array], axes: str, dtype: str) -> Any:
    """Each lets the largest element of its block fit, with a random margin, so that no other block's will do."""
    full = "1111" if axes == "number" else axes.rjust(4, "1")
    b, h, n, d = tensors[0].shape
    width = {"1": d, "d": 1, "g": 32, "w": 128}[full[3]]
    groups = d // width if full[3] == "1" or (d > width and d % width == 0) else _least_factor(d)
    groups = 1 if len(tensors) > 1 else groups  # it serves q and qv
    sharing = h // scene.shape.hkv if scene.limits.scales == "head" else 1
    shared = (*(axis for axis, letter in zip((0, 1, 3), full, strict=False) if letter == "1"), 2, 5)
    sizes = np.abs(np.concatenate(tensors, -1))
    sizes = sizes.reshape(b, h // sharing, sharing, n, groups, sizes.shape[3] // groups)
    largest = sizes.max(shared, keepdims=True, initial=-1, where=np.isfinite(sizes))[:, :, 0, :, :, 0]
    fitting = np.where(largest > 0, largest, 1) / _LARGEST_CODE[dtype] if dtype in EIGHT_BIT else _PLAIN_SIZE[name]
    scale = (scene.draw.uniform(1, 3, *largest.shape) * fitting).astype(np.float32)
    if full[2] == "n":  # a token that is all garbage has such a scale too
        scale[largest < 0] = np.nan
    scale = scale.repeat(sharing if full[1] == "h" else 1, 1)
    return scale.item() if axes == "number" else scale.reshape(scale.shape[4 - len(axes) :])


def _least_factor(n: int) -> int:
    return next((factor for factor in range(2, n) if n % factor == 0), 1)
