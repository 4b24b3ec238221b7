"""The short way from plain tensors to a port. The way through the checks takes longer than a small kernel does.

One native call reads the tensors, allocates the results and runs the port, which checks every call for itself. Python
decides the form of the results only the first time that it meets inputs of some form. Whatever is unusual or wrong is
declined before anything has run, and the caller then takes the long way, which handles it or names the fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tilewise import _native, _run
from tilewise.reference.contract.formats import EIGHT_BIT, Formats, dtype_name
from tilewise.reference.contract.options import OPTIONS
from tilewise.reference.contract.validate import MAX_HEAD_DIM

from . import tensors

Results = dict[str, torch.Tensor]

_EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_REMEMBERED = 1024
_remembered: dict[Hashable, dict[str, tuple[Any, ...]]] = {}


def attend(
    arguments: dict[str, Any], backend: str, allocate: Callable[..., Results | None], *details: Hashable
) -> Results | None:
    """Run the forward pass, or the backward pass if `arguments` has dout. Returns the results, or None if declined.

    `allocate(arguments, *details)` makes the results, or declines. Its answer is remembered, so it may depend only on
    `details`, and on the shapes, strides, dtypes and `requires_grad` of the tensors.
    """
    q = arguments["q"]
    if type(q) not in _PLAIN or type(backend) is not str:
        return None
    if q.is_cuda:
        device, gpu = "cuda", q.get_device()
        if gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return attend(arguments, backend, allocate, *details)
    elif q.is_cpu:
        device, gpu = "cpu", -1
    else:
        return None
    if backend != "auto" and backend != device and backend not in _native.PATHS[device]:
        return None
    purpose = allocate, details, gpu, _native.poisoning.get()
    results: Results | None = route(device).attend(
        arguments, tensors.settings(backend, gpu), purpose, tensors.gpu_scratch
    )
    return results


@functools.cache
def route(device: str) -> Any:
    return _native.port(device).Direct(_EXCHANGE, _PLAIN, tensors.EMPTY_STRIDED[device], _remembered, _first_time)


def _first_time(key: tuple[Any, bytes], arguments: dict[str, Any]) -> Results | None:
    allocate, details, _, poisoned = key[0]
    try:
        results: Results | None = allocate(arguments, *details)
    except TypeError:  # the inputs have formats that give no result
        return None
    if results is not None and not poisoned:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = {name: (tuple(x.shape), x.stride(), x.dtype) for name, x in results.items()}
    return results


def requires_grad(arguments: dict[str, Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments.values())


def is_plain(x: torch.Tensor) -> bool:
    """Whether its memory holds its values, on a device that has a port."""
    return type(x) in _PLAIN and (x.is_cpu or x.is_cuda) and not x.is_neg()


def check_gradients(arguments: dict[str, Any]) -> None:
    """Refuse a call that autograd would record, and that has no backward pass.

    `page_table` and `alibi_slopes` are refused only by that pass, since they are usual in a model that never runs it.
    """
    advice = "detach the inputs, or make the call under torch.no_grad()"
    for name, option in OPTIONS.items():
        if option.extended and name in arguments and not option.backward:
            raise ValueError(f"{name} is forward only, but an input requires grad; {advice}")
        if option.extended and isinstance(x := arguments.get(name), torch.Tensor) and x.requires_grad:
            raise ValueError(f"{name} requires grad, but a scale has no gradient; detach it")
    for name in ("q", "k"):
        if (dtype := dtype_name(arguments[name])) in EIGHT_BIT:
            raise ValueError(f"{name} has dtype {dtype}, which is forward only, but an input requires grad; {advice}")


def outputs(arguments: dict[str, Any], layout: str, with_lse: bool, recording: bool) -> Results | None:
    """An `allocate` for the forward pass. `lse` is left out unless the caller or autograd needs it."""
    q, v = arguments["q"], arguments["v"]
    if min(q.ndim, v.ndim) < 3 or v.shape[-1] > MAX_HEAD_DIM:
        return None
    Formats.of(q, arguments["k"], v)  # raises for formats that give no result
    if recording and requires_grad(arguments):
        check_gradients(arguments)
        with_lse = True
    return _run.new_outputs(functools.partial(tensors.empty, q, layout), arguments, with_lse)


def gradients(arguments: dict[str, Any], layout: str, inputs: tuple[str, ...], recording: bool) -> Results | None:
    """An `allocate` for the backward pass. Only the operator can refuse a second derivative."""
    if recording and requires_grad(arguments):
        return None
    return _run.new_gradients(functools.partial(tensors.empty, arguments["q"], layout), arguments, inputs)
