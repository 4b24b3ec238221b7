"""The tensors of one shape, and the check of an answer against the budget.

A whole golden answer would take minutes, so a few rows of two heads are judged. Among thousands of unit-normal keys
a kernel could drop many and still pass, so each judged row gets dominant keys spread along all that it sees.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import torch

from tilewise.bench.quantising import quantise
from tilewise.bench.shapes import Batch, Shape
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import Expected, judge
from tilewise.reference.contract.arrays import to_numpy
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import FP8, Array
from tilewise.reference.contract.options import OPTIONS

Run: TypeAlias = Callable[[], dict[str, torch.Tensor]]  # one call, which returns the results to be judged

BLOCK = 128
JUDGED_ROWS, DOMINANT_KEYS = 2, 8


class Workload:
    """`q`, `k`, `v` and `dout` as `[B, H, N, D]`, and the `options` of `tilewise.attention`."""

    def __init__(self, shape: Shape, device: str, backward: bool = False, training: bool = False) -> None:
        self.shape, self.device, self.backward = shape, device, backward
        self.training = training  # the backward pass is timed together with the forward pass
        self._random = torch.Generator(device).manual_seed(0)
        kv_heads = shape.heads // shape.group
        self.q = self._normal(shape.heads, shape.nq, shape.d).mul_(4 if shape.peaked else 1)
        if shape.latent:
            self.v, self.k = self._normal(kv_heads, shape.n, shape.dv + shape.d).split([shape.dv, shape.d], -1)
        else:
            self.k, self.v = self._normal(kv_heads, shape.n, shape.d), self._normal(kv_heads, shape.n, shape.dv)
        self.dout = self._normal(shape.heads, shape.nq, shape.dv) if backward else None
        self.options = self._options()

        self._samples = [(shape.batch - 1, shape.heads - 1, slice(max(0, shape.nq - JUDGED_ROWS), shape.nq))]
        if shape.batch * kv_heads > 1:
            first = shape.nq // 3 // JUDGED_ROWS * JUDGED_ROWS  # so that the rows share one block of a block mask
            self._samples.append((0, 0, slice(first, min(first + JUDGED_ROWS, shape.nq))))
        for b, h, rows in self._samples:
            for row in range(rows.start, rows.stop):
                self._plant_dominant_keys(b, h, row)
        if shape.codes:
            for name in "qkv" if shape.dtype == FP8 else "kv":
                codes, self.options[f"{name}_scale"] = quantise(
                    getattr(self, name).float(), shape.codes, shape.scaled_per
                )
                setattr(self, name, codes)

    def _normal(self, heads: int, n: int, d: int) -> torch.Tensor:
        shape = self.shape
        sizes = (shape.batch, n, heads, d) if shape.view else (shape.batch, heads, n, d)
        dtype = torch.bfloat16 if shape.dtype == FP8 else getattr(torch, shape.dtype)  # it is quantised later
        x = torch.randn(sizes, generator=self._random, device=self.device, dtype=dtype)
        return x.transpose(1, 2) if shape.view else x

    def _options(self) -> dict[str, Any]:
        shape, device, keys = self.shape, self.device, torch.arange(self.shape.n, device=self.device)
        options: dict[str, Any] = {"causal": True} if shape.causal else {}
        if shape.window:
            options["window"] = (shape.window - 1, 0)
        if shape.blocks:
            count = math.ceil(shape.n / BLOCK)
            order = torch.rand(shape.heads, count, count, generator=self._random, device=device).argsort(-1)
            options["block_mask"] = order < round(shape.blocks * count)
        if shape.dense in ("bias", "learned bias"):
            sizes = 1, shape.heads, shape.nq, shape.n
            options["bias"] = torch.randn(sizes, generator=self._random, device=device, dtype=self.q.dtype)
        elif shape.dense:
            mask = keys < torch.tensor(shape.unpadded, device=device).view(-1, 1, 1, 1)
            options["mask"] = mask & (keys <= keys[:, None]) if shape.dense == "padded causal" else mask
        if shape.latent:
            options["qv"] = self._normal(shape.heads, shape.nq, shape.latent)
        if shape.indices:
            merits = torch.rand(shape.batch, 1, shape.nq, shape.n, generator=self._random, device=device)
            options["key_indices"] = merits.topk(shape.indices).indices.int()
        if shape.documents:
            lengths = torch.tensor(shape.document_lengths, device=device)
            starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
            options["key_ranges"] = torch.stack([starts, keys + 1], 1).view(1, -1, 1, 2).int()
        return options

    def _sampled(self, b: int, h: int, rows: slice) -> dict[str, Any]:
        """The options of some rows of one head, as those of a call of their own. The rows share one block."""
        firsts = {"B": b, "Hq": h, "Hkv": h // self.shape.group, "query blocks": rows.start // BLOCK}
        cuts = {axis: slice(first, first + 1) for axis, first in firsts.items()} | {"Nq": rows}
        options = self.options | {"q_offset": self.shape.n - self.shape.nq + rows.start}
        for name, x in self.options.items():
            if isinstance(x, torch.Tensor):
                axes = zip(OPTIONS[name].axes(x), x.shape, strict=True)
                options[name] = x[
                    tuple(cuts[axis] if axis in cuts and size > 1 else slice(None) for axis, size in axes)
                ]
        return options

    def _plant_dominant_keys(self, b: int, h: int, row: int) -> None:
        shape, query, options = self.shape, self.q[b, h, row].float(), self._sampled(b, h, slice(row, row + 1))
        end = shape.n - shape.nq + row + 1 if shape.causal or shape.window else shape.n
        keys = torch.arange(max(0, end - (shape.window or end)), end, device=self.device)
        if shape.documents:
            keys = keys[slice(*options["key_ranges"].flatten().tolist())]
        if shape.indices:
            keys = options["key_indices"].flatten()
        if shape.blocks:
            keys = keys[options["block_mask"].flatten()[keys // BLOCK]]
        if "mask" in options:
            keys = keys[options["mask"].flatten()[keys]]
        places = torch.linspace(row % JUDGED_ROWS, len(keys) - 1, DOMINANT_KEYS).long().tolist()
        score = math.log(len(keys)) + (8 if shape.peaked else 0)  # about as heavy as all the other keys together
        key = query * (score * (shape.d + shape.latent) ** 0.5 / query.square().sum())
        self.k[b, h // shape.group, keys[places]] = key.to(self.k.dtype)

    def pages(self) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """`k` and `v` as shuffled pages, with the options that address them."""
        shape, size = self.shape, self.shape.page or self.shape.n
        order = torch.randperm(shape.batch * shape.n // size, generator=self._random, device=self.device)

        def paged(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)[order]

        if shape.latent:
            v, k = paged(torch.cat([self.v, self.k], -1)).split([shape.dv, shape.d], -1)
        else:
            k, v = paged(self.k), paged(self.v)
        scales = ("k_scale", "v_scale") if shape.codes and shape.scaled_per != "head" else ()
        options = {name: paged(self.options[name]) for name in scales}
        lengths = torch.full((shape.batch,), shape.n, device=self.device)
        return k, v, options | {"page_table": order.argsort().view(shape.batch, -1).int(), "kv_lens": lengths.int()}

    def thin_dout(self) -> None:
        """Zero `dout` outside the judged rows, in place, so that those rows alone decide dk and dv."""
        assert self.dout is not None
        kept = [self.dout[sample].clone() for sample in self._samples]
        self.dout.zero_()
        for sample, rows in zip(self._samples, kept, strict=True):
            self.dout[sample] = rows

    def fill_dout(self) -> None:
        """Zeros would run faster than real data does."""
        assert self.dout is not None
        self.dout.normal_(generator=self._random)

    @cached_property
    def _expected(self) -> list[dict[str, Expected]]:
        found = []
        for b, h, rows in self._samples:
            options = {name: to_numpy(x) if torch.is_tensor(x) else x for name, x in self._sampled(b, h, rows).items()}
            k, v = (_one_head(x[b, h // self.shape.group]) for x in (self.k, self.v))
            dout = None if self.dout is None else _one_head(self.dout[b, h, rows])
            found.append(expect(Call(_one_head(self.q[b, h, rows]), k, v, options, dout=dout)))
        return found

    def budget_used(self, results: Mapping[str, torch.Tensor]) -> float:
        """The largest share of the budget that the judged part of `out`, or of a gradient, uses."""
        used = []
        for (b, h, rows), expected in zip(self._samples, self._expected, strict=True):
            for name, x in results.items():
                part = x[b, h // self.shape.group] if name in ("dk", "dv") else x[b % len(x), h, rows]
                used.append(judge(_one_head(part), expected[name]).used)
        return max(used)


class PackedWorkload:
    """`q`, `k` and `v` as `[tokens, H, D]`. The first, the middle and the last sequence are judged."""

    def __init__(self, batch: Batch, device: str) -> None:
        works = [Workload(shape, device) for shape in batch.sequences]
        self.q, self.k, self.v = (torch.cat([getattr(work, x)[0].transpose(0, 1) for work in works]) for x in "qkv")
        lengths = [shape.nq for shape in batch.sequences], [shape.n for shape in batch.sequences]
        starts = [[0, *itertools.accumulate(side)] for side in lengths]
        self.cu_seqlens_q, self.cu_seqlens_k = (torch.tensor(x, dtype=torch.int32, device=device) for x in starts)
        self.longest = tuple(map(max, lengths))  # queries and keys
        self._judged = [(works[b], slice(*starts[0][b : b + 2])) for b in {0, len(works) // 2, len(works) - 1}]

    def budget_used(self, results: Mapping[str, torch.Tensor]) -> float:
        return max(work.budget_used({"out": results["out"][rows].transpose(0, 1)[None]}) for work, rows in self._judged)


def _one_head(x: torch.Tensor) -> Array:
    return to_numpy(x)[None, None]
