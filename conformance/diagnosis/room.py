"""Giving a cramped failure room. With few rows, or wrong rows that see few keys, many faults give the same answer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.lab import Trial
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.shrinking import Shrinker, is_convention
from tilewise.conformance.diagnosis.triggers.resizing import resized, sizes_of
from tilewise.reference.cases.always import with_usual_values
from tilewise.reference.contract.options import POSITIONAL
from tilewise.reference.contract.slicing import key_counts, with_options
from tilewise.reference.plain import score_matrix

_FEW_KEYS, _MORE_KEYS, _FEW_QUERIES, _LONG = 4, (100, 12), 8, 1100
_USUAL = ("q_offset", "window", "mask", "bias", "block_mask", "key_ranges", "key_indices", "softcap")
_SPECIAL = ("garbage", "NaN", "stored anew")


def _is_cramped(trial: Trial) -> bool:
    seen = (score_matrix(trial.call) > -np.inf).sum(-1)
    return bool(trial.wrong_rows.any() and seen[trial.wrong_rows].max() < _FEW_KEYS)


def with_room(shrunk: Shrinker) -> Trial | None:
    """A call on the same path that fails too, and in which faults differ more. None if the shrunk one will do."""
    lab, trial = shrunk.lab, shrunk.trial
    if lab.target is None or trial.result not in ("out", "lse") or shrunk.conditions.keys() & _SPECIAL:
        return None
    for call in _roomier(shrunk):
        other = lab.trial(designs.tame(call))
        if other and not other.passed and other.result == trial.result and not _is_cramped(other):
            return other
    return None


def _roomier(shrunk: Shrinker) -> Iterator[Neutral]:
    """With more keys and usual values for its options, or with more queries."""
    trial, call, declared = shrunk.trial, shrunk.call, shrunk.lab.declared
    limits, sizes = declared.limits, sizes_of(call)
    free = not (limits.equal_lengths or call.implied)
    if _is_cramped(trial):
        names = [name for name in _USUAL if name in call.given and not is_convention(call, name, declared)]
        for nk in map(limits.fit_keys, _MORE_KEYS) if free and call.nk < min(_MORE_KEYS) else [call.nk]:
            longer = resized(call, sizes | {"keys": nk}, "stretch", trial.worst_row, limits)
            if free and "kv_lens" in call.given:
                longer = with_options(longer, kv_lens=np.maximum(key_counts(longer), nk - nk // 4).astype(np.int32))
            yield with_usual_values(longer, names)
    elif not shrunk.tamed and "softcap" in call.given:  # a high cap leaves ordinary scores as they are
        yield with_usual_values(call, ["softcap"])
    if free and call.nq < _FEW_QUERIES < call.nk < _LONG and POSITIONAL & call.given.keys():
        for nq in sorted({limits.fit_queries(n) for n in (_FEW_QUERIES, min(40, call.nk // 2))}, reverse=True):
            if nq > call.nq:
                yield resized(call, sizes | {"queries": nq}, "start", trial.worst_row, limits)
