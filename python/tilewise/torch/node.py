"""Autograd's node for a call that took the direct route. Both of its halves are native, in `bindings/node.h`.

Autograd runs a GPU's backward pass on a thread that has just woken, where Python is several times slower than usual.
So the usual case runs no Python there. The node hands anything else to `derivatives`, before it has run a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewise import _native

from . import derivatives, direct, modes, tensors
from .layouts import LIKE_INPUT

_UNUSUAL = (*modes.WATCHERS, *_native.EXPERIMENTS, torch.is_grad_enabled, torch._C._get_deterministic_algorithms)


@functools.cache
def _plan(inputs: tuple[str, ...], needed: tuple[bool, ...], gpu: int) -> tuple[Any, tuple[Any, ...]]:
    """The purpose of the backward call, as `direct.attend` would state it, and what to return for each input."""
    computed, returned = derivatives.wanted(inputs, needed)
    return (direct.gradients, (LIKE_INPUT, computed, False), gpu, False), returned


@functools.cache
def recorder(on_gpu: bool) -> Callable[[dict[str, Any], str, torch.Tensor, torch.Tensor, bool], Any]:
    """A function of `(arguments, backend, out, lse, with_lse)`, which returns `out` or `(out, lse)` with a node."""
    device = "cuda" if on_gpu else "cpu"
    port = _native.port(device)

    class Attention(torch.autograd.Function):
        forward = staticmethod(port.save)
        backward = staticmethod(derivatives.attention_gradients)  # compiled autograd traces this

    record: Callable[..., Any]
    record, Attention._backward_cls.apply = port.node(  # type: ignore[attr-defined]
        direct.route(device),
        # The Python half of `Function.apply` serves only `torch.func`, whose calls never take the direct route.
        apply=super(torch.autograd.Function, Attention).apply,
        unusual=_UNUSUAL,
        forward_ad=forward_ad,
        plan=_plan,
        settings=tensors.settings,
        general=derivatives.gradients_of_saved,
        byte=torch.uint8,
        current_gpu=torch._C._cuda_getDevice if on_gpu else None,
        current_stream=torch._C._cuda_getCurrentRawStream if on_gpu else None,
    )
    return record
