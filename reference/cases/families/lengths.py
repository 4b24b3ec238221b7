"""Lengths: tails of tiles, long rows and large indices. No case assumes a tile size."""

from __future__ import annotations

import numpy as np

from ..recipe import USUAL, family, on
from ..scene import Scene

# One under, at and one over common tiles. 768 is a multiple of 16, 24, 32, 48, 64, 96, 128, 192 and 256; 1120 is one of
# 40, 56, 80, 112, 160 and 224. Each length comes once as Nq and once as Nk, beside a short one.
_EDGES = (1, 2, 7, 15, 16, 17, 31, 32, 33, 49, 63, 64, 65, 97, 127, 128, 129, 145, 177, 193, 209, 255, 256, 257)
_LONGER_EDGES = (384, 511, 513, 767, 1025, 1121)


@family(
    "scale lse-base shape input-mutated crash timeout",
    [
        on(16, 16, h=1, quick=True),
        on(77, 77, b=2, h=3, quick=True),
        on(77, 77, b=2, h=3, quick=True, gain=1.0),  # the same shape again, for a kernel that replays its answers
        on(128, 128, d=128, quick=True),
        on(256, 256, b=2, d=32),
        on(512, 512, h=1),
        on(24, 2500, b=2, square=1024),
    ],
)
def plain(scene: Scene, gain: float = 2.5) -> None:
    """A wrong formula, scale or base of `lse`: random inputs with no option."""
    scene.sharpen(gain)


@family(
    "tile-tail unwritten-output crash",
    [
        on(67, 263, quick=True),
        on(263, 37, quick=True),
        on(1, 1, quick=True),
        *(on(5, n, h=1, quick=True, square=768) for n in (768, 769)),
        *(on(nq, nk) for nq, nk in zip(_EDGES[5:] + _EDGES[:5], _EDGES, strict=True)),
        *(on(9, n, h=1) for n in _LONGER_EDGES),
        *(on(n, 21, h=1) for n in _LONGER_EDGES),
        on(5, 4099, h=1, square=2048),
        on(3, 16385, h=1, square=1024),
        on(769, 21, h=1, square=768),
        on(4099, 19, h=1),
    ],
    even=True,
)
def last_key(scene: Scene) -> None:
    """The tail of the last tile is lost or left unwritten: the first and last keys dominate."""
    last = scene.last_seen
    scene.aim(last, np.where(scene.roles % 2, 0, last - 1 - scene.roles // 2 % 16))


@family(
    "tile-tail",
    [on(19, 131, quick=True), on(3, 1), on(33, 17), on(5, 255), on(5, 767, h=1), on(2, 4095, h=1)],
    about_scores=False,
)
def padding_leak(scene: Scene) -> None:
    """Padding of the last tile gets weight: real scores lie well below its 0, and V is constant in each column."""
    scene.lift(-12.0)
    scene.v[:] = scene.draw.uniform(1, 2, scene.shape.dv)


@family(
    "tile-tail split-merge",
    [
        on(32, 4100, h=1, d=32, quick=True),
        on(300, 600, h=1),
        on(1, 2051, b=2, h=8, d=32),
        on(1, 8197, h=(8, 1), d=128),
        on(130, 8200, h=1, square=4096),
        on(48, 20011, h=1),
    ],
    even=True,
)
def needles(scene: Scene) -> None:
    """A tile or a split in the middle of a row is lost or wrongly weighted: dominant keys lie all along it."""
    scene.aim(*(scene.scattered() % np.maximum(scene.last_seen + 1, 1) for _ in range(3)))


@family(
    "tile-tail split-merge",
    [
        on(2, 33001, h=1, d=16, quick=True),
        on(3, 33600, h=1, causal=True),
        on(1, 70003, h=(2, 1), d=32),
        on(1, 131203, h=1, d=32),
    ],
)
def every_key(scene: Scene) -> None:
    """Keys anywhere in a very long row are lost or counted twice: each column of V has one stretch of keys."""
    s = scene.shape
    scene.v *= scene.keys[:, None] * s.dv // s.nk == np.arange(s.dv)
    scene.v *= np.float32(64)  # keeps the answer clear of float16's subnormals


@family(
    "index-overflow",
    [
        on(4, 66001, h=1, d=8, quick=True),
        on(8, 33000, h=1),
        on(8, 131075, h=1, d=16),
        on(8, 66001, h=1, d=16, causal=True),
        on(8, 66001, h=1, d=16, window=(40000, 0)),
        on(66001, 3, h=1, d=8),
        *(on(9, 34001, h=1, d=8, **{name: USUAL}) for name in ("mask", "bias")),
        on(2, 100003, h=1, d=8, square=None, kv_lens=100003, page_table=USUAL, page_size=1),
        on(2, 66001, b=2, h=1, d=8, packed=True),
    ],
    when=lambda shape: max(shape.nq, shape.nk) > 2**15,
    even=True,
)
def far_index(scene: Scene, page_size: int = 0) -> None:
    """An index wraps at 2^15 or 2^16: dominant keys lie on both sides of each."""
    scene.page_size = page_size or scene.page_size
    past = np.array([2**15, 2**16, 2**15 - 1, 2**16 - 1])[scene.roles % 4] % scene.shape.nk
    scene.aim(past, scene.positions if scene.options else scene.shape.nk - 1, scene.scattered())


@family(
    "index-overflow",
    [on(2, 3, b=258, h=1, d=16), on(2, 3, h=258, d=16), on(1, 2, b=257, h=256, d=8)],
    when=lambda shape: shape.b * shape.hq * max(shape.nq, shape.nk) * shape.d < 3_000_000,
)
def many_heads(scene: Scene) -> None:
    """The index of a batch entry or head wraps at 2^8, or the grid has room for only 65,535 of them together."""
    scene.sharpen()
