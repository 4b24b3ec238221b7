"""Which keys does each row really see? With equal scores, the recovered weights count them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.designs import LARGEST_TILE
from tilewise.conformance.diagnosis.lab import NOTICEABLE, Lab
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes.weights import affordable_edges, per_key
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.conformance.diagnosis.words import span
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.options import DEFAULT_BLOCK_SIZE, POSITIONAL
from tilewise.reference.contract.slicing import key_counts, offsets, part, with_options, without
from tilewise.reference.plain import score_matrix

_LOW = -7.0  # a score at which one padded key, which scores 0, outweighs a thousand real ones


@dataclass(frozen=True)
class Sight:
    """`[B, H, Nq, Nk]`: how many times each row counts each key, and whether it should."""

    counts: Array
    visible: Array

    @classmethod
    def of(cls, lab: Lab, call: Neutral, visible: Array) -> Sight | None:
        """None unless the weights are whole multiples of one weight."""
        used = per_key(lab, designs.flat(call), visible.astype(np.float64))
        if used is None:
            return None
        used = np.where(visible.any(-1, keepdims=True), used, np.nan_to_num(used))  # an empty row may give NaN too
        if not np.isfinite(used).all():
            return None
        exact, weighed = len(affordable_edges(call)) > call.nk, used > 1e-3 * used.max(-1, keepdims=True)
        ranked = np.sort(np.where(weighed, used, np.inf))
        counts = used / np.take_along_axis(ranked, weighed.sum(-1, keepdims=True) // 2 * (not exact), -1)
        whole = np.abs(counts - np.round(counts)) < 0.01 + 0.02 * counts
        return cls(np.where(whole, np.round(counts), counts), visible) if whole.all() or not exact else None

    @property
    def extra(self) -> Array:
        return ~self.visible & (self.counts > 0) & self.visible.any(-1, keepdims=True)

    @property
    def missing(self) -> Array:
        return self.visible & (self.counts < 1)

    @property
    def twice(self) -> Array:
        return self.visible & (self.counts > 1)

    @property
    def missing_keys(self) -> Array:
        return np.flatnonzero(self.missing.any((0, 1, 2)))


@observation
def values_counted(w: Witness) -> Sight | None:
    """How often the value of each key enters acc, whether or not the key counts so in total."""
    return Sight.of(w.lab, w.call, w.visible)


@observation
def total_disagrees(w: Witness) -> bool:
    """The miscounted keys do not count in total as they do in acc: when they dominate, V = 1 does not give 1."""
    seen = values_counted(w)
    if seen is None or not (odd := (seen.missing | seen.twice).any((0, 1, 2))).any():
        return False
    answer = w.lab.answer(designs.with_values(designs.scored(w.call, 10 + 10.0 * odd), 1.0))
    return answer is not None and bool((np.abs(answer.got() - 1)[seen.counts.any(-1)] > 0.2).any())


def sight(w: Witness) -> Sight | None:
    """None too if the fault lies in the values alone."""
    return None if total_disagrees(w) else values_counted(w)


def _missing_keys(w: Witness) -> list[int]:
    return seen.missing_keys.tolist() if (seen := sight(w)) else []


def _sight_at(w: Witness, nk: int) -> Sight | None:
    call = designs.resized(w.call, w.lab.declared, min(w.call.nq, 16), nk)
    return Sight.of(w.lab, call, score_matrix(call) > -np.inf)


def _example(where: Array, verb: str) -> str:
    if not where.any():
        return ""
    b, h, row = np.unravel_index(where.sum(-1).argmax(), where.shape[:3])
    rows, keys = np.count_nonzero(where[b, h].any(-1)), span("key", np.flatnonzero(where[b, h, row]))
    return f"With equal scores and one-hot values, {rows} of {where.shape[2]} rows go wrong: row {row} {verb} {keys}."


def sees_hidden_keys(w: Witness) -> str:
    return _example(seen.extra, "also sees") if (seen := sight(w)) else ""


def misses_keys(w: Witness) -> str:
    return _example(seen.missing, "misses") if (seen := sight(w)) and seen.counts.any() else ""


def differs_by_head(w: Witness) -> bool:
    """Some query sees other keys in one head than in another."""
    return (seen := sight(w)) is not None and bool(np.diff(seen.counts > 0, axis=1).any())


def only_some_rows_leak(w: Witness) -> bool:
    """No key is lost, and other rows of the same head have their edge in the right place, so nothing is shifted."""
    if (seen := sight(w)) is None or seen.missing.any():
        return False
    leaks, has_an_edge = (
        seen.extra.any(-1),
        seen.visible.any(-1) & (~seen.visible & w.call.real_keys[..., 0][:, :, None]).any(-1),
    )
    return bool((leaks.any(-1) & (has_an_edge & ~leaks).any(-1)).any())


def loses_values(w: Witness) -> str:
    seen = values_counted(w)
    return _example(seen.missing, "lacks the values of") if seen and total_disagrees(w) else ""


def counts_keys_twice(w: Witness) -> str:
    return _example(seen.twice, "counts more than once") if (seen := sight(w)) else ""


def sees_wrong_keys(w: Witness) -> str:
    return sees_hidden_keys(w) or misses_keys(w) or counts_keys_twice(w)


def all_rows_agree(w: Witness) -> bool:
    """A key that one row miscounts is miscounted by every row that should see it, and no hidden key is seen."""
    if (seen := sight(w)) is None:
        return False
    wrong = seen.missing | seen.twice
    return not seen.extra.any() and bool((wrong == (wrong.any(2, keepdims=True) & seen.visible)).all())


def another_option_leaks(w: Witness) -> bool:
    """It sees hidden keys, but none that only this option hides."""
    if (seen := sight(w)) is None or w.hider is None or not seen.extra.any():
        return False
    return not (seen.extra & (score_matrix(without(w.call, w.hider)) > -np.inf)).any() and w.hider != "key_indices"


@observation
def errs_with_nothing_hidden(w: Witness) -> bool:
    """Whether the option only chooses the path: when it hides no key, all rows miscount the same few runs of keys."""
    if w.hider not in ("window", "mask", "bias", "block_mask", "key_ranges"):
        return False
    call = designs.hiding_nothing(w.call, w.hider)
    if (seen := Sight.of(w.lab, call, score_matrix(call) > -np.inf)) is None or seen.extra.any():
        return False
    wrong = seen.missing | seen.twice
    keys = np.asarray(wrong.any((1, 2), keepdims=True))
    runs = np.count_nonzero(np.diff(keys.astype(int), prepend=0) > 0, -1).max()
    some = np.asarray(seen.counts.any(-1))[seen.visible.any(-1)].all() and 0 < runs <= 1 + call.nk // 64
    return bool(some and (wrong == (keys & seen.visible)).all() and not _ends_with_a_block(w, keys))


def _ends_with_a_block(w: Witness, keys: Array) -> bool:
    """A block mask that is read at the wrong place loses whole blocks, whatever it holds."""
    edges = np.flatnonzero(np.diff(keys.any((0, 1, 2)))) + 1
    return w.hider == "block_mask" and not (edges % w.call.options.get("block_size", DEFAULT_BLOCK_SIZE)[1]).any()


@observation
def misses_an_end(w: Witness) -> bool:
    """What is missing is no more than the first or the last tile."""
    if not (seen := sight(w)) or not seen.missing.any():
        return False
    b, _, _, keys = np.nonzero(seen.missing)
    from_the_end = key_counts(w.call)[b] - 1 - keys
    return any(distance.min() == 0 and distance.max() < LARGEST_TILE for distance in (keys, from_the_end))


def misses_from_a_power_of_two(w: Witness) -> bool:
    keys = _missing_keys(w)
    return len(keys) > LARGEST_TILE and keys[0] >= 2048 and keys[0] & (keys[0] - 1) == 0 and keys[-1] == w.call.nk - 1


@observation
def loses_a_remainder(w: Witness) -> str:
    """A division into splits loses a few keys at every length, where a tile would lose many at some."""
    keys = _missing_keys(w)
    if not 0 < len(keys) < 15 or keys[0] == 0:
        return ""
    base = w.call.nk // LARGEST_TILE * LARGEST_TILE + LARGEST_TILE
    lost = [len(each.missing_keys) for extra in (-1, 60, 61) if (each := _sight_at(w, base + extra))]
    few = max(lost, default=15) < 15 and len({*lost, len(keys)} - {0}) > 1
    return f"At other lengths it loses at most {max(lost)} keys." if few else ""


@observation
def gaps_stay(w: Witness) -> str:
    """The edges of tiles stay where they are when the row grows, and those of splits move."""
    keys = _missing_keys(w)
    if not 0 < len(keys) < w.call.nk / 2 or keys[0] >= LARGEST_TILE:
        return ""
    longer = _sight_at(w, 2 * w.call.nk + LARGEST_TILE)
    return "A longer row loses the same keys." if longer and list(longer.missing_keys[:1]) == [keys[0]] else ""


def _first_miscounted(seen: Sight | None) -> range:
    """The first run of keys that are lost or counted twice."""
    keys = np.flatnonzero((seen.missing | seen.twice).any((0, 1, 2))) if seen else np.zeros(0, int)
    return range(keys[0], keys[0] + np.count_nonzero(keys - keys[0] == np.arange(len(keys)))) if len(keys) else range(0)


@observation
def _on_a_longer_row(w: Witness) -> Sight | None:
    """Its last tile is as full as the witness's."""
    return _sight_at(w, w.call.nk + (w.call.nk // LARGEST_TILE + 2) * LARGEST_TILE)


def the_end_is_chance(w: Witness) -> bool:
    """A longer row loses the same keys and keeps its end. Shrinking may have cut the row just behind them."""
    if not (keys := _first_miscounted(sight(w))) or keys.start == 0 or (longer := _on_a_longer_row(w)) is None:
        return False
    others = _first_miscounted(longer)
    return others.start == keys.start and longer.missing_keys.max(initial=0) < longer.counts.shape[3] - LARGEST_TILE


def lies_at_a_split(w: Witness) -> str:
    """Splits have a fixed size of whole large tiles, or grow with the row. Tiles keep their distance from one end."""
    keys, nk = _first_miscounted(sight(w)), w.call.nk
    if not keys:
        return ""
    if edges := [edge for edge in (keys.start, keys.stop) if 0 < edge < nk and edge % LARGEST_TILE == 0]:
        return f"They lie at key {edges[0]}, a multiple of {LARGEST_TILE}."
    if (longer := _on_a_longer_row(w)) is None or not (others := _first_miscounted(longer)):
        return ""
    growth = longer.counts.shape[3] - nk
    moves = {others.start - keys.start, others.stop - keys.stop} - {0, growth}
    return "On a longer row they lie elsewhere." if moves else ""


@observation
def only_the_tail_repeats(w: Witness) -> str:
    if (seen := sight(w)) and not seen.twice[..., :-1].any():
        return "No key but the last is repeated."
    whole = _sight_at(w, nk := -(-w.call.nk // 768) * 768)
    return f"With {nk} keys, each counts once." if whole and (whole.counts == whole.visible).all() else ""


@observation
def padding(w: Witness) -> Array | None:
    """`[B, H, Nq]`: how many keys that do not exist get weight in each row. They score 0 and have no value."""
    answer = w.lab.answer(designs.with_values(designs.scored(w.call, _LOW), 1.0))
    if answer is None or (seen := sight(w)) is None:
        return None
    count = np.nan_to_num(seen.counts.sum(-1) * np.exp(_LOW) * (1 / answer.got()[..., 0] - 1), posinf=0)
    return np.round(count.clip(0))


def weighs_padding(w: Witness) -> str:
    count = padding(w)
    if count is None or not count.any():
        return ""
    return f"With scores of {_LOW:g} and V = 1, a row comes out as if {count.max():.0f} more keys scored 0."


def padding_fills_a_tile(w: Witness) -> bool:
    """Every row has as many keys too many as its last tile lacks."""
    count, lengths = padding(w), key_counts(w.call).reshape(-1, 1, 1)
    return count is not None and any((count == -lengths % tile)[w.visible.any(-1)].all() for tile in designs.TILES)


def only_some_rows_are_padded(w: Witness) -> bool:
    count = padding(w)
    if (
        count is None
        or count.max() >= 16
        or w.suspect in (None, "kv_lens")
        or w.visible.all()
        or padding_fills_a_tile(w)
    ):
        return False
    return w.suspect in w.conditions or bool(np.ptp(count[w.visible.any(-1)]))


@observation
def total_is_too_large(w: Witness) -> str:
    """Hidden keys that count in the total do so at any level of the scores. Padding would at one only."""
    answer = w.lab.answer(designs.with_values(designs.scored(w.call, 12.0), 1.0))
    sums = np.zeros(0) if answer is None else answer.got()[w.visible.any(-1)][:, 0]
    if not (len(sums) and 0 < min(sums) < 0.8 and max(sums) < 1.02):
        return ""
    return f"With equal scores and V = 1, a row gives as little as {min(sums):.3g}."


@observation
def square_passes(w: Witness) -> str:
    """Whether plain causal attention is right while this call, whose diagonal is shifted, is not."""
    call, lab = w.call, w.lab
    sizes = sorted({call.nq, max(call.nq, min(call.nk, 600))})  # few queries may have a path of their own
    squares = (with_options(designs.resized(call, lab.declared, n, n), causal=True) for n in sizes)
    shifted = offsets(call).any() or "q_offset" in w.conditions or bool(call.implied)
    return "With Nq = Nk it is right." if shifted and all(map(lab.passes, squares)) else ""


@observation
def short_of_16_bits_passes(w: Witness) -> str:
    """Whether the mask is right for the same last keys once they stand further left."""
    kept = 2**15 - LARGEST_TILE + w.call.nk % LARGEST_TILE
    if w.call.nk <= 2**15 or not POSITIONAL & w.call.given.keys() or w.call.implied:
        return ""
    shorter = designs.flat(part(w.call, keys=slice(w.call.nk - kept, None)))
    seen = Sight.of(w.lab, shorter, score_matrix(shorter) > -np.inf)
    return f"The last {kept} keys alone are seen rightly." if seen and (seen.counts == seen.visible).all() else ""


@observation
def equal_scores_pass(w: Witness) -> bool:
    return w.lab.copes(designs.flat(w.call), NOTICEABLE)


@observation
def high_equal_scores_fail(w: Witness) -> bool:
    """At 30, the visible keys outweigh anything that stands in for -inf."""
    return bool(w.lab.breaks(designs.scored(w.call, 30.0)))
