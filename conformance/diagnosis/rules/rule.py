"""What a rule is, and how the table of them is ranked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from tilewise.conformance.diagnosis.models import CLEARLY, LEFT_OVER, Advice, Model, misfit
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.reference.contract.options import OPTIONS

Evidence: TypeAlias = Callable[[Witness], str | bool]
"""Whether something holds. If it is a sentence, the finding shows it."""

Models: TypeAlias = Callable[[Witness], Iterator[Model]]

FORWARD = ("out", "lse")
_FEWEST_NUMBERS = 3
_DESPITE_DROPOUT = ("dropout", "nondeterministic")  # the probes of the others would take dropped weights for a fault


class Basis(IntEnum):
    """How much a model takes from the kernel's own answers. The less it takes, the more a match proves."""

    STATED = 0  # nothing: it is the reference with one change
    FITTED = 1  # a few numbers
    PLACES = 2  # which elements are lost or never computed
    PROBED = 3  # one step of the computation, observed with other Q, K and V
    MEASURED = 4  # some of the weights, observed with the same Q and K
    WEIGHTS = 5  # all of the weights, or all of the values; the evidence must tell the cause
    NOISE = 6  # only the size of the errors


@dataclass(frozen=True)
class Rule:
    """One cause. It is named if a model reproduces the wrong answer, all it needs holds, and nothing refutes it."""

    kind: str
    basis: Basis
    models: Models
    needs: Sequence[Evidence] = ()
    refuted_by: Sequence[Evidence] = ()
    hint: str = ""
    advice: Advice | None = None
    reach: Sequence[str] = ()  # the traits of the failures that it can explain; by default, what shrinking left
    results: Sequence[str] = FORWARD  # those whose failure it can explain


RULES: list[Rule] = []


def rule(
    kind: str,
    basis: Basis,
    *,
    needs: Sequence[Evidence] = (),
    refuted_by: Sequence[Evidence] = (),
    hint: str = "",
    advice: Advice | None = None,
    reach: Sequence[str] = (),
    results: Sequence[str] = FORWARD,
) -> Callable[[Models], Models]:
    """Add a row to the table. It decorates the function that yields the rule's models."""

    def add(models: Models) -> Models:
        RULES.append(Rule(kind, basis, models, needs, refuted_by, hint, advice, reach, results))
        return models

    return add


def meaning(option: str) -> str:
    """The hint for a fault in an option."""
    return f"{option}: {OPTIONS[option].meaning}.".replace("`", "")


class Match(NamedTuple):
    rule: Rule
    model: Model
    misfit: float
    evidence: list[str]


def _has_another_suspect(rule: Rule, witness: Witness) -> bool:
    """The failure needs an option of which the rule says nothing."""
    needed = {OPTIONS[name].finding for name in witness.needed if witness.conditions.get(name)} - {None}
    return bool(needed) and rule.kind not in needed


def _match(rule: Rule, witness: Witness) -> Match | None:
    if witness.trial.result not in rule.results or not all(holds(witness) for holds in rule.needs):
        return None
    if witness.call.options.get("dropout") and rule.basis >= Basis.PROBED and rule.kind not in _DESPITE_DROPOUT:
        return None
    # That NaN or 0 lies where a fault could put it shows too little if no experiment can tell what it takes.
    models = (model for model in rule.models(witness) if model.lost is None or witness.lab.target)
    if rule.basis == Basis.FITTED and witness.trial.result == "lse" and witness.trial.wrong_rows.size < _FEWEST_NUMBERS:
        models = (model for model in models if model.free is not None)  # one fitted number can give any single lse
    fits = [(left, model) for model in models if (left := misfit(witness.trial, model)) is not None]
    if not fits or any(holds(witness) for holds in rule.refuted_by):
        return None
    left, model = min(fits, key=lambda pair: round(pair[0], 3))
    if rule.basis == Basis.FITTED and left > CLEARLY and _has_another_suspect(rule, witness):
        return None  # a fitted number can take up a part of any error
    return Match(rule, model, left, [words for holds in rule.needs if isinstance(words := holds(witness), str)])


def _best_of(rules: Iterable[Rule], basis: Basis, witness: Witness) -> Match | None:
    matches = [match for each in rules if each.basis == basis and (match := _match(each, witness))]
    return min(
        matches, key=lambda m: (round(m.misfit, 2), -len(m.rule.needs), m.rule.kind, m.model.message), default=None
    )


def best_match(rules: Iterable[Rule], witness: Witness) -> Match | None:
    """The lowest basis wins, then the closest model, then the most evidence. The table's order does not matter.

    A stated model that is only near gives way to a fitted one that is clearly nearer.
    """
    rules = list(rules)
    best = next(filter(None, (_best_of(rules, basis, witness) for basis in Basis)), None)
    if best and best.rule.basis == Basis.STATED and best.misfit > LEFT_OVER:
        fitted = _best_of(rules, Basis.FITTED, witness)
        if fitted and fitted.model.free is None and fitted.misfit < CLEARLY * best.misfit:
            return fitted
    return best
