"""From many failed cases to a few findings: the simplest is examined, and those like it are counted with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.examination import Examination, call_of, examine
from tilewise.conformance.diagnosis.faults import admits, fault_findings, smallest_first, tier_of, with_trigger
from tilewise.conformance.diagnosis.inquiry import Cause
from tilewise.conformance.diagnosis.lab import Lab
from tilewise.conformance.diagnosis.models import Advice
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.pictures import pictures
from tilewise.conformance.diagnosis.rules.shared import HIDES
from tilewise.conformance.diagnosis.triggers import Trigger
from tilewise.conformance.examining.attempt import Attempt, Examiner
from tilewise.conformance.reports.model import Finding
from tilewise.reference.cases.drawn import DrawnCase
from tilewise.reference.contract.options import OPTIONS

_MOST_INQUIRIES, _MOST_TRIES, _MOST_LOOKS = 12, 3, 10
_RARITY = {"gradients only": 9, "NaN": 4, "packed": 4, "empty rows": 3, "extreme": 2, "long": 2, "lse only": 0.5}
_TWISTED = 2
_OF_SCORES = ("scale", "rescale", "running-max", "precision", "head-size")
_GAMING = ("input-mutated", "nondeterministic")  # they make every other observation doubtful


@dataclass
class _Group:
    """The cause of the first attempt, and the others that are counted with it."""

    examination: Examination
    attempts: list[Attempt]
    advice: Advice | None = None  # in place of the cause's own
    merged: list[_Group] = field(default_factory=list)  # other examinations that found the same fault
    also_with: list[Trigger] = field(default_factory=list)  # of counted cases that lie outside its own trigger

    @property
    def cause(self) -> Cause:
        return self.examination.cause

    @property
    def trigger(self) -> Trigger:
        others = (*(each.trigger for each in self.merged), *self.also_with)
        return reduce(Trigger.either, others, self.examination.trigger)

    def reaches(self, attempt: Attempt) -> bool:
        return not self.attempts[0].traits & self.cause.reach or bool(attempt.traits & self.cause.reach)

    def is_like(self, other: _Group) -> bool:
        """Whether the two are one fault, as far as their causes and triggers tell."""
        ours, theirs = self.examination.trigger, other.trigger
        same_words = self.cause.message == other.cause.message and self.cause.kind != "unexplained"
        fewer, more = sorted((ours.switches.items(), theirs.switches.items()), key=len)
        alike = ours.has_sizes_like(theirs) and (same_words or fewer == more or (bool(fewer) and fewer <= more))
        return self.cause.kind == other.cause.kind and (alike or not (ours.known and theirs.known))

    def finding(self) -> Finding:
        """But for its trigger."""
        cause, (first, *rest), trial = self.cause, self.attempts, self.examination.trial
        cases = [attempt.case.id for attempt in (first, *smallest_first(rest))]
        also = dict.fromkeys(each.cause.message for each in self.merged if each.cause.message != cause.message)
        evidence = (*cause.evidence, *(f"In other cases: {message}" for message in also))
        advice = self.advice or cause.advice
        hint = f"{cause.hint} {advice.sentence if advice else ''}".strip()
        drawn = pictures(self.examination.lab, trial, first.case.id) if trial else ()
        tier, detail = tier_of(self.attempts), self.examination.detail
        return Finding(cause.kind, cause.message, cases, evidence, hint, tier, detail=detail, pictures=drawn)


class Diagnosis:
    """Experiments on the examiner's target. No case is examined twice."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._examinations: dict[str, Examination] = {}

    def cause(self, failure: Attempt) -> Finding:
        """The finding for one wrong answer alone, without the experiments for its trigger."""
        return self._examined(failure).finding()

    def with_trigger(self, finding: Finding) -> Finding:
        """Only one that `cause` gave gets a trigger."""
        examination = self._examinations.get(finding.cases[0])
        return with_trigger(finding, examination.trigger) if examination else finding

    def findings(self, failures: list[Attempt]) -> list[Finding]:
        """The first case of each is the one that was examined, and gives the same finding when it is run alone."""
        unusable = [each for each in failures if each.fault or (each.outcome and each.outcome.malformed)]
        faults = fault_findings(self._examiner, unusable)
        groups = self._explain_all(list(filter(is_wrong_answer, failures)))
        explained = sum(len(group.attempts) for group in groups)
        convention = any(group.cause.advice and group.cause.advice.convention for group in groups)

        def is_ahead(fault: Finding) -> bool:
            return fault.kind in _GAMING or (len(fault.cases) > 2 * explained and not convention)

        ranked = [(0 if is_ahead(fault) else 2, fault) for fault in faults]
        for group in groups:
            ranked.append((3 if group.cause.kind == "unexplained" else 1, with_trigger(group.finding(), group.trigger)))
        return [finding for _, finding in sorted(ranked, key=lambda pair: (pair[1].tier != "core", pair[0]))]

    def _examined(self, attempt: Attempt) -> _Group:
        if attempt.case.id not in self._examinations:
            self._examinations[attempt.case.id] = examine(self._examiner, attempt)
        return _Group(self._examinations[attempt.case.id], [attempt])

    def _covers(self, group: _Group, attempt: Attempt) -> bool:
        return group.reaches(attempt) and admits(self._examiner, group.trigger, attempt)

    def _explain_all(self, attempts: list[Attempt]) -> list[_Group]:
        """A case that stays unexplained does not speak for those like it until a few of them have been tried."""
        left = sorted(attempts, key=_simplicity)
        named: list[_Group] = []
        puzzles: list[_Group] = []
        for _ in range(_MOST_INQUIRIES):
            if not left:
                break
            group = self._examined(first := left.pop(0))
            if owner := self._owner(group, named):
                owner.attempts += [first, *(each for each in left if _is_drawn(each) and self._covers(group, each))]
                owner.also_with += [] if admits(self._examiner, owner.trigger, first) else [group.trigger]
                group = owner
            elif group.cause.kind != "unexplained":
                group.attempts += self._like(group, left)
                named.append(group)
            elif earlier := next((each for each in puzzles if self._covers(each, first)), None):
                earlier.attempts.append(first)
                if len((group := earlier).attempts) >= _MOST_TRIES:
                    group.attempts += [each for each in left if self._covers(group, each)]
            else:
                puzzles.append(group)
            if group.cause.kind == "unexplained":
                left.sort(key=lambda each: (each.case.tier != "core", each.case.family == first.case.family))
            taken = {each.case.id for each in group.attempts}
            left = [each for each in left if each.case.id not in taken]

        for puzzle in puzzles:
            owners = (each for each in named if not each.cause.wider and self._covers(each, puzzle.attempts[0]))
            if owner := next(owners, None):
                owner.attempts, puzzle.attempts = owner.attempts + puzzle.attempts, []
        groups = _merged([*named, *(puzzle for puzzle in puzzles if puzzle.attempts)])
        cause = Cause("unexplained", "Some failures were not examined. Fix the others first, and run again.")
        return groups + [_Group(Examination(cause, Lab(self._examiner.target)), left)] * bool(left)

    def _owner(self, group: _Group, named: list[_Group]) -> _Group | None:
        """An earlier finding of another kind whose conditions overlap those of this drawn case.

        What such a call holds can make one fault look like another. If it is another, it shows once the first is fixed.
        """
        first = group.attempts[0]
        for each in named if _is_drawn(first) else ():
            if each.cause.kind != group.cause.kind and not each.cause.wider and not group.cause.stated:
                pairs = (each, first), (group, each.attempts[0])
                if any(one.trigger.known and admits(self._examiner, one.trigger, other) for one, other in pairs):
                    return each
        return None

    def _like(self, group: _Group, attempts: list[Attempt]) -> list[Attempt]:
        """The failures that the cause can explain."""
        if group.cause.wider:
            return self._passing_under(group, attempts)
        reached = [each for each in attempts if self._covers(group, each)]
        lab, trial = group.examination.lab, group.examination.trial
        if group.cause.reach or group.cause.kind not in _OF_SCORES or trial is None:
            return reached
        if not lab.copes(designs.flat(trial.call)):
            return reached
        # A fault of the scores fails most cases, and so hides others. Equal scores switch it off and leave those.
        verdicts: dict[frozenset[str], bool] = {}
        for attempt in reached:
            cheap = attempt.case.tier == "core" and not attempt.traits & {"gradients only", "long"}
            if cheap and _hiding(attempt) not in verdicts and len(verdicts) < _MOST_LOOKS:
                flat = designs.flat(Neutral.of(call_of(self._examiner, attempt)))
                verdicts[_hiding(attempt)] = bool(lab.breaks(flat))
        return [attempt for attempt in reached if not verdicts.get(_hiding(attempt))]

    def _passing_under(self, group: _Group, attempts: list[Attempt]) -> list[Attempt]:
        """The failures that a wider profile would pass. The group gets the advice that follows from them."""
        profile = group.cause.wider
        wider = Examiner(self._examiner.target, self._examiner.workbook, profile)
        passing = [each for each in attempts if wider.attempt(each.case).status == "passed"]
        rest = sum(each.case.tier == "core" for each in attempts) - sum(each.case.tier == "core" for each in passing)
        words = f"If that is meant, --precision {profile} would pass every core case that gave a wrong answer."
        if rest:
            count = len(passing) + 1
            words = f"With --precision {profile}, {count} failed cases would pass, and {rest} core ones still fail."
        group.advice = Advice("--precision", words)
        return passing


def is_wrong_answer(attempt: Attempt) -> bool:
    """Whether the answer can be judged, and is outside its budget."""
    outcome = attempt.outcome
    return not attempt.fault and outcome is not None and "out" in outcome.verdicts and bool(outcome.failed)


def _is_drawn(attempt: Attempt) -> bool:
    return isinstance(attempt.case, DrawnCase)


def _simplicity(attempt: Attempt) -> tuple[object, ...]:
    """Fewest traits first; then a size at which mistakes differ from each other, but experiments are cheap."""
    case, shape, order = attempt.case, attempt.case.shape, list(OPTIONS)
    rarity = sum(_RARITY.get(trait, 1) for trait in attempt.traits)
    if "twist" in case.variant.arguments:  # its odd values let different faults give the same answer
        rarity += _TWISTED + len(case.variant.arguments["twist"])
    rarity += _TWISTED * (_is_drawn(attempt) and shape.nk < 12)
    first_option = min((order.index(name) for name in case.options), default=-1)
    slight = attempt.outcome is not None and attempt.outcome.used < 3
    cramped = [shape.nq < 8, shape.nq < 32, 2 * (shape.nk < 64), shape.nk <= 128, shape.d < 16, shape.scores > 500_000]
    return case.tier != "core", rarity, first_option, slight, sum(cramped), case.dtype != "float32", shape.scores


def _merged(groups: list[_Group]) -> list[_Group]:
    kept: list[_Group] = []
    for group in groups:
        if first := next((each for each in kept if each.is_like(group)), None):
            first.attempts += group.attempts
            first.merged.append(group)
        else:
            kept.append(group)
    return kept


def _hiding(attempt: Attempt) -> frozenset[str]:
    return attempt.traits & {*HIDES, "rectangular", "grouped"}
