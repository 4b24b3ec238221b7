"""The forward pass is right, and a gradient is not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewise.conformance.diagnosis.codes import exact
from tilewise.conformance.diagnosis.models import Model
from tilewise.conformance.diagnosis.probes import noise
from tilewise.conformance.diagnosis.probes.call import takes
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules.rule import Basis, rule
from tilewise.conformance.diagnosis.words import listing
from tilewise.conformance.targets.base import GRADIENTS
from tilewise.reference.contract.scales import SCALES


def which(w: Witness) -> str:
    failed = w.trial.outcome.failed
    return f"{listing(failed)} {'is' if len(failed) == 1 else 'are'} wrong"


@rule("gradient", Basis.STATED, results=("dq", "dk"))
def term_missing(w: Witness) -> Iterator[Model]:
    call = w.call
    assert call.dout is not None
    delta = (call.dout.astype(np.float64) * w.trial.want()).sum(-1) + (0 if call.dlse is None else call.dlse)
    yield Model(f"{which(w)}: dS lacks the term -rowsum(dout * out).", replace(call, dlse=delta))
    if call.dlse is not None:
        yield Model(f"{which(w)}: dlse is ignored.", replace(call, dlse=None))


@rule("gradient", Basis.FITTED, results=GRADIENTS)
def wrong_factor(w: Witness) -> Iterator[Model]:
    trial, scale = w.trial, w.call.scale
    factors = {name: noise.common_factor(trial.got(name), trial.want(name)) for name in trial.outcome.failed}
    factor = factors[trial.result]
    if not np.isfinite(list(factors.values())).all():
        return
    named = {"": factor, ", the scale once too often": scale, ": the factor scale is missing": 1 / (scale or 1)}
    why = [words for words, value in named.items() if not abs(factor - value) > 0.01 * abs(value)][-1]
    subject = "it" if len(factors) == 1 else trial.result
    how = f"{factor:.4g} times the right answer{why}" if factor else "all zeros"
    yield Model(f"{which(w)}: {subject} is {how}.", results={name: x * trial.want(name) for name, x in factors.items()})


@rule("gradient", Basis.STATED, needs=[takes(*SCALES.values())], results=GRADIENTS)
def of_the_exact_inputs(w: Witness) -> Iterator[Model]:
    ones = replace(w.call, **{name: np.ones_like(getattr(w.call, name)) for name in SCALES})
    results = {f"d{name}": w.trial.want(f"d{name}") / exact(ones, name) for name in SCALES}
    yield Model(
        f"{which(w)}: a gradient must be that of the stored code, which has a factor of its scale.", results=results
    )
