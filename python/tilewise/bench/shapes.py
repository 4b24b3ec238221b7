"""The shape of one timed call, and the grids of shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilewise.reference.contract.formats import ALL_DTYPES

GPU_TOKENS, GPU_WIDTH = 16384, 2048  # of a batch on the GPU's grid: B·N and H·D


@dataclass(frozen=True)
class Shape:
    dtype: str
    batch: int
    heads: int
    n: int  # keys
    d: int
    causal: bool = False
    queries: int | None = None  # None: as many as keys
    group: int = 1  # query heads for each KV head
    view: bool = False  # stored as [B, N, H, D]
    peaked: bool = False  # scores four times as spread
    window: int | None = None  # visible keys, ending at the query's own
    blocks: float | None = None  # the visible share of a block mask
    page: int | None = None
    dense: Literal["padded causal", "key padding", "bias", "learned bias"] | None = None  # a mask or a bias
    codes: str | None = None  # the 8-bit format of K and V
    scaled_per: str = "token"  # or "head", or "group" for every 32 values
    values: int = 0  # the width of V, if that is not `d`
    latent: int = 0  # the width of `qv` and of V, which lies in one cache with K
    indices: int | None = None  # the keys that each query picks
    documents: int | None = None  # causal ones of unequal lengths in each sequence, stated as `key_ranges`
    name: str = ""  # of the work that models do with this shape

    @property
    def nq(self) -> int:
        return self.n if self.queries is None else self.queries

    @property
    def dv(self) -> int:
        return self.latent or self.values or self.d

    @property
    def document_lengths(self) -> list[int]:
        """They grow evenly, so that the last is about three times as long as the first."""
        count = self.documents or 1
        ends = [self.n * i * (i + count) // (2 * count**2) for i in range(count + 1)]
        return [stop - start for start, stop in itertools.pairwise(ends)]

    @property
    def unpadded(self) -> list[int]:
        """The keys of each sequence under a padding mask. They run evenly from all of them down to half."""
        return [self.n - self.n * b // (2 * max(self.batch - 1, 1)) for b in range(self.batch)]

    @property
    def visible(self) -> float:
        """The share of the scores that are not hidden."""
        if self.dense in ("padded causal", "key padding"):
            shares = [length / self.n for length in self.unpadded]
            return sum(x - x * x / 2 if self.dense == "padded causal" else x for x in shares) / self.batch
        if self.documents:
            return sum(length**2 for length in self.document_lengths) / 2 / self.n**2
        if seen := self.window or self.indices:
            return seen / self.n
        return self.blocks or (1 - self.nq / self.n / 2 if self.causal else 1)

    @property
    def flops(self) -> float:
        """Of the forward pass."""
        return 2 * self.batch * self.heads * self.nq * self.n * (self.d + self.latent + self.dv) * self.visible

    @property
    def cache_bytes(self) -> int:
        """Of K and V, without their scales."""
        rows = self.batch * self.heads // self.group * self.n
        return rows * (self.d + self.dv) * ALL_DTYPES[self.codes or self.dtype].itemsize

    @property
    def label(self) -> str:
        marks = {
            f"Nq={self.queries}": self.queries,
            "causal": self.causal,
            f"group={self.group}": self.group > 1,
            "BNHD": self.view,
            "peaked": self.peaked,
            f"window={self.window}": self.window,
            f"blocks={self.blocks}": self.blocks,
            f"page={self.page}": self.page,
            f"{self.dense}": self.dense,
            f"{self.codes} per {self.scaled_per}": self.codes,
            f"Dv={self.values}": self.values,
            f"latent={self.latent}": self.latent,
            f"indices={self.indices}": self.indices,
            f"documents={self.documents}": self.documents,
        }
        sizes = f"{self.dtype} B={self.batch} H={self.heads} N={self.n} D={self.d}"
        label = " ".join([sizes, *(mark for mark, is_set in marks.items() if is_set)])
        return f"{self.name}: {label}" if self.name else label

    def plain(self) -> Shape:
        """The same call with a cache in the dtype of q. If it has that already: with all the keys, and no pages."""
        return replace(self, window=None, blocks=None, page=self.page if self.codes else None, codes=None)

    @property
    def is_floor(self) -> bool:
        """Whether it is one of the four shapes of a quick run."""
        usual = Shape(self.dtype, self.batch, self.heads, self.n, self.d, self.causal)
        return self == usual and self.n in (2048, 4096) and self.d in (64, 128) and self.dtype != "float16"


@dataclass(frozen=True)
class Batch:
    """Sequences of different lengths that are packed into one call. Each has a batch size of 1."""

    label: str
    sequences: tuple[Shape, ...]
    is_floor = False

    @property
    def dtype(self) -> str:
        return self.sequences[0].dtype

    @property
    def flops(self) -> float:
        return sum(shape.flops for shape in self.sequences)


def gpu_shape(dtype: str, n: int, d: int, causal: bool = False) -> Shape:
    return Shape(dtype, max(1, GPU_TOKENS // n), GPU_WIDTH // d, n, d, causal)


def cpu_shape(dtype: str, n: int, d: int, causal: bool = False) -> Shape:
    return Shape(dtype, 1, 8, n, d, causal)


def gpu_grid(dtype: str, lengths: Iterable[int] = (1024, 4096, 16384)) -> list[Shape]:
    grid = [gpu_shape(dtype, n, d, c) for d, c, n in itertools.product((64, 128, 256), (False, True), lengths)]
    return grid + [
        shape
        for causal in (False, True)
        for shape in _variations(gpu_shape(dtype, 4096, 128, causal), gpu_shape(dtype, 3001, 64, causal))
    ]


def cpu_grid(dtype: str, causal: bool) -> list[Shape]:
    grid = [cpu_shape(dtype, n, d, causal) for d, n in itertools.product((64, 128), (512, 4096))]
    return grid + _variations(cpu_shape(dtype, 1024, 128, causal), cpu_shape(dtype, 1001, 64, causal))


def _variations(base: Shape, ragged: Shape) -> list[Shape]:
    """Shapes off the grid, so that a kernel tuned for the grid alone would show."""
    changes = replace(base, group=4), replace(base, d=80), replace(base, d=96), replace(base, view=True)
    return [ragged, *changes, replace(base, peaked=True)]


def decoding(batch: int, n: int, dtype: str = "bfloat16", page: int | None = None) -> Shape:
    return Shape(dtype, batch, 32, n, 128, queries=1, group=4, page=page)


def sparse(full: Shape) -> list[Shape]:
    return [replace(full, window=256), replace(full, blocks=0.1)]
