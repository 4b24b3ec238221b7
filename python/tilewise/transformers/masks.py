"""The masks that a model gets under our name: those of `eager`, built only if the model's own code reads them.

`sdpa` gets a boolean mask, or None in place of a causal one. That is right only for code that expects it, and models
tell by comparing the name with "sdpa". Every model is right with the additive mask of `eager`, so we hand that out,
and attach a `Visibility` that says the same.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_jit_tracing, is_tracing

from .patterns import Pattern, read_pattern
from .visibility import Visibility, of_pattern, with_padding


class _Deferred(Tensor):
    """A mask that takes no memory until an operator reads it. From then on only its values count."""

    tilewise_says: tuple[tuple[int, ...], Visibility] | None  # with the shape for which it was made
    build: Callable[[], Tensor]

    @cached_property
    def built(self) -> Tensor:
        self.tilewise_says = None
        return self.build().contiguous()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda mask: mask.built, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **given: Any,
) -> Tensor:
    given |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device}
    device, padding = torch.device(device), given.get("attention_mask")
    may_read = device.type != "meta" and not is_tracing(padding) and not is_tracing(given.get("q_offset"))
    static = not (allow_is_causal_skip or allow_is_bidirectional_skip)  # so Transformers marks a step of such a cache
    if q_length == 1 and (static or (padding is not None and not may_read)):
        # One row, as a plain tensor that `generate` can hand to a compiled model or to a CUDA graph.
        return _additive(_formed(given), dtype)

    if may_read and "q_offset" in given:  # a static cache counts in a tensor, which it is about to change
        given["q_offset"] = int(given["q_offset"])
    elif isinstance(given.get("q_offset"), Tensor):
        given["q_offset"] = given["q_offset"].clone()
    build = partial(eager_mask, dtype=dtype, **given)
    if (visibility := _described(may_read, **given)) is None:
        visible = _formed(given)
        if not may_read or is_tracing(visible) or not visible.any(-1).all():
            return _additive(visible, dtype)
        visibility, build = Visibility({"mask": visible}), partial(_additive, visible, dtype)

    mask: Any
    shape = batch_size, 1, q_length, kv_length
    if torch.compiler.is_compiling() or is_jit_tracing():
        mask = build()  # The compiler drops it if nothing reads it.
    else:
        mask = _Deferred._make_wrapper_subclass(_Deferred, shape, dtype=dtype, device=device)
        mask.build = build
    mask.tilewise_says = shape, visibility
    return mask


def _described(
    may_read: bool,
    batch_size: int,
    q_length: int,
    kv_length: int,
    device: torch.device | str,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    **idle: Any,
) -> Visibility | None:
    """None for a mask that must be formed. `use_vmap` marks a function to which the model has added its own."""
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if use_vmap or (padding is not None and (padding.shape[:-1] != (batch_size,) or padding.dtype != torch.bool)):
        return None
    pattern: Pattern | None = Pattern(right=0)
    if mask_function is not causal_mask_function:  # knowing that one spares each step of generation five launches
        queries, keys = (torch.arange(length, device=device) for length in (q_length, kv_length))
        pattern = read_pattern(mask_function, batch_size, queries + q_offset, keys + kv_offset)
    if pattern is None:
        return None
    offset = q_offset - kv_offset
    bounded = pattern.left is not None or pattern.right is not None or bool(pattern.runs)
    if bounded and not isinstance(offset, Tensor) and not 0 <= offset <= kv_length - q_length:
        return None  # a query that stands at no key may be blind without any padding
    if may_read and pattern.left is not None and pattern.left >= offset + q_length - 1:  # a side that hides nothing
        pattern = replace(pattern, left=None)
    if may_read and pattern.right is not None and pattern.right >= kv_length - 1 - offset:
        pattern = replace(pattern, right=None)
    visibility = of_pattern(pattern, batch_size, offset)
    if padding is None:
        return visibility
    return with_padding(visibility, pattern, padding[:, kv_offset : kv_offset + kv_length], offset, q_length, may_read)


def _formed(given: dict[str, Any]) -> Tensor:
    visible: Any = sdpa_mask(allow_is_causal_skip=False, **given)  # never None, since no skip is allowed
    return visible


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _edits(mask: Tensor) -> Tensor:
    """One element for each write to `mask`. A compiled function may branch on a size, but not on a version."""
    return mask.new_empty(0 if mask.is_inference() else mask._version)


def visibility_of(mask: Any, batch: int, queries: int, keys: int) -> Visibility:
    """For a mask of ours, or for one that the model or its caller made."""
    said = getattr(mask, "tilewise_says", None)
    if said is not None and (isinstance(mask, _Deferred) or not len(_edits(mask))):
        shape, visibility = said
        if shape == (batch, 1, queries, keys) or not visibility.options:  # else it is meant to broadcast
            return visibility
    if isinstance(mask, _Deferred):
        mask = mask.built
    if not isinstance(mask, Tensor):
        raise NotImplementedError(f"the attention mask is a {type(mask).__name__}, and tilewise takes only a tensor")
    if mask.ndim != 4 and not mask.is_floating_point():
        raise NotImplementedError(
            f"the attention mask has shape {list(mask.shape)} and dtype {mask.dtype}, so it may be a padding mask; "
            "tilewise takes a mask of [batch, heads, queries, keys]"
        )
    if mask.dtype == torch.bool:
        return Visibility({"mask": mask})
    if queries == 1 and keys and mask.shape == (batch, 1, 1, keys) and mask.is_floating_point():
        # Stop where the filled part of a static cache ends. A row that hides every key keeps them all.
        hidden = mask.reshape(batch, keys).flip(1) <= torch.finfo(mask.dtype).min
        return Visibility({"bias": mask, "kv_lens": keys - hidden.byte().argmin(1)})
    return Visibility({"bias": mask})
