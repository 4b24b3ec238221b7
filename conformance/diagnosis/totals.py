"""Faults between `acc` and `total`: the weights of a row do not sum to 1, or its parts are not weighed by theirs."""

from __future__ import annotations

import numpy as np

from tilewise.conformance.diagnosis import probes
from tilewise.conformance.diagnosis.inquiry import HIDING, MERGE_HINT, Cause, Inquiry, option_cause, span
from tilewise.conformance.diagnosis.probes import LARGEST_TILE
from tilewise.conformance.diagnosis.weights import recover

_LONG = 6 * LARGEST_TILE
_UPDATE = "For each tile, acc = acc * exp(m_old - m_new) + p @ v. Divide by total once, after the last."


def not_normalised(inquiry: Inquiry) -> Cause | None:
    """Every row gives the same multiple of its answer: the number of keys, or that of the splits."""
    call, lab = inquiry.call, inquiry.lab
    if inquiry.needs or inquiry.tame is None or not inquiry.tame.gross:
        return None
    trial = lab.trial(probes.flat(call))
    if trial is None or (factor := trial.common_factor) is None or not factor > 1.2:
        return None
    nk = call.k.shape[2]
    evidence = f"With {nk} equal scores, out is {factor:.4g} times the right answer."
    if abs(factor - nk) < 0.02 * nk:
        return Cause("rescale", "acc is never divided by total.", evidence, _UPDATE)
    if abs(factor - round(factor)) < 0.02 * factor and lab.copes(probes.resized(call, lab.declared, 16, 16)):
        message = "The parts of a row are added up, but not divided by the sum of their weights."
        return Cause("split-merge", message, f"{evidence} A short row is right.", MERGE_HINT)
    return None


def forgotten_tiles(inquiry: Inquiry) -> Cause | None:
    """Short rows are right, and however long a row is, one tile makes its answer."""
    call, lab = inquiry.call, inquiry.lab
    if inquiry.needs or inquiry.tame is None or not inquiry.tame.gross:
        return None
    weights = recover(lab, probes.flat(probes.resized(call, lab.declared, 16, _LONG)), (0, 0))
    if weights is None or weights.edges[-1] < _LONG or not np.isfinite(weights.got).all():
        return None
    per_key = weights.got[0] / np.diff(weights.edges)
    kept, total = weights.keys(per_key > 0.1 * per_key.max()), weights.got[0].sum()
    if not kept or kept[-1] - kept[0] >= LARGEST_TILE or total > 0.5:
        return None
    evidence = f"Of {weights.edges[-1]} keys with equal scores, only {span('key', 'keys', kept)} get their weight, "
    evidence += f"and the weights sum to {total:.3g}."
    return Cause("rescale", "Every tile counts in total, but acc keeps only one of them.", evidence, _UPDATE)


def hidden_in_total(inquiry: Inquiry) -> Cause | None:
    """Hidden keys get no weight, and yet take some away, at any level of the scores. Padding would at one only."""
    option = inquiry.needed(HIDING)
    if option is None or "sinks" in inquiry.call.options:
        return None
    trial = inquiry.lab.trial(probes.with_ones(probes.scored(inquiry.call, 12.0)))
    if trial is None or trial.empty_rows.all():
        return None
    sums = trial.got()[~trial.empty_rows][:, 0]
    if not (0 < sums.min() < 0.8 and sums.max() < 1.02):
        return None
    message = f"Keys that {option} hides count in total: they are hidden after exp, not before."
    evidence = f"With equal scores and V = 1, a row gives as little as {sums.min():.3g}."
    return option_cause(option, message, evidence, "causal-leak" if option == "causal" else None)


def merged_by_maxima(inquiry: Inquiry) -> Cause | None:
    """Nothing is rescaled when all tiles have one maximum, but parts must still be weighed by their totals."""
    call, lab = inquiry.call, inquiry.lab
    probe = probes.equal_maxima(call)
    if inquiry.needs or not lab.breaks(probe) or not lab.copes(probes.with_ones(probe), 0.02):
        return None
    weights = recover(lab, probe, inquiry.trial.worst_head)
    edge = None if weights is None else weights.first_step()
    if edge is None:
        return None
    evidence = "Where all tiles have the same maximum but not the same total, one-hot values show weights that are "
    evidence += f"off by one factor up to key {edge}, and by another from there."
    return Cause("split-merge", "Parts of a row are merged without their totals.", evidence, MERGE_HINT)
