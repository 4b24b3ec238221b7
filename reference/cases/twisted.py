"""Many small calls, each with a few twists, among which every twist meets every path.

A fault that users report typically lies on a path, such as decoding from pages, and needs one more thing there, such as
an empty first sequence or a mask that the heads share. Those things are too many for the arrays of `covering.py`. So
here a call is a set of facts, and only the facts that hold are combined.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from ..contract.formats import Array
from .drawn import SWITCHES, Dice, Row
from .families.twists import TWISTS
from .limits import PACKED, Limits, Shape
from .storage import SIDE_VIEWS, VIEWS

CELLS = 2**23
"""The numbers of the smaller combinations lie below this, and those of the larger ones from it to its double."""

_STEPS = ((1, 1),) * 4 + ((2, 4), (5, 8)) * 2 + ((9, 16),)
_QUERIES = (*_STEPS, (17, 64), (17, 64), (65, 128), (129, 300)) * 3 + ((65, 65), (65, 65), (513, 1100), (2049, 2200))
_KEYS = (
    (1, 15),
    (16, 64),
    (16, 64),
    *((65, 128), (129, 256), (257, 512), (513, 1024)) * 3,
    (1025, 2048),
    (1025, 4096),
    (1, 1),
    (4097, 8400),
)
_BATCHES = (*[1] * 5, *[2] * 7, 3, 3, 3, 4, 5, 9, 17, 33, 130)
_GROUPS = (*[1] * 9, 2, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 24, 32, 40, 64, 71, 128)
_KV_HEADS = (1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 4, 5, 8, 12, 40)
_MAIN_HEADS = ((32, 32), (64, 64), (128, 128), (256, 256), (192, 128), (512, 512), (576, 512), (64, 512))
_OTHER_HEADS = (
    *((d, d) for d in (8, 16, 24, 40, 48, 56, 72, 80, 80, 88, 96, 96, 104, 112, 120, 144, 160, 192, 192, 224)),
    *((d, d) for d in (20, 37, 50, 100, 127, 130, 320, 384, 576, 1024)),
    *((64, 32), (96, 64), (128, 64), (128, 96), (256, 128), (320, 256), (32, 64), (64, 128), (64, 256), (128, 256)),
)
_VIEWS = (
    *[name for name in VIEWS if name not in ("reversed", "latent", *SIDE_VIEWS)],
    *["bnhd"] * 4,
    *["shared", "fused"] * 2,
)
_VIEWS_OF = {"side": "mask bias", "padded": "mask bias", "expanded": "mask bias", "sliced": "page_table key_indices"}
_OF_SERVERS = (PACKED, "scale", "window", "softcap", "alibi_slopes", "sinks", "qv", "key_indices")
_PARTS = {part: [name for name in TWISTS if TWISTS[name].part == part] for part in (x.part for x in TWISTS.values())}
_SHARES = {"scores": 0.45, "storage": 0.3, "lengths": 0.65, "hiding": 0.75}  # of the calls that can have such a twist
_STRICT_SHARE, _BACKWARD_SHARE = 0.06, 0.4
DULL = frozenset(("keyless", "flat", "axes-bhq1", "axes-b111", "window-zero", "hidden-best", "high", "products"))


class Facts(NamedTuple):
    """What holds of a call. A combination has `size` facts, of which one may be a detail, and counts for one `kind`."""

    main: list[Hashable]  # those that choose a path
    details: list[Hashable]
    kind: Hashable
    size: int = 3
    larger: bool = True  # whether those of one more fact count too
    pairs: bool = False  # whether two details count as a combination
    sure: Hashable = None  # for each value of this, one call is taken before all others


class TwistedDice(Dice):
    """Its calls are small in most of their sizes, so that one or two of them can be large."""

    def __init__(self, limits: Limits, name: str) -> None:
        super().__init__(limits, name, far=False)
        self.option_shares = (0.08, 0.2, 0.35) if len(self.switches) > 12 else (0.12, 0.3, 0.5)
        self.backward_share, self.uses = _BACKWARD_SHARE, Counter[str]()
        self.heads = [
            [x for x in each if max(x) <= limits.widest] or [(64, 64)] for each in (_MAIN_HEADS, _OTHER_HEADS)
        ]

    def row(self) -> Row:
        row = super().row()
        if "qv" in row.present and self.limits.widest >= 512 and self.random() < 0.5:
            row = row._replace(shape=self._latent(row.shape))
        settings = {name: x for name, x in row.settings.items() if name not in ("view", "gaps")}
        if self.random() < 0.5:
            settings.pop("level", None)
        if "kv_lens" in row.present and self.random() < 0.3:
            settings["garbage"] = True
        if row.backward and self.random() < 0.25:
            settings["dlse"] = True
        if view := not self.limits.contiguous and self.random() < 0.4 and self._view(row):
            settings["view"] = view
        row = row._replace(settings=settings)
        if settings.get("view") == "fused" and self.random() < 0.7:  # one projection gives as many keys as queries
            n = min(max(row.shape.nq, row.shape.nk), self.pick((24, 64, 65, 128)))
            row = row._replace(shape=self.limits.fit(replace(row.shape, nq=n, nk=n), square=n))
        strict = not row.backward and self.random() < _STRICT_SHARE
        if twists := self._twists(row, strict):
            settings["twist"] = twists
        return row._replace(strict=strict and any(TWISTS[name].strict or TWISTS[name].empties for name in twists))

    def _present(self) -> set[str]:
        """Servers have the most paths, so more calls are theirs: in pages, mostly causal, and with few options."""
        present = super()._present()
        if "page_table" in self.taken and self.random() < 0.15:
            present &= {*_OF_SERVERS, *self.limits.always}
            present |= {"page_table", "kv_lens", *({"causal"} & self.taken if self.random() < 0.6 else ())}
        return present

    def _latent(self, shape: Shape) -> Shape:
        """As in DeepSeek's models."""
        wish = Shape(min(shape.b, 3), self.pick((8, 16, 16, 32, 64, 128)), 1, shape.nq, shape.nk, 64, 512)
        return self.limits.fit(wish, square=shape.nk) if shape.nq <= 16 else shape

    def _view(self, row: Row) -> str:
        sides = [view for view, names in _VIEWS_OF.items() if not row.present.isdisjoint(names.split())]
        sides += ["side", "padded", "expanded"] * row.backward + ["latent"] * 3 * ("qv" in row.present)
        return str(self.pick(sides if sides and self.random() < 0.35 else _VIEWS))

    def _twists(self, row: Row, strict: bool) -> tuple[str, ...]:
        """A strict call has one for which the strict tier asks more, and few others, which the core tier has."""
        outline = row.outline(self.limits)
        top_left = "q_offset" in row.present and self.random() < 0.3  # as PyTorch aligns
        chosen = {"q_offset": "offset-zero"} if top_left and row.shape.nq > 1 else {}
        for part, names in _PARTS.items():
            if part not in chosen and self.random() < _SHARES.get(part, 0.6) / (1 + 2 * strict):
                fitting = [name for name in names if not TWISTS[name].strict and TWISTS[name].fits(outline)]
                chosen |= {part: self._rare(fitting)} if fitting else {}
        if strict:
            empties = self.random() < 0.6
            names = [name for name, x in TWISTS.items() if (x.empties if empties else x.strict) and x.fits(outline)]
            if names:
                name = self._rare(names)
                chosen[TWISTS[name].part] = name
        return tuple(chosen[part] for part in _PARTS if part in chosen)

    def _rare(self, names: list[str]) -> str:
        """A twist that few calls can have gets its turn where it can."""
        name: str = min((self.pick(names) for _ in range(4)), key=self.uses.__getitem__)
        self.uses[name] += 1
        return name

    def _shape(self, fewest_kv_heads: int, serving: bool) -> Shape:
        queries = self.pick(_STEPS if serving else _QUERIES)
        nq, nk = self._length(queries, 16, 1), self._length(self.pick(_KEYS), 32, 1)
        if self.limits.equal_lengths or (1 < nq < 2048 and self.random() < 0.2):
            nk = nq = max(min(nq, 1100), min(nk, 300)) if self.limits.equal_lengths else nq
        d, dv = self.pick(self.heads[self.random() < 0.35])
        if self.limits.head_dims:
            d = dv = self.pick(self.limits.head_dims)
        b, hkv, group = map(self.pick, (_BATCHES, _KV_HEADS, _GROUPS))
        for _ in range(8):  # the sizes give way in a random order
            if b * hkv * (group * nq * (nk + d + dv) + nk * (d + dv) // 3) < 2**18:
                break
            b, hkv, group = (min(n, self.pick((1, 2, 2, n, n, n))) for n in (b, hkv, group))
        return self.limits.fit(Shape(b, hkv * group, hkv, nq, nk, d, dv), square=nk, turn=self.pick(range(12)))

    @staticmethod
    def facts(row: Row) -> Facts:
        """The backward pass and the strict tier are kinds of their own. So are calls that would hide most faults,
        since they stand in for no other. Those and the strict ones have no fours."""
        dull = row.shape.nk < 16 or not DULL.isdisjoint(row.settings.get("twist", ()))
        return Facts(*_facts(row), (row.backward, row.strict, dull), larger=not row.strict and not dull)


def storage_of(row: Row) -> Hashable:
    present = row.present
    return "storage", PACKED in present, "page_table" in present, "kv_lens" in present and PACKED not in present


def _facts(row: Row) -> tuple[list[Hashable], list[Hashable]]:
    s, present, settings = row.shape, row.present, row.settings
    group, head = s.hq // s.hkv, (s.d, s.dv)
    sizes = {"batch": s.b > 1, "group": group > 1, "KV heads": s.hkv > 1, "views": "view" in settings}
    main: list[Hashable] = [
        ("queries", bisect_left((1, 8, 64), s.nq)),
        storage_of(row),
        head if head in _MAIN_HEADS else ("another head size", s.d == s.dv),
        ("keys", bisect_left((128, 512), s.nk)),
        row.dtype,
        *filter(sizes.get, sizes),
        *(name for name in SWITCHES if name in present),
        *[("kv", settings.get("kv"))] * ("kv" in settings),
        *["top-left"] * ("offset-zero" in settings.get("twist", ())),
        *["not causal"] * ("causal" not in present),
    ]
    rare = {
        ("few queries", bisect_left((4, 8, 16), s.nq)): 1 < s.nq <= 16,
        ("keys", bisect_left((1, 15, 1024, 2048, 4096), s.nk), "rare"): not 15 < s.nk <= 1024,
        ("batch", bisect_left((8, 32), s.b)): s.b > 4,
        ("group", bisect_left((8, 16, 32), group), group & (group - 1) == 0): group not in (1, 2, 4, 8),
        ("heads", bisect_left((32, 64), s.hq)): s.hq > 16,
        ("head", bisect_left((31, 64, 128, 256), s.d), s.d % 8 > 0, s.d > s.dv, s.d < s.dv): head not in _MAIN_HEADS,
        ("page", bisect_left((1, 15, 16, 63, 128), page := settings.get("page_size", 0)), page & (page - 1) > 0): page,
        ("last tile", s.nk % 32, s.nk % 128 == 64): s.nk % 32 < 2,
        "lone last row": s.nq > 1 and s.nq % 64 == 1,
        ("lengths", s.nq == s.nk): s.nq >= s.nk,
        ("many queries", s.nq > 512): s.nq > 128,
    }
    named = [(name, x) for name, x in settings.items() if name not in ("kv", "page_size", "twist")]
    return main, [*filter(rare.get, rare), *named, *settings.get("twist", ())]


@cache
def _members(main: int, details: int, size: int) -> Array:
    """`[size, combinations]`: of `size` facts, of which only the last may be a detail."""
    with_a_detail = (
        (*some, n) for some, n in product(combinations(range(main), size - 1), range(main, main + details))
    )
    return np.array([*combinations(range(main), size), *with_a_detail], np.intp).reshape(-1, size).T


def combinations_in(calls: Iterable[Facts]) -> list[Array]:
    """For each call, a number for each combination of its facts. A few combinations share a number."""
    codes = iter((np.random.PCG64(0).random_raw(1024) % CELLS).tolist())
    known: dict[Hashable, int] = {}
    found = []
    for call in calls:
        facts, main, details = [*call.main, *call.details, ("kind", call.kind)], len(call.main), len(call.details)
        known |= {fact: next(codes) for fact in facts if fact not in known}
        numbers = np.array([known[fact] for fact in facts], np.int32)
        groups = [(_members(main, details, call.size), 0)]
        groups += [(_members(main, details, call.size + 1), CELLS)] * call.larger
        groups += [(_members(details, 0, 2) + main, 0)] if call.pairs else []
        found.append(np.concatenate([(numbers[x].sum(0, np.int32) + numbers[-1]) % CELLS + at for x, at in groups]))
    return found
