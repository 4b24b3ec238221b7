"""The derivatives of attention and of `merge`, for autograd and for `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewise import _native
from tilewise._run import GRADIENTS
from tilewise.reference.contract.options import OPTIONS

from . import direct, modes
from .layouts import LIKE_INPUT
from .ops import one_by_one
from .schema import ARGUMENTS, REQUIRED, WANTS, from_schema, to_schema

_FORWARD_ONLY = [o.name for o in OPTIONS.values() if not o.backward]


def dispatch(operator: str, arguments: dict[str, Any]) -> Any:
    """Call an operator in the way that the active transforms can differentiate."""
    _native.check_backend_name(arguments["backend"])  # before the schema refuses it in torch's words
    if operator == "attention" and torch.is_grad_enabled() and direct.requires_grad(arguments):
        direct.check_gradients(arguments)
    named = to_schema(arguments)
    # The transform `functionalize` takes no Function.
    if torch.compiler.is_compiling() or not modes.is_transformed() or modes.is_functionalized():
        tensors = [named.pop(name) for name in REQUIRED[operator]]  # Dynamo would take `out=` for a destination
        return getattr(torch.ops.tilewise, operator)(*tensors, **named)
    if operator == "attention":
        named = modes.autocast(named)  # the backward pass needs the lowered inputs
    return _FUNCTIONS[operator].apply(*(ARGUMENTS[operator] | named).values())


def backward(arguments: dict[str, Any], backend: str, layout: str, inputs: tuple[str, ...]) -> dict[str, Any]:
    """The gradient of each of `inputs`, under its own name."""
    if not modes.is_watched() and (
        results := direct.attend(arguments, backend, direct.gradients, layout, inputs, torch.is_grad_enabled())
    ):
        return results
    asked = {flag: name in inputs for name, flag in WANTS.items()} | {"backend": backend, "layout": layout}
    names = [gradient for name, gradient in GRADIENTS.items() if name in inputs]
    return dict(zip(names, dispatch("attention_backward", arguments | asked), strict=True))


def _tensor_names(arguments: dict[str, Any]) -> list[str]:
    """They are sorted, because a checkpoint needs every route to save its tensors in the same order."""
    return sorted([name for name, x in arguments.items() if isinstance(x, torch.Tensor)])


def wanted(inputs: tuple[str, ...], needed: tuple[bool, ...]) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The inputs whose gradients must be computed, and the name of what to return for each input of autograd's node."""
    asked = [name for name, is_needed in zip(inputs, needed, strict=False) if is_needed]
    for name in asked:
        if name not in GRADIENTS:
            raise ValueError(f"{name} requires grad, but has no gradient here; detach it, or pass it as a bias")
    computed = tuple(name for name in GRADIENTS if name in asked or name not in WANTS)
    return computed, tuple(GRADIENTS[name] if name in asked else None for name in inputs[: len(needed)])


def gradients_of_saved(
    ctx: Any, tensors: Sequence[torch.Tensor], dout: torch.Tensor | None, dlse: torch.Tensor | None
) -> tuple[Any, ...]:
    """`ctx.call` has the names of the node's inputs and of its saved tensors, the other arguments, and the backend."""
    inputs, saved, scalars, backend = ctx.call
    arguments = dict(zip(saved, tensors, strict=True), **scalars)
    for name in _FORWARD_ONLY:
        if name in arguments:
            raise ValueError(f"{name} is set, but the backward pass does not take it")
    if dout is None:
        dout = torch.zeros_like(arguments["out"])
    elif dout.stride()[-1] != 1:  # as after out.sum(); the fastest kernels need contiguous rows
        dout = dout.contiguous()
    arguments["dout"], arguments["deterministic"] = dout, torch.are_deterministic_algorithms_enabled()
    if dlse is not None:
        arguments["dlse"] = dlse
    computed, returned = wanted(inputs, tuple(ctx.needs_input_grad))
    return tuple(map(backward(arguments, backend, LIKE_INPUT, computed).get, returned))


def attention_gradients(ctx: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None = None) -> tuple[Any, ...]:
    return gradients_of_saved(ctx, ctx.saved_tensors, dout, dlse)


def _save_attention(ctx: Any, inputs: Sequence[Any], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    arguments, backend, _ = from_schema("attention", inputs)
    names = _tensor_names(arguments)
    ctx.save_for_backward(*map(arguments.pop, names), *output)
    ctx.call = tuple(ARGUMENTS["attention"]), (*names, "out", "lse"), arguments, backend
    ctx.set_materialize_grads(False)


def _check_and_save_attention(ctx: Any, inputs: Sequence[Any], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    """For those who call the operator themselves. Unlike a Function, it saves only when a gradient is needed."""
    direct.check_gradients(from_schema("attention", inputs)[0])
    _save_attention(ctx, inputs, output)


def _save_nothing(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    pass


def _no_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("tilewise.attention has no second derivative")


def _save_merge(ctx: Any, inputs: Sequence[Any], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[0])


def _merge_gradients(ctx: Any, dout: torch.Tensor, dlse: torch.Tensor) -> tuple[Any, ...]:
    """A part is one key whose score is its lse and whose value is its out, so these are attention's gradients."""
    out_a, lse_a, out_b, lse_b, out = ctx.saved_tensors
    gradients = []
    for part, own, other in ((out_a, lse_a, lse_b), (out_b, lse_b, lse_a)):
        empty = own == -torch.inf
        # Not exp(own - lse): a large lse has lost its logarithm to rounding, and both weights could then be 1.
        weight = torch.where(empty, 0, (own - other).sigmoid())
        excess = (dout.float() * (part.float() - out.float())).sum(-1) + dlse
        gradients += [(weight[..., None] * dout).to(part.dtype), torch.where(empty, 0, weight * excess)]
    return (*gradients, None)[: len(ctx.needs_input_grad)]


def _register(
    operator: str, save: Callable[..., None], gradients: Callable[..., Any], checked: Callable[..., None] | None = None
) -> Any:
    """Give an operator its gradients. `torch.func` cannot use those, so return them as a Function too."""
    torch.library.register_autograd(f"tilewise::{operator}", gradients, setup_context=checked or save)

    class Function(torch.autograd.Function):
        setup_context = staticmethod(save)
        backward = staticmethod(gradients)

        @staticmethod
        def forward(*values: Any) -> tuple[torch.Tensor, ...]:
            return tuple(getattr(torch.ops.tilewise, operator)(*values))

        @staticmethod
        def vmap(info: Any, axes: Sequence[Any], *values: Any) -> tuple[Any, int]:
            results, axis = one_by_one(operator, Function.apply, info, axes, *values)
            return tuple(results), axis

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> None:
            raise NotImplementedError(modes.NO_FORWARD_MODE)

    return Function


_FUNCTIONS = {
    "attention": _register("attention", _save_attention, attention_gradients, _check_and_save_attention),
    "attention_backward": _register("attention_backward", _save_nothing, _no_second_derivative),
    "merge": _register("merge", _save_merge, _merge_gradients),
}
