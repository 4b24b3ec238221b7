"""Roundings that a correct kernel does not make."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.conformance.diagnosis.models import Model
from tilewise.conformance.diagnosis.probes import cures, memory, noise, sight, slopes, weights
from tilewise.conformance.diagnosis.probes.call import (
    gives_nan,
    has_fp8_arithmetic,
    needs_special_values,
    scores_beyond,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, rule
from tilewise.reference.budget.verdict import DRIFT_LIMIT
from tilewise.reference.contract.formats import DTYPES, FORMATS, round_to

_KEEP = "Keep scores, the maximum, total and acc in float32, and round the output once, to nearest."
_MOST_NOISE = 2.0**-4  # of a row: sixteen roundings to bfloat16, all in one direction
_NOT_ROUNDING = (
    noise.is_only_a_factor,
    noise.errors_ignore_v,
    noise.errors_follow_a_formula,
    noise.some_weights_are_far_off,
    slopes.slopes_fail,
    takes("strided", "garbage", "NaN", "grouped"),
    lambda w: w.ordinary and w.call.q.shape[3] % 32 > 0 and memory.other_head_size_passes(w),
    sight.sees_wrong_keys,
    sight.weighs_padding,
)


@rule("precision", Basis.STATED, refuted_by=[takes("bias")], hint=_KEEP)
def inputs_rounded(w: Witness) -> Iterator[Model]:
    call = w.call

    def through(dtype: np.dtype[Any], names: str) -> dict[str, Any]:
        tensors = {name: getattr(call, name) for name in names}
        return {
            name: round_to(round_to(x.astype(np.float32), dtype).astype(np.float32), x.dtype)
            for name, x in tensors.items()
        }

    for name in ("float16", "bfloat16"):
        if call.q.dtype != DTYPES[name] and (name == "float16" or call.q.dtype != np.float32):
            inputs = through(DTYPES[name], "qkv")
            overflows = any((np.isinf(x) > np.isinf(getattr(call, each))).any() for each, x in inputs.items())
            if (
                not overflows or np.isfinite(w.trial.got()).any() or cures.by_inputs_in_range(w)
            ):  # any fault may give NaN
                yield Model(f"The inputs pass through {name}.", replace(call, **inputs))
    if call.k.dtype not in (call.q.dtype, np.int8):
        yield Model(
            f"Q is rounded to {call.k.dtype.name}, as K and V are.", replace(call, **through(call.k.dtype, "q"))
        )


@rule(
    "precision",
    Basis.PLACES,
    needs=[gives_nan, needs_special_values, cures.by_smaller_values],
    refuted_by=[takes("garbage")],
    hint=_KEEP,
    reach=["extreme"],
)
def leaves_float16(w: Witness) -> Iterator[Model]:
    most = float(np.finfo(np.float16).max)
    acc = np.exp(w.scores - w.maxima[..., None]) @ np.abs(w.values)
    yield Model("The accumulator or an input overflows, as float16 would.", lost=acc.max(-1) > most)


def _rounded_scores_suffice(w: Witness) -> bool:
    """A large score that is rounded moves the faint weights of its row, and leaves the heaviest as it is."""
    return scores_beyond(10)(w) and w.lab.judge(w.call, w.trial.results, "coarse").passed


@rule(
    "precision",
    Basis.WEIGHTS,
    needs=[weights.only_faint_weights_are_wrong],
    refuted_by=[has_fp8_arithmetic, _rounded_scores_suffice, slopes.slopes_fail, weights.weights_are_tilted],
    hint=_KEEP,
)
def faint_weights(w: Witness) -> Iterator[Model]:
    return shared.any_weights(w, "Small weights are dropped, clamped or coarsely computed.")


@rule(
    "precision",
    Basis.MEASURED,
    needs=[noise.long_sums_stall],
    refuted_by=[noise.is_only_a_factor],
    hint=_KEEP,
    reach=["long"],
)
def total_stalls(w: Witness) -> Iterator[Model]:
    return shared.wrong_totals(w, "A long sum stalls, as in 16 bits.")


def _is_biased(w: Witness) -> str:
    verdict = w.trial.outcome.verdicts[w.trial.result]
    if verdict.used > 1 or abs(verdict.drift) <= DRIFT_LIMIT:
        return ""
    return f"Each error is inside its budget, but their mean is {verdict.drift:+.2f} of the rounding noise."


@rule("precision", Basis.PLACES, needs=[takes("out_dtype")], hint=_KEEP, results=["out"])
def output_rounded_first(w: Witness) -> Iterator[Model]:
    got = w.trial.got()
    for name in ("bfloat16", "float16"):
        if name != w.call.formats.out.name and np.array_equal(round_to(got, DTYPES[name]).astype(np.float64), got):
            own = FORMATS[name]
            yield Model(
                f"out passes through {name} on its way to out_dtype.", noise=own.roundoff * np.abs(got) + own.underflow
            )


@rule("precision", Basis.NOISE, needs=[_is_biased], hint=_KEEP)
def biased(w: Witness) -> Iterator[Model]:
    way = "towards zero, as from truncation" if w.trial.outcome.verdicts[w.trial.result].drift < 0 else "away from zero"
    yield Model(f"Its rounding is biased {way}.", noise=np.zeros(()))


@rule("precision", Basis.NOISE, needs=[noise.errors_are_spread], refuted_by=[_is_biased, *_NOT_ROUNDING], hint=_KEEP)
def too_few_digits(w: Witness) -> Iterator[Model]:
    trial, lab, dtype = w.trial, w.lab, w.call.q.dtype.name
    profiles = {"coarse": f"rounds Q, K or the scores to {dtype}"} if lab.precision == "fused" else {}
    profiles |= {"tf32": "multiplies in TF32 or rounds to 16 bits"} if dtype == "float32" else {}
    for profile, what in profiles.items():
        wider = lab.judge(w.call, trial.results, profile)
        if wider.passed and (lab.target or wider.outcome.verdicts["out"].power > 0.5):
            message = f"It loses as much as a kernel that {what}."
            yield Model(message, noise=wider.expected[trial.result].budget, wider=profile)
    size = np.sqrt(np.nanmean(np.square(trial.want()))) + np.abs(trial.want()) if trial.result == "out" else np.ones(())
    yield Model("Some intermediate has too few digits.", noise=_MOST_NOISE * size)
