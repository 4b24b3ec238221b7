"""What torch is doing to the calls of this thread: tracing, transforming or watching them, or lowering their inputs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tilewise.reference.contract.options import OPTIONS

AUTOCAST_DEVICES = ("cpu", "cuda")
NO_FORWARD_MODE = "tilewise has no forward-mode derivative (jvp, jacfwd, forward_ad); use reverse mode"
# Each is true while something must see calls pass through the dispatcher. So are compiling and forward mode.
WATCHERS = (
    _len_torch_dispatch_stack,
    _is_torch_function_mode_enabled,
    _are_functorch_transforms_active,
    _get_tracing_state,
    _profiler_enabled,
)

# The tensors that autocast lowers, and whether each may stay in float32.
_LOWERED = dict.fromkeys(("q", "k", "v"), False)
_LOWERED |= {o.name: "float32" in o.dtypes for o in OPTIONS.values() if "input" in o.dtypes}


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent."""
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or in_forward_mode()


def is_functionalized() -> bool:
    return any(layer.key().name == "Functionalize" for layer in torch._C._functorch.get_interpreter_stack() or ())


def is_watched() -> bool:
    """Whether anything must see a call pass through the dispatcher."""
    return is_compiling() or forward_ad._current_level >= 0 or any(map(operator.call, WATCHERS))


def autocast(arguments: dict[str, Any]) -> dict[str, Any]:
    """Lower q, k, v and qv under autocast. What has 8 bits stays, and so does an option that may be float32."""
    device = arguments["q"].device.type
    if device not in AUTOCAST_DEVICES or not torch.is_autocast_enabled(device):
        return arguments
    dtype, lowered = torch.get_autocast_dtype(device), dict(arguments)
    for name, may_be_float32 in _LOWERED.items():
        x = arguments.get(name)
        kept = (dtype, torch.float64, torch.float32) if may_be_float32 else (dtype, torch.float64)
        if isinstance(x, torch.Tensor) and x.dtype not in kept and x.is_floating_point() and x.itemsize > 1:
            lowered[name] = x.to(dtype)
    return lowered
