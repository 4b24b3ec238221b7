"""The options that a target always needs, for a call that was made without them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..contract import slicing
from ..contract.formats import Array, round_to
from ..contract.options import OPTIONS, Option
from .draw import Draw
from .limits import PACKED, Limits, Shape


@dataclass
class _Stage:
    """What the table of options draws a value for."""

    shape: Shape
    draw: Draw
    options: dict[str, Any]
    k_lens: Array
    dtype: np.dtype[Any]
    out_dtype: str

    def rounded(self, x: Array) -> Array:
        return round_to(x, np.dtype(np.float32) if self.dtype.itemsize == 1 else self.dtype)


def _stage(call: slicing.AnyCall, k_lens: Array) -> _Stage:
    (b, hq, nq, d), (_, hkv, nk, dv) = call.q.shape, call.v.shape
    shape = Shape(b, hq, hkv, nq, nk, d, dv)
    return _Stage(shape, Draw("always", 0), dict(call.options), k_lens, call.q.dtype, call.formats.out.name)


def with_usual_values(call: slicing.AnyCall, names: list[str]) -> slicing.AnyCall:
    """A dense call in which these options have the values that the table of options draws."""
    stage = _stage(call, slicing.key_counts(call))
    return slicing.with_options(call, **{name: OPTIONS[name].draw(stage) for name in names})


def completed(
    call: slicing.AnyCall, limits: Limits, q_lens: Array | None = None, k_lens: Array | None = None
) -> slicing.AnyCall:
    """A dense call with those options added. Each gets a value that leaves the answer as it is, if it has one.

    Pages and packing are left to the caller, who gives the lengths of the sequences if they differ.
    """
    b, _, nq, d = call.q.shape
    k_lens = np.full(b, call.k.shape[2]) if k_lens is None else k_lens
    stage = _stage(call, k_lens)
    options = stage.options
    for option in sorted((OPTIONS[name] for name in limits.always if name != PACKED), key=lambda each: each.turn):
        if option.name == "q_offset":  # as an array, since a top-left target is not given a plain 0
            default = options.get("kv_lens", k_lens) - (nq if q_lens is None else q_lens)
            given = options.get("q_offset", 0 if limits.causal_align == "top-left" else default)
            options["q_offset"] = np.broadcast_to(given, b).astype(np.int32)
        elif option.name not in options:
            if option.name == "qv" and limits.takes("scale"):  # it would change the default
                options.setdefault("scale", d**-0.5)
            options[option.name] = _mildest(option, stage)
    return slicing.with_options(call, **options)


def _mildest(option: Option, stage: _Stage) -> Any:
    if option.name == "kv_lens":
        return stage.k_lens.astype(np.int32)
    s = stage.shape
    if option.name == "qv":
        return np.zeros((s.b, s.hq, s.nq, s.dv), stage.dtype)
    if option.name == "key_ranges":
        return np.tile(np.array([0, s.nk], np.int32), (s.b, s.nq, 1, 1))
    if option.name == "key_indices":
        return np.tile(stage.draw.permutation(s.nk).astype(np.int32), (s.b, 1, s.nq, 1))
    if option.name == "out_dtype":
        return stage.out_dtype
    if option.implied:
        return option.implied(s.d + s.dv * ("qv" in stage.options))
    if option.scalar == "sides":
        return (s.nq + s.nk,) * 2
    if option.default:
        return option.default
    usual = option.draw(stage)
    return np.full_like(usual, usual.dtype == bool) if option.broadcasts else usual
