"""What a call needs from the library that holds its arrays. NumPy's answers are here; torch has its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from . import _native
from .reference.contract.formats import DTYPES, Array, round_to

# Takes the arrays and options of a call, and the settings of `_native.settings`.
NativeCall = Callable[[dict[str, Any], dict[str, Any]], None]


class Arrays(Protocol):
    device: str

    @property
    def scratch(self) -> Callable[[int], Any] | None:
        """Gives a tensor of that many bytes. It is None on the CPU, whose port allocates its own."""

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any = None) -> Any:
        """A result. It is contiguous, unless the call asks that it follow the layout of the input `like`."""

    def host_indices(self, arguments: dict[str, Any]) -> dict[str, Array]:
        """The index arrays in host memory that Python checks.

        The CUDA port checks none. The CPU port checks all, but its error would call `q_offset` by its name in C.
        """

    def lend(self, arguments: dict[str, Any], backend: str, call: NativeCall) -> None:
        """Make a native `call` with every array on the device."""

    def store(self, result: Any, golden: Array) -> None:
        """Round a float64 answer into `result`."""


class NumpyArrays:
    device = "cpu"
    scratch = None

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any = None) -> Array:
        return np.full(shape, np.nan, DTYPES[dtype]) if _native.poisoning.get() else np.empty(shape, DTYPES[dtype])

    def host_indices(self, arguments: dict[str, Any]) -> dict[str, Array]:
        return {"q_offset": arguments["q_offset"]} if isinstance(arguments.get("q_offset"), np.ndarray) else {}

    def lend(self, arguments: dict[str, Any], backend: str, call: NativeCall) -> None:
        call(arguments, _native.settings(backend))

    def store(self, result: Array, golden: Array) -> None:
        result[...] = round_to(golden, result.dtype)


NUMPY = NumpyArrays()
