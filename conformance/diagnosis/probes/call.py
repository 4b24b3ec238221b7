"""Evidence that takes no further experiment: what is left of the call after shrinking, and how its answer looks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewise.conformance.diagnosis.codes import is_fp8
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.conformance.judging.traits import largest

Test = Callable[[Witness], bool]


def takes(*names: str) -> Test:
    """The shrunk call still has one of these options, or shrinking found one of these conditions."""
    return lambda w: any(name in w.call.given or name in w.conditions for name in names)


def blames(name: str | None) -> Test:
    """This is the most special option that is left. With None, none is left."""
    return lambda w: w.suspect == name


def hides(name: str) -> Test:
    """This is the option to blame if a row sees the wrong keys."""
    return lambda w: w.hider == name


def has_only_an_answer(w: Witness) -> bool:
    """There is no kernel to experiment on, but something to fit a model to."""
    return w.lab.target is None and w.call.nk > 1 and bool(np.isfinite(w.trial.error))


def is_flat(w: Witness) -> bool:
    """Its scores are all equal, as those of many probes are. Whatever such a probe shows then fits by itself."""
    return not w.call.k.any()


def needs_special_values(w: Witness) -> bool:
    return bool(w.conditions.get("values"))


def needs_garbage(w: Witness) -> bool:
    return bool(w.conditions.get("garbage"))


def ordinary_values_pass(w: Witness) -> bool:
    """It refutes any fault that would show whatever the values are."""
    return needs_special_values(w) or needs_garbage(w)


def hides_keys(w: Witness) -> bool:
    return bool(w.call.given) and not w.visible.all()


def is_paged(w: Witness) -> bool:
    return w.call.pages is not None


def has_fp8_arithmetic(w: Witness) -> bool:
    return is_fp8(w.call)


def odd_scale(w: Witness) -> bool:
    return w.call.scale <= 0


def is_gross(w: Witness) -> bool:
    return w.trial.gross


def gives_nan(w: Witness) -> bool:
    return not np.isfinite(w.trial.got()[w.trial.wrong_rows]).all()


def gives_zeros(w: Witness) -> bool:
    return not w.trial.got()[w.trial.wrong_rows].any()


def scores_beyond(level: float) -> Test:
    """The best score of some wrong row lies this far from 0."""
    return lambda w: largest(w.maxima[w.trial.wrong_rows]) > level


@observation
def only_empty_rows_fail(w: Witness) -> str:
    wrong, empty = w.trial.wrong_rows, w.trial.empty_rows
    if not wrong.any() or not empty[wrong].all():
        return ""
    return f"Only rows with no visible key fail: {np.count_nonzero(wrong)} of the {np.count_nonzero(empty)} here."
