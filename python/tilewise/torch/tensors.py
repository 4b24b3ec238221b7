"""What the ports need of torch: memory for their results, and its stream or its threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewise import _native
from tilewise._arrays import NativeCall
from tilewise.reference.contract.arrays import to_torch
from tilewise.reference.contract.formats import DTYPES, Array, dtype_name, round_to
from tilewise.reference.contract.options import OPTIONS

from . import layouts
from .threads import openmp_team

INDICES = (*(o.name for o in OPTIONS.values() if "int64" in o.dtypes), "cu_seqlens_q", "cu_seqlens_k")

# (shape, strides, dtype) -> a tensor, on the current device. Inductor's code allocates with these, which bypass the
# dispatcher and so take half the time of torch.empty.
EMPTY_STRIDED: dict[str, Callable[..., torch.Tensor]] = {
    device: getattr(torch._C._dynamo.guards, f"_empty_strided_{device}") for device in _native.PATHS
}


def from_numpy(x: Array) -> torch.Tensor:
    return to_torch(x, "cpu")


def common_device(arguments: dict[str, Any]) -> torch.device:
    """The device of the first tensor, where all the others must be. Index tensors may also be on the host."""
    first = next(iter(arguments))
    place: torch.device = arguments[first].device
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor) and x.device != place and not (name in INDICES and x.is_cpu):
            raise ValueError(f"{name} is on {x.device}; it must be on {place}, as {first} is")
    return place


def empty(first: torch.Tensor, layout: str, shape: tuple[int, ...], dtype: str, like: Any = None) -> torch.Tensor:
    """`Arrays.empty`, for a call with this first tensor and layout."""
    like, layout = (first, layouts.CONTIGUOUS) if like is None else (like, layout)
    x = layouts.new(shape, getattr(torch, dtype), like, layout)
    return x.fill_(math.nan) if _native.poisoning.get() else x


def gpu_scratch(size: int) -> torch.Tensor:
    """Torch's allocator knows the stream, and gives a CUDA graph memory of its own."""
    scratch = EMPTY_STRIDED["cuda"]((size,), (1,), torch.uint8)
    return scratch.fill_(0xFF) if _native.poisoning.get() else scratch


def settings(backend: str, gpu: int) -> dict[str, Any]:
    """Those of `_native`, with the current stream of that GPU, or with torch's threads if it is -1."""
    chosen = _native.settings(backend)
    if gpu >= 0:
        chosen["stream"] = torch._C._cuda_getCurrentRawStream(gpu)  # without a Stream object
    elif team := openmp_team():
        chosen["openmp"] = team
    return chosen


class TorchArrays:
    """The `Arrays` of one call."""

    def __init__(self, arguments: dict[str, Any], layout: str) -> None:
        self.place = common_device(arguments)
        self.device = self.place.type
        self.scratch = gpu_scratch if self.device == "cuda" else None
        self._first, self._layout = next(iter(arguments.values())), layout

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any = None) -> torch.Tensor:
        return empty(self._first, self._layout, shape, dtype, like)

    def host_indices(self, arguments: dict[str, Any]) -> dict[str, Array]:
        names = ("q_offset",) if self.device == "cpu" else INDICES
        return {name: arguments[name].numpy() for name in names if getattr(arguments.get(name), "is_cpu", False)}

    def lend(self, arguments: dict[str, Any], backend: str, call: NativeCall) -> None:
        if self.device == "cpu":
            call(arguments, settings(backend, -1))
            return
        copies = {name: x.to(self.place) for name, x in arguments.items() if name in INDICES and hasattr(x, "to")}
        with torch.cuda.device(self.place.index):
            call(arguments | copies, settings(backend, self.place.index))

    def store(self, result: torch.Tensor, golden: Array) -> None:
        result.copy_(from_numpy(round_to(golden, DTYPES[dtype_name(result)])))
