"""Twists: what a drawn call holds, where a kernel may branch on that and not on the call's sizes and options.

Each twist changes one part of an ordinary `combination` case, and the case's id names it. A call has at most one twist
for each part.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...contract.formats import EIGHT_BIT, Array
from ...contract.scales import SCALES
from ..coding import SHAPES
from ..limits import PACKED, Shape
from ..scene import Scene
from . import rounding, scores
from .masks import BROADCASTS, broadcast_shape
from .sparse import key_indices, key_ranges

_DENSE = ("mask", "bias")
_HIDING = (*_DENSE, "block_mask", "key_ranges", "key_indices")
_INDICES = ("kv_lens", "q_offset", "key_ranges", "key_indices")


class Outline(NamedTuple):
    """What decides whether a call can have a twist. `has` holds its options, `PACKED`, the names of its settings, and
    "batch", "queries", "backward" and "codes" if it has several sequences, several queries, gradients or 8 bits."""

    has: frozenset[str]
    shape: Shape
    scales: str  # as in `Limits`


@dataclass(frozen=True)
class Twist:
    """A call can have it if it has one name of each tuple in `needs`, and none of `unless`."""

    part: str
    apply: Callable[..., None]
    needs: tuple[tuple[str, ...], ...] = ()
    unless: tuple[str, ...] = ()
    when: Callable[[Outline], bool] = lambda call: True
    strict: bool = False  # whether only the strict tier has it
    empties: bool = False  # whether it leaves rows without keys, whose lse only the strict tier judges

    def fits(self, call: Outline) -> bool:
        has = call.has
        return has.isdisjoint(self.unless) and not any(map(has.isdisjoint, self.needs)) and self.when(call)


TWISTS: dict[str, Twist] = {}


def _add(part: str, needs: str, unless: str = "", *, twists: dict[str, Callable[..., None]], **traits: Any) -> None:
    """In `needs`, spaces separate what must all hold, and `|` separates alternatives."""
    wanted = tuple(tuple(each.split("|")) for each in needs.split())
    TWISTS.update({name: Twist(part, x, wanted, tuple(unless.split()), **traits) for name, x in twists.items()})


# The lengths of the sequences. These change `q` and `k` in place, and sequence `b` is not the longest.


def _one_sequence(place: int | None, queries: int | None, keys: int | None) -> Callable[..., None]:
    def apply(scene: Scene, q: Array, k: Array, b: int) -> None:
        for lengths, n in ((q, queries), (k, keys)):
            lengths[b] = lengths[b] if n is None else n
            if place is not None:
                lengths[[b, place]] = lengths[[place, b]]

    return apply


def _all_whole(scene: Scene, q: Array, k: Array, b: int) -> None:
    q[:], k[:] = scene.shape.nq, scene.shape.nk


def _square(scene: Scene, q: Array, k: Array, b: int) -> None:
    q[:] = k


def _fewer_keys(scene: Scene, q: Array, k: Array, b: int) -> None:
    q[b], k[b] = scene.shape.nq, min(scene.shape.nq // 2, scene.shape.nk)


def _crossed(scene: Scene, q: Array, k: Array, b: int) -> None:
    """The sequence with the most queries is not the one with the most keys."""
    q[:], q[b], k[b] = np.minimum(q, 1 + scene.shape.nq // 3), scene.shape.nq, 1 + scene.shape.nk // 2


def _at_borders(past: int) -> Callable[..., None]:
    def apply(scene: Scene, q: Array, k: Array, b: int) -> None:
        for size in (16, *(2**bits for bits in range(5, 11) if 2**bits <= scene.shape.nk // 2), scene.page_size):
            k[:] = np.where(k >= size + past, (k - past) // size * size + past, k)

    return apply


def _shortened(divisor: int, least: int) -> Callable[..., None]:
    def apply(scene: Scene, q: Array, k: Array, b: int) -> None:
        k[:] = np.maximum(k // divisor, least)

    return apply


def _is_cached(call: Outline) -> bool:
    """Otherwise sequences without keys would make K a tensor without elements."""
    return "page_table" in call.has or PACKED not in call.has


_RAGGED = f"kv_lens|{PACKED} batch"
_add(
    "lengths",
    _RAGGED,
    twists={"keyless-first": _one_sequence(0, None, 0), "keyless-last": _one_sequence(-1, None, 0)},
    empties=True,
)
_add("lengths", _RAGGED, twists={"one-key": _one_sequence(None, 1, 1)})
_add("lengths", f"{_RAGGED} queries", twists={"fewer-keys": _fewer_keys}, empties=True)
_add("lengths", f"kv_lens|{PACKED}", twists={"whole": _all_whole})
_add(
    "lengths", f"{PACKED} batch", twists={"idle-first": _one_sequence(0, 0, None), "idle-last": _one_sequence(-1, 0, 0)}
)
_add("lengths", f"{PACKED} batch queries", twists={"crossed": _crossed})
_add("lengths", f"{PACKED} batch", twists={"square": _square}, when=lambda call: call.shape.nq == call.shape.nk)
_add(
    "lengths", "kv_lens", twists={"at-border": _at_borders(0), "past-border": _at_borders(1), "roomy": _shortened(5, 1)}
)
_add("lengths", "kv_lens", twists={"keyless": _shortened(2**31, 0)}, when=_is_cached, empties=True)


# The values of options.


def _set(name: str, value: Callable[[Scene], Any]) -> Callable[[Scene], None]:
    return lambda scene: scene.options.update({name: value(scene)})


def _values(name: str, unless: str = "", empties: bool = False, **values: Callable[[Scene], Any]) -> None:
    twists = {twist.replace("_", "-"): _set(name, value) for twist, value in values.items()}
    _add(name, name, unless, twists=twists, empties=empties)


def _longest(scene: Scene) -> int:
    return max(int(scene.lengths.max()), 1)


def _offsets(scene: Scene, shift: int) -> Array:
    return np.asarray(scene.lengths.ravel() - scene.q_lens + shift, np.int32)


def _tile_window(scene: Scene) -> tuple[int, int]:
    sizes = [size for size in (scene.page_size, 32, 64, 128, 256, 512) if size < _longest(scene)]
    return scene.draw.one_of(*sizes[-3:] or [2]) - scene.draw.one_of(0, 1), 0


def _many_indices(scene: Scene, count: int, flaws: str, from_the_end: bool = False) -> Array:
    listed = key_indices(scene, count, scene.shape.hkv, flaws)
    return listed[..., ::-1].copy() if from_the_end else listed


def _model_slopes(scene: Scene) -> Array:
    b, heads = scene.shape.b, scene.shape.hq
    return np.ldexp(scene.draw.uniform(0.5, 1, b, heads), -1 - 7 * np.arange(heads) // heads).astype(np.float32)


def _every_other(scene: Scene, name: str, value: Array | float) -> Array:
    x = scene.options[name]
    return np.where(np.arange(x.shape[-1]) % 2, x, value).astype(x.dtype)


_values("scale", scale_one=lambda scene: 1.0)
_values("scale", "codes", scale_tiny=lambda scene: 0.002)
_values("q_offset", offset_zero=lambda scene: 0, offset_usual=partial(_offsets, shift=0))
_values("q_offset", offset_past=lambda scene: _offsets(scene, 2 + scene.shape.nq // 2))
_values("q_offset", empties=True, offset_negative=lambda scene: -1 - scene.shape.nq // 3)
_values(
    "window",
    "open_right",
    window_zero=lambda scene: (0, scene.draw.one_of(0, 0, None, 5)),
    window_wide=lambda scene: (min(_longest(scene) + scene.draw.one_of(-1, 0, 1, 4096, 2**31), 2**31 - 1), 0),
    window_nearly=lambda scene: (max(_longest(scene) - 2, 0), 0),
    window_right=lambda scene: (None, scene.draw.one_of(0, 1, 1 + scene.shape.nq // 3)),
    window_both=lambda scene: (1 + _longest(scene) // 4,) * 2,
    window_tile=_tile_window,
)
_values("block_mask", blocks_all=lambda scene: np.ones_like(scene.options["block_mask"]))
_values("softcap", cap_model=lambda scene: scene.draw.one_of(30.0, 50.0))
_values("alibi_slopes", slopes_model=_model_slopes, slopes_zero=lambda scene: _every_other(scene, "alibi_slopes", 0))
_values(
    "sinks",
    sinks_high=lambda scene: _every_other(scene, "sinks", 120),
    sinks_low=lambda scene: _every_other(scene, "sinks", -200),
    sinks_zero=lambda scene: _every_other(scene, "sinks", 0),
)
_values("out_dtype", out_float16=lambda scene: "float16", out_bfloat16=lambda scene: "bfloat16")
_values("dropout", dropout_zero=lambda scene: 0.0, dropout_high=lambda scene: 0.75)
_values("dropout_seed", seed_zero=lambda scene: 0, seed_wide=lambda scene: -(2**40) - 3)
_values(
    "key_ranges",
    documents=partial(key_ranges, pattern="documents"),
    padding=partial(key_ranges, pattern="padding"),
    prefix=partial(key_ranges, pattern="prefix"),
    eight=partial(key_ranges, pattern="eight"),
)
_values(
    "key_indices",
    indices_few=partial(_many_indices, count=3, flaws="none"),
    indices_spare=lambda scene: _many_indices(scene, min(scene.shape.nk // 64 * 64 + 128, 2048), "sorted", True),
    indices_late=partial(_many_indices, count=160, flaws="tail", from_the_end=True),
)


def _scales(axes: str, scene: Scene) -> None:
    scene.options.update({name: axes for name in SCALES.values() if name in scene.options})


def _takes_scales(axes: str, call: Outline) -> bool:
    return axes in SHAPES[call.scales]


for _axes in ("number", "h11", "bh11", "bhn1", "bhng", "b111", "1h1d"):
    _twists: dict[str, Callable[..., None]] = {f"scales-{_axes}": partial(_scales, _axes)}
    _add("scales", "|".join(SCALES.values()), twists=_twists, when=partial(_takes_scales, _axes))


# What a mask or a bias holds.


def _with_axes(axes: str, scene: Scene) -> None:
    shape, options = broadcast_shape(scene, axes), scene.options
    if "mask" in options:
        options["mask"] = scene.draw.chance(0.75, *shape)
    if "bias" in options:
        options["bias"] = scene.draw.normal(*shape).astype(options["bias"].dtype)


def _hide(scene: Scene, hidden: Array, fill: float = -math.inf) -> None:
    """The mask takes that shape alone, as the masks of models do."""
    options = scene.options
    if "mask" in options:
        options["mask"] = ~hidden
    if (bias := options.get("bias")) is not None:
        options["bias"] = np.where(hidden, fill, bias).astype(bias.dtype)


def _padding(scene: Scene, left: bool, most: Array | None = None) -> Array:
    """`[B, 1, 1, Nk]`: between a half and seven eighths of `most` keys at one end of each sequence."""
    most = scene.lengths if most is None else most
    count = most * (4 + scene.draw.integers(4, scene.shape.b, 1, 1)) // 8
    return np.asarray(scene.keys < count if left else scene.keys >= scene.lengths - count)[:, None]


def _lowest_padding(scene: Scene, whole_rows: bool) -> None:
    """Left padding as the lowest number of the dtype. Without `whole_rows`, every row sees a key behind it."""
    first = scene.last_seen[..., :1].clip(0)
    _hide(scene, _padding(scene, True, scene.lengths if whole_rows else first), -scene.largest)


def _triangle(scene: Scene) -> None:
    _hide(scene, np.asarray(scene.keys > scene.positions[..., None]))


def _stretches(scene: Scene) -> None:
    """Each row sees one quarter of the keys, so that whole tiles and splits are hidden, at either end."""
    quarter = (scene.rows[:, None] + np.arange(scene.shape.b).reshape(-1, 1, 1, 1) + scene.draw.integers(4, 1)) % 4
    _hide(scene, scene.keys * 4 // scene.lengths[..., None].clip(1) != quarter)


def _empty_rows(where: Callable[[Array, int], Array], scene: Scene) -> None:
    """`where` picks among so many rows. With one query, each sequence counts as a row."""
    s, options = scene.shape, scene.options
    rows = where(scene.rows, s.nq)[None] if s.nq > 1 else where(np.arange(s.b), s.b)[:, None]
    rows = np.broadcast_to(rows, (s.b, s.nq))
    if "mask" in options:
        options["mask"] = options["mask"] & ~rows[:, None, :, None]
    if "key_ranges" in options:
        options["key_ranges"][rows] = 0
    if "key_indices" in options:
        options["key_indices"].swapaxes(1, 2)[rows] = -1
    if (bias := options.get("bias")) is not None:
        options["bias"] = np.where(rows[:, None, :, None], -math.inf, bias).astype(bias.dtype)
    if (shown := options.get("block_mask")) is not None:
        shown[..., where(np.arange(shown.shape[-2]), shown.shape[-2]), :] = False


_add(
    "hiding", "mask|bias", twists={f"axes-{axes}": partial(_with_axes, axes) for axes in (*BROADCASTS, "1h1k", "111k")}
)
_add(
    "hiding",
    "mask|bias",
    twists={
        "pad-left": lambda scene: _hide(scene, _padding(scene, True)),
        "pad-right": lambda scene: _hide(scene, _padding(scene, False)),
        "none-hidden": lambda scene: _hide(scene, np.zeros((1, 1, scene.shape.nq, scene.shape.nk), bool)),
        "triangle": _triangle,
        "stretches": _stretches,
    },
)
_OTHERS = "window mask block_mask key_ranges key_indices codes backward"
_add("hiding", "bias", _OTHERS, twists={"pad-lowest": partial(_lowest_padding, whole_rows=False)})
_add(
    "hiding", "bias", "codes backward", twists={"only-padding": partial(_lowest_padding, whole_rows=True)}, strict=True
)
_add(
    "hiding",
    "|".join(_HIDING),
    twists={
        "empty-first": partial(_empty_rows, lambda i, n: i <= (n - 1) * 3 // 5),
        "empty-last": partial(_empty_rows, lambda i, n: i >= n // 2),
        "empty-some": partial(_empty_rows, lambda i, n: i % 3 == 1 % n),
    },
    empties=True,
)


# The scores, most of them as in a family of their own.


def _hidden_best(low: float, high: float, scene: Scene) -> None:
    """The keys that the first row must not see score highest."""
    s, options, first = scene.shape, scene.options, scene.positions[..., :1]
    hidden = scene.keys > scene.last_seen[..., :1]
    if (left := options.get("window", (None,))[0]) is not None:
        hidden = hidden | (scene.keys < first - left)
    if "mask" in options:
        hidden = hidden | ~np.broadcast_to(options["mask"], (s.b, s.hq, s.nq, s.nk))[:, :1, 0]
    scene.lift(np.where(hidden, high, max(low, -(2.0**26)) if scene.dtype == "float16" else low))


def _beyond_the_cap(times: float, share: float, scene: Scene) -> None:
    scene.lift(times * scene.options["softcap"] * scene.draw.chance(share, scene.shape.nk))


def _rising(rise: float, scene: Scene) -> None:
    rates = scene.draw.uniform(0.4, 1, *scene.q.shape[:3]) * np.where(scene.draw.chance(0.7, *scene.q.shape[:3]), 1, -1)
    scene.lift(rise * scene.keys / scene.lengths.clip(1).max(), rates)


def _peaked(scene: Scene) -> None:
    scene.q *= np.float32(25)


def _zero_queries(scene: Scene) -> None:
    scene.lift(-4.0)
    np.copyto(scene.q, 0, where=scene.draw.chance(0.4, *scene.q.shape[:3], 1))
    np.copyto(scene.k, 0, where=(scene.keys % 5 == 0)[:, None])


def _nan_query(scene: Scene) -> None:
    scene.q[:, 0, ::3, -1] = math.nan


def _huge(scene: Scene) -> None:
    scene.lift(2.0**18 * scene.draw.uniform(0.25, 1, scene.shape.nk), scene.draw.one_of(1, -1))


def _spikes(scene: Scene) -> None:
    """A few products pass the largest float16, with either sign, and any cap many times over. Some rows have none.

    They are smaller in 8 bits, where they would leave no codes for the other channels.
    """
    s, draw = scene.shape, scene.draw
    height = 600 if (scene.kv or scene.format) in EIGHT_BIT else 8800
    keys = draw.chance(0.06, s.nk) | (scene.keys == scene.last_seen[..., :1]) | (scene.keys == scene.lengths - 1)
    turn = np.arange(s.b * s.hq * s.nq).reshape(scene.q.shape[:3])
    scene.lift(height * draw.uniform(0.95, 1, s.nk) * keys, np.array([1, -1, 0, 1, 0])[turn % 5])


_LEVEL = "level codes"
_FAR = f"{_LEVEL} backward softcap alibi_slopes"  # in the core tier, scores stay within 10^4
_add(
    "scores",
    "",
    f"{_LEVEL} softcap",
    twists={
        "rising": partial(_rising, 14),
        "steep": partial(_rising, 400),
        "rows-apart": scores.level_rows,
        "parts": partial(scores.unequal_parts, level=0),
        "peaked": _peaked,
        "zeros": _zero_queries,
    },
)
_add("scores", "", "level", twists={"spikes": _spikes})
_add("scores", "", _FAR, twists={"hidden-best": partial(_hidden_best, -9990, 9900), "high": lambda x: x.lift(9000.0)})
_add("scores", "", f"{_FAR} scale", twists={"products": partial(rounding.common_offset, level=9000)})
_add("scores", "", f"{_LEVEL} backward dropout qv", twists={"flat": rounding.flat_sum})
_add(
    "scores",
    "softcap",
    _LEVEL,
    twists={"over-cap": partial(_beyond_the_cap, 120, 0.2), "under-cap": partial(_beyond_the_cap, -3, 1)},
)
_add(
    "scores",
    "",
    _FAR,
    twists={"far-below": partial(_hidden_best, -(2.0**40), 0), "huge": _huge, "nan-query": _nan_query},
    strict=True,
)


def _negative_scale(scene: Scene) -> None:
    scene.options["scale"], scene.q = -scene.scale, -scene.q


_add("scores", "scale", _LEVEL, twists={"scale-zero": _set("scale", lambda scene: 0.0)}, strict=True)
_add("scores", "scale", _LEVEL, twists={"scale-negative": _negative_scale}, strict=True)


# How it is stored.


def _shared_pages(scene: Scene) -> None:
    scene.shared_pages = max(int(scene.lengths.min()) - 1, 0) // scene.page_size


def _pages_in_order(scene: Scene) -> None:
    scene.shuffled = False


def _wide_indices(scene: Scene) -> None:
    scene.index_dtype = np.int64
    arrays = {name: x for name in _INDICES if isinstance(x := scene.options.get(name), np.ndarray)}
    scene.options.update({name: x.astype(np.int64) for name, x in arrays.items()})


_add("storage", "page_table batch", "freed", twists={"shared-pages": _shared_pages})
_add("storage", "page_table", twists={"pages-in-order": _pages_in_order})
_add("storage", "|".join(_INDICES), twists={"int64": _wide_indices})
