"""Measures one shape of a suite: prepare each contender, judge its answer, then time those that passed."""

from __future__ import annotations

import functools
import math
import timeit
import warnings
from collections.abc import Callable

import numpy as np
import torch

import tilewise
from tilewise.bench import machine
from tilewise.bench.contenders import PEERS, Contender, Run, ours
from tilewise.bench.results import OURS, Entry, Row
from tilewise.bench.shapes import Shape
from tilewise.bench.suites import PLAIN, Suite
from tilewise.bench.timing import interleave, working_on
from tilewise.bench.workload import Workload


def _copies(suite: Suite, shape: Shape) -> int:
    """Decoding on a GPU rotates through caches that together overflow L2, as the layers of a model do."""
    if suite.work == "decode" and suite.device == "cuda":
        return math.ceil(3 * machine.last_cache_bytes("cuda") / shape.cache_bytes)
    return 1


def _in_turn(runs: list[Run]) -> None:
    for run in runs:
        run()


def measure(suite: Suite, shape: Shape, rounds: int) -> Row:
    device, threads = suite.device, torch.get_num_threads()
    if suite.work == "decode":
        row = Row(shape.label, shape.cache_bytes, machine.peak_bandwidth(device, threads))
    else:
        flops = shape.flops * (2.5 if suite.work == "backward" else 1)
        row = Row(shape.label, flops, machine.peak_flops(device, shape.dtype, threads))
    copies = _copies(suite, shape)

    with working_on(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch explains at length why a back end refuses a shape
        shapes = {name: shape.plain() if name == PLAIN else shape for name in (OURS, *suite.peers)}
        works = {s: [Workload(s, device, suite.work == "backward") for _ in range(copies)] for s in {*shapes.values()}}
        if suite.work == "backward":
            works[shape][0].thin_dout()

        functions: dict[str, Callable[[], object]] = {}
        used: dict[str, float | None] = {}
        for name, its_shape in shapes.items():
            contender: Contender = PEERS.get(name) or functools.partial(ours, suite.backend)
            try:
                runs = [contender(work) for work in works[its_shape]]
                answer = runs[0]()
            except Exception as error:
                if name not in PEERS:
                    raise
                row.left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
                continue
            used[name] = works[its_shape][0].budget_used(answer) if answer else None
            if row.admits(name, used[name]):
                functions[name] = functools.partial(_in_turn, runs)

        if suite.work == "backward":
            works[shape][0].fill_dout()
        for name, timing in interleave(functions, device, rounds).items():
            row.entries[name] = Entry(timing.seconds / copies, timing.spread, used[name])
    functions.clear()
    if device == "cuda":
        torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
    return row


def tiny_call_seconds() -> float:
    """The median time of a NumPy call with 4 queries, 4 keys and D = 16: nearly all of it is overhead."""
    x = np.random.default_rng(0).standard_normal((1, 1, 4, 16), np.float32)
    return float(np.median(timeit.repeat(lambda: tilewise.attention(x, x, x), number=100, repeat=51))) / 100
