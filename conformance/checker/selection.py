"""Which cases a run takes, and in which order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from tilewise.conformance.checker.claims import cache_of
from tilewise.conformance.examining.history import history_cases
from tilewise.conformance.examining.workbook import ReplayCase
from tilewise.conformance.targets import Declaration
from tilewise.reference.cases import FAMILIES, Case, Limits, catalogue
from tilewise.reference.cases.covering import covering
from tilewise.reference.cases.drawn import BACKWARD, FORWARD, STRICT, DrawnCase, from_id
from tilewise.reference.contract.options import FIRST_OPTIONS

_QUICK_HISTORY = 2**17  # scores


def matches(case_id: str, glob: str) -> bool:
    """A glob matches a whole id, its family, or `family/dtype`. An id never selects longer ids that it begins."""
    return fnmatchcase(case_id, glob) or (glob.count("/") < 2 and fnmatchcase(case_id, f"{glob}/*"))


def list_cases(declared: Declaration, quick: bool) -> list[Case]:
    """Every case inside the target's limits on shapes, with those that need packing or an option that it lacks.

    Those for the extended options and formats are listed only for a target that declares them.
    """
    own = replace(declared.limits, options=frozenset((*FIRST_OPTIONS, *(declared.limits.options or ()))), packed=True)
    wide = replace(own, contiguous=False, backward=True)
    cases = [case for case in catalogue(wide) if case.applies(own)]
    plain = {case.dtype: case for case in reversed(cases) if case.family == cases[0].family and case.quick}
    replays: list[Case] = [ReplayCase(**_fields(plain[dtype])) for dtype in sorted(plain)]
    if not quick:
        return cases + replays
    small = {case.id for case in catalogue(wide, quick=True)}
    cheap = [replay for replay in replays if plain[replay.dtype].id in small]
    return _quick(cases, small, declared.limits) + (cheap or replays[:1])


def with_history(cases: list[Case], declared: Declaration, quick: bool) -> list[Case]:
    """With the cases of several calls, of which a quick run takes some, unless the limits make them large."""
    more = history_cases(declared.limits)
    usual = (case for case in more if not case.storage or (case.change == "scale" and case.storage != "step"))
    few = (case for case in usual if case.shape.scores <= _QUICK_HISTORY)
    return [*cases, *(few if quick else more)]


def drawn_cases(limits: Limits, seed: int, quick: bool, globs: Sequence[str]) -> list[Case]:
    """The covering array of this seed, if a glob could ask for it. A whole id is found under any seed."""
    named = {glob: from_id(glob, limits) for glob in globs}
    starts = [re.split(r"[*?[/]", glob)[0] for glob, case in named.items() if case is None]
    wanted = not globs or any(family.startswith(start) for family in (FORWARD, BACKWARD, STRICT) for start in starts)
    cases = [*(covering(limits, seed, quick) if wanted else ()), *filter(None, named.values())]
    return list({case.id: case for case in cases}.values())


def _fields(case: Case) -> dict[str, Any]:
    return {each.name: getattr(case, each.name) for each in fields(case)}


def essentials(case: Case) -> set[str]:
    """What it tries of the things that no run may leave out, however short."""
    if case.tier != "core":
        return set()
    sizes = [f"head size {case.shape.d}"] * bool(case.limits.head_dims)
    cache = [cache_of(case.kv_dtype)] * (case.kv_dtype != case.dtype)
    storage = "packed sequences" if case.packed else "dense batches"
    return {*(f"{kind} faults" for kind in case.catches), *case.options, case.dtype, storage, *sizes, *cache}


def _quick(cases: list[Case], small: set[str], limits: Limits) -> list[Case]:
    """The `small` cases, and the cheapest one for whatever they leave untried, however large the limits make it."""
    possible = [case for case in cases if case.applies(limits)]
    families = {name for name, family in FAMILIES.items() if any(each.quick for each in family.variants(limits))}

    def tries(case: Case) -> set[object]:
        return {*[("family", case.family)] * (case.family in families), *essentials(case)}

    chosen = set(small)
    tried = {each for case in possible if case.id in chosen for each in tries(case)}
    for case in sorted(possible, key=lambda case: (case.shape.scores, not case.quick, len(case.options))):
        turn = limits.dtypes[len(chosen) % len(limits.dtypes)]
        if (case.dtype == turn or case.needs) and case.shape.scores and tries(case) - tried:
            chosen.add(case.id)
            tried |= tries(case)
    return [case for case in cases if case.id in chosen]


def in_turns(cases: list[Case]) -> list[Case]:
    """One case of each family, then a second of each, so that the start of a run is already varied."""
    seen: Counter[str] = Counter()
    turns = {}
    for case in cases:
        turns[case.id] = seen[case.family]
        seen[case.family] += 1
    return sorted(cases, key=lambda case: turns[case.id])


def most_telling_first(cases: list[Case], limits: Limits) -> list[Case]:
    """For a run that may end at any time: a few cases that try every essential, and then each variant in one dtype,
    the quick ones first. The other dtypes and the strict tier follow."""

    def rank(case: Case) -> tuple[bool, ...]:
        in_its_turn = isinstance(case, DrawnCase) or case.dtype == limits.dtypes[case.index % len(limits.dtypes)]
        return case.tier != "core", not in_its_turn, not case.quick, case.long

    ranked = [case for _, alike in groupby(sorted(cases, key=rank), rank) for case in in_turns(list(alike))]
    first, tried = set(), set[str]()
    for case in ranked:
        if case.applies(limits) and essentials(case) - tried:
            first.add(case.id)
            tried |= essentials(case)
    return sorted(ranked, key=lambda case: case.id not in first)
