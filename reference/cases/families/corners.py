"""The strict tier: corners of the contract that models seldom reach."""

from __future__ import annotations

import math

import numpy as np

from ..recipe import USUAL, family, on
from ..scene import Scene
from .masks import empty_some_rows
from .modifiers import pad_with_bias
from .scores import hide_the_best, late_keys


@family(
    "scale",
    [
        *(on(70, 70, scale=scale, causal=True, quick=True) for scale in (0.0, -1.0)),
        *(on(35, 131, scale=scale) for scale in (0.0, -0.125)),
        on(270, 270, h=1, scale=-0.125, causal=True),
        on(35, 70, scale=-0.125, mask=USUAL),
        on(35, 70, scale=0.0, bias=USUAL),
        on(35, 70, scale=0.0, alibi_slopes=USUAL),
        on(70, 70, scale=-0.125, window=(9, 9)),
        on(35, 70, scale=-0.125, softcap=USUAL),
        on(1, 2100, scale=-4.0),
    ],
    tier="strict",
)
def odd_scale(scene: Scene) -> None:
    """A scale of 0 is read as unset, or is applied, like a negative one, after hiding or after the maximum."""
    scene.sharpen(40 if scene.scale <= -1 else 2.5)


@family(
    "rescale split-merge",
    [
        on(35, 140, size=21000, quick=True),
        on(35, 140, size=133120),
        on(140, 140, size=133120, causal=True),
        on(35, 300, size=300),
        on(1, 4100, size=4096, quick=True),
        on(64, 8200, h=1, size=8192, square=2048),
        on(4, 2100, h=1, size=2**40),
    ],
    tier="strict",
    about_scores=False,
)
def huge_ties(scene: Scene, size: int) -> None:
    """Equal, huge scores: a fused multiply-add leaves a residue that overflows, or parts are merged by an `lse` that
    has lost its logarithm."""
    scene.q[:] = scene.k[:] = min(size, scene.largest)
    scene.v[:] = scene.draw.uniform(1, 2, scene.shape.dv) + scene.v / 64


@family(
    "rescale running-max finite-mask",
    [on(36, 300, bits=18, quick=True), on(36, 300, bits=40), on(36, 300, bits=90), on(8, 2100, h=1, bits=28)],
    tier="strict",
)
def huge_scores(scene: Scene, bits: int) -> None:
    """Scores near ±2^bits, far apart: a finite first maximum or a clamp shows, as does any overflow."""
    bits = min(bits, 26) if scene.dtype == "float16" else bits
    levels = scene.draw.uniform(0.5, 0.75, scene.shape.nk)
    levels[scene.draw.permutation(scene.shape.nk)[:2]] = [0.25, 1][: scene.shape.nk]
    scene.lift(2.0**bits * levels, scene.signs)


@family(
    "finite-mask",
    [
        on(70, 70, causal=True, bits=24, quick=True),
        on(70, 70, causal=True, bits=92, quick=True),
        on(70, 70, window=(9, 0), bits=92),
        on(35, 70, mask=USUAL, bits=92),
        on(35, 70, bias=USUAL, bits=92),
        on(35, 70, b=2, kv_lens=USUAL, bits=92),
        *(on(nq, 96, b=2, kv_lens=USUAL, page_table=USUAL, bits=40) for nq in (1, 5)),
    ],
    tier="strict",
)
def far_below(scene: Scene, bits: int) -> None:
    """A stand-in for -inf such as -1e9 lies above the visible scores, which are near -2^bits."""
    low = -(2.0 ** (min(bits, 26) if scene.dtype == "float16" else bits))
    hide_the_best(scene, low, 0)


@family(
    "finite-mask",
    [
        on(70, 70, causal=True, quick=True),
        on(70, 70, window=(9, 0)),
        on(35, 70, mask=USUAL),
        on(35, 70, b=2, kv_lens=USUAL),
    ],
    tier="strict",
)
def hidden_overflow(scene: Scene) -> None:
    """Keys are hidden by adding -inf or by multiplying, which fails when their own scores overflow.

    Only rows that do not see those keys meet them with a large query, so every visible score is ordinary.
    """
    late = late_keys(scene)
    blind = scene.positions < (~late).sum(-1, keepdims=True)
    if scene.shape.nq == 1 and scene.limits.narrow and "window" in scene.options:
        blind[:] = True
    if "mask" in scene.options:
        scene.options["mask"] &= ~late
    huge = min(scene.largest, 2.0**70)
    scene.sharpen()
    scene.q[..., 0] = huge * (blind | ("mask" in scene.options))
    scene.k[..., 0] = huge * late


@family(
    "finite-mask",
    [on(70, 70, causal=True), on(70, 70, window=(9, 0)), on(35, 70, b=2, kv_lens=USUAL)],
    tier="strict",
)
def hidden_values(scene: Scene) -> None:
    """A hidden key keeps a tiny weight, as when `exp` clamps its argument: its value is enormous."""
    scene.sharpen()
    scene.v *= np.float32(2**-8)
    scene.mark(late_keys(scene), min(scene.largest / 2, 2.0**88))


@family(
    "finite-mask",
    [
        *(on(70, 70, b=2, causal=True, fill=fill, quick=True) for fill in ("min", "float32-min")),
        on(300, 300, b=2, h=1, causal=True, fill="min"),
        on(70, 70, b=2, window=(5, 0), fill="float32-min"),
        on(35, 131, b=2, fill="float32-min"),
    ],
    sets=("bias",),
    tier="strict",
)
def padded_rows(scene: Scene, fill: str) -> None:
    """A row that sees only padding reads hidden keys, or is taken to be empty: left padding, as a very negative
    bias."""
    nk = scene.shape.nk
    padding = scene.keys < np.resize([nk // 2 if scene.options else nk, nk // 7], (scene.shape.b, 1))
    pad_with_bias(scene, padding, fill)
    scene.sharpen()
    scene.v += 8
    scene.mark(~padding[:, None], -16)


@family(
    "nan-swallowed",
    [
        *(on(20, nk, where="q", quick=nk in (3, 131)) for nk in (1, 3, 13, 64, 131)),
        *(on(20, nk, where=where, quick=nk > 5) for where in "kv" for nk in (5, 300)),
        on(70, 70, where="q", causal=True),
        on(70, 30, where="q", causal=True),
        on(70, 70, where="k", causal=True),
        on(20, 70, where="q", softcap=USUAL),
        on(20, 70, where="q", sinks=USUAL),
        on(20, 70, where="q", mask=USUAL),
        *(on(2, 4100, where=where) for where in "qk"),
    ],
    tier="strict",
)
def nan_input(scene: Scene, where: str) -> None:
    """A NaN is dropped by a maximum or a comparison, or spreads to rows and heads that do not depend on it."""
    s = scene.shape
    scene.sharpen()
    if where == "q":
        scene.q[:, 0, min(1, s.nq - 1) if scene.limits.narrow else 1 :: 7, s.d // 2] = math.nan
    else:
        (scene.k if where == "k" else scene.v)[:, 0, scene.lengths.max() * 2 // 3, -1] = math.nan


@family(
    "empty-row",
    [
        on(40, 70, mask=USUAL, quick=True),
        on(300, 20, causal=True, quick=True, square=None),
        on(40, 70, bias=USUAL),
        on(40, 70, b=3, kv_lens=USUAL, quick=True),
        on(300, 40, window=(4, 4), square=None),
        on(40, 70, b=3, kv_lens=USUAL, sinks=USUAL),
        on(1, 2100, b=3, h=1, kv_lens=USUAL),
        *(on(nq, 64, b=3, kv_lens=USUAL, page_table=USUAL) for nq in (1, 5)),
    ],
    tier="strict",
)
def empty_lse(scene: Scene) -> None:
    """The `lse` of a row with no visible key is +inf, 0 or a large finite number instead of -inf."""
    empty_some_rows(scene)


@family(
    "unwritten-output shape crash",
    [
        on(5, 0, quick=True),
        on(0, 5, quick=True),
        on(5, 5, b=0, quick=True),
        on(0, 0),
        on(5, 0, causal=True),
        on(5, 0, sinks=USUAL),
    ],
    tier="strict",
    when=lambda shape: shape.scores == 0,
    about_scores=False,
)
def empty_tensor(scene: Scene) -> None:
    """A size of 0 crashes, or leaves the output unwritten."""


@family("strides", [on(35, 70, b=2, view="reversed", quick=True)], tier="strict")
def negative_strides(scene: Scene) -> None:
    """Strides are taken to be unsigned."""
    scene.sharpen()


@family(
    "nondeterministic",
    [
        on(70, 140, quick=True),
        on(270, 270, causal=True),
        on(1, 2100, h=(4, 1), square=256),
    ],
    tier="strict",
    repeats=20,
)
def repeat(scene: Scene) -> None:
    """A race, or sums in an order that depends on timing: repeats must give equal bits."""
    scene.sharpen()
