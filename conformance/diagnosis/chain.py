"""The order of the questions: from how the inputs are stored, through what a row sees, down to rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from tilewise.conformance.diagnosis import (
    gradients,
    hypotheses,
    lse,
    modifiers,
    rounding,
    rows,
    shapes,
    sight,
    slopes,
    softmax,
    storage,
    tiles,
    totals,
    variations,
)
from tilewise.conformance.diagnosis.inquiry import KIND_OF_OPTION, Cause, Inquiry, listing, span


def simplify(inquiry: Inquiry) -> None:
    """Drop every option, and every other head, that the failure does not need."""
    for name in KIND_OF_OPTION:
        if name in inquiry.call.options and inquiry.cured_by(variations.without(inquiry.call, name)):
            inquiry.needs.append(name)
    inquiry.needs = [name for name in inquiry.needs if name in inquiry.call.options]
    call = inquiry.call
    if call.q.shape[:2] != (1, 1) and inquiry.trial.wrong_rows.any():
        inquiry.needs_other_heads = inquiry.cured_by(variations.one_head(call, inquiry.trial.worst_head))


# Each step confirms a cause, or hands on a failing call that may be simpler than the one that it was given.
Step: TypeAlias = Callable[[Inquiry], Cause | None]
_STORAGE_STEPS: tuple[Step, ...] = (storage.strides, storage.garbage, storage.packing, storage.pages)
_PLAIN_STEPS: tuple[Step, ...] = (  # these take no packed or paged call
    rows.flaky,
    hypotheses.other_layout,
    rows.nan_input,
    simplify,
    rows.empty_row,
    lse.known_lse,
    shapes.index_overflow,
    hypotheses.known_mistake,
    shapes.grouping,
    softmax.zero_scores,
    totals.not_normalised,
    totals.forgotten_tiles,
    rows.unwritten,
    shapes.head_size,
    modifiers.changed_scores,
    softmax.hidden_stretch,
    tiles.misplaced_keys,
    tiles.misplaced_rows,
    sight.visible_keys,
    totals.hidden_in_total,
    softmax.hidden_scores,
    rounding.narrow_range,
    softmax.levels,
    softmax.clamped,
    slopes.moving_maximum,
    totals.merged_by_maxima,
    modifiers.extreme_modifier,
    softmax.huge_ties,
    lse.wrong_lse,
    hypotheses.slight_scale,
    rounding.lost_precision,
    shapes.ragged_length,
    tiles.carried_state,
    shapes.other_heads,
    modifiers.only_with_option,
    rows.constant_output,
)


def find_cause(inquiry: Inquiry) -> Cause:
    with np.errstate(all="ignore"):
        if not {"out", "lse"} & set(inquiry.trial.outcome.failed):
            return gradients.wrong_gradient(inquiry)
        cause = _first_cause(_STORAGE_STEPS, inquiry) if inquiry.lab.target else None
        if cause is None and is_plainly_stored(inquiry):
            cause = _first_cause(_PLAIN_STEPS, inquiry)
        return cause or _unexplained(inquiry)


def _first_cause(steps: Iterable[Step], inquiry: Inquiry) -> Cause | None:
    return next(filter(None, (step(inquiry) for step in steps)), None)


def find_hiding_cause(inquiry: Inquiry) -> Cause | None:
    """For a call with equal scores, on which faults of the softmax have no effect: is the wrong set of keys seen?"""
    inquiry.tame = inquiry.trial
    with np.errstate(all="ignore"):
        return _first_cause((simplify, rows.empty_row, hypotheses.known_mistake, sight.visible_keys), inquiry)


def is_plainly_stored(inquiry: Inquiry) -> bool:
    return not inquiry.call.packed and "page_table" not in inquiry.call.options


def _unexplained(inquiry: Inquiry) -> Cause:
    trial = inquiry.trial
    name = trial.outcome.failed[0]
    wrong = trial.used(name) > 1
    evidence = f"{trial.outcome}."
    if wrong.any() and not trial.call.packed:
        axes = (("sequence", "sequences"), ("head", "heads"), ("row", "rows"), ("column", "columns"))
        hit = (np.unique(index) for index in np.nonzero(wrong))
        places = [span(*axes[axis], found) for axis, found in enumerate(hit) if len(found) < wrong.shape[axis]]
        evidence += f" {np.count_nonzero(wrong)} of {wrong.size} elements fail"
        evidence += f", all in {listing(places)}." if places else ", in every row and column."
    if inquiry.needs:
        evidence += f" The call passes without {listing(inquiry.needs, 'or without')}."
    return Cause("unexplained", "No experiment confirmed a cause.", evidence, reach=inquiry.needs)
