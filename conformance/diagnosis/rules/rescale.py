"""Joining the tiles of a row, and merging its splits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewise.conformance.diagnosis.designs import TILES
from tilewise.conformance.diagnosis.models import Model
from tilewise.conformance.diagnosis.probes import cures, memory, noise, sight, slopes, weights
from tilewise.conformance.diagnosis.probes.call import gives_zeros, ordinary_values_pass, takes
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, rule

_UPDATE = "For each tile, acc = acc * exp(m_old - m_new) + p @ v. Divide by total once, after the last."
_RESCALE = "Multiply both total and acc by exp(m_old - m_new) before adding the tile."
_OUT = ["out"]


@rule("rescale", Basis.STATED, refuted_by=[ordinary_values_pass, gives_zeros], hint=_UPDATE, results=_OUT)
def acc_and_total_disagree(w: Witness) -> Iterator[Model]:
    total = np.exp(w.trial.want("lse") - w.maxima)[..., None]
    yield Model("acc is never divided by total.", results={"out": w.trial.want() * np.nan_to_num(total)})
    for tile in (tile for tile in TILES if tile < w.call.nk):
        last = np.arange(w.call.nk) >= (w.call.nk - 1) // tile * tile
        message = f"Every tile of {tile} keys counts in total, but acc keeps only the last."
        yield Model(message, results={"out": w.weights * last @ w.values})


@rule(
    "rescale",
    Basis.MEASURED,
    needs=[sight.equal_scores_pass, slopes.slopes_fail],
    refuted_by=[slopes.rows_are_split, slopes.may_be_split],
    hint=_RESCALE,
    results=_OUT,
)
def wrongly_rescaled(w: Witness) -> Iterator[Model]:
    factors = weights.row_factors(w)
    lost = "the earlier tiles are not rescaled by the right factor"
    if factors is not None and (factors.max() > 1.03) != (factors[w.visible.any(-1)].min() < 0.97):
        lost = f"{'acc' if factors.max() > 1.03 else 'total'} is not rescaled"
    return shared.weighed_in_blocks(w, f"When the running maximum rises, {lost}.")


@rule(
    "rescale",
    Basis.MEASURED,
    needs=[sight.equal_scores_pass, slopes.early_keys_stay_too_heavy],
    refuted_by=[slopes.slopes_fail],
    hint=_RESCALE,
    results=_OUT,
)
def large_rise_wrongly_rescaled(w: Witness) -> Iterator[Model]:
    return shared.weighed_in_blocks(w, "After a large rise of the maximum, the factor of the rescale is wrong.")


@rule(
    "rescale",
    Basis.WEIGHTS,
    needs=[slopes.equal_queries_differ, lambda w: not sight.equal_scores_pass(w), cures.later_rows_follow_the_first],
    hint="Start each tile of queries from m = -inf, total = 0 and acc = 0.",
    results=_OUT,
)
def state_carried_over(w: Witness) -> Iterator[Model]:
    if (factors := weights.row_factors(w)) is not None and factors.max() > 1.1:
        yield from shared.any_weights(w, "Only the first tile of queries starts from a fresh state.")


def _takes_unequal_widths(w: Witness) -> bool:
    return w.call.q.shape[3] != w.call.v.shape[3] and bool(memory.other_head_size_passes(w))


@rule(
    "rescale",
    Basis.MEASURED,
    needs=[sight.loses_values],
    refuted_by=[ordinary_values_pass, takes("strided"), memory.wrong_pages, _takes_unequal_widths],
    hint=_UPDATE,
    results=_OUT,
)
def values_never_added(w: Witness) -> Iterator[Model]:
    if seen := sight.values_counted(w):
        message = "Some keys count in total, but their values never reach acc."
        yield Model(message, results={"out": w.weights * ~seen.missing @ w.values})


def _some_keys_get_no_weight(w: Witness) -> bool:
    used = weights.weights_used(w)
    return not sight.equal_scores_pass(w) and used is not None and bool(((used == 0) & (w.weights > 1e-4)).any())


def _is_a_slight_factor(w: Witness) -> bool:
    """Parts that are added up without their weights give a multiple of the answer, not a few percent more."""
    return noise.is_only_a_factor(w) and noise.common_factor(w.trial.got(), w.trial.want()) < 1.4


@rule(
    "split-merge",
    Basis.MEASURED,
    needs=[slopes.slopes_fail, slopes.rows_are_split],
    refuted_by=[_some_keys_get_no_weight, _is_a_slight_factor, noise.long_sums_stall],
    hint=shared.MERGE,
    results=_OUT,
)
def wrongly_merged(w: Witness) -> Iterator[Model]:
    return shared.weighed_in_blocks(w, "The splits of a row are merged with wrong weights.")
