"""Two more kinds of small calls, for conditions that are too rare among the twisted ones to meet every path.

One kind has the sizes of served models, for which libraries keep a kernel each. The other has extreme scores, which
turn a slip in the last tile, or in one path's arithmetic, into an overflow.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable

from ..contract.formats import EIGHT_BIT, FP8
from ..contract.scales import SCALES
from .drawn import SWITCHES, Row
from .families.twists import TWISTS
from .limits import Limits, Shape
from .twisted import DULL, Facts, TwistedDice, storage_of

_STEPS = (1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17, 33, 65)
_GROUPS = (1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 16, 16, 16, 24, 32, 32, 48, 64, 64, 64, 128, 128, 128, 128)
_HEADS = (
    (12, 12),
    (16, 16),
    (32, 32),
    (40, 40),
    (14, 2),
    (28, 4),
    (32, 8),
    (40, 8),
    (64, 8),
    (64, 4),
    (96, 8),
    (128, 8),
)
_HEAD_SIZES = (*[(64, 64), (128, 128)] * 3, *((d, d) for d in (32, 80, 96, 192, 256, 512)), (192, 128), (576, 512))
_PAGE_SIZES = (1, 8, 16, 16, 32, 64, 64, 128, 256)
_WIDE = (16, 32, 64, 128)  # groups that fill a tile of rows
_DETOURS = frozenset(SWITCHES) - {"causal", "scale", "qv", "out_dtype", *SCALES.values()}  # from the fastest kernels
_SHORT_KEYS = (*[(17, 64), (65, 160)] * 3, (257, 600))
_FEWEST_KEYS = ((17, 72), (17, 72), (130, 200))
_SPLIT_KEYS = ((1025, 1200), (1025, 1200), (2049, 2200), (4097, 4300))

_LENGTHS = (
    64,
    64,
    64,
    192,
    192,
    128,
    128,
    256,
    32,
    96,
    160,
    65,
    129,
    193,
    63,
    127,
    24,
    50,
    100,
    150,
    200,
    320,
    576,
    530,
)
_QUERIES = (1, 1, 1, 1, 2, 3, 4, 8, 16, 17, 32, 40, 64, 64, 65, 128)
_LEVELS = (-120, -120, 100, 0)  # without one, the call has huge products


class _FocusedDice(TwistedDice):
    """Its calls are all of the core tier, and have no twist that would hide a fault."""

    def _twists(self, row: Row, strict: bool) -> tuple[str, ...]:
        kept = (name for name in super()._twists(row, False) if name not in DULL and not TWISTS[name].empties)
        return tuple(name for name in kept if TWISTS[name].part != "scores" and self.random() < 0.5)

    def _fitted(self, b: int, hq: int, hkv: int, nq: int, nk: int, sizes: tuple[int, int]) -> Shape:
        d, dv = (self.pick(self.limits.head_dims),) * 2 if self.limits.head_dims else sizes
        d, dv = (d, dv) if max(d, dv) <= self.limits.widest else (128, 128)
        return self.limits.fit(Shape(b, hq, hkv, nq, nk, d, dv), square=nk, turn=self.pick(range(12)))


class ModelDice(_FocusedDice):
    """Its calls have the heads and pages of models, few options, and mostly short rows."""

    def __init__(self, limits: Limits, name: str) -> None:
        super().__init__(limits, name)
        self.option_shares, self.backward_share = (0.0, 0.06, 0.15), 0.04

    def _present(self) -> set[str]:
        return super()._present() | ({"causal"} & self.taken if self.random() < 0.5 else set())

    def _page_size(self) -> int:
        return super()._page_size() if self.limits.keys else int(self.pick(_PAGE_SIZES))

    def _shape(self, fewest_kv_heads: int, serving: bool) -> Shape:
        group = self.pick(_GROUPS)
        hkv = self.pick((1, 2)) if group <= 16 else 1
        heads = self.pick(_HEADS) if self.random() < 0.15 else (group * hkv, hkv)
        b, nq, keys = self.pick((1, 2, 2)), self.pick(_STEPS), self.pick(_SHORT_KEYS)
        if heads[0] > 16 and self.random() < 0.75:  # many heads are cheap only so
            b, nq, keys = self.pick((1, 1, 2)), self.pick((1, 1, 2, 3, 4)), self.pick(_FEWEST_KEYS)
        elif heads[0] <= 8 and nq <= 16 and self.random() < 0.4:
            keys = self.pick(_SPLIT_KEYS)
        nk = max(self._length(keys, 16, 1), nq)
        return self._fitted(b, heads[0], heads[1], nq, nk, self.pick(_HEAD_SIZES))

    @staticmethod
    def facts(row: Row) -> Facts:
        s, group = row.shape, row.shape.hq // row.shape.hkv
        kv, causal = row.settings.get("kv"), "causal" in row.present
        formats = ("kv", kv) if kv in EIGHT_BIT and row.dtype != FP8 else row.dtype
        main = [("queries", bisect_left((1, 4, 16), s.nq)), storage_of(row), formats, ("causal", causal)]
        detours = row.present & _DETOURS
        sure: Hashable = None
        if s.nq <= 4 and not row.backward:
            if group in _WIDE and not detours:
                sure = (group, formats, s.nq > 1, s.nq > 1 and causal, "page_table" in row.present)
            elif s.hq > 32 and s.nk > 128 and len(detours) == 1:
                sure = (*detours, causal)
        details: list[Hashable] = [
            ("group", group if group & (group - 1) == 0 else (group > 8, "uneven")),
            *[("split", s.nk > 4096)] * (s.nk > 1024),
            ("head", s.d, s.dv),
            *[("heads", bisect_left((16, 32, 64), s.hq))] * (s.hkv > 2),
            *[("page", row.settings.get("page_size"))] * ("page_size" in row.settings),
            *[("drafts", s.nq)] * (1 < s.nq <= 4),
            *["qv"] * ("qv" in row.present),
        ]
        return Facts(main, details, row.backward, pairs=True, sure=sure)


class ExtremeDice(_FocusedDice):
    """All scores of its calls lie far from 0, or a few are huge. The lengths end anywhere in a tile of 64 or 128."""

    def __init__(self, limits: Limits, name: str) -> None:
        super().__init__(limits, name)
        self.backward_share = 0.8

    def row(self) -> Row:
        row, level = super().row(), self.pick(_LEVELS)
        level = 0 if "softcap" in row.present and self.random() < 0.6 else level
        if level == max(_LEVELS) and self.random() < 0.4:  # for the calls that `facts` makes sure of
            s, d = row.shape, self.pick((64, 128, 256))
            row = row._replace(shape=self._fitted(2, s.hq, s.hkv, s.nq, s.nk, (d, d)))
        settings = {name: x for name, x in row.settings.items() if name != "level"}
        more = {"level": level} if level else {"twist": (*settings.get("twist", ()), "spikes")}
        return row._replace(settings=settings | more)

    def _shape(self, fewest_kv_heads: int, serving: bool) -> Shape:
        nq, nk = self.pick(_QUERIES), self.pick(_LENGTHS)
        nq = nk if nk <= 200 and self.random() < 0.12 else nq
        b, hq, hkv = self.pick(((1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 2, 2), (2, 2, 1), (2, 4, 2), (1, 8, 1)))
        return self._fitted(b, hq, hkv, nq, nk, self.pick((*[(64, 64), (128, 128)] * 3, (256, 256), (80, 80))))

    @staticmethod
    def facts(row: Row) -> Facts:
        """Each combination has the kind of scores and the pass besides, so two facts make four conditions."""
        s, present = row.shape, row.present
        sizes = {"batch": s.b > 1, "group": s.hq > s.hkv, "split": s.nk > 256, "not causal": "causal" not in present}
        main: list[Hashable] = [
            ("queries", bisect_left((1, 8), s.nq), s.nq % 64 == 0),
            ("last tile", s.nk % 128 if s.nk % 64 == 0 else min(s.nk % 32, 2) - 3),
            storage_of(row),
            ("head", s.d),
            row.dtype,
            *[("kv", row.settings.get("kv"))] * ("kv" in row.settings),
            *filter(sizes.get, sizes),
            *(name for name in SWITCHES if name in present),
        ]
        level = row.settings.get("level")  # a cap undoes it, so such a call stands in for no other
        larger = level == min(_LEVELS) and "softcap" not in present  # padding shows there, in the most ways
        names = sorted(present)  # each gets whole tiles for sure, and the sizes decide whose turn it is
        whole = larger and names and s.nq > 1 and s.nk % 64 == 0
        sure: Hashable = (row.backward, s.nk % 128, names[(s.nq + s.b + s.hq) % len(names)]) if whole else None
        if level == max(_LEVELS) and "softcap" not in present and s.b > 1:
            sure = (row.backward, row.dtype, s.d)  # each compiled kernel meets a high lse past the first sequence
        return Facts(main, [], (row.backward, level, bool(level) and "softcap" in present), 2, larger, sure=sure)
