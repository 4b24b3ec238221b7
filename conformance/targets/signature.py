"""What a callable's signature says about the options that it takes."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from tilewise._errors import UsageError
from tilewise.conformance.targets.declaration import KEYWORDS, PACKING

OTHER_NAMES = {
    "causal": ("is_causal", "causal_mask", "use_causal", "iscausal"),
    "scale": ("softmax_scale", "sm_scale", "scaling", "scale_factor", "qk_scale"),
    "window": ("window_size", "sliding_window", "local_window_size", "window_sizes"),
    "mask": ("attn_mask", "attention_mask"),
    "bias": ("attn_bias", "attention_bias"),
    "softcap": ("logits_soft_cap", "soft_cap", "logit_cap", "cap"),
    "alibi_slopes": ("alibi", "slopes"),
    "sinks": ("sink", "s_aux", "learnable_sink", "attention_sinks"),
    "kv_lens": ("cache_seqlens", "seqused_k", "seq_lens", "kv_len", "kv_lengths", "key_value_seq_lengths"),
    "q_offset": ("offset", "query_offset", "q_start"),
    "page_table": ("block_table", "block_tables"),
    "cu_seqlens_k": ("cu_seqlens_kv",),
}


@dataclass(frozen=True)
class Signature:
    """`takes` and `required` hold the contract's names; a required one has no default and is always passed."""

    takes: tuple[str, ...]
    required: tuple[str, ...]
    any_block_size: bool  # or else its `block_mask` is for the default size alone
    may_be_packed: bool
    hints: tuple[str, ...]


def near_miss(parameter: str) -> str | None:
    """The option that a parameter of another name probably is."""
    word = parameter.lower()
    known = [name for name, others in OTHER_NAMES.items() if word in others]
    return next(iter(known or difflib.get_close_matches(word, KEYWORDS, n=1, cutoff=0.8)), None)


def read_signature(
    function: Callable[..., Any], name: str, listed: Collection[str] | None, rename: Mapping[str, str]
) -> Signature:
    """`listed` are the options that the user declared, if any. Raises `UsageError` if it cannot be called."""
    if inspect.isclass(function):
        raise UsageError(f"{name} is a class; name a function, or an instance that can be called")
    try:
        signature = inspect.signature(getattr(function, "forward", function))  # that of a torch module
    except (TypeError, ValueError):
        signature = inspect.signature(lambda q, k, v, **options: None)
    try:
        tensors = signature.bind_partial("q", "k", "v").arguments
    except TypeError:
        raise UsageError(f"{name}{signature} cannot be called as f(q, k, v, **options)") from None
    rest = {key: parameter for key, parameter in signature.parameters.items() if key not in tensors}
    named = {key: p for key, p in rest.items() if p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)}
    open_ended = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in rest.values())
    found = {option: named[rename.get(option, option)] for option in KEYWORDS if rename.get(option, option) in named}

    if "block_mask" not in found and "block_mask" not in (listed or ()):
        found.pop("block_size", None)  # on its own, it is the kernel's tile size
    if PACKING[1] not in found and not open_ended and PACKING[0] in found and not _required(found[PACKING[0]]):
        del found[PACKING[0]]  # packed cases need both
    for option in (*(listed or ()), *rename):
        if option not in found and option != "block_size" and not open_ended:
            raise UsageError(f"{name}{signature} has no parameter {rename.get(option, option)}{_advice(option, named)}")

    hints = []
    for key, parameter in rest.items():
        if parameter in found.values() or parameter.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
            continue
        meant = near_miss(key) if key in named and key not in KEYWORDS else None
        advice = f"if it is the option {meant}, declare --rename {meant}={key}" if meant else ""
        if _required(parameter):
            advice = advice or "give it a default, or bind it with functools.partial"
            raise UsageError(f"{name} requires the argument {key}, which tilewise does not know; {advice}")
        if meant and meant not in found:
            hints.append(f"The parameter {key} was not tested: {advice}")

    takes = {*found, *rename, *(listed or ())} if listed is None or open_ended else {*listed, *rename}
    if open_ended and listed is None and not takes:
        hints.append("The signature names no option, so none was tested: list each with --option NAME")
    if "causal" in found and found["causal"].default is True:
        hints.append("causal defaults to True, but an option that is left out must have the contract's default, False")
    required = tuple(option for option, parameter in found.items() if _required(parameter))
    any_block_size = open_ended or "block_size" in found
    in_order = tuple(option for option in KEYWORDS if option in takes)
    return Signature(in_order, required, any_block_size, open_ended or PACKING[0] in found, tuple(hints))


def _required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def _advice(option: str, parameters: Collection[str]) -> str:
    return next((f"; declare --rename {option}={key}" for key in parameters if near_miss(key) == option), "")
