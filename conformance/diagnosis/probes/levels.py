"""Softmax ignores a shift of the scores, so any level at which equal scores go wrong is a fault."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.codes import is_fp8
from tilewise.conformance.diagnosis.designs import LARGEST_TILE
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.reference.contract.formats import round_to
from tilewise.reference.contract.slicing import offsets, with_options

_LEVELS = (1.0, 20.0, 200.0, 3e3, 3e4, 1e6, 1e8, 1e11, 1e20, 1e28)


def _breaking_level(w: Witness, sign: int) -> float:
    """About the smallest magnitude at which equal scores of this sign go wrong, or infinity."""

    def breaks(size: float) -> bool:
        return designs.can_score(w.call, size) and bool(w.lab.breaks(designs.scored(w.call, sign * size), 0.3))

    first = next((n for n, level in enumerate(_LEVELS) if breaks(level)), 0)
    if first == 0:  # it never breaks, or not because of the level
        return math.inf
    low, high = _LEVELS[first - 1 : first + 1]
    while high > 1.05 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if breaks(middle) else (middle, high)
    return high


@observation
def floor(w: Witness) -> float:
    return -_breaking_level(w, -1)


@observation
def ceiling(w: Witness) -> float:
    return _breaking_level(w, 1)


def floor_between(low: float, high: float) -> Callable[[Witness], str]:
    """Low scores fail from a level in this range, and high ones of the same size do not."""

    def evidence(w: Witness) -> str:
        holds = low < floor(w) <= high and ceiling(w) > -100 * floor(w)
        return f"Equal scores near 0 pass, but those below {floor(w):.3g} do not." if holds else ""

    return evidence


def ceiling_between(low: float, high: float) -> Callable[[Witness], str]:
    def evidence(w: Witness) -> str:
        holds = low <= ceiling(w) < high
        return f"Equal scores near 0 pass, but those above {ceiling(w):.3g} do not." if holds else ""

    return evidence


@observation
def zero_is_special(w: Witness) -> str:
    special = w.lab.breaks(designs.flat(w.call)) and all(w.lab.copes(designs.scored(w.call, x)) for x in (0.25, -0.25))
    return "Equal scores of 0 fail, and those of 0.25 and -0.25 pass." if special else ""


@observation
def short_rows_survive(w: Witness) -> str:
    short = designs.scored(designs.resized(w.call, w.lab.declared, w.call.nq, 16), 200.0)
    return "A short row survives scores of 200." if w.survives_resizing and w.lab.copes(short) else ""


@observation
def rows_disturb_each_other(w: Witness) -> str:
    call, lab = w.call, w.lab
    turns, heads = np.resize([1.0, -1.0], call.nq), np.resize([1.0, -1.0], call.q.shape[:2])[..., None]
    together = any(lab.breaks(designs.scored(call, 200.0, rows)) for rows in (turns, -turns, heads))
    apart = together and all(lab.copes(designs.scored(call, level)) for level in (200.0, -200.0))
    return "Rows at +200 and -200 pass apart, but not together." if apart else ""


@observation
def has_a_stand_in(w: Witness) -> str:
    """Whether hidden keys take over in rows whose visible keys score very low."""
    call = designs.resized(w.call, w.lab.declared, 64, 64)
    for hiding in ({"causal": True}, {"mask": np.tri(call.nq, call.nk, dtype=bool)}):
        for level in (level for level in (-1e5, -1e10, -1e25) if designs.can_score(call, level)):
            broken = w.lab.breaks(designs.scored(with_options(call, **hiding), level * (np.arange(call.nk) < 8)), 0.3)
            if broken and broken.symptom == "wrong values":
                return f"Hidden keys also get weight in rows whose visible keys score {level:g}."
    return ""


@observation
def fatal_stretches(w: Witness) -> dict[str, int]:
    """For each end of a row of 2,048 keys, the fewest hidden keys there that give NaN."""
    lengths = np.array([16, 32, 64, 128, 256, 512, 1024, 2000])
    call = designs.resized(w.call, w.lab.declared, 2 * len(lengths), 2048)
    if call.nk < 2048 or call.nq < 2 * len(lengths):
        return {}
    first = np.arange(call.nk) >= lengths[:, None]
    seen = np.resize(np.concatenate([first, first[:, ::-1]]), (1, 1, call.nq, call.nk))
    answer = w.lab.answer(with_options(call, mask=seen)) or w.lab.answer(
        with_options(call, bias=round_to(np.where(seen, 0, -np.inf), "float32" if is_fp8(call) else call.q.dtype))
    )
    if answer is None:
        return {}
    fatal = np.isnan(answer.got()[0, 0, : 2 * len(lengths), 0]).reshape(2, -1)
    return {end: int(lengths[row][0]) for end, row in zip(("first", "last"), fatal, strict=True) if row.any()}


def hidden_stretch_gives_nan(w: Witness) -> str:
    if stretches := fatal_stretches(w):
        ends = (f"the {end} {n} of 2048 keys are hidden" for end, n in stretches.items())
        return f"Ordinary values give NaN once {', or '.join(ends)}."
    rows = np.argwhere(~np.isfinite(w.trial.got()).all(-1) & w.visible.any(-1))
    if not len(rows) or w.conditions.keys() & {"values", "garbage", "NaN", "strided"}:
        return ""
    keys = np.flatnonzero(w.visible[tuple(rows[0])])
    return f"Row {rows[0][2]} gives NaN, and sees only keys {keys[0]} to {keys[-1]}."


@observation
def first_tile_clears_acc(w: Witness) -> str:
    """Only acc is spoilt, and by so few hidden keys that they cannot be a split of this row."""
    call, trial, few = w.call, w.trial, LARGEST_TILE // 2
    position = int(offsets(call).min())
    if "window" not in call.given or position < 32 * few or "lse" not in trial.results or "lse" in trial.outcome.failed:
        return ""
    answer = w.lab.answer(with_options(call, window=(position - few, call.options["window"][1])))
    fatal = answer is not None and np.isnan(answer.got()).any()
    return f"It is enough to hide the first {few} of {call.nk} keys, and lse stays right." if fatal else ""


def stretch_is_a_split(w: Witness) -> bool:
    """It takes more hidden keys than a tile has, or they may lie at the end of the row."""
    if stretches := fatal_stretches(w):
        return "last" in stretches or min(stretches.values()) > LARGEST_TILE
    spoilt = ~np.isfinite(w.trial.got()).all(-1)
    return bool(w.visible[spoilt][:, :8].any()) or w.call.nk > 2000
