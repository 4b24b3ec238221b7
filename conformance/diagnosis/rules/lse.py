"""Faults of lse alone, when out is right."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.conformance.diagnosis.models import Advice, Model
from tilewise.conformance.diagnosis.probes.call import (
    needs_special_values,
    only_empty_rows_fail,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules.rule import Basis, rule
from tilewise.reference.contract.formats import DTYPES, FORMATS, Array, round_to

_FORMULA = "lse is m + log(total), in natural units, with m the largest scaled score."
_LSE = ["lse"]


def _lse(w: Witness, message: str, lse: Array, **more: Any) -> Model:
    return Model(message, results={"lse": np.where(w.trial.empty_rows, w.trial.want("lse"), lse)}, **more)


@rule("lse-base", Basis.STATED, hint=_FORMULA, results=_LSE)
def known_formula(w: Witness) -> Iterator[Model]:
    lse, m, ln2 = w.trial.want("lse"), w.maxima, math.log(2)
    base, converted = ("e", lse * ln2) if w.lab.declared.lse_base == "2" else ("2", lse / ln2)
    advice = Advice("--lse-base", f"That is a convention, not a bug: declare --lse-base {base}.", convention=True)
    yield _lse(w, f"lse is in base {base}.", converted, advice=advice)
    for message, formula in (
        ("lse has a factor of ln 2 too many.", lse * ln2),
        ("lse is log(total): the maximum is not added back.", lse - m),
        ("lse is the maximum alone: log(total) is not added.", m),
        ("lse is m + total: the logarithm is missing.", m + np.exp(lse - m)),
        ("lse mixes bases: the maximum is in base 2, and log(total) in base e.", lse - m + m / ln2),
        ("lse mixes bases: the maximum is in base e, and log(total) in base 2.", m + (lse - m) / ln2),
        ("lse holds the maximum of the unscaled scores.", lse - m + m / (w.call.scale or 1)),
        ("lse has the wrong sign.", -lse),
    ):
        yield _lse(w, message, formula)
    by_token = lse.swapaxes(1, 2).reshape(lse.shape)
    yield _lse(w, "lse is stored token by token.", by_token, hint="It is [B, H, N] in either layout, or [H, tokens].")


@rule(
    "lse-base",
    Basis.PROBED,
    refuted_by=[takes("sinks"), only_empty_rows_fail, needs_special_values],
    hint=_FORMULA,
    results=_LSE,
)
def other_formula(w: Witness) -> Iterator[Model]:
    got, lse = w.trial.got("lse"), w.trial.want("lse")
    rows = np.isfinite(lse) & np.isfinite(got)
    terms = np.stack([w.maxima, lse - w.maxima, np.ones_like(lse)], -1)
    if np.count_nonzero(rows) >= 8 and np.abs(got - lse)[rows].max() > 0.02:
        a, b, c = factors = np.linalg.lstsq(terms[rows], got[rows])[0]
        words = f"{a:.4g} m {b:+.4g} log(total) {round(c, 3):+.4g}" if np.ptp(got[rows]) else f"{c:.4g} in every row"
        yield _lse(w, f"lse is {words}.", terms @ factors)


@rule("lse-base", Basis.FITTED, hint="It is [B, H, N] in either layout, or [H, tokens].", results=_LSE)
def in_other_places(w: Witness) -> Iterator[Model]:
    real = np.broadcast_to(w.call.real_rows, w.maxima.shape)
    got, lse = w.trial.got("lse")[real], w.trial.want("lse").copy()
    if np.nan_to_num(np.abs(got - lse[real])).max(initial=0) > 0.05:
        lse[real] = np.sort(lse[real])[got.argsort().argsort()]
        yield Model("lse has the right numbers in the wrong places.", results={"lse": lse})


@rule("precision", Basis.STATED, hint="Keep it in float32.", results=_LSE)
def rounded_lse(w: Witness) -> Iterator[Model]:
    got = w.trial.got("lse")
    for name in ("bfloat16", "float16"):
        if np.array_equal(round_to(got, DTYPES[name]).astype(np.float64), got):
            yield Model(
                f"lse is rounded to {name}.",
                noise=FORMATS[name].roundoff * np.abs(np.nan_to_num(w.trial.want("lse"), neginf=0)),
            )
