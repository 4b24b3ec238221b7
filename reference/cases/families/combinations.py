"""Inputs for the calls in which many features meet. `covering.py` chooses those calls anew for each seed.

Nobody knows where such a call goes wrong, so damage anywhere must show. The weights are fairly even, and each value has
one large element, so that an element of `out` sums few keys and misses any one of them. The keys at the ends and edges
weigh more, and each option is just strong enough to matter without drowning the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...contract.formats import Array
from ...contract.options import DEFAULT_BLOCK_SIZE
from ...contract.typical import blocks
from ..recipe import family, on
from ..scene import Scene
from .masks import broadcast_shape
from .serving import free_pages, spoil_unused
from .sparse import key_indices, key_ranges
from .twists import TWISTS

_FEW_ROWS = 8  # up to which every row's edges are marked
_MOST_ELEMENTS = 2**18  # of a mask or a bias that has a choice of shapes
_SPIKE = 4.0


def _set_lengths(scene: Scene, packed: bool, gaps: bool, twist: Callable[..., None] | None) -> None:
    """One sequence is whole. The others have one query, all or some, and if they can at least as many keys."""
    s, draw, paged = scene.shape, scene.draw, "page_table" in (*scene.options, *scene.limits.always)
    whole, *others = draw.permutation(s.b)
    q_lens = np.choose(draw.integers(3, s.b), [1, s.nq, 1 + draw.integers(s.nq, s.b)]) if packed else scene.q_lens
    k_lens = np.minimum(q_lens + draw.integers(1 + draw.integers(s.nk, s.b), s.b), s.nk)
    q_lens[whole], k_lens[whole] = s.nq, s.nk
    if gaps and others:
        k_lens[others[0]] = 0
        q_lens[others[1:2]] *= not packed
    if twist:
        twist(scene, q_lens if packed else q_lens.copy(), k_lens, (*others, whole)[0])
    if packed and paged and scene.limits.equal_lengths:  # each sequence has as many queries as its pages hold
        scene.q_lens[:], scene.k_lens[:] = s.nq, s.nk
    elif packed:
        scene.set_lengths(q_lens, k_lens)
        k_lens = scene.k_lens
    if "kv_lens" in scene.options:
        if not (paged or twist) and (packed or s.b == 1):  # or it would change nothing. The remainder by a tile stays.
            k_lens = k_lens - np.where(k_lens > 64, 32, k_lens // 4)
        scene.options["kv_lens"] = k_lens.astype(np.int32)


def _q_offset(scene: Scene) -> Any:
    lengths = scene.lengths.ravel()
    usual = lengths - scene.q_lens
    shift = 1 + scene.draw.integers(np.where(usual > 4, usual, lengths) // 4, len(usual))
    offsets = np.where(usual > 4, usual - shift, np.maximum(usual, 0) + shift).astype(np.int32)
    return int(offsets[0]) if len(offsets) == 1 and scene.draw.one_of(True, False) else offsets


def _window(scene: Scene) -> tuple[int | None, int | None]:
    draw, reach = scene.draw, max(min(int(scene.positions.max()), scene.shape.nk), 1)
    wide = reach // 4 + int(draw.integers(reach * 2 // 3, 1)[0])
    left = draw.one_of(wide, wide, min(draw.one_of(3, 15, 16, 63, 64, 127, 128, 255, 256), reach * 3 // 4))
    return left, draw.one_of(0, 0, None) if scene.options.get("causal") else draw.one_of(0, 1 + left % 37)


def _spans(scene: Scene) -> Array:
    """About how many keys a row of each sequence sees, `[B, 1, 1]`."""
    left, right = scene.options.get("window") or (None, None)
    left = scene.shape.nk if left is None else left
    listed = scene.options["key_indices"].shape[-1] if "key_indices" in scene.options else scene.shape.nk
    return np.asarray(np.clip(scene.last_seen.max(-1, keepdims=True) + 1, 1, min(left + 1 + (right or 0), listed)))


def _logarithm(n: Array) -> Array:
    """A little over the natural one, and the same on every machine."""
    return np.asarray(0.7 * np.frexp(n)[1])


def _landmarks(scene: Scene) -> Array:
    """`[B, 1, Nk]`: the first key, and those on both sides of a sequence's end and of some rows' edges."""
    s, options = scene.shape, scene.options
    left, right = options.get("window", (None, None))
    right = 0 if options.get("causal") else right
    edges = [*(() if left is None else (-left - 1, -left)), *(() if right is None else (right, right + 1))]
    first, last = scene.positions[..., :1], scene.q_lens.reshape(-1, 1, 1) - 1
    rows = [np.minimum(row, last) for row in range(s.nq)] if s.nq <= _FEW_ROWS else [0, last]
    marked = (scene.keys == 0) | (scene.keys == scene.lengths - 1) | (scene.keys == scene.lengths)
    for key in (first + row + edge for row in rows for edge in edges):
        marked |= scene.keys == key
    return np.asarray(marked)


def _some_shape(scene: Scene) -> tuple[int, ...]:
    shapes = [broadcast_shape(scene, axes) for axes in ("bhqk", "b1qk", "1hqk", "11qk", "bh1k")]
    small = (shape for shape in shapes if math.prod(shape) <= _MOST_ELEMENTS)
    shape = scene.draw.one_of(broadcast_shape(scene, "b11k"), *small)
    spare = 0 if shape[0] > 1 else 1 if shape[1] > 1 else 2  # leading axes of 1, which may be left out
    return tuple(shape[scene.draw.one_of(0, spare, spare) :])


def _mask(scene: Scene) -> Array:
    """It hides no landmark, unless it also has padding on the left, which may fill whole tiles."""
    padding = scene.draw.one_of(0, 0, max(min(int(scene.positions.min()), int(scene.lengths.min())) // 2, 0))
    shown = scene.draw.chance(0.8, *_some_shape(scene)) | _landmarks(scene).any((0, 1))
    return np.asarray(shown & (scene.keys >= padding))


def _bias(scene: Scene) -> Array:
    bias = scene.draw.normal(*_some_shape(scene)) / 2
    return scene.draw.one_of(bias, *[scene.rounded(bias)] * 3)


def _block_size(scene: Scene) -> tuple[int, int]:
    width = min(scene.draw.one_of(16, 32, 64, 128, 48), max(scene.shape.nk // 4, 1))
    return scene.draw.one_of(16, 32, 64, 128, 1 + scene.shape.nq // 3), width


def _block_mask(scene: Scene) -> Array:
    size = scene.options.get("block_size", DEFAULT_BLOCK_SIZE)
    shown = blocks(scene, size, *broadcast_shape(scene, scene.draw.one_of("bh", "b1", "1h", "11")))
    if shown.shape[-1] > 3:
        shown |= scene.draw.chance(0.5, *shown.shape)
        shown[..., (scene.lengths.ravel() - 1) // size[1]] = True
    return shown


def _key_indices(scene: Scene) -> Array:
    s, draw = scene.shape, scene.draw
    count = min(draw.one_of(33, 64, 128, 200, 512), s.nk)
    listed = key_indices(scene, count, draw.one_of(1, s.hkv), draw.one_of("none", "tail", "holes repeats", "past"))
    listed[..., 0] = np.maximum(scene.last_seen, -1)
    return listed


def _slopes(scene: Scene) -> Array:
    """Most leave weight on the farthest key. Every third is as steep as a model's."""
    shape = broadcast_shape(scene, scene.draw.one_of("h", "h", "h", "bh"))
    steep = np.arange(scene.shape.hq) % 3 == 1
    return np.asarray(scene.draw.uniform(1, 3, *shape) / np.where(steep, 16, _spans(scene).max()), np.float32)


def _sinks(scene: Scene) -> Array:
    return np.asarray(_logarithm(_spans(scene).max()) + scene.draw.uniform(-1, 1, scene.shape.hq), np.float32)


# In the order in which they depend on each other. Any other option has its usual value.
FITTED: dict[str, Callable[[Scene], Any]] = {
    "q_offset": _q_offset,
    "window": _window,
    "mask": _mask,
    "bias": _bias,
    "block_size": _block_size,
    "block_mask": _block_mask,
    "key_ranges": lambda scene: key_ranges(scene, scene.draw.one_of("three", "three", "chunks", "sink-window")),
    "key_indices": _key_indices,
    "softcap": lambda scene: max(round(0.6 * float(_logarithm(_spans(scene).max())) - 1, 1), 1.5),
    "alibi_slopes": _slopes,
    "sinks": _sinks,
}


def _spike_values(scene: Scene, landmarks: Array) -> None:
    s, draw = scene.shape, scene.draw
    shape = (s.b, s.hkv, s.nk, 1)
    columns, sizes = draw.integers(s.dv, *shape), draw.uniform(_SPIKE, 2 * _SPIKE, *shape)
    scene.v *= np.float32(_SPIKE / math.sqrt(s.dv * max(s.dv, s.nk // 4)))
    usual = np.take_along_axis(scene.v, columns, -1)
    np.put_along_axis(scene.v, columns, np.where(landmarks[..., None], usual, np.copysign(sizes, usual)), -1)


@family("tile-tail", [on(5, 289, b=2, h=(6, 2), d=96, causal=True, window=None, sinks=None)], rough=True, even=True)
def combination(
    scene: Scene,
    page_size: int = 0,
    level: int = 0,
    garbage: bool = False,
    gaps: bool = False,
    freed: bool = False,
    open_right: bool = False,
    twist: tuple[str, ...] = (),
) -> None:
    """A path that only a few conditions together select is wrong: the calls change with the seed, and every key has
    its own large element in V."""
    options, scene.page_size = scene.options, page_size or scene.page_size
    wanted = [name for name in FITTED if options.pop(name, False) is None]
    twists = {TWISTS[name].part: TWISTS[name].apply for name in twist}
    of_scores = twists.pop("scores", None)
    _set_lengths(scene, scene.packed, gaps, twists.pop("lengths", None))
    for name in wanted:
        options[name] = FITTED[name](scene)
        if name == "window" and open_right:
            options[name] = options[name][0], None
        if name in twists:
            twists.pop(name)(scene)
    for apply in twists.values():
        apply(scene)
    landmarks = _landmarks(scene)
    scene.sharpen(1 if scene.shape.nk < 8 * scene.shape.dv else 0.6)
    scene.q *= scene.draw.uniform(0.6, 1.3, *scene.q.shape[:3], 1)
    scene.lift(level + landmarks * np.maximum(_logarithm(_spans(scene)) - 1.5, 1))
    _spike_values(scene, landmarks)
    if "sinks" in options:
        options["sinks"] += level
    if of_scores:
        of_scores(scene)
    if garbage:
        spoil_unused(scene, math.nan)
    if freed:
        free_pages(scene)


@family("gradient", [on(5, 97, b=2, h=(6, 2), d=96, causal=True, window=None, sinks=None)], rough=True, backward=True)
def gradient_combination(scene: Scene, **settings: Any) -> None:
    """The same in the backward pass."""
    combination(scene, **settings)


@family(
    "empty-row",
    [on(5, 97, b=2, h=(6, 2), d=96, causal=True, kv_lens=None, twist=("keyless-last",))],
    tier="strict",
    rough=True,
    even=True,
)
def corner_combination(scene: Scene, **settings: Any) -> None:
    """The same for what only the strict tier asks, such as the `lse` of an empty row or a negative scale."""
    combination(scene, **settings)
