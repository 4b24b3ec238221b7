"""Only a maximum that moves calls for a rescale, so scores that rise or fall along the row single it out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.designs import LARGEST_TILE
from tilewise.conformance.diagnosis.lab import NOTICEABLE
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes.weights import affordable_edges, recover, weights_underflow
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.reference.contract.formats import Array
from tilewise.reference.plain import score_matrix

_RISES = (6, -6, 1, -1, 0.4, 0.2)
_JUMP = 0.05


@dataclass(frozen=True)
class Slope:
    """Scores that the kernel gets wrong: `rows[i] * keys[j]`."""

    words: str
    keys: Array
    rows: Array  # for each query, or as a column for each head

    def rows_for(self, call: Neutral) -> Array:
        return self.rows if self.rows.ndim > 1 else np.resize(self.rows, call.nq)


@observation
def bad_slope(w: Witness) -> Slope | None:
    along, same = np.linspace(-0.5, 0.5, w.call.nk), np.ones(1)
    turns, late = np.resize([1.0, -1.0], w.call.nq), along > 0.375
    slopes = [Slope(f"{'rise' if n > 0 else 'fall'} by {abs(n):g}", n * along, same) for n in _RISES]
    slopes += [Slope("rise in one row and fall in the next", n * along, turns) for n in (6, -6, 24, -24)]
    by_head = np.resize([1.0, -1.0], (w.call.q.shape[1], 1))
    slopes += [Slope("rise in one head and fall in the next", 6 * along, by_head)] * (len(by_head) > 1)
    slopes += [Slope(f"step up by {n}", n * late, same) for n in (3, 7, 12, 30)]
    for slope in slopes:
        answer = w.lab.answer(designs.scored(w.call, slope.keys, slope.rows))
        if answer is not None and NOTICEABLE * max(1, np.abs(slope.keys).max(initial=0) / 4) < answer.error < np.inf:
            return slope
    return None


def slopes_fail(w: Witness) -> str:
    slope = bad_slope(w)
    return f"Scores that {slope.words} along the row give wrong values." if slope else ""


def _jumps(w: Witness, call: Neutral, edges: Array) -> Array:
    """For each inner edge, by how much the ratio of used to right weight jumps there. NaN where that is not seen."""
    used = recover(w.lab, call, edges)
    if used is None:
        return np.full(len(edges) - 2, np.nan)
    scores = score_matrix(call)[..., edges[0] : edges[-1]]
    right = np.add.reduceat(np.exp(scores - scores.max(-1, keepdims=True)), edges[:-1] - edges[0], axis=3)
    exact = (right > 1e-3) & (used > 50 * weights_underflow(call))
    return np.fmax.reduce(np.abs(np.diff(np.where(exact, np.log(used / right), np.nan))), (0, 1, 2))


@observation
def steps(w: Witness) -> Array:
    """The keys at which the weights begin to be off by another factor: the edges of tiles or splits."""
    slope, edges = bad_slope(w), affordable_edges(w.call)
    if slope is None:
        return edges[:0]
    found = edges[1:-1][_jumps(w, designs.scored(w.call, slope.keys, slope.rows), edges) > _JUMP]
    return found if len(found) <= w.call.nk / 8 else found[:0]


def steps_are_irregular(w: Witness) -> bool:
    """Tiles and splits have one length. Scores that are rounded coarsely make steps too, but of many lengths."""
    lengths = np.diff(steps(w))
    if len(lengths) < 8:
        return False
    unit = np.bincount(lengths).argmax()
    return bool((np.abs(lengths - unit * np.round(lengths / unit)) > 1).mean() > 0.3 and np.gcd.reduce(lengths) < 8)


@observation
def _fails_both_ways(w: Witness) -> bool:
    """A rescale that is wrong does no harm where the first tile has the maximum."""
    slope = bad_slope(w)
    return slope is not None and bool(w.lab.breaks(designs.scored(w.call, -slope.keys, slope.rows), NOTICEABLE))


def _needs_its_lengths(w: Witness) -> bool:
    """A call of other lengths hides no keys, and lacks some options."""
    return (bool(w.needed) and not w.visible.all()) or not w.survives_resizing


def may_be_split(w: Witness) -> bool:
    """Its errors are those of a wrong merge too, and no other length can be tried to tell."""
    return (
        _needs_its_lengths(w) and _fails_both_ways(w) and (slope := bad_slope(w)) is not None and slope.rows.min() > 0
    )


@observation
def parts_grow(w: Witness) -> str:
    """The edges of tiles stay where they are when the row grows, and those of splits move or lie far apart."""
    slope, call, lab = bad_slope(w), w.call, w.lab
    if slope is None or not len(steps(w)):
        return ""
    edge = int(steps(w)[0])
    words = f"One-hot values show weights that are off by one factor up to key {edge}, and by another from there"
    longer = designs.resized(call, lab.declared, call.nq, 3 * call.nk + 200)
    can_grow, first = longer.nk >= 2 * call.nk, int(w.visible.any((0, 1, 2)).argmax())
    if (edge - first > LARGEST_TILE or not can_grow) and _fails_both_ways(w):
        return f"{words}, whichever way the scores go."
    if not can_grow or _needs_its_lengths(w):
        return ""
    keys = np.pad(slope.keys, (0, longer.nk - call.nk), mode="edge")
    (jump,) = _jumps(w, designs.scored(longer, keys, slope.rows_for(longer)), np.arange(edge - 1, edge + 2))
    return f"{words}. On a longer row that edge moves." if jump < _JUMP / 2 else ""


@observation
def only_when_split(w: Witness) -> str:
    """Kernels split the keys when rows are long or queries are few."""
    slope, call = bad_slope(w), w.call
    if slope is None or _needs_its_lengths(w) or (call.nk <= 512 and call.nq >= 16) or not _fails_both_ways(w):
        return ""
    unsplit = designs.resized(call, w.lab.declared, 200, 500)
    keys = np.interp(np.linspace(0, 1, unsplit.nk), np.linspace(0, 1, call.nk), slope.keys)
    probe = designs.scored(unsplit, keys, slope.rows_for(unsplit))
    return f"With {unsplit.nq} queries and {unsplit.nk} keys they pass." if w.lab.copes(probe, NOTICEABLE) else ""


def rows_are_split(w: Witness) -> str:
    return parts_grow(w) or only_when_split(w)


def steep_slope_overflows(rise: float) -> Callable[[Witness], str]:
    @observation
    def evidence(w: Witness) -> str:
        call = w.call
        jump = designs.scored(call, rise * (np.arange(call.nk) >= call.nk * 3 // 4))
        broken = w.lab.breaks(designs.ramp(call, rise), 0.3) or w.lab.breaks(jump, 0.3)
        if not broken or broken.symptom == "wrong values" or not w.lab.copes(designs.ramp(call, -rise), 0.3):
            return ""
        ways = ("rise", "fall") if rise > 0 else ("fall", "rise")
        return f"Scores that {ways[0]} by {abs(rise):g} give {broken.symptom}, while those that {ways[1]} pass."

    return evidence


@observation
def early_keys_stay_too_heavy(w: Witness) -> str:
    """A late peak towers over the other keys, but only those have values."""
    late = np.arange(w.call.nk) >= w.call.nk * 7 // 8
    answer = w.lab.answer(designs.with_values(designs.scored(w.call, 14.0 * late), 1024.0 * ~late[:, None]))
    if answer is None or not (answer.got() > 1.5 * answer.want()).any():
        return ""
    return "The keys before a peak of 14 keep too much of the weight."


@observation
def equal_queries_differ(w: Witness) -> str:
    """Equal queries must give equal rows, whichever tile they are in."""
    call = w.call
    answer = None if w.needed else w.lab.breaks(replace(call, q=call.q[:, :, [0] * call.nq].copy()))
    if answer is None:
        return ""
    wrong = np.flatnonzero((np.abs(answer.got() - answer.want()) > 0.05 * np.abs(answer.want()).max()).any((0, 1, 3)))
    if not len(wrong) or wrong[0] == 0 or wrong[0] % 8 or wrong[0] + len(wrong) < call.nq:
        return ""
    return f"With equal queries, the first {wrong[0]} rows are right, and the others are not."
