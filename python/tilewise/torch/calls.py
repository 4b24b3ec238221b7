"""The public functions' way to the ports: direct where it can be, and else through the operators.

`torch.compile` traces everything here but the direct route.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tilewise import _native, _run
from tilewise.reference.contract.formats import dtype_name
from tilewise.reference.contract.options import OPTIONS, parse_options
from tilewise.reference.contract.parsing import as_numpy, is_tensor, parse_indices, parse_probability
from tilewise.reference.contract.validate import check_dtype, check_like

from . import derivatives, direct, modes, node
from .layouts import CONTIGUOUS, broadcasts, pytorch_layout
from .tensors import INDICES, TorchArrays, common_device, from_numpy

__all__ = ["as_pytorch_directly", "as_pytorch_takes_them", "backward", "forward", "merge", "pytorch_layout", "seeded"]

_FLOAT_LISTS = [o.name for o in OPTIONS.values() if o.dtypes == ("float32",)]
_NUMBERS = [o.name for o in OPTIONS.values() if o.scalar == "float"]


def _arguments(tensors: dict[str, Any], options: dict[str, Any], backward: bool = False) -> dict[str, Any]:
    if torch.compiler.is_compiling():  # parsing would take a list through NumPy, which Dynamo cannot follow
        first = next(iter(tensors.values()))
        tensors, options = _traceable(tensors, first), _traceable(options, first)
    arguments = {name: parse_indices(name, x) if name in INDICES else x for name, x in tensors.items()}
    arguments.update(parse_options(options, packed="cu_seqlens_q" in tensors, backward=backward))
    for name, x in arguments.items():
        if isinstance(x, np.ndarray) and name in INDICES:  # they stay on the host until they are checked
            arguments[name] = from_numpy(x)
        elif isinstance(x, np.ndarray) and name in _FLOAT_LISTS:
            check_dtype(name, x, ["float32"])
            arguments[name] = from_numpy(as_numpy(name, x)).to(tensors["q"].device)
        elif name in tensors or isinstance(x, torch.Tensor) or is_tensor(x):
            _check_dense(name, x)
    return arguments


def _check_dense(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}; it must be a torch tensor, as the first argument is")
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor; it must be dense, so pack it for attention_varlen")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has layout {x.layout}; it must be dense")


def _traceable(arguments: dict[str, Any], first: torch.Tensor) -> dict[str, Any]:
    """Replace lists and NumPy values by tensors and numbers."""
    converted = dict(arguments)
    for name, x in arguments.items():
        if isinstance(x, (list, tuple, np.ndarray)) and name in INDICES:
            indices = torch.as_tensor(x, device="cpu")
            converted[name] = indices if indices.numel() else indices.long()
        elif isinstance(x, (list, tuple, np.ndarray)) and name in _FLOAT_LISTS:
            converted[name] = torch.as_tensor(x, dtype=torch.float32, device="cpu").to(first.device)
        elif isinstance(x, np.ndarray) and name in _NUMBERS:  # how Dynamo shows a NumPy scalar
            converted[name] = float(x)
    return converted


def _directly(arguments: dict[str, Any], backend: str, allocate: Callable[..., Any], how: Any, with_lse: bool) -> Any:
    """Return `out`, or `(out, lse)`; or None if the direct route declines."""
    if torch._C._is_any_autocast_enabled():
        arguments = modes.autocast(arguments)
    recording = torch.is_grad_enabled()
    results = direct.attend(arguments, backend, allocate, how, with_lse, recording)
    if results is None:
        return None
    if "lse" not in results:
        return results["out"]
    out, lse = results["out"], results["lse"]
    if with_lse and not (recording and direct.requires_grad(arguments)):
        return out, lse
    return node.recorder(out.is_cuda)(arguments, backend, out, lse, with_lse)


def seeded(options: dict[str, Any], q: torch.Tensor) -> dict[str, Any]:
    """Give `dropout` a seed from the generator of the device, unless it has one or drops nothing.

    The seed stays there as a tensor, so a CUDA graph or a compiled function draws another each time that it runs.
    """
    if options.get("dropout") is None or options.get("dropout_seed") is not None:
        return options
    if not parse_probability("dropout", options["dropout"]):
        return options
    return options | {"dropout_seed": torch.randint(2**63 - 1, (), dtype=torch.int64, device=q.device)}


def _into(out: torch.Tensor, arguments: dict[str, Any], backend: str) -> torch.Tensor:
    """Write the answer to the caller's tensor, and return `lse`."""
    _check_dense("out", out)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)} | {"out": out}
    common_device(tensors)
    if torch.is_grad_enabled() and direct.requires_grad(tensors):
        raise ValueError("out is set, but a tensor requires grad; leave it out, or make the call under torch.no_grad()")
    lse: torch.Tensor
    has_memory = not (torch.compiler.is_compiling() or modes.is_transformed())
    has_memory = has_memory and all(map(direct.is_plain, tensors.values()))
    if modes.is_watched() or not has_memory:
        result, lse = derivatives.dispatch("attention", arguments | {"backend": backend})
        check_like("out", out, result.shape, [dtype_name(result)])
        if has_memory:
            _native.port("cpu").check_overlap(arguments | {"out": out})
        out.copy_(result)
    else:
        _, lse = _run.forward(TorchArrays(arguments, CONTIGUOUS), modes.autocast(arguments), backend, out)
        torch.autograd.graph.increment_version(out)
    return lse


def forward(
    tensors: dict[str, Any],
    options: dict[str, Any],
    backend: str,
    with_lse: bool,
    layout: str = CONTIGUOUS,
    out: torch.Tensor | None = None,
) -> Any:
    """Return `out`, or `(out, lse)`."""
    if "dropout" in options:
        options = seeded(options, tensors["q"])
    if out is not None:
        lse = _into(out, _arguments(tensors, options), backend)
        return (out, lse) if with_lse else out
    if not modes.is_watched():
        arguments = tensors | parse_options(options, "cu_seqlens_q" in tensors) if options else tensors
        if (found := _directly(arguments, backend, direct.outputs, layout, with_lse)) is not None:
            return found
    how = {"backend": backend} if layout == CONTIGUOUS else {"backend": backend, "layout": layout}
    out, lse = derivatives.dispatch("attention", _arguments(tensors, options) | how)
    return (out, lse) if with_lse else out


def _has_one_dtype(arguments: dict[str, Any]) -> bool:
    return bool(arguments["q"].dtype == arguments["k"].dtype and arguments["q"].itemsize > 1)


def _outputs_as_pytorch(arguments: dict[str, Any], enable_gqa: bool, *needs: bool) -> direct.Results | None:
    if broadcasts(arguments, enable_gqa) or not _has_one_dtype(arguments):
        return None
    return direct.outputs(arguments, pytorch_layout(arguments, enable_gqa), *needs)


def as_pytorch_directly(tensors: dict[str, Any], options: dict[str, Any], enable_gqa: bool) -> Any:
    """The result of a call of PyTorch's function that needs no translation, or else None."""
    if modes.is_watched() or not isinstance(options.get("scale", 1.0), float):
        return None
    return _directly(tensors | options, "auto", _outputs_as_pytorch, enable_gqa, False)


def as_pytorch_takes_them(tensors: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Check that the tensors are dense and on one device, and apply autocast. Errors call them by `names`."""
    renamed = {names[name]: x for name, x in tensors.items()}
    for name, x in renamed.items():
        _check_dense(name, x)
    common_device(renamed)
    return modes.autocast(tensors)


def backward(
    tensors: dict[str, Any], options: dict[str, Any], backend: str, inputs: tuple[str, ...], deterministic: bool
) -> dict[str, Any]:
    arguments = _arguments(tensors, options, backward=True) | {"deterministic": deterministic}
    return derivatives.backward(arguments, backend, CONTIGUOUS, inputs)


def merge(parts: dict[str, Any], backend: str) -> tuple[Any, Any]:
    out, lse = derivatives.dispatch("merge", _arguments(parts, {}) | {"backend": backend})
    return out, lse
