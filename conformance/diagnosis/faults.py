"""Findings for cases in which the target gave no usable answer, and the limit that it may have failed to declare."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.examination import HISTORY
from tilewise.conformance.diagnosis.limits import Limit, Search
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.triggers import NoAnswer, Trigger, find_trigger
from tilewise.conformance.diagnosis.triggers.ranges import Range
from tilewise.conformance.diagnosis.words import listing
from tilewise.conformance.examining import production
from tilewise.conformance.examining.attempt import Attempt, Examiner
from tilewise.conformance.reports.model import Finding

_MOST_PER_KIND = 3
_MAY_BE_A_LIMIT = ("crash", "timeout", "shape")
_OUR_FRAMES = re.compile(r'^( *File "(<frozen |.*conformance.targets.).*|Extension modules: .*)\n?', re.MULTILINE)
_HINTS = {
    "index-overflow": "Compute offsets into the scores and the tensors in 64 bits.",
    "timeout": "If it is only slow, raise --timeout.",
    "input-mutated": "Callers use their tensors again: avoid in-place operations such as q *= scale.",
    "shape": "out is [B, Hq, Nq, Dv] in the input dtype, and lse is [B, Hq, Nq] in float32.",
    "nondeterministic": "Look for a race, and for sums whose order depends on timing.",
}
_REPLAYED = "A kernel must compute each answer from the inputs of that call."
_NUMPY = "It was given NumPy arrays. If it takes torch tensors, declare --arrays torch (and --device cuda)."
_REFUSE = (
    "If the case is outside the kernel's limits, declare them (see `tilewise check --help`), or refuse it: "
    "a function raises NotImplementedError, and a program replies `unsupported`."
)


def smallest_first(attempts: list[Attempt]) -> list[Attempt]:
    def size(attempt: Attempt) -> tuple[object, ...]:
        case = attempt.case
        work = case.shape.scores * (case.shape.d + case.shape.dv)
        return attempt.skipped, case.tier != "core", "twist" in case.variant.arguments, len(case.options), work

    return sorted(attempts, key=size)


def tier_of(attempts: list[Attempt]) -> str:
    return "core" if any(attempt.case.tier == "core" for attempt in attempts) else "strict"


def with_trigger(finding: Finding, trigger: Trigger) -> Finding:
    return replace(finding, trigger=trigger.as_json(), when=trigger.sentence)


def admits(examiner: Examiner, trigger: Trigger, attempt: Attempt) -> bool:
    """Whether the case can meet the trigger's conditions. Some of its sequences may be shorter than its shape says."""
    case, shape = attempt.case, attempt.case.shape
    sizes = {"batch": shape.b, "heads": shape.hq, "group": shape.hq // shape.hkv, "head_dim": shape.d}
    if "page_table" in case.options and "page_size" in trigger.sizes:
        sizes["page_size"] = examiner.workbook.call(case, attempt.step).k.shape[2]
    ragged = case.packed or "kv_lens" in case.options
    spans = {name: Range(n, n) for name, n in sizes.items()}
    spans |= {
        "queries": Range(0 if case.packed else shape.nq, shape.nq),
        "keys": Range(0 if ragged else shape.nk, shape.nk),
    }
    switches = {"history", *attempt.traits, *case.options, *["packed"] * case.packed, *["views"] * case.strided}
    return trigger.admits(spans, switches, case.dtype)


def _is_replay(attempt: Attempt) -> bool:
    """An answer that repeats an earlier one is wrong. One that differs on a repeat was right at first."""
    return attempt.fault is not None and attempt.outcome is not None and not attempt.outcome.passed


def fault_findings(examiner: Examiner, attempts: list[Attempt]) -> list[Finding]:
    groups: dict[tuple[str, bool], list[Attempt]] = defaultdict(list)
    for attempt in smallest_first(attempts):
        groups[attempt.fault.kind if attempt.fault else "shape", _is_replay(attempt)].append(attempt)
    found: dict[tuple[str, str, str], tuple[Finding, Trigger]] = {}
    for (kind, _), group in groups.items():
        for finding, trigger in _by_limit(examiner, kind, group):
            if earlier := found.get(same := (finding.kind, finding.message, finding.detail)):
                finding, trigger = _joined(earlier[0], finding), earlier[1].either(trigger)
            found[same] = finding, trigger
    return sorted((with_trigger(*pair) for pair in found.values()), key=lambda finding: -len(finding.cases))


def _joined(first: Finding, other: Finding) -> Finding:
    """The very same complaint, past another limit."""
    evidence = (*first.evidence, *(f"In other cases: {line}" for line in other.evidence if line not in first.evidence))
    return replace(first, cases=first.cases + other.cases, evidence=evidence)


def _by_limit(examiner: Examiner, kind: str, left: list[Attempt]) -> Iterator[tuple[Finding, Trigger]]:
    """One finding for the cases past the limits that the smallest one shows, and then the same for the others."""
    for turn in range(1, _MOST_PER_KIND + 1):
        first = left[0]
        limits: list[Limit] | None = []
        trigger = HISTORY if _is_replay(first) else Trigger(known=False)
        if isinstance(first.case, production.ProductionCase) and kind == "index-overflow":
            trigger = Trigger(more=(production.FEATURE,))
        if kind in _MAY_BE_A_LIMIT:
            search, call = Search(examiner.target), examiner.workbook.call(first.case, first.step)
            limits = search.limits(first.case, call)
            trigger = trigger if kind == "timeout" else _trigger(search, Neutral.of(call))
        last = turn == _MOST_PER_KIND or kind == "timeout"
        others = [each for each in left[1:] if not (last or each.skipped or _is_bound(examiner, limits, trigger, each))]
        apart = {each.case.id for each in others}
        yield _finding(examiner, kind, [each for each in left if each.case.id not in apart], limits), trigger
        if not (left := others):
            return


def _trigger(search: Search, call: Neutral) -> Trigger:
    """It has only the patience that the search for limits left."""
    ordinary = search.answers((tame := designs.tame(call).conformed()).stored()) is False
    return find_trigger(tame if ordinary else call, NoAnswer(search, ordinary), search.target.declared)


def _is_bound(examiner: Examiner, limits: list[Limit] | None, trigger: Trigger, attempt: Attempt) -> bool:
    return any(limit.binds(attempt.case) for limit in limits) if limits else admits(examiner, trigger, attempt)


def _finding(examiner: Examiner, kind: str, group: list[Attempt], limits: list[Limit] | None) -> Finding:
    first, ran = group[0], sum(not attempt.skipped for attempt in group)
    words = f"It {first.fault}" if first.fault or not first.outcome else first.outcome.malformed[0]
    evidence, hints = [], [_REPLAYED if _is_replay(first) else _HINTS.get(kind, "")]
    if limits:
        evidence.append(f"With one thing changed at a time, it fails with {listing(x.words for x in limits)}.")
    if ran < len(group):
        evidence.append(f"After {ran} such cases, {len(group) - ran} more were failed without being run.")
    if flags := [limit.declare for limit in limits or () if limit.declare]:
        hints.append(f"If that is a limit of the kernel, declare {listing(dict.fromkeys(flags))}.")
    elif kind == "crash":
        hints += [_NUMPY] * (limits is None and examiner.target.declared.arrays == "numpy") + [_REFUSE]
    if kind == "shape" and limits and len(limits) == 1:
        kind = limits[0].kind or kind
    return Finding(
        kind,
        words.rstrip(".") + ".",
        [attempt.case.id for attempt in group],
        tuple(evidence),
        " ".join(filter(None, hints)),
        tier_of(group),
        detail=_OUR_FRAMES.sub("", first.fault.detail).strip() if first.fault else "",
    )
