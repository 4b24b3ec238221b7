"""Random calls inside a target's limits, for the `combination` families, and the same calls from their ids."""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from ..contract.formats import ALL_DTYPES, EIGHT_BIT, KV_DTYPES
from ..contract.options import OPTIONS, POSITIONAL
from ..contract.scales import SCALES
from .case import Case
from .coding import is_storable, needs_codes
from .families.combinations import FITTED
from .families.twists import TWISTS, Outline
from .limits import PACKED, Limits, Shape
from .narrowing import nearest_page_size
from .recipe import USUAL, on
from .storage import SIDE_VIEWS, VIEWS

FORWARD, BACKWARD, STRICT = "combination", "gradient-combination", "corner-combination"

_QUERIES = ((1, 1), (2, 8), (9, 128), (129, 520))
_KEYS = ((12, 128), (161, 1024), (1057, 6000), (8224, 17000))  # clear of each class's edge, whatever kv_lens takes off
_FAR_KEYS = ((32769, 34000), (65537, 67000))
_BATCHES = (1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 9, 17)
_KV_HEADS = (1, 1, 1, 1, 2, 2, 3, 4, 8)
_GROUPS = ((1,), (2, 2, 3, 4, 4, 5, 6, 7, 8, 8), (9, 9, 10, 12, 16, 16, 17, 24, 32, 48, 64))
_HEAD_SIZES = (
    (32,),
    (64,),
    (128,),
    (256,),
    (96, 96, 80, 80, 72, 112, 120),
    (192, 192, 160, 136, 224),
    (16, 16, 24, 40, 48, 56, 37, 59, 33),
)
_WIDE_SIZES = ((512,), (320, 384, 576, 768, 1024, 1024, 264))
_ODD_SIZES = (67, 100, 111, 127, 129, 255)
_PAGE_SIZES = ((1, 1, 2, 4, 7, 8), (16,), (32, 32, 24, 48), (64, 128, 96), (256, 512, 192))
_STORAGES = ((), ("kv_lens",), (PACKED,), ("page_table",), (PACKED, "page_table"))
_STRIDED = ("bnhd", "bnhd", "bnhd", "fused", "cache", "mixed", "unaligned", "stride2")
_NEED_TWO_HEADS = ("bnhd", "cache", "shared")  # with one, they are contiguous
_SETTINGS = ("view", "page_size", "level", "garbage", "gaps", "freed", "open_right", "twist", "kv", "dlse")
_FLAGS = ("garbage", "gaps", "freed", "open_right", "dlse")
_ID = re.compile(r"([a-z-]+)/(\w+)/b(\d+)-h(\d+)(?:on(\d+))?-q(\d+)-k(\d+)-d(\d+)(?:-dv(\d+))?(?:/(.+))?", re.ASCII)
_MOST_SCORES = 2**22 + 2**18  # as in the largest fixed case, so that a slow target needs no longer timeout
_MOST_ELEMENTS = 2**24

SWITCHES = tuple(name for name, each in OPTIONS.items() if each.finding and name not in ("kv_lens", "page_table"))
"""The options that are features by themselves. The other two are ways to store the keys."""


@dataclass(frozen=True)
class DrawnCase(Case):
    """One of the calls that change with the seed."""

    @property
    def plain(self) -> bool:
        """A target that refuses it has still met the family's faults elsewhere."""
        return False

    @property
    def catches(self) -> tuple[str, ...]:
        """It is aimed at no kind of fault, so it stands in for no fixed case."""
        return ()


class Row(NamedTuple):
    """A call in outline. `present` holds its options and `PACKED`, and `settings` what else its id names."""

    backward: bool
    dtype: str
    shape: Shape
    present: frozenset[str]
    settings: dict[str, Any]
    strict: bool = False

    def outline(self, limits: Limits) -> Outline:
        s, coded = self.shape, self.settings.get("kv", self.dtype) in EIGHT_BIT
        more = {"batch": s.b > 1, "queries": s.nq > 1, "backward": self.backward, "codes": coded}
        return Outline(self.present.union(self.settings, filter(more.get, more)), s, limits.scales)

    def case(self, limits: Limits, quick: bool = False) -> DrawnCase:
        s, fitted = self.shape, (*FITTED, "kv_lens", "page_table")
        options: dict[str, Any] = {name: None if name in fitted else USUAL for name in self.present - {PACKED}}
        settings = {name: self.settings[name] for name in _SETTINGS if name in self.settings}
        sizes: dict[str, Any] = {"b": s.b, "h": (s.hq, s.hkv), "d": s.d, "dv": s.dv}
        variant = on(s.nq, s.nk, quick=quick, packed=PACKED in self.present, **sizes | options | settings)
        index = zlib.crc32(variant.label.encode())
        family = STRICT if self.strict else BACKWARD if self.backward else FORWARD
        return DrawnCase(family, index, self.dtype, s, limits, variant)

    def is_inside(self, limits: Limits) -> bool:
        """Whether the contract has such a call, the target takes it, and it is not too large."""
        s, present, view = self.shape, self.present, self.settings.get("view")
        options, packed = [OPTIONS[name] for name in present - {PACKED}], PACKED in present
        if "page_table" in present:
            size = self.settings.get("page_size", 16)
            room = -(-s.nk // size) * size  # what the target will see
            if limits.page_size not in (None, size) or room != limits.fit_keys(room) or view == "fused":
                return False
            if limits.equal_lengths and room != s.nq:
                return False
        return (
            0 < s.scores <= _MOST_SCORES
            and s.b * (s.hq * s.nq + s.hkv * s.nk) * (s.d + s.dv) <= _MOST_ELEMENTS
            and present.issuperset(limits.always)
            and all(
                limits.takes(option.name)
                and present.issuperset(option.needs)
                and (option.packed or not packed)
                and (option.backward or not self.backward)
                for option in options
            )
            and (limits.packed or PACKED in limits.always or not packed)
            and (limits.backward or not self.backward)
            and not (view and limits.contiguous)
            and not (packed and view in SIDE_VIEWS and view != "sliced")
            and (self.backward or "dlse" not in self.settings)
            and is_storable(limits, self.dtype, self.settings.get("kv"), present, self.backward)
            and ("freed" not in self.settings or (limits.freed_pages and present >= {"window", "page_table"}))
        )


class Dice:
    """Draws rows, with each class of each feature about equally often. Some fall outside the limits.

    With `far`, a few have more than 2^15 keys.
    """

    def __init__(self, limits: Limits, name: str, far: bool) -> None:
        self.limits, self.random, self.far = limits, Random(name).random, far
        self.option_shares, self.backward_share = (0.15, 0.4, 0.6), 0.4
        self.taken = set(filter(limits.takes, OPTIONS))
        self.taken |= {PACKED} if limits.packed or PACKED in limits.always else set()
        self.switches = [name for name in SWITCHES if name in self.taken]
        self.storages = [each for each in _STORAGES if self.taken.issuperset(each)]
        longest = limits.max_length or math.inf
        self.queries = _up_to(_QUERIES, min(longest, limits.max_queries or math.inf))
        self.keys = _up_to(_KEYS, longest)
        if limits.equal_lengths:
            self.queries = self.keys = _up_to(
                (*_QUERIES[:3], *_KEYS[1:3]), self.queries[-1][1] if limits.max_queries else longest
            )

    def pick(self, values: Any) -> Any:
        return values[int(self.random() * len(values))]

    def row(self) -> Row:
        present, dtype = self._present(), self.pick(self.limits.dtypes)
        kv = self._formats(dtype, present)
        coded = (kv or dtype) in EIGHT_BIT
        backward = (
            self.limits.backward and "page_table" not in present and not coded and self.random() < self.backward_share
        )
        if backward:
            present = {name for name in present if name == PACKED or OPTIONS[name].backward}
        view = None if self.limits.contiguous else self.pick((None, None, None, "shared", *[self.pick(_STRIDED)] * 2))
        view = "latent" if view and "qv" in present and self.random() < 0.6 else view
        shape = self._shape(2 if view in _NEED_TWO_HEADS else 1, "page_table" in present and self.random() < 0.4)
        if "block_mask" in present and "block_size" in self.taken and (shape.nk < 512 or self.random() < 0.3):
            present.add("block_size")
        settings = {
            "view": view,
            "page_size": "page_table" in present and (self.limits.page_size or self._page_size()),
            "level": "softcap" not in present and not coded and self.pick((0, 0, 0, 0, 0, 0, -120, 100)),
            "garbage": "kv_lens" in present and self.random() < 0.3,
            "gaps": shape.b > 1 and not present.isdisjoint(("kv_lens", PACKED)) and self.random() < 0.3,
            "freed": self.limits.freed_pages and present >= {"window", "page_table"} and self.random() < 0.3,
            "open_right": "window" in present and "causal" not in present and self.random() < 0.4,
            "kv": kv,
        }
        settings = {name: value for name, value in settings.items() if value}
        return Row(backward, dtype, shape, frozenset(present), settings)

    def _page_size(self) -> int:
        size = int(self.pick(self.pick(_PAGE_SIZES)))
        return nearest_page_size(size, self.limits.keys) if self.limits.keys else size

    def _present(self) -> set[str]:
        """Some calls have few options, since kernels keep their fast paths for those."""
        share = self.pick(self.option_shares)
        present = {name for name in self.switches if self.random() < share}
        present.update(self.pick(self.storages), self.limits.always)
        if PACKED in present:
            present = {name for name in present if name == PACKED or OPTIONS[name].packed}
            present |= {"kv_lens"} & self.taken if self.random() < 0.15 else set()
        if "q_offset" in present and present.isdisjoint(POSITIONAL):
            present |= {"causal"} & self.taken
        return present.union(*(OPTIONS[name].needs for name in present - {PACKED}))

    def _formats(self, dtype: str, present: set[str]) -> str | None:
        """The dtype of K and V, if it is another. 8-bit tensors mostly get scales in `present`, and others seldom."""
        others = [name for name in self.limits.kv_dtypes if name in KV_DTYPES[dtype] and name != dtype]
        kv = self.pick(others) if others and (needs_codes(self.limits, ()) or self.random() < 0.5) else None
        for tensor, name in SCALES.items():
            if (dtype if tensor == "q" else kv or dtype) in EIGHT_BIT:
                present |= {name} & self.taken if self.random() < 0.85 else set()
            elif self.limits.scales != "any":
                present.discard(name)
        return kv

    def _shape(self, fewest_kv_heads: int, serving: bool) -> Shape:
        """A step of `serving` has several sequences, each with one token or a few drafted ones."""
        queries, keys = self.pick(self.queries), self.pick(self.keys)
        far = self.far and self.random() < 0.08  # past 16 bits, where only narrow heads and few rows are cheap
        if serving or far:
            queries = self.pick(((1, 1), (2, 8), (9, 16)) if serving else ((1, 1), (2, 8), (9, 32)))
            keys = self.pick(_FAR_KEYS) if far and not self.limits.equal_lengths else keys
        tries = 1 + (keys[0] > 1024) + (queries[0] * keys[0] > 2**16)  # where work is dear, the least draw counts
        nq, nk = self._length(queries, 16, tries), self._length(keys, 32, tries)
        if nq > 16 and nk > 32 and self.random() < 0.15:  # whole tiles
            nq, nk = (max(n // 64, 1) * 64 for n in (nq, nk))
        if self.limits.equal_lengths or (nq > 8 and nk <= 520 and (nq > 128) == (nk > 128) and self.random() < 0.4):
            nq = nk
        b, hkv, group = (
            min(self.pick(values) for _ in range(tries)) for values in (_BATCHES, _KV_HEADS, self.pick(_GROUPS))
        )
        if tries > 1 and self.random() < 0.6:  # and most have either a batch or a group, at their least
            b, hkv, group = self.pick(((1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 1, 2), (1, 1, 9)))
        b, hkv, d = max(b, 1 + serving), max(hkv, fewest_kv_heads), self._head_size()
        d, dv = self.pick([(d, d)] * 16 + [(d, self._head_size())] * 2 + [(192, 128), (192, 128), (576, 512)])
        if far:
            d = dv = 16
        elif d > self.limits.widest:
            d = dv = self._head_size()
        return self.limits.fit(Shape(b, hkv * group, hkv, nq, nk, d, dv), square=nk, turn=self.pick(range(12)))

    def _length(self, span: tuple[int, int], tile: int, tries: int) -> int:
        """Often a multiple of a tile, or one more."""
        low, high = span
        n = low + int((high + 1 - low) * min(self.random() for _ in range(tries**2)))
        tile *= self.pick((1, 2, 4))
        edge = -(-n // tile) * tile + self.pick((0, 1))
        return edge if edge <= high and self.random() < 0.6 else n

    def _head_size(self) -> int:
        classes = _HEAD_SIZES + _WIDE_SIZES * (self.limits.widest > 256)
        sizes = self.limits.head_dims or (_ODD_SIZES if self.random() < 0.04 else self.pick(classes))
        return int(self.pick(sizes))


def _up_to(spans: tuple[tuple[int, int], ...], most: float) -> list[tuple[int, int]]:
    return [(low, int(min(high, most))) for low, high in spans if low <= most] or [(1, int(most))]


def from_id(case_id: str, limits: Limits) -> DrawnCase | None:
    """The case with this id, under whichever seed it was drawn. None if the limits allow no such case."""
    if not (match := _ID.fullmatch(case_id)) or len(case_id) > 400:
        return None
    family, dtype, b, hq, hkv, nq, nk, d, dv, label = match.groups()
    shape = Shape(*map(int, (b, hq, hkv or hq, nq, nk, d, dv or d)))
    words = dict(word.partition("=")[::2] for word in (label or "").split("+") if word)
    present = frozenset(words.keys() & {*OPTIONS, PACKED})
    settings: dict[str, Any] = {name: True for name in _FLAGS if name in words}
    twists = tuple(words["twist"].split(",")) if "twist" in words else ()
    settings |= {"twist": twists} if twists else {}
    settings |= {"kv": words["kv"]} if words.get("kv") in ALL_DTYPES else {}
    settings |= {"view": words["view"]} if words.get("view") in VIEWS else {}
    numbers = {"level": r"-?\d{1,3}"} | ({"page_size": r"[1-9]\d{0,4}"} if "page_table" in present else {})
    settings |= {name: int(words[name]) for name, form in numbers.items() if re.fullmatch(form, words.get(name, ""))}
    row = Row(family == BACKWARD, dtype, shape, present, settings, family == STRICT)
    if dtype not in limits.dtypes or not (shape.hkv and shape.d and shape.dv) or shape.hq % shape.hkv:
        return None
    known = [TWISTS[name] for name in twists if name in TWISTS]
    parts = {each.part for each in known if each.fits(row.outline(limits)) and each.strict <= row.strict}
    if len(parts) < len(twists):
        return None
    inside = limits.fit(shape, square=shape.nk) == shape and row.is_inside(limits)
    return case if inside and (case := row.case(limits)).id == case_id else None
