"""From one wrong answer to its cause: shrink the call, and rank the rules on what is left."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.excerpts import excerpts
from tilewise.conformance.diagnosis.lab import Lab, Trial, well_shaped
from tilewise.conformance.diagnosis.models import Advice
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.room import with_room
from tilewise.conformance.diagnosis.rules import RULES, Basis, Match, best_match, gradients
from tilewise.conformance.diagnosis.shrinking import Shrinker, dropped, shrink
from tilewise.conformance.diagnosis.words import listing, span
from tilewise.conformance.targets import Declaration, Results, Target
from tilewise.conformance.targets.base import GRADIENTS
from tilewise.reference.contract.call import Call

_PROOFS = {
    Basis.PLACES: "The answer is wrong only where that fault would make it so.",
    Basis.NOISE: "Rounding of that size accounts for every error.",
}
# For a second witness. With enough of them, a model that takes its weights or its noise from the kernel fits by chance.
_FIRM = [each for each in RULES if each.basis <= Basis.PROBED]
_ACROSS_HEADS = {"gqa-mapping", "quant-scale", "alibi", "sinks"}  # what one row of every head can show
_MAY_LOSE_KEYS = ("split-merge", "rescale")  # where a tile or a split has no visible key
_TRAITS = {"strided": "strided", "NaN": "NaN", "garbage": "kv_lens", "page_table": "page_table", "packed": "packed"}


@dataclass(frozen=True)
class Cause:
    """`reach` holds the traits of the failures that it can explain, any one sufficing. With none it explains all."""

    kind: str
    message: str
    evidence: tuple[str, ...] = ()
    hint: str = ""
    advice: Advice | None = None
    reach: frozenset[str] = frozenset()
    wider: str = ""  # a precision profile under which the call passes
    stated: bool = False  # whether its model took nothing from the kernel's answers


def explain(source: Target | Declaration, call: Call, results: Results, precision: str = "fused") -> Cause | None:
    """The cause of one wrong answer, or None if it is right. With only a declaration, no experiment can be made."""
    lab, neutral, results = Lab(source, precision, "strict"), Neutral.of(call), well_shaped(call, results)
    trial = replace(lab.judge(neutral, neutral.dense(call, results)), original=call)
    if trial.outcome.malformed:
        return Cause("shape", f"{trial.outcome.malformed[0]}.")
    return None if trial.passed else find_cause(lab, trial)[0]


def explain_excerpts(
    declared: Declaration, call: Call, results: Results, precision: str, place: tuple[int, ...]
) -> Cause | None:
    """The cause of a wrong answer that is too large to examine whole, from the rows around `place` in `out`."""
    lab = Lab(declared, precision, "strict")
    has_many = call.q.shape[1] > 1 and any(np.ndim(call.options.get(name, 0)) for name in ("q_scale", "k_scale"))
    unclear = {"scale"} if has_many else set()  # in one head, the scale of another looks the same
    with np.errstate(all="ignore"):
        for excerpt, its_results in excerpts(call, well_shaped(call, results), place):
            kinds = _ACROSS_HEADS | unclear if excerpt.q.shape[1] > 1 else {each.kind for each in RULES} - unclear
            rules = [each for each in RULES if each.kind in kinds]
            witness = Witness(lab, lab.judge(excerpt, its_results))
            if not witness.trial.passed and (match := best_match(rules, witness)):
                return _named(match, witness)
    return None


def find_cause(lab: Lab, trial: Trial) -> tuple[Cause, Witness]:
    """With the call on which it was found. It depends only on the target and this call, so a rerun finds the same."""
    with np.errstate(all="ignore"):
        tried: list[Witness] = []
        for witness in _witnesses(lab, trial):
            match = best_match(_FIRM if tried else RULES, witness)
            if match and not (tried and _fits_by_chance(match, witness)):
                return _named(match, witness), witness
            tried.append(witness)
        return _unexplained(tried[0]), tried[0]


def _fits_by_chance(match: Match, witness: Witness) -> bool:
    """A case's own V may be so regular that many faults give one answer. A true cause fits with any other V too."""
    if witness.trial.result != "out":
        return False
    other = witness.lab.trial(replace(witness.call, v=designs.normal("other v", witness.call.v)))
    if other is None or other.passed or other.result != "out":
        return False
    return best_match([match.rule], Witness(witness.lab, other, witness.conditions)) is None


def _witnesses(lab: Lab, trial: Trial) -> Iterator[Witness]:
    """The shrunk call with ordinary values, with its own, and with equal scores, wherever those fail."""
    shrunk = shrink(lab, trial, tame=True)
    if roomier := with_room(shrunk):
        trial, shrunk = roomier, shrink(lab, roomier, tame=True)
    if bare := _without_needless_options(shrunk):
        match = best_match(RULES, bare)
        if match is None or match.rule.kind in _MAY_LOSE_KEYS:  # it may be all that is wrong with those options too
            yield bare
            return
    yield Witness(lab, shrunk.trial, shrunk.conditions, shrunk.tamed)
    if trial.result not in ("out", "lse") or lab.target is None:
        return
    if shrunk.tamed:
        own = shrink(lab, trial, tame=False)
        yield Witness(lab, own.trial, own.conditions)
    if shrunk.call.given and (flat := lab.trial(designs.flat(shrunk.call))) and flat.gross and not flat.passed:
        yield Witness(lab, flat, shrunk.conditions)


def _without_needless_options(shrunk: Shrinker) -> Witness | None:
    """The call without the options that only equal scores need to fail, if it has any."""
    trial = shrunk.lab.trial(reduce(dropped, shrunk.for_flat, shrunk.call)) if shrunk.for_flat else None
    if trial is None or trial.passed:
        return None
    conditions = {name: cure for name, cure in shrunk.conditions.items() if name not in shrunk.for_flat}
    return Witness(shrunk.lab, trial, conditions, shrunk.tamed)


def _conditions(witness: Witness) -> str:
    (batch, heads, nq, _), (_, kv_heads, nk, _) = witness.call.q.shape, witness.call.k.shape
    if witness.lab.target is None:
        return ""
    shape = f"B = {batch}, Hq = {heads}, Hkv = {kv_heads}, Nq = {nq} and Nk = {nk}"
    cures = [cure for cure in witness.conditions.values() if cure]
    return f"It still fails with {shape}" + (f", and passes {listing(cures, 'or')}." if cures else ".")


def _reach(witness: Witness) -> frozenset[str]:
    result, conditions = witness.trial.result, witness.conditions
    traits = [
        *["gradients only"] * (result not in ("out", "lse")),
        *(trait for condition, trait in _TRAITS.items() if condition in conditions),
        *(name for name in witness.needed if name == witness.suspect),
        *["grouped"] * ("grouped" in conditions),
        *["lse only"] * (result == "lse"),
    ]
    return frozenset(traits[:1])


def _named(match: Match, witness: Witness) -> Cause:
    rule, model = match.rule, match.model
    proof = _PROOFS.get(rule.basis, "A model with that one fault reproduces the wrong answer.")
    evidence = tuple(filter(None, (" ".join([*match.evidence, proof]), _conditions(witness))))
    reach = frozenset(rule.reach) or _reach(witness)
    hint, advice = model.hint or rule.hint, model.advice or rule.advice
    return Cause(rule.kind, model.message, evidence, hint, advice, reach, model.wider, rule.basis == Basis.STATED)


def _unexplained(witness: Witness) -> Cause:
    """Where the errors lie. That only the backward pass is wrong is an observation, and needs no model."""
    trial = witness.trial
    wrong, where = trial.used(trial.result) > 1, f"{trial.outcome}."
    if wrong.any():
        hit = zip(("sequence", "head", "row", "column"), map(np.unique, np.nonzero(wrong)), wrong.shape, strict=False)
        places = [span(noun, found) for noun, found, size in hit if len(found) < size and wrong.ndim > 2]
        where += f" {np.count_nonzero(wrong)} of {wrong.size} elements fail"
        where += f", all in {listing(places)}." if places else "."
    evidence = tuple(filter(None, (where, _conditions(witness))))
    if trial.result in GRADIENTS:
        return Cause("gradient", f"{gradients.which(witness)}, while out is right.", evidence, reach=_reach(witness))
    return Cause(
        "unexplained", "No model of a known fault reproduces the wrong answer.", evidence, reach=_reach(witness)
    )
