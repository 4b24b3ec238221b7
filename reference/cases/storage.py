"""How a finished scene is laid out in memory: as views, in pages, or packed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..contract import slicing
from ..contract.call import Call
from ..contract.formats import Array
from .coding import to_codes
from .scene import Scene

_SPARE_PAGES = 3


def _permuted(x: Array, *order: int) -> Array:
    """`x`, stored with its axes in `order`."""
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def _gaps(shape: tuple[int, ...], beside: Array) -> Array:
    return np.full(shape, 127 if beside.dtype == np.int8 else np.nan, beside.dtype)


def _inside(x: Array, room: tuple[int, ...], where: Any) -> Array:
    """`x`, as the part `where` of a larger array of NaN."""
    view = _gaps(room, x)[where]
    view[...] = x
    return np.asarray(view)


def _bnhd(x: Array) -> Array:
    return _permuted(x, 0, 2, 1, 3)


def _transposed(x: Array) -> Array:
    return _permuted(x, 0, 1, 3, 2)


def _stride2(x: Array) -> Array:
    return _inside(x, (*x.shape[:3], 2 * x.shape[3]), np.s_[..., ::2])


def _cache(x: Array) -> Array:
    b, h, n, d = x.shape
    return _inside(x, (b, h + 1, n + 24, d), np.s_[:, :h, :n])


def _unaligned(x: Array) -> Array:
    return _inside(x, (*x.shape[:3], x.shape[3] + 3), np.s_[..., 1:-2])


def _roomy_rows(x: Array) -> Array:
    return _inside(x, (*x.shape[:3], x.shape[3] + 16), np.s_[..., : x.shape[3]])


def _last_rows(x: Array) -> Array:
    return _inside(x, (*x.shape[:2], x.shape[2] + 8, x.shape[3]), np.s_[:, :, 8:])


def _every_other_sequence(x: Array) -> Array:
    return _inside(x, (2 * len(x), *x.shape[1:]), np.s_[1::2])


def _nbhd(x: Array) -> Array:
    return _permuted(x, 2, 0, 1, 3)


def _reversed(x: Array) -> Array:
    return _inside(x, x.shape, np.s_[::-1, ::-1, ::-1, ::-1])


def _each(q: Callable[[Array], Array], k: Callable[[Array], Array], v: Callable[[Array], Array]) -> View:
    return lambda call: replace(call, q=q(call.q), k=k(call.k), v=v(call.v))


def _fused(call: Call) -> Call:
    """Slices of one projection `[B, N, Q + K + V]`. A `q` of another dtype is left out of it."""
    parts = (call.q, call.k, call.v) if call.q.dtype == call.k.dtype else (call.k, call.v)
    widths = [x.shape[1] * x.shape[3] for x in parts]
    store = _gaps((call.q.shape[0], max(x.shape[2] for x in parts), sum(widths)), call.k)
    views = []
    for x, columns in zip(parts, np.split(store, np.cumsum(widths)[:-1], axis=2), strict=True):
        b, h, n, d = x.shape
        views.append(columns[:, :n].reshape(b, n, h, d).transpose(0, 2, 1, 3))
        views[-1][...] = x
    return replace(call, q=call.q if len(views) < 3 else views[0], k=views[-2], v=views[-1])


def _shared(call: Call) -> Call:
    """K and V broadcast over the heads, and Q over the batch: strides of 0."""
    k, v = (np.broadcast_to(x[:, :1], x.shape) for x in (call.k, call.v))
    return replace(call, q=np.broadcast_to(call.q[:1], call.q.shape), k=k, v=v)


def _latent(call: Call) -> Call:
    """V and then K in each row of one cache, as DeepSeek keeps them."""
    cache, dv = np.concatenate([call.v, call.k], -1), call.v.shape[3]
    return replace(call, k=cache[..., dv:], v=cache[..., :dv])


def _side_inputs(call: Call) -> Call:
    """`dout` and the options of four axes, such as `mask`, stored with their last two axes exchanged.

    With one query that would change nothing, so the last axis changes places with the second.
    """
    order = (0, 3, 2, 1) if call.q.shape[2] == 1 else (0, 1, 3, 2)
    options = {name: _permuted(x, *order) if np.ndim(x) == 4 else x for name, x in call.options.items()}
    return replace(call, options=options, dout=None if call.dout is None else _permuted(call.dout, *order))


def _padded_side_inputs(call: Call) -> Call:
    """`dout`, `mask` and `bias`, with each row padded to a multiple of 16 elements, as PyTorch pads a mask."""

    def padded(x: Array) -> Array:
        return _inside(x, (*x.shape[:3], x.shape[3] // 16 * 16 + 16), np.s_[..., : x.shape[3]])

    options = {name: padded(x) if name in ("mask", "bias") and x.ndim == 4 else x for name, x in call.options.items()}
    return replace(call, options=options, dout=None if call.dout is None else padded(call.dout))


def _expanded_side_inputs(call: Call) -> Call:
    """`mask` and `bias` with all four axes, and the `dout` that a sum over the rows gives: strides of 0."""
    rows, options = call.q.shape[:3], dict(call.options)
    for name in options.keys() & {"mask", "bias"}:
        options[name] = np.broadcast_to(options[name], (*rows, options[name].shape[-1]))
    dout = None if call.dout is None else np.broadcast_to(call.dout[:1, ..., :1, :], call.dout.shape)
    return replace(call, options=options, dout=dout)


def _sliced_indices(call: Call) -> Call:
    """The page table and the lists of keys as the first columns of wider buffers, as a server keeps them."""

    def sliced(x: Array) -> Array:
        return np.concatenate([x, np.zeros_like(x, shape=(*x.shape[:-1], 3))], -1)[..., : x.shape[-1]]

    names = call.options.keys() & {"page_table", "key_indices", "block_mask"}
    return replace(call, options={**call.options, **{name: sliced(call.options[name]) for name in names}})


def _alone(names: str, layout: Callable[[Array], Array] = _bnhd) -> View:
    """Only these tensors in that layout, as V is `[B, N, H, D]` when only Q and K were rotated."""
    return _each(*(layout if each in names else np.asarray for each in "qkv"))


View = Callable[[Call], Call]
VIEWS: dict[str, View] = {
    "bnhd": _each(_bnhd, _bnhd, _bnhd),
    "fused": _fused,
    "stride2": _each(_stride2, _stride2, _stride2),
    "shared": _shared,
    "cache": _each(_bnhd, _cache, _cache),
    "mixed": _each(_cache, _transposed, _bnhd),
    "unaligned": _each(_unaligned, _unaligned, _unaligned),
    "reversed": _each(_reversed, _reversed, _reversed),
    "latent": _latent,
    **{f"only-{name}": _alone(name) for name in ("q", "k", "v", "kv")},
    "nbhd": _each(_nbhd, _nbhd, _nbhd),
    "roomy": _each(_roomy_rows, _roomy_rows, _roomy_rows),
    "last-queries": _alone("q", _last_rows),
    "last-keys": _alone("kv", _last_rows),
    "alternate": _each(_every_other_sequence, _every_other_sequence, _every_other_sequence),
    "columns-q": _alone("q", _transposed),
    "columns-k": _alone("k", _transposed),
    "columns-v": _alone("v", _transposed),
    "side": _side_inputs,
    "padded": _padded_side_inputs,
    "expanded": _expanded_side_inputs,
    "sliced": _sliced_indices,
}
SIDE_VIEWS = ("side", "padded", "expanded", "sliced")
"""These leave Q, K and V as they are."""


def viewed(call: Call, name: str) -> Call:
    """The call in one of `VIEWS`. Packed tokens are laid out as one long sequence would be."""
    tokens = [key for key in "qkv" if getattr(call, key).ndim == 3]
    call = VIEWS[name](replace(call, **{key: getattr(call, key).swapaxes(0, 1)[None] for key in tokens}))
    return replace(call, **{key: getattr(call, key)[0].swapaxes(0, 1) for key in tokens})


def paged(call: Call, scene: Scene) -> Call:
    """Cut K and V into pages, and shuffle them among a few spare ones."""
    s, size = scene.shape, scene.page_size
    per_sequence = -(-s.nk // size)
    count = s.b * per_sequence + _SPARE_PAGES
    order = scene.draw.permutation(count) if scene.shuffled else np.arange(count)
    table = order[:-_SPARE_PAGES].reshape(s.b, per_sequence)

    def pool(x: Array) -> Array:
        shape = (count, s.hkv, size, x.shape[3])
        filling = scene.draw.normal(*shape) if scene.garbage is None else np.full(shape, scene.garbage, np.float32)
        return to_codes(filling, x.dtype.name)

    call = slicing.paged(call, table, pool(call.k), pool(call.v), 1.0 if scene.garbage is None else scene.garbage)
    table[:, : scene.shared_pages] = table[0, : scene.shared_pages]
    page = np.arange(per_sequence)
    unread = page < np.reshape(scene.freed_pages * (np.arange(s.b) % 2), (-1, 1))  # the others keep their entries
    unread |= (page * size >= scene.lengths[:, 0]) & (scene.garbage is not None)
    table = np.where(unread, np.resize([-1, 2**30], per_sequence), table)
    return slicing.with_options(call, page_table=table.astype(scene.index_dtype))


def packed(call: Call, scene: Scene) -> Call:
    """Lay the sequences end to end, as `[tokens, H, D]`. Pages stay as they are."""
    return slicing.packed(call, scene.q_lens, scene.k_lens)
