"""The compiled ports: which exist, which can run here, and the settings that every call to them carries."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any

from ._errors import UsageError
from .reference.contract.formats import Array

PATHS = {
    "cpu": ("cpu:plain", "cpu:portable", "cpu:avx2", "cpu:avx512", "cpu:avx512bf16", "cpu:neon"),
    "cuda": ("cuda:sm80", "cuda:sm90", "cuda:f32"),
}
NAMES = ("auto", "reference", *(name for device, paths in PATHS.items() for name in (device, *paths)))
MOST_THREADS = 1024

_threads: int | None = None
poisoning: ContextVar[bool] = ContextVar("poisoning", default=False)
_tuning: ContextVar[tuple[int, int] | None] = ContextVar("tuning", default=None)
EXPERIMENTS = poisoning.get, _tuning.get  # each is true while its setting is in force


def _why_not_built(device: str) -> str:
    if device == "cpu":
        return "the CPU port is not built; install tilewise with pip"
    why = ""
    with contextlib.suppress(ModuleNotFoundError):  # the build writes it
        why = f" ({importlib.import_module('tilewise._why_no_cuda').REASON})"
    advice = "install tilewise where nvcc 12.5 or later and a GPU are present, or with TILEWISE_CUDA=ON"
    return f"the CUDA port is not built{why}; {advice}"


@functools.cache
def port(device: str) -> ModuleType:
    """The extension module of `cpu` or `cuda`. Raises NotImplementedError if this installation lacks it."""
    try:
        return importlib.import_module(f"tilewise._{device}")
    except ModuleNotFoundError:
        raise NotImplementedError(_why_not_built(device)) from None
    except ImportError as error:
        raise NotImplementedError(f"the {device} port does not load: {error}") from None


def _installed(folder: str, file: str) -> str:
    """A folder beside the extension module, which in an editable installation is not beside this file."""
    path = Path(str(port("cpu").__file__)).with_name(folder)
    if not (path / file).is_file():
        raise FileNotFoundError(f"{path / file} is missing; install tilewise again with pip")
    return str(path)


def get_include() -> str:
    """The folder to give a C compiler, so that it finds `<tilewise/tilewise.h>`."""
    return _installed("include", "tilewise/tilewise.h")


def get_library_dir() -> str:
    """The folder of the CPU port's static library, and of its descriptions in `cmake/` and `pkgconfig/`."""
    return _installed("lib", "pkgconfig/tilewise-cpu.pc")


def obstacles() -> dict[str, str | None]:
    """Map every path to the reason why it cannot run here, or to None if it can."""
    found: dict[str, str | None] = {}
    for device, paths in PATHS.items():
        try:
            found |= dict.fromkeys(paths, "not built for this processor") | port(device).paths()
        except NotImplementedError as error:
            found |= dict.fromkeys(paths, str(error))
    return found


def backends() -> list[str]:
    """The values of `backend`, other than "auto", that can run on this machine."""
    blocked = obstacles()
    names = ["reference"]
    for device, paths in PATHS.items():
        if runnable := [path for path in paths if blocked[path] is None]:
            names += [device, *runnable]
    return names


def set_num_threads(n: int) -> None:
    """Set how many threads the CPU port uses, overriding TILEWISE_NUM_THREADS. Results do not depend on it."""
    global _threads
    if isinstance(n, bool) or not isinstance(n, (int, Integral)):
        raise TypeError(f"n is {n!r}; the number of threads must be an int")
    if not 1 <= n <= MOST_THREADS:
        raise ValueError(f"n is {n}; the number of threads must be 1 to {MOST_THREADS}")
    _threads = int(n)


def num_threads() -> int:
    """The thread count that was asked for, or 0 for every CPU that the process may use."""
    global _threads
    if _threads is None:
        text = os.environ.get("TILEWISE_NUM_THREADS", "").strip()
        if text and not (text.isdecimal() and 1 <= int(text) <= MOST_THREADS):
            raise UsageError(f"TILEWISE_NUM_THREADS is {text!r}; it must be an int from 1 to {MOST_THREADS}")
        _threads = int(text or 0)
    return _threads


def check_backend_name(backend: str) -> None:
    if not isinstance(backend, str) or backend not in NAMES:
        raise ValueError(f"backend is {backend!r}; it must be one of {', '.join(NAMES)}")


def check_backend(backend: str, device: str) -> None:
    check_backend_name(backend)
    if backend != "reference" and (device not in PATHS or backend.partition(":")[0] not in ("auto", device)):
        raise ValueError(f"backend is {backend!r}, but the inputs are on {device}; data never moves between devices")


def settings(backend: str) -> dict[str, Any]:
    """How a port is to run a call."""
    chosen: dict[str, Any] = {"threads": num_threads()}
    if ":" in backend:
        chosen["path"] = backend
    if (tiles := _tuning.get()) is not None:
        chosen["tuning"] = tiles
    return chosen


def merge_block(scores: Array, values: Array, m: float, total: float, acc: Array) -> tuple[float, float, Array]:
    """The C port's `tilewise_merge_block`."""
    state: tuple[float, float, Array] = port("cpu").merge_block(scores, values, m, total, acc)
    return state


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def poisoned_outputs() -> contextlib.AbstractContextManager[None]:
    """Within this, outputs and GPU scratch start as NaN, so that a port cannot pass by leaving an element alone."""
    return _setting(poisoning, True)


def tuning(tile_rows: int, tile_keys: int) -> contextlib.AbstractContextManager[None]:
    """Within this, the tuned kernels use these tile sizes. It serves the experiments, and may change."""
    return _setting(_tuning, (tile_rows, tile_keys))
