"""Which cause and trigger does `check` name first for each faulty kernel, of the zoo and of the strangers?"""

import importlib.util
import zlib
from collections import Counter
from functools import cache
from itertools import product
from unittest import mock

from checker.strangers import STRANGERS

import tilewise
from tilewise.conformance.checker.run import run_check
from tilewise.conformance.checker.selection import drawn_cases, list_cases, with_history
from tilewise.conformance.checker.settings import Settings
from tilewise.conformance.diagnosis.examination import Examination
from tilewise.conformance.diagnosis.triggers import Trigger
from tilewise.conformance.examining.workbook import Workbook, steps
from tilewise.conformance.targets import FunctionTarget

from . import BY_NAME, EVERY_FAULT, FAULTY, REPORTED, extended
from .features import Features
from .reported import blind, eighth, fifth, fourth, known, second, seventh, sixth, third

SEED = 1
DTYPES = ("bfloat16", "float32", "float16")
_MANY = 12
NOT_CAUGHT = "not caught"

ZOO = {
    each.name: (each, each.kind, {**each.declared, **({"backward": each.backward} if each.in_backward else {})})
    for each in EVERY_FAULT
}
ENTRIES = ZOO | {name: entry for name, entry in STRANGERS.items() if not entry[2] or importlib.util.find_spec("torch")}
"""By name: the kernel, the kind of its fault, and its declarations."""

GROUPS = {
    "steps": [each.name for each in FAULTY],
    "extended": [each.name for each in extended.FAULTY],
    "known": [each.name for each in known.REPORTED],
    "blind": [each.name for each in blind.REPORTED],
    "second": [each.name for each in second.REPORTED],
    "third": [each.name for each in third.REPORTED],
    "fourth": [each.name for each in fourth.REPORTED],
    "fifth": [each.name for each in fifth.REPORTED],
    "sixth": [each.name for each in sixth.REPORTED],
    "seventh": [each.name for each in seventh.REPORTED],
    "eighth": [each.name for each in eighth.REPORTED],
    "strangers": [name for name in ENTRIES if name not in ZOO],
}

KNOWN_MISSES = {
    "low_bias_overflows": "finite-mask",
    "sparse_maximum_fixed_by_empty_slots": "key-indices",
    "fp8_heads_of_256_repeat_a_column": "strides",
    "values_are_causal_by_another_lane": "rescale",
}
"""The kernels that get another kind than their labels, with that kind. Any other miss fails."""

MEASURING = {
    name
    for group in ("blind", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
    for name in GROUPS[group]
}
"""Their triggers are only counted. Any other reported fault fails if its trigger is incomplete or wrong."""


@cache
def workbook():
    """All kernels share its inputs and golden answers."""
    return Workbook(SEED, keep=True)


_REACH = {}


def reach(declared, quick):
    """For each fault with a `when`, the cases of a run that it applies to. It is healthy in the others."""
    limits = declared.limits
    if (limits, quick) not in _REACH:
        cases = with_history(list_cases(declared, quick), declared, quick) + drawn_cases(limits, SEED, quick, ())
        found, inputs = {each: [] for each in EVERY_FAULT if each.when}, Workbook(SEED)
        for case in cases:
            calls = [Features.of(inputs.call(case, step)) for step in steps(case) if case.applies(limits)]
            for specimen, ids in found.items():
                ids += [case.id] * any(map(specimen.applies, calls))
        _REACH[limits, quick] = found
    return _REACH[limits, quick]


def _check(kernel, keys, quick, book, kind=None):
    """With `kind`, it has only the fixed cases that name it."""
    target = FunctionTarget(kernel, **keys)
    if kind:
        ids = [case.id for case in list_cases(target.declared, quick) if kind in case.catches]
    elif getattr(kernel, "when", None) is None:
        return run_check(target, Settings(quick=quick), workbook=book).findings
    else:
        kernel.memory.clear()
        ids = kernel.cases or reach(target.declared, quick)[kernel]
    return run_check(target, Settings(tuple(ids), quick), workbook=book).findings if ids else []


def findings(name):
    """A reported fault gets a default check, or first a quick one if it applies to many quick cases.

    Others get quick checks, then the cases that name their kind, and then full checks, until one fails. They get no
    search for a trigger, which is costly.
    """
    kernel, label, keys = ENTRIES[name]
    if "convention" in keys:  # a FunctionTarget knows of none
        return tilewise.check(kernel, cases=kernel.cases, seed=SEED, **keys).findings
    if kernel in REPORTED:
        common = not kernel.cases and len(reach(FunctionTarget(kernel, **keys).declared, True)[kernel]) > _MANY
        return (common and _check(kernel, keys, True, Workbook(SEED))) or _check(kernel, keys, False, Workbook(SEED))
    turn = zlib.crc32(name.encode()) % len(DTYPES)
    apart = [[dtype] for dtype in keys.get("dtypes") or DTYPES[turn:] + DTYPES[:turn]]
    if kernel in extended.FAULTY:
        apart = [keys.get("dtypes", DTYPES)]
    with mock.patch.object(Examination, "trigger", Trigger(known=False)):
        for (quick, kind), dtypes in product(((True, None), (False, label), (False, None)), apart):
            if found := _check(kernel, keys | {"dtypes": dtypes}, quick, workbook(), kind):
                return found
    return []


def verdict(name):
    """The kind of the first finding, and what is wrong with its trigger.

    For a reported fault the later findings count too: one of them with a false kind stands for all.
    """
    found = findings(name)
    if not found or name not in BY_NAME or BY_NAME[name] not in REPORTED:
        return found[0].kind if found else NOT_CAUGHT, None
    false = [each.kind for each in found if each.kind != "unexplained" and not is_true(name, each.kind)]
    told = found[0].trigger or {}
    objections = "; ".join(BY_NAME[name].objections(told))
    return [*false, found[0].kind][0], objections and f"{name} has the trigger {told}: {objections}"


def first_kind(name):
    return verdict(name)[0]


def is_true(name, kind):
    kernel, label, _ = ENTRIES[name]
    return kind in getattr(kernel, "kinds", [label])


def misses(named):
    return [f"{name} is {ENTRIES[name][1]}, but got {got}" for name, got in named.items() if not is_true(name, got)]


def regressions(named):
    """A fault that measures the checker may stay unexplained, but must not be named wrongly."""
    allowed = dict.fromkeys(MEASURING, "unexplained") | KNOWN_MISSES
    return misses({name: got for name, got in named.items() if got != allowed.get(name)})


def rates(named, wrong_triggers):
    for title, names in GROUPS.items():
        if kinds := {name: named[name] for name in names if name in named}:
            caught = {name for name, got in kinds.items() if got != NOT_CAUGHT}
            right = sum(is_true(name, got) and got != "unexplained" for name, got in kinds.items())
            open_ = list(kinds.values()).count("unexplained")
            judged = BY_NAME.get(names[0]) in REPORTED
            triggers = f", {len(caught - set(wrong_triggers))} with the right trigger" * judged
            yield (
                f"{title}: of {len(kinds)} faults, {len(caught)} caught, {right} named rightly, "
                f"{open_} unexplained, {len(caught) - right - open_} named wrongly{triggers}"
            )


def confusion_matrix(named):
    """A row for each kind of fault, and a numbered column for each kind of first finding."""
    counts = Counter((ENTRIES[name][1], got) for name, got in named.items())
    labels = sorted({kind for kind, _ in counts})
    kinds = labels + sorted({got for _, got in counts} - set(labels))
    lines = ["Confusion matrix. Rows: the fault. Columns: the first finding, numbered as the rows are."]
    lines.append(" " * 20 + "".join(f"{number:3}" for number in range(1, len(kinds) + 1)))
    for number, kind in enumerate(kinds, 1):
        lines.append(f"{number:2} {kind:17}" + "".join(f"{counts[kind, got] or '.':>3}" for got in kinds))
    return "\n".join(lines)
