"""The project's own ports as targets. Their output buffers start as NaN."""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tilewise import _api, _native
from tilewise._errors import UsageError
from tilewise._version import __version__
from tilewise.conformance.targets.base import About, Results, Target
from tilewise.conformance.targets.declaration import KEYWORDS, Q_DTYPES
from tilewise.conformance.targets.function import FunctionTarget
from tilewise.conformance.targets.program import START_TIMEOUT, ProgramTarget
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import EIGHT_BIT, Array
from tilewise.reference.contract.validate import MAX_HEAD_DIM

PROGRAMS = ("ts", "ts:js", "ts:wasm")
NAMES = (*(name for name in _native.NAMES if name != "auto"), *PROGRAMS)
PROMISES: dict[str, dict[str, Any]] = {
    "cuda:sm90": {"dtypes": ("float16", "bfloat16"), "head_dims": (64, 128, 256), "equal_dims": True},
}
"""The declarations under which a path is checked, where it would otherwise refuse whole families."""

_WHOLE_CONTRACT: dict[str, Any] = {
    "dropout_stream": "tilewise",
    "options": KEYWORDS,
    "dtypes": Q_DTYPES,
    "kv_dtypes": (*EIGHT_BIT, "float16", "bfloat16"),
    "max_head_dim": MAX_HEAD_DIM,
}
_ON_CUDA: dict[str, Any] = {"arrays": "torch", "device": "cuda"}


def find_node() -> str | None:
    """Node on PATH, or else the one in the nodejs-bin package, which is not put there."""
    spec = importlib.util.find_spec("nodejs")
    folders = (spec.submodule_search_locations or []) if spec else []
    candidates = ["node", *(str(Path(folder, "bin", "node")) for folder in folders)]
    return next(filter(None, map(shutil.which, candidates)), None)


def open_port(name: str, declared: dict[str, Any]) -> Target:
    if name in PROGRAMS:
        return ProgramTarget(_ts_command(name), name, start_timeout=START_TIMEOUT, **declared)
    if name not in _native.backends():
        raise UsageError(f"{name} cannot run here; `tilewise info` says why")
    return NativeTarget(name, declared)


def _ts_command(name: str) -> list[str]:
    node = find_node()
    if node is None:
        raise UsageError(f"{name} needs Node: put `node` on PATH, or `pip install nodejs-bin`")
    runner = Path(_api.__file__).parent / "ts" / "runner.js"
    if not runner.is_file():
        raise UsageError(f"{name} cannot run here: {runner} is missing")
    return [node, str(runner), "--backend", name.partition(":")[2] or "auto"]


class NativeTarget(FunctionTarget):
    """A path of the C++ or CUDA port, through the public Python API."""

    def __init__(self, backend: str, declared: dict[str, Any]) -> None:
        self.backend = backend
        own = _WHOLE_CONTRACT | (_ON_CUDA if backend.startswith("cuda") else {})
        gradients = self._attend_backward if declared.get("backward", True) else False
        about = About(backend, __version__)
        super().__init__(self._attend, about, **own | declared | {"backward": gradients})

    def merge(self, out_a: Array, lse_a: Array, out_b: Array, lse_b: Array) -> Results:
        parts = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
        with self.lending() as give, _native.poisoned_outputs():
            merged = _api.merge(*(give(name, x) for name, x in parts.items()), backend=self.backend)
            return self._named(("out", "lse"), merged)

    def merge_block(self, scores: Array, values: Array, m: Array, total: Array, acc: Array) -> Results:
        if not self.backend.startswith("cpu"):
            return super().merge_block(scores, values, m, total, acc)
        state = _native.merge_block(scores, values, m.item(), total.item(), acc)
        return {name: np.array(x, np.float32, ndmin=1) for name, x in zip(("m", "total", "acc"), state, strict=True)}

    def _fills(self, call: Call) -> bool:
        return not self.backend.startswith("cuda") and not call.q.flags.c_contiguous

    def _attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        function: Any = _api.attention_varlen if "cu_seqlens_q" in options else _api.attention
        with _native.poisoned_outputs():
            return function(q, k, v, **options, return_lse=True, backend=self.backend)

    def _attend_backward(self, *tensors: Any, **options: Any) -> Any:
        with _native.poisoned_outputs():
            return _api.attention_backward(*tensors, **options, deterministic=True, backend=self.backend)
