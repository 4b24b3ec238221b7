"""Varying each feature of a failing call, to find those without which it passes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from tilewise.conformance.diagnosis import codes, designs
from tilewise.conformance.diagnosis.layouts import PADDED, SPREAD
from tilewise.conformance.diagnosis.neutral import Neutral, Pages
from tilewise.conformance.diagnosis.shrinking import LAST_FIRST, dropped, is_convention
from tilewise.conformance.diagnosis.triggers.ranges import Range, Scan
from tilewise.conformance.diagnosis.triggers.resizing import WAYS, equalised, resized, sizes_of, with_a_short_sequence
from tilewise.conformance.diagnosis.triggers.signs import Sign
from tilewise.conformance.diagnosis.triggers.trigger import Trigger
from tilewise.conformance.diagnosis.words import listing
from tilewise.conformance.judging.traits import views
from tilewise.conformance.targets import Declaration
from tilewise.reference.contract.formats import FORMATS, FP8, KV_DTYPES, round_to
from tilewise.reference.contract.options import OPTIONS
from tilewise.reference.contract.slicing import key_counts, with_options, without
from tilewise.reference.plain import score_matrix

_LADDERS = {
    "queries": (1, 5, 64, 139, 523),
    "keys": (9, 71, 256, 1031, 8203),
    "head_dim": (16, 40, 64, 128, 200, 256),
    "page_size": (1, 16, 64, 512),
    "batch": (1, 3, 33),
    "heads": (1, 3, 65),
    "group": (1, 3, 8, 33),
}
_LENGTHS = ("queries", "keys")
_LEAN = {"queries": 6, "keys": 71}  # a fault that shows at these sizes is cheaper to follow
_LARGEST_GROUP = 128
_LONGEST_STEP = 4096  # between two lengths that a target takes
_MOST_WORK = 2**27  # multiply-adds, unless the failing call itself takes nearly as many
_ALL_WORK = 2**32  # of a whole search, which takes a few seconds. A feature that is not reached stays absent
_CLEAR = 0.7  # a pass that comes nearer to failing than this may be luck
_RAGGED = "sequences of different lengths"
_STAND_INS = {"causal": "mask", "window": "mask", "block_mask": "mask", "mask": "bias", "bias": "mask"}

Sizes = Mapping[str, int]


def find_trigger(call: Neutral, sign: Sign, declared: Declaration) -> Trigger:
    """`call` shows the fault. Every experiment stays inside the declared limits, so none of those is a condition."""
    try:
        with np.errstate(all="ignore"):
            return _Search(call, sign, declared).trigger()
    except Exception as error:  # a kernel can answer anything, and the finding must survive that
        return Trigger(known=False, error=repr(error))


def _work(sizes: Sizes) -> int:
    return sizes["batch"] * sizes["heads"] * (sizes["queries"] + 8) * sizes["keys"] * (sizes["head_dim"] + 64)


class _Search:
    def __init__(self, call: Neutral, sign: Sign, declared: Declaration) -> None:
        self.call, self.sign, self.declared, self.limits = call, sign, declared, declared.limits
        self.switches: dict[str, bool] = {}
        self.more: list[str] = []
        self.lean: dict[str, int] = {}
        self.square = self.limits.equal_lengths  # whether the queries and the keys are varied together
        self._chances: set[str] | None = None
        self._work_left = _ALL_WORK + 32 * _work(sizes_of(call))
        self._failing = call  # the last call that showed the fault

    def trigger(self) -> Trigger:
        if not self._shows(self.call):
            return Trigger(known=False)
        self._find_needed()
        self._find_relations()
        sizes = self._find_ranges()
        self._find_excluded()
        switches = {name: on for name, on in self.switches.items() if name not in self.limits.always}
        return Trigger(sizes, switches, self._find_dtypes(), tuple(dict.fromkeys(self.more)))

    # One experiment.

    def _variants(self, call: Neutral, sizes: Sizes) -> Iterator[Neutral]:
        """The first is the call itself, if these are its sizes. Where only the ends have values, one key counts."""
        same = sizes == sizes_of(call)
        for way in WAYS[: 2 if self.sign.ordinary else 1 if same else None]:
            variant = resized(call, sizes, way, self.sign.row, self.limits)
            if self.sign.ordinary and not (same and way == WAYS[0]):
                variant = designs.tame(variant)
            yield designs.only_the_ends(variant) if self.sign.ordinary and way != WAYS[0] else variant
        if not same and not self.sign.ordinary:  # repeated sequences and heads hide a fault that mixes them up
            yield designs.tame(variant)
        if (
            not same and call.views and (lost := set(call.views) - set(views(variant.stored())))
        ):  # with one head, say, it is no view
            for layout in (PADDED, SPREAD):
                yield replace(variant, layouts={**variant.layouts, **dict.fromkeys(lost, layout)})

    def _strength(self, call: Neutral, *points: Sizes, fair: bool = True) -> float | None:
        """That of the first variant that fails. With `fair`, one that passes counts only if it had every chance."""
        passes = []
        for variant in (each for sizes in points or [sizes_of(call)] for each in self._variants(call, sizes)):
            self._work_left -= _work(sizes_of(variant))
            if self._work_left < 0:
                return None
            try:
                strength = self.sign.strength(variant)
            except NotImplementedError:  # its options cannot be packed
                return None
            if strength is not None and strength > 1:
                self._failing = variant
                return strength
            passes += [] if strength is None else [(strength, variant)]
        if fair and passes and self._chances is None:
            self._chances = self.sign.chances(self.call)
        if passes and (not fair or any(self.sign.chances(each) >= (self._chances or set()) for _, each in passes)):
            return max(strength for strength, _ in passes)
        return None

    def _shows(self, call: Neutral) -> bool:
        return (self._strength(call, fair=False) or 0) > 1

    def _cures(self, call: Neutral) -> bool:
        strength = self._strength(call, *self._points(sizes_of(call)))
        return strength is not None and strength < _CLEAR

    def _needs(self, simpler: Neutral) -> bool:
        """Whether the simpler call passes. If it fails too, the search goes on with it."""
        strength = self._strength(simpler, fair=False)
        if strength is not None and strength > 1:
            self.call, self._chances = self._failing if self.sign.ordinary else simpler, None
        return strength is not None and strength <= 1

    def _points(self, sizes: Sizes, *varied: str) -> list[Sizes]:
        lean = {**sizes, **{name: n for name, n in self.lean.items() if name not in varied}}
        return [each for each in ([sizes] if lean == sizes else [lean, sizes]) if self._is_affordable(each)]

    def _is_affordable(self, sizes: Sizes) -> bool:
        return _work(sizes) <= max(_MOST_WORK, 2 * _work(sizes_of(self.call)))

    # The switches.

    def _find_needed(self) -> None:
        if self.call.views and self._needs(replace(self.call, layouts={})):
            if {*self.call.views} & {*"qkv"}:
                self.switches["views"] = True
            else:
                self.more.append(f"a strided {listing(self.call.views, 'or')}")
        if self.call.implied and self._needs(equalised(self.call)):
            self.more.append(_RAGGED)
        if self.call.packs and self._needs(self._unpacked()):
            self.switches["packed"] = True
        if self.call.pages and self._needs(replace(self.call, pages=None)):
            self.switches["page_table"] = True
        own, of_keys = self.call.q.dtype.name, self.call.k.dtype.name
        if own != of_keys and self._needs(codes.in_formats(self.call, own, own)):
            self.more.append(f"K and V in {of_keys}")
        for name in LAST_FIRST:
            if (
                name not in self.call.given
                or not OPTIONS[name].finding
                or is_convention(self.call, name, self.declared)
            ):
                continue
            if self._needs(dropped(self.call, name)) and not self._only_hides(name):
                self.switches[name] = True
        if "kv_lens" in self.call.given and (key_counts(self.call) < self.call.nk).any() and not self.call.implied:
            self._needs(equalised(self.call))
        if self.call.dlse is not None and self._needs(replace(self.call, dlse=None)):
            self.more.append("a gradient of lse")

    def _unpacked(self) -> Neutral:
        """A dense batch has only whole rows of queries, but its keys may be ragged."""
        call = replace(self.call, packs=False)
        return replace(call, implied=frozenset()) if call.implied <= {"kv_lens"} else equalised(call)

    def _only_hides(self, name: str) -> bool:
        """Whether it fails too when another option hides the same keys."""
        other, call = _STAND_INS.get(name), self.call
        if other not in self.declared.options or call.packs or not call.nk:
            return False
        seen = score_matrix(call) > -np.inf
        if seen.all():
            return False
        hiding = seen if other == "mask" else round_to(np.where(seen, 0, -np.inf), "float32")
        if not self._shows(with_options(without(call, name), **{other: hiding})):
            return False
        self.more.append("hidden keys")
        return True

    def _find_excluded(self) -> None:
        call, declared = self.call, self.declared
        names = [*designs.HARMLESS, *(["softcap", "sinks"] if self.sign.ordinary and not self.sign.slight else [])]
        if "sinks" in names and not (score_matrix(call) > -np.inf).any(-1).all():  # a sink keeps a sum from being 0
            names.remove("sinks")
        names = [name for name in names if name in declared.options and name not in call.options]
        names = [name for name in names if OPTIONS[name].packed or not call.packs]
        if not names or self._shows(reduce(designs.with_idle, names, call)):
            names = []
        others = {name: designs.with_idle(call, name) for name in names}
        if "causal" in declared.options and "causal" not in call.options and not call.implied and self._causal_cures():
            self.switches["causal"] = False
        if declared.packed and not call.packs and all(OPTIONS[name].packed for name in call.given):
            others["packed"] = replace(call, packs=True)
        if "page_table" in declared.options and not call.pages and call.dout is None and call.nk:
            others["page_table"] = replace(call, pages=Pages(self.limits.page_size or math.gcd(call.nk, 16)))
        if not declared.contiguous and not call.views:
            others["views"] = replace(call, layouts=dict.fromkeys("qkv", PADDED))
        self.switches |= {name: False for name, other in others.items() if self._cures(other)}
        if self.switches.get("kv_lens") is False:  # pages come with it
            self.switches.pop("page_table", None)

    def _causal_cures(self) -> bool:
        """Causal might hide the keys that special values single out, but not from one query."""
        if self.sign.ordinary:
            return self.call.nq <= self.call.nk and self._cures(with_options(self.call, causal=True))
        if not self._shows_at(queries=1):
            return False
        strength = self.sign.strength(with_options(self._failing, causal=True))
        return strength is not None and strength < _CLEAR and not self._failing.options.keys() & {"q_offset", "window"}

    def _find_dtypes(self) -> tuple[str, ...]:
        own, of_keys = self.call.formats.q, self.call.k.dtype.name
        others = [name for name in self.declared.dtypes if name != own.name]
        telling = [name for name in others if not self.sign.slight or FORMATS[name].roundoff < own.roundoff]
        narrow = own.name == FP8 or of_keys != own.name
        pairs = {name: of_keys if narrow else name for name in telling}
        illegal = [
            name for name in pairs if pairs[name] not in KV_DTYPES[name] or (name == FP8 and self.call.dout is not None)
        ]
        passing = [
            name
            for name in pairs
            if name not in illegal and self._cures(codes.in_formats(self.call, name, pairs[name]))
        ]
        passing += [FP8] * bool(passing and own.name != FP8 and FP8 not in telling)
        return tuple(name for name in self.declared.dtypes if name not in (*passing, *illegal)) if passing else ()

    # The sizes.

    def _find_relations(self) -> None:
        """Conditions that tie two sizes together, and the smaller sizes at which the fault shows too."""
        call, sizes, limits = self.call, sizes_of(self.call), self.limits
        if call.q.shape[3] != call.v.shape[3]:
            equal = resized(call, {**sizes, "value_dim": sizes["head_dim"]}, WAYS[0], self.sign.row, limits)
            if self._needs(equal) and self._cures_at(head_dim=sizes["value_dim"]):
                self.more.append("Dv other than D")
        if call.nq == call.nk and not self.square:
            step = limits.length_multiple
            apart = ({"keys": call.nk + 256 * step}, {"queries": max(call.nq - 3 * step, step)})
            if self._takes("keys", call.nk + 256 * step) and all(self._cures_at(**each) for each in apart):
                self.square = self._shows_at(queries=call.nq + 256 * step, keys=call.nk + 256 * step)
                self.more += ["as many queries as keys"] * (self.square and self.sign.ordinary)
        for name, n in _LEAN.items() if self.sign.ordinary and not self.square else ():
            n = limits.fit_length(n)
            if n < sizes[name] and self._takes(name, n) and self._shows_at(**self.lean, **{name: n}):
                self.lean[name] = n

    def _shows_at(self, **changes: int) -> bool:
        sizes = {**sizes_of(self.call), **changes}
        return self._is_affordable(sizes) and (self._strength(self.call, sizes, fair=False) or 0) > 1

    def _cures_at(self, **changes: int) -> bool:
        strength = self._strength(self.call, {**sizes_of(self.call), **changes})
        return strength is not None and strength <= 1

    def _takes(self, name: str, n: int) -> bool:
        limits, sizes = self.limits, sizes_of(self.call)
        if name in _LENGTHS:
            fits = {"queries": [limits.fit_queries], "keys": [limits.fit_keys]}
            least = 1 if name == "queries" and not self.square else 2  # one key has all the weight, whatever its score
            return n >= min(least, sizes[name] + 1) and all(
                fit(n) == n for fit in fits["queries"] * self.square + fits[name]
            )
        if name == "heads":
            return n > 0 and n % sizes["group"] == 0 and not (limits.heads or limits.kv_heads)
        if name == "group":
            fixed = limits.equal_heads or (limits.heads and limits.kv_heads)
            return 0 < n <= _LARGEST_GROUP and not fixed and (limits.heads or n) % n == 0
        if name == "head_dim":
            return n in limits.head_dims if limits.head_dims else 1 < n <= limits.widest
        return n > 0 and not getattr(limits, name)

    def _moved(self, sizes: Sizes, name: str, n: int) -> list[Sizes]:
        """The sizes with one of them changed. Where another must follow it, there may be two ways."""
        new = {**sizes, name: n}
        if name in _LENGTHS and self.square:
            return [new | dict.fromkeys(_LENGTHS, n)]
        if name == "head_dim" and sizes["head_dim"] == sizes["value_dim"]:
            return [new | {"value_dim": n}]
        if name == "group":
            kept = [-(-sizes["heads"] // n) * n] * (not self.limits.kv_heads)
            kept += [sizes["heads"] // sizes["group"] * n] * (not self.limits.heads)
            return [new | {"heads": heads} for heads in dict.fromkeys(kept)]
        if name == "page_size" and self._takes("keys", longer := self.limits.fit_keys(2 * n + n // 2 + 1)):
            return [new, new | {"keys": longer}] if longer > sizes["keys"] and not self.square else [new]
        return [new]

    def _strength_at(self, name: str, n: int, found: Mapping[str, Range]) -> float | None:
        own = sizes_of(self.call)
        varied = (name, *["keys"] * (name == "page_size"))
        ways = [self._points(sizes, *varied) for sizes in self._moved(own, name, n)]
        points = [each for way in ways for each in way]
        inside = [each for each in points if all(each[other] in found[other] for other in found)]
        strength = self._strength(self.call, *points) if points else None
        mirrored = (own["queries"] == own["keys"]) < any(each["queries"] == each["keys"] for each in points[-1:])
        mirrored |= (own["head_dim"] == own["value_dim"]) < (name == "head_dim" and n == own["value_dim"])
        return (
            None if strength is not None and strength <= 1 and (mirrored or not inside or not all(ways)) else strength
        )

    def _find_ranges(self) -> dict[str, Range]:
        own, found = sizes_of(self.call), dict[str, Range]()
        for name in _LADDERS:
            if name in own and not (name == "keys" and self.square):
                found[name] = self._scan(name, {n: x for n, x in found.items() if n not in _LENGTHS})
        fewest = found["group"].least or 1  # the smaller the groups, the finer the steps in the number of heads
        if found["heads"] and fewest < own["group"] and (self._strength_at("group", fewest, {}) or 0) > 1:
            self.call, self._chances = self._failing, None
            own, found["heads"] = sizes_of(self.call), self._scan("heads", {})
        for name in found:
            found[name] = self._confirmed(name, found)
        if _RAGGED in self.more and not found["batch"].least:
            found["batch"] = replace(found["batch"], least=2)
        if self.square:
            found["keys"] = found["queries"]
        if own["group"] > 1:  # the numbers of heads between its multiples were not tried
            heads, slack = found["heads"], own["group"] - 1
            found["heads"] = Range(
                heads.least and heads.least - slack, heads.most and heads.most + slack, heads.pattern
            )
        return {name: bounds for name, bounds in found.items() if bounds}

    def _ladder(self, name: str) -> list[int]:
        """Its last rung comes down until the call is affordable."""
        own, limits = sizes_of(self.call), self.limits
        ladder = list(_LADDERS["keys" if name == "queries" and self.square else name])
        while ladder[-1] > own[name] and not self._points(self._moved(own, name, ladder[-1])[0], name):
            ladder[-1] = ladder[-1] // 2 | 1
        if name in _LENGTHS:
            most = limits.max_queries if name == "queries" else None
            return [limits.fit_length(min(n, most or n)) for n in ladder]
        if name == "head_dim":
            return [*(limits.head_dims or (*ladder, limits.widest))]
        if name == "heads":
            return [-(-n // own["group"]) * own["group"] for n in ladder]
        return [1, 2, 4, limits.heads] if name == "group" and limits.heads else ladder

    def _scan(self, name: str, found: Mapping[str, Range]) -> Range:
        start = sizes_of(self.call)[name]

        def is_same(n: int) -> bool:
            return (self._strength_at(name, n, found) or 0) <= 1 or self.sign.is_same(self._failing)

        scan = Scan(lambda n: self._strength_at(name, n, found), lambda n: self._takes(name, n), start, is_same)
        bounds = scan.range(self._ladder(name), tiled=name in (*_LENGTHS, "head_dim", "group", "page_size"))
        if name in _LEAN and self.sign.ordinary and not self.square and name not in self.lean and bounds.least:
            self.lean[name] = min(start, next(n for n in scan.failing if n >= bounds.least))
        return bounds

    def _confirmed(self, name: str, found: Mapping[str, Range]) -> Range:
        """A bound that moves with another size, as one on Nq - Nk or on B * Hq does, is no condition by itself."""
        bounds = found[name]
        least, most = (
            n if n is not None and not self._shows_beyond(name, n, way, found) else None
            for n, way in ((bounds.least, -1), (bounds.most, 1))
        )
        self.more += ["some combinations of sizes"] * (
            self.sign.ordinary and (least, most) != (bounds.least, bounds.most)
        )
        if most is not None and name in _LENGTHS and self._shows_beside_a_longer_sequence(name, most):
            self.more.append(f"a sequence of {'at most ' * bool(most)}{most} {name}")
            most = None
        return Range(least, most, bounds.pattern)

    def _shows_beside_a_longer_sequence(self, name: str, most: int) -> bool:
        """A bound is on the longest sequence. This tells whether it takes only one short sequence, among any others."""
        call, own, longer = self.call, sizes_of(self.call), self.limits.fit_length(2 * most + 3)
        sizes = {**own, "batch": 2, name: longer}
        ragged = call.packs or (name == "keys" and (call.pages or "kv_lens" in call.given))
        if (
            not ragged
            or own["batch"] > 1
            or self.square
            or not self._takes(name, longer)
            or not self._is_affordable(sizes)
        ):
            return False
        pair = with_a_short_sequence(resized(call, sizes, WAYS[0], self.sign.row, self.limits), name, own[name])
        return self._shows(designs.tame(pair) if self.sign.ordinary else pair)

    def _shows_beyond(self, name: str, bound: int, way: int, found: Mapping[str, Range]) -> bool:
        beyond = (n for n in range(bound + way, bound + way * (_LONGEST_STEP + 1), way) if self._takes(name, n))
        if (outside := next(beyond, None)) is None:
            return False
        own = sizes_of(self.call)
        sizes, contexts = self._moved(own, name, outside)[0], []
        for other in ("queries", "keys", "batch", "heads", "group"):
            if other == name or (self.square and other == "keys") or {name, other} == {"heads", "group"}:
                continue
            with_it = own[other] + (outside - own[name]) * ({name, other} == {*_LENGTHS})
            tries = {2 * sizes[other], sizes[other] // 2, with_it} - {sizes[other]}
            taken = [n for n in sorted(tries) if n in found[other] and self._takes(other, n)]
            contexts += [self._points(self._moved(sizes, other, n)[-1], name, other)[:1] for n in taken]
        if name == "head_dim" and own["value_dim"] != own["head_dim"]:
            widths = (2 * own["value_dim"], own["value_dim"] // 2)
            contexts += [[{**sizes, "value_dim": n}] for n in widths if self._takes("head_dim", n)]
        if name == "heads" and self._takes("group", outside):
            contexts.append([{**sizes, "group": outside}])
        return any(self._shows_at(**points[0]) for points in contexts if points)
