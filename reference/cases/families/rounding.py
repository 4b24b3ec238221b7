"""Lost precision: 16-bit intermediates, biased rounding, and weights that are dropped for being small."""

from __future__ import annotations

import math

import numpy as np

from ..recipe import USUAL, family, on
from ..scene import Scene


@family(
    "precision",
    [
        on(128, 128, quick=True),
        on(64, 2100, h=1, quick=True, square=1024),
        on(256, 256, d=128, causal=True),
        on(128, 300, d=80),
        on(128, 256, b=2, kv_lens=USUAL),
        on(1, 2100, b=2, h=(32, 1), square=128),
        on(64, 16400, h=1, square=2048),
        on(256, 256, b=4, h=4, d=2),
        on(1, 1104, b=2, h=(16, 2), d=128, square=None, kv_lens=USUAL, page_table=USUAL),
        on(4, 1104, b=2, h=(8, 1), square=None, causal=True, kv_lens=USUAL, page_table=USUAL),
        on(64, 1100, b=2, h=1, packed=True),
    ],
    statistical=True,
)
def noise(scene: Scene) -> None:
    """A small, steady error hides inside the worst case: truncation, or sums kept in 16 bits. Judged statistically."""


@family(
    "precision",
    [on(64, 300, h=4, quick=True, square=256), on(32, 8200, h=2)],
    statistical=True,
)
def same_sign(scene: Scene) -> None:
    """Weights are truncated, or a long sum stalls: errors that V of mixed signs would cancel. Judged statistically."""
    s = scene.shape
    scene.sharpen(2)
    scene.v *= np.sign(scene.v) * scene.draw.uniform(1, 2, s.b, s.hkv, 1, s.dv)


@family(
    "precision",
    [
        on(70, 140, d=128, spread=30, quick=True),
        on(70, 140, d=80, spread=8),
        on(70, 140, spread=100),
        on(140, 140, d=32, spread=16, causal=True),
        on(70, 2100, h=1, d=128, spread=16),
    ],
)
def peaked(scene: Scene, spread: float) -> None:
    """Q is rounded after scaling, or the scores are: a few large scores compete in each row."""
    scene.sharpen(spread)


@family(
    "precision",
    [on(35, 140, level=300, quick=True), on(35, 140, d=128, level=9500, quick=True), on(35, 140, level=-9500)],
)
def common_offset(scene: Scene, level: float) -> None:
    """Products overflow or lose their last digits in 16 bits: every channel adds to a large common score."""
    size = math.sqrt(abs(level) / math.sqrt(scene.shape.d))
    scene.q[:] = math.copysign(size, level) * (1 + scene.q / 64)
    scene.k[:] = size + scene.k * np.float32(4 / size)


@family(
    "precision",
    [on(3, 1100, h=1, quick=True), on(20, 300), on(1, 70000, h=1, d=8)],
    about_scores=False,
)
def flat_sum(scene: Scene) -> None:
    """The accumulator or the sum overflows or stalls in 16 bits: equal weights, and large values of one sign."""
    scene.q[:] = 0
    scene.v[:] = scene.draw.uniform(1000, 30000, scene.shape.dv) + 100 * scene.v


@family("precision rescale", [on(35, 300, quick=True), on(5, 4100, h=1)])
def tied_maxima(scene: Scene) -> None:
    """Equal maxima count once, or their rounding errors all point one way: a few distinct keys, repeated."""
    scene.sharpen(4)
    scene.k[:] = scene.k[:, :, scene.draw.integers(min(11, scene.shape.nk), scene.shape.nk)]
    scene.v *= -np.sign(scene.v)


@family(
    "precision",
    [on(32, 530, h=1, quick=True), on(32, 530, h=1, last=True), on(16, 4100, h=1)],
)
def faint_keys(scene: Scene, last: bool = False) -> None:
    """Small weights are dropped, clamped or coarsely computed: the one dominant key has a value of 0, so that the faint
    ones make the whole answer."""
    top = scene.keys == (scene.shape.nk - 1 if last else 0)
    scene.sharpen(0.5)
    scene.lift(top * 40.0, (scene.roles % 16 + 1) / 16)
    scene.v[:] = (8 + scene.v) * np.where(top, 0, 64)[:, None]


@family("precision", [on(35, 70, way=1, quick=True), on(35, 70, way=-1)])
def wide_range(scene: Scene, way: int) -> None:
    """Inputs pass through a type with less range, or meet an absolute threshold: Q is huge and K tiny, or the reverse,
    and the columns of V range over many powers of two."""
    reach = 10 if scene.dtype == "float16" else 40
    scene.sharpen()
    scene.q *= np.float32(2.0 ** (way * reach))
    scene.k *= np.float32(2.0 ** (-way * reach))
    scene.v[:] = np.ldexp(scene.v, (np.arange(scene.shape.dv) % 5 - 2) * way * reach // 2)
