"""Covering arrays: few calls, among which every two or three values of different features meet.

Faults of real kernels lie on paths that a few conditions select together, such as pages, one query and D = 256. So many
random calls are drawn, and the one that adds the most new combinations for its cost is taken, again and again.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import combinations

import numpy as np

from ..contract.formats import FP8, Array
from ..contract.options import OPTIONS
from .drawn import SWITCHES, Dice, DrawnCase, Row
from .focused import ExtremeDice, ModelDice
from .limits import PACKED, Limits, Shape
from .twisted import CELLS, TwistedDice, combinations_in

_DRAWS = {2: 900, 3: 3500}  # by the number of features that must meet
_MAIN_WEIGHT = 120  # of a combination of main features, against one that has a detail
_USUAL_HEADS = {(32, 32), (64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)}
_NEARLY = 0.85  # of the most that another row promises, at which a row is taken
_WEIGHT_OF_FEWER = 4  # of a combination in the small calls, against one with a further fact


def _regime(row: Row) -> Hashable:
    """Shapes with a path of their own: whole tiles on both sides, or a server's step, by its number of tokens."""
    s = row.shape
    if "page_table" in row.present and s.b > 1 and s.nq <= 16:
        return "step", bisect_left((1, 4, 8), s.nq)
    return s.nq % 64 == s.nk % 64 == 0


def _main_features(row: Row) -> tuple[Hashable, ...]:
    s, present, view = row.shape, row.present, row.settings.get("view")
    return (
        bisect_left((1, 8, 128), s.nq),
        bisect_left((128, 1024, 8191, 2**15), s.nk),
        s.b > 1,
        bisect_left((1, 8), s.hq // s.hkv),
        (s.d, s.dv) if (s.d, s.dv) in _USUAL_HEADS else s.d > 256,
        _regime(row),
        (PACKED in present, "page_table" in present, "kv_lens" in present and PACKED not in present),
        view and view == "shared",
        row.dtype,
        row.settings.get("kv"),
        row.backward,
        *((name in present, name == "window" and "open_right" in row.settings) for name in SWITCHES),
    )


def _details(row: Row) -> tuple[Hashable, ...]:
    s, settings = row.shape, row.settings
    return (
        bisect_left((0, 8, 16, 63, 128), settings.get("page_size", 0)),
        min(s.nk % 32, 2),
        (s.nq > s.nk) - (s.nq < s.nk),
        bisect_left((4, 16, 64, 256), s.nq),
        bisect_left((32, 512, 4095), s.nk),
        bisect_left((2, 4), s.b),
        bisect_left((8, 32), s.hq),
        s.hkv > 1,
        bisect_left((32, 64, 128, 256), s.d),
        (s.d > s.dv) - (s.d < s.dv) or (s.d % 8 > 0 and "odd"),
        *(settings.get(name) for name in ("view", "level", "garbage", "gaps", "freed")),
    )


def is_screened(shape: Shape) -> bool:
    """Whether a forward case is large enough to gain from computing budgets only for the rows that lie furthest off."""
    rows, heads = shape.b * shape.hq * shape.nq, shape.b * shape.hkv
    return (rows > 8 or heads > 1) and rows * (shape.nk + shape.dv) + heads * shape.nk * shape.d // 4 > 2**15


def _cost(row: Row) -> float:
    """Roughly in milliseconds, to make the case, to run a kernel in NumPy, and to judge it."""
    s, width = row.shape, row.shape.d + row.shape.dv
    spare = 4 * row.settings.get("page_size", 0) // s.b  # the pages that no key fills
    head, queries = (s.nk + spare) * width, s.b * s.hq * s.nq * width
    keys, runs = s.b * s.hkv * head, 1 if row.present.isdisjoint(("kv_lens", PACKED)) else s.b
    if row.backward:
        return 5 + runs + (800 * s.scores + 250 * keys + 450 * queries + 60 * s.b * s.hq * head) / 1e6
    keys *= 3 if row.dtype == FP8 or "kv" in row.settings or "k_scale" in row.present else 1
    keys += s.b * s.hq * head // 3  # simple kernels repeat K and V for each head of a group
    keys += s.b * s.hkv * s.nq * min(s.nk, 256) * width * ("key_indices" in row.present)  # each query gathers its own
    score = 20 + 4 * len(row.present)
    if is_screened(s):
        return 3 + runs / 2 + (s.scores * (score + width / 16) + 10 * keys + 20 * queries + 15 * head) / 1e6
    return 3 + runs / 2 + (8 * score * s.scores + 20 * keys + 50 * queries) / 1e6


def _numbered(values: Sequence[tuple[Hashable, ...]]) -> Array:
    """`[feature, row]`: each row's value as a small number, for the features that have more than one."""
    columns = []
    for column in zip(*values, strict=True):
        numbers = {value: number for number, value in enumerate(dict.fromkeys(column))}
        columns += [[numbers[value] for value in column]] * (len(numbers) > 1)
    return np.array(columns, np.int32).reshape(-1, len(values))


class _Choice:
    """Numbers the combinations of `strength` features, with at most one detail."""

    def __init__(self, rows: list[Row], strength: int) -> None:
        main, details = (_numbered([features(row) for row in rows]) for features in (_main_features, _details))
        self.features, values = len(main), np.concatenate([main, details])
        strength = min(strength, len(main) + 1)
        groups = [each for each in combinations(range(len(values)), strength) if sum(n >= len(main) for n in each) < 2]
        members, counts = np.array(groups, int).reshape(-1, strength).T, values.max(1) + 1
        sizes = counts[members].prod(0)
        cells = np.zeros((len(groups), len(rows)), np.int32)
        for member in members:
            cells *= counts[member, None]
            cells += values[member]
        cells += (np.cumsum(sizes) - sizes)[:, None]
        self.cells = cells.T.copy()
        self.open = np.repeat(np.where(members[-1] < len(main), _MAIN_WEIGHT, 1), sizes).astype(np.int8)

    def take(self, index: int) -> None:
        self.open[self.cells[index]] = 0


def _most_telling(
    rows: list[Row], cells: Sequence[Array] | Array, worths: Array, budget: float, thrift: float = 1
) -> list[Row]:
    """Rows to take within the budget. `cells` are each row's combinations, and `worths` falls to 0 for those covered.

    A row with many combinations has many options, which hide each other's faults and keep a kernel off its fast paths,
    so each counts for less. Those of the dear backward pass count twice. A row's gain only falls, so it is looked at
    again only when it promises more than any other. With less `thrift`, dear rows wait less long for their turn.
    """
    costs = np.array([_cost(row) for row in rows])
    prices = costs**thrift * np.sqrt([len(each) for each in cells]) / [1 + row.backward for row in rows]
    queue = [(-math.inf, index) for index in np.flatnonzero(costs <= budget / 3).tolist()]
    taken = []
    while queue:
        index = heapq.heappop(queue)[1]
        if costs[index] > budget or not (gain := worths.take(cells[index]).sum() / prices[index]):
            continue
        if queue and gain < -_NEARLY * queue[0][0]:
            heapq.heappush(queue, (-gain, index))
        else:
            taken.append(rows[index])
            worths[cells[index]] = 0
            budget -= costs[index]
    return taken


def _array(limits: Limits, seed: int, strength: int, given: list[Row]) -> list[Row]:
    """The rows that are taken besides those `given`. More features get more time, as the fixed cases do."""
    dice = Dice(limits, f"{seed} {strength}", far=strength > 2)
    rows = given + [row for row in (dice.row() for _ in range(_DRAWS[strength])) if row.is_inside(limits)]
    if not rows:
        return []
    choice = _Choice(rows, strength)
    for index in range(len(given)):
        choice.take(index)
    n = min(max(choice.features, 8), 22)
    budget = 30 * n + 400 if strength == 2 else (16 * n**2 + 2200) * (0.55 + 0.2 * _breadth(limits))
    return _most_telling(rows, choice.cells, choice.open, budget)


def _breadth(limits: Limits) -> float:
    """About how many times as long the fixed cases take as they do for one dtype and the forward pass."""
    extended = sum(option.extended and limits.takes(name) for name, option in OPTIONS.items())
    return len(limits.dtypes) * (1 + limits.backward / 4) + min(extended + len(limits.kv_dtypes), 8) / 2


def _small(dice: TwistedDice, budget: float, draws: float, thrift: float = 1) -> list[Row]:
    """`budget` is in milliseconds for each option that the target takes, and `draws` are for each millisecond."""
    budget *= min(len(dice.taken) + 4, 16)
    rows = [row for row in (dice.row() for _ in range(int(budget * draws))) if row.is_inside(dice.limits)]
    worths = np.repeat(np.array([_WEIGHT_OF_FEWER, 1], np.int8), CELLS)
    facts = [dice.facts(row) for row in rows]
    cells, sure = combinations_in(facts), dict[Hashable, Row]()
    for cost, index in sorted((_cost(row), index) for index, row in enumerate(rows) if facts[index].sure):
        if facts[index].sure not in sure and cost <= budget / 3:
            sure[facts[index].sure] = rows[index]
            worths[cells[index]] = 0
            budget -= cost
    return [*sure.values(), *_most_telling(rows, cells, worths, budget, thrift)]


def _twisted(limits: Limits, seed: int) -> list[Row]:
    breadth = _breadth(limits)
    return [
        *_small(
            TwistedDice(limits, f"{seed} twisted"), max(370 * breadth - 380 - 80 * limits.backward, 150 * breadth), 0.35
        ),
        *_small(ModelDice(limits, f"{seed} models"), max(100 * breadth - 130, 35 * breadth), 0.9, thrift=0.5),
        *_small(ExtremeDice(limits, f"{seed} extremes"), 22 * breadth * (1 + 1.3 * limits.backward), 0.8),
    ]


def covering(limits: Limits, seed: int, quick: bool = False) -> list[DrawnCase]:
    """The cases in which pairs of values meet, and unless `quick`, then those for triples and the small ones."""
    pairs = _array(limits, seed, 2, [])
    more = [] if quick else [*_array(limits, seed, 3, pairs), *_twisted(limits, seed)]
    return [*(row.case(limits, quick=True) for row in pairs), *(row.case(limits) for row in more)]
