"""Counts of what materialised and tiled attention hold, compute and move. Nothing here is measured.

docs/cost.md derives the formulas. ts/src/cost.ts is the same model, held to this one by shared vectors.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
STATE_BYTES = 4  # scores, m, total and acc are float32 on chip
MAX_SIZE = 2**40


@dataclass(frozen=True)
class Machine:
    """The two roofs: arithmetic in TFLOP/s, and main memory in GB/s."""

    tflops: float
    bandwidth: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 1e-9 <= value <= 1e9:
                raise ValueError(f"{name} is {value}; it must be a number from 1e-9 to 1e9")

    @property
    def ridge(self) -> float:
        """The FLOPs per byte above which arithmetic binds."""
        return 1e3 * self.tflops / self.bandwidth


# Nominal peaks of the SXM parts (the A100 has 40 GB): dense 16-bit TFLOP/s, float32 TFLOP/s, and GB/s.
GPUS = {"a100": (312.0, 19.5, 1555.0), "h100": (989.0, 67.0, 3350.0), "h200": (989.0, 67.0, 4800.0)}


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {' or '.join(choices)}")


def machine_of(gpu: str, dtype: str) -> Machine:
    _check_choice("gpu", gpu, GPUS)
    _check_choice("dtype", dtype, ELEMENT_BYTES)
    half, single, bandwidth = GPUS[gpu]
    return Machine(single if dtype == "float32" else half, bandwidth)


@dataclass(frozen=True)
class Cost:
    """One head's forward pass by one method. The last three fields are the roofline's prediction."""

    score_slots: int
    multiply_adds: int
    bytes_moved: int
    workspace_bytes: int
    on_chip_bytes: int
    flops_per_byte: float
    bound: Literal["memory", "arithmetic"]
    least_seconds: float


def _cost(machine: Machine, slots: int, multiply_adds: int, moved: int, workspace: int, on_chip: int) -> Cost:
    arithmetic = 2 * multiply_adds / (machine.tflops * 1e12)
    memory = moved / (machine.bandwidth * 1e9)
    bound: Literal["memory", "arithmetic"] = "memory" if memory > arithmetic else "arithmetic"
    intensity = 2 * multiply_adds / moved
    return Cost(slots, multiply_adds, moved, workspace, on_chip, intensity, bound, max(memory, arithmetic))


def _visits(n: int, tile: int, causal: bool) -> tuple[int, int]:
    """The keys that all blocks of queries read between them, and the scores that they compute."""
    earlier = (n - 1) // tile  # every block but the last, which may be ragged and always reads all keys
    keys = tile * earlier * (earlier + 1) // 2 if causal else earlier * n
    return keys + n, tile * keys + (n - earlier * tile) * n


def estimate(
    n: int, d: int, tile: int, *, dtype: str = "float16", causal: bool = False, machine: Machine | None = None
) -> dict[str, Cost]:
    """The cost of `materialised`, `tiled` and `tiled_cached` attention over n queries and n keys.

    `tiled` fetches K and V from main memory again for each block of queries. `tiled_cached` finds them in a
    cache after the first time. A real kernel lies between the two. The default machine is an H100.
    """
    for name, value in (("n", n), ("d", d), ("tile", tile)):
        if not isinstance(value, (int, Integral)) or not 1 <= value <= MAX_SIZE:
            raise ValueError(f"{name} is {value!r}; it must be an integer from 1 to 2**40")
    _check_choice("dtype", dtype, ELEMENT_BYTES)
    machine = machine or machine_of("h100", dtype)
    n, d, tile = int(n), int(d), int(min(tile, n))  # NumPy's integers would overflow
    size = ELEMENT_BYTES[dtype]
    keys, scores = _visits(n, tile, causal)
    on_chip = 3 * tile * d * size + tile * (tile + d + 2) * STATE_BYTES
    return {
        "materialised": _cost(machine, n * n, 2 * n * n * d, (4 * n * d + 4 * n * n) * size, n * n * size, 0),
        "tiled": _cost(machine, tile * tile, 2 * scores * d, (2 * n * d + 2 * keys * d) * size, 0, on_chip),
        "tiled_cached": _cost(machine, tile * tile, 2 * scores * d, 4 * n * d * size, 0, on_chip),
    }


# Figure 2 of Dao et al., "FlashAttention" (arXiv:2205.14135): GPT-2 medium, forward and backward, on an A100.
PAPER_N, PAPER_D, PAPER_HEADS = 1024, 64, 16 * 64
PAPER_BYTES = {"materialised": 40_300_000_000, "tiled": 4_400_000_000}


@dataclass(frozen=True)
class Traffic:
    """Counted bytes to and from main memory, for the paper's workload in float16."""

    work: str
    tile: int
    materialised: int
    tiled: int


def paper_traffic() -> list[Traffic]:
    """From one forward pass to the paper's whole training step, adding one cause of its 9x at a time."""
    square, slab = (2 * PAPER_HEADS * PAPER_N * width for width in (PAPER_N, PAPER_D))  # one N x N, one N x d
    # Backward reads P, writes dP, reads both, writes dS and reads it twice.
    backward = 7 * square + 8 * slab
    # Masking and dropout each read and write a matrix, both ways. Dropout also keeps one byte a score, and reads it.
    elementwise = 9 * square

    def row(work: str, tile: int, extra: int) -> Traffic:
        forward = {name: PAPER_HEADS * cost.bytes_moved for name, cost in estimate(PAPER_N, PAPER_D, tile).items()}
        # Tiled backward moves K, V, dK, dV and O once. For each tile of keys it reads Q, dO and dQ, and writes dQ.
        again = (5 + 4 * math.ceil(PAPER_N / tile)) * slab if extra else 0
        return Traffic(work, tile, forward["materialised"] + extra, forward["tiled"] + again)

    return [
        row("forward", 64, 0),
        row("+ backward", 64, backward),
        row("+ masking and dropout", 64, backward + elementwise),
        row("+ larger tiles", 128, backward + elementwise),
        row("+ larger tiles", 256, backward + elementwise),
    ]
