"""The attention function that a model's layers call. It follows each argument, knows it to be idle, or refuses it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ..torch import calls, direct
from ..torch.layouts import TOKENS_FIRST
from . import batching
from .admission import running_models
from .masks import visibility_of
from .visibility import Visibility

_USE_EAGER = 'use attn_implementation="eager"'
_INTEGERS = (torch.int32, torch.int64)

# Keywords that change the answer in ways that tilewise does not follow.
_UNSUPPORTED = {"block_indices": "top-k blocks", "sinks": "per-token sinks"}

# Models hand their keywords down to every layer. These steer other parts of a model, or are already in the mask.
_IDLE = frozenset(
    """
    position_ids cache_position token_type_ids mm_token_type_ids seq_idx max_length_q max_length_k deterministic
    use_cache cache past_key_values logits_to_keep labels shift_labels num_items_in_batch ignore_index
    return_dict output_hidden_states output_router_logits is_first_iteration
    vision_feature_layer vision_feature_select_strategy vision_aspect_ratio
    """.split()  # noqa: SIM905
)


def refuse_weights() -> None:
    raise NotImplementedError(
        "output_attentions=True asks for the attention weights, which tilewise never forms; "
        'call model.set_attn_implementation("eager") first'
    )


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_unknown(module, others)
    if output_attentions:
        refuse_weights()
    given = {"scale": scaling, "softcap": softcap, "sinks": None if s_aux is None else s_aux.float()}
    given["dropout"] = dropout if dropout and getattr(module, "training", True) else None
    options: dict[str, Any] = {name: option for name, option in given.items() if option is not None}
    if others.get("read_index") is not None:
        if attention_mask is not None or indices is not None or position_bias is not None:
            raise NotImplementedError(
                f"{type(module).__name__} has a mask, a bias or indices of its own, which tilewise lacks under "
                "continuous batching; use generate instead"
            )
        return batching.attend_to_requests(module, query, key, value, cu_seq_lens_q, cu_seq_lens_k, options), None

    if query.shape[0] != key.shape[0]:  # learned queries are shared by the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    tensors = {"q": query, "k": key, "v": value}

    if attention_mask is not None:  # It holds everything: padding, causality and windows.
        seen = visibility_of(attention_mask, batch, queries, keys)
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        seen = Visibility(_without_mask(module, causal, sliding_window, queries, keys))
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        seen = seen.apart(*_own_sequence(cu_seq_lens_q, cu_seq_lens_k, query, key))
    if indices is not None:
        inputs = tensors | options | seen.options | {"position_bias": position_bias}
        seen = _among(seen, _with_heads(indices, batch, queries), inputs)

    options |= seen.options
    if "key_ranges" in options:
        options["key_ranges"] = options["key_ranges"].expand(-1, queries, -1, -1)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if "bias" in options and options["bias"].dtype != query.dtype:
        options["bias"] = options["bias"].float()
    out = calls.forward(tensors, options, "auto", False, TOKENS_FIRST).transpose(1, 2)
    if seen.blind is not None and s_aux is None:
        out = _averaged_where(seen.blind, out, value)
    return out.contiguous(), None  # In that layout this copies nothing.


def _averaged_where(blind: Tensor, out: Tensor, value: Tensor) -> Tensor:
    """Under `eager`, a query that sees no key and no sink averages all values. Some models pass that on."""
    mean = value.mean(2).to(out.dtype).repeat_interleave(out.shape[2] // value.shape[1], 1)
    return torch.where(blind.transpose(1, 2)[..., None], mean[:, None], out)


def _refuse_unknown(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or name in _IDLE or name in batching.KEYWORDS:
            continue
        if name in _UNSUPPORTED:
            raise NotImplementedError(
                f"the model uses {_UNSUPPORTED[name]} (`{name}`), which tilewise lacks; {_USE_EAGER}"
            )
        if name not in getattr(module, "_tilewise_idle", ()):
            raise NotImplementedError(
                f"the attention of {type(module).__name__} was given `{name}`, which tilewise does not know and which "
                f"may change the answer; leave it out, or {_USE_EAGER}"
            )


def _without_mask(module: torch.nn.Module, causal: bool, window: int | None, queries: int, keys: int) -> dict[str, Any]:
    """The options for a layer that makes no mask, and describes its pattern by arguments."""
    if not causal:  # as under `eager`, which knows a window only from the mask
        return {}
    if queries not in (1, keys):
        raise NotImplementedError(
            f"a causal layer gave {queries} queries, {keys} keys and no mask, which does not say where the queries "
            f"stand among the keys; {_USE_EAGER}"
        )
    # Tools that call a layer on its own leave the mask out on purpose.
    disputed = queries > 1 and getattr(module, "_tilewise_needs_mask", False)
    if disputed and (torch.compiler.is_compiling() or list(running_models())):
        raise NotImplementedError(
            f"{type(module).__name__} says that it is causal, but the model gave it no mask, so under eager it sees "
            f"later tokens too; pass an attention mask, or {_USE_EAGER}"
        )
    return {"causal": True} if window is None else {"causal": True, "window": (window - 1, 0)}


def _with_heads(indices: Tensor, batch: int, queries: int) -> Tensor:
    shape = list(getattr(indices, "shape", ()))
    if len(shape) not in (3, 4) or (shape[0], shape[-2]) != (batch, queries) or indices.dtype not in _INTEGERS:
        raise ValueError(f"`indices` must be integers [{batch}, {queries}, k] or [{batch}, heads, {queries}, k]")
    return indices[:, None] if indices.ndim == 3 else indices


def _among(seen: Visibility, indices: Tensor, inputs: dict[str, Any]) -> Visibility:
    """A mask and the rows that are blind go by the heads of the queries, which `indices` may group."""
    key, chosen = inputs["k"], indices.shape[1]
    group = inputs["q"].shape[1] // chosen if chosen > 1 else 1
    if _gathers(indices, key) and not (torch.is_grad_enabled() and direct.requires_grad(inputs)):
        return seen.among(indices, key.shape[2], group)
    return seen.among(indices.repeat_interleave(group, 1), key.shape[2]).with_indices_as_mask(key.shape[2])


def _gathers(indices: Tensor, key: Tensor) -> bool:
    """Whether to pass them as `key_indices`, which go by KV heads.

    Under a mask, a tile of queries shares each key that it loads. That is faster until about an eighth is chosen.
    """
    _, heads, queries, chosen = indices.shape
    pays = queries < 64 or 8 * chosen <= key.shape[2]
    return pays and heads in (1, key.shape[1])


def _own_sequence(
    starts: Tensor | None, key_starts: Tensor | None, query: Tensor, key: Tensor
) -> tuple[Tensor, Tensor]:
    """The checked `starts`, which count through the rows, and for each query the number of the next among them.

    Every layer comes here, so `starts` on a GPU are checked there, and the host does not wait.
    """
    batch, length = query.shape[0], query.shape[2]
    problem = (
        "cu_seq_lens_q and cu_seq_lens_k must be the same integers, rising from 0 to the number of tokens in the "
        "batch, with no sequence across two rows and no cached keys"
    )
    if starts is None or key_starts is None or key.shape[2] != length:
        raise ValueError(problem)
    starts = torch.as_tensor(starts)
    key_starts = torch.as_tensor(key_starts, device=starts.device)
    if starts.ndim != 1 or len(starts) < 2 or starts.shape != key_starts.shape or starts.dtype not in _INTEGERS:
        raise ValueError(problem)
    rows = torch.arange(batch, device=starts.device) * length
    valid = (starts == key_starts).all() & (starts.diff() >= 0).all() & (starts == rows[:, None]).any(1).all()
    valid &= (starts[0] == 0) & (starts[-1] == batch * length)
    if is_tracing(valid) or not valid.is_cpu:
        torch._assert_async(valid, problem)
    elif not valid:
        raise ValueError(problem)
    starts = starts.to(query.device).contiguous()
    tokens = torch.arange(batch * length, device=query.device, dtype=starts.dtype).view(batch, length)
    return starts, torch.searchsorted(starts, tokens, right=True)
