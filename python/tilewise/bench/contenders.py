"""What is timed: tilewise through its public functions, and each peer through its own."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise
from tilewise.bench import runtimes
from tilewise.bench.workload import PackedWorkload, Run, Workload
from tilewise.reference.contract.formats import FP8

Contender: TypeAlias = Callable[[Any], Run]  # does all set-up, and raises if it cannot take the workload


def _gradients(dq: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"dq": dq, "dk": dk, "dv": dv}


def ours(backend: str, work: Workload) -> Run:
    q, k, v, dout = work.q, work.k, work.v, work.dout
    options: dict[str, Any] = work.options | {"backend": backend}
    if work.shape.page:
        k, v, paging = work.pages()
        options |= paging
    if dout is None:
        return lambda: {"out": tilewise.attention(q, k, v, return_lse=False, **options)}
    forward = functools.partial(tilewise.attention, q, k, v, return_lse=True, **options)
    kept = None if work.training else forward()
    return lambda: _gradients(*tilewise.attention_backward(dout, q, k, v, *(kept or forward()), **options)[:3])


def ours_packed(backend: str, work: PackedWorkload) -> Run:
    inputs = work.q, work.k, work.v, work.cu_seqlens_q, work.cu_seqlens_k
    return lambda: {"out": tilewise.attention_varlen(*inputs, causal=True, return_lse=False, backend=backend)}


def sdpa(function: Callable[..., torch.Tensor], work: Workload, repeats_heads: bool = False) -> Run:
    """A function with the signature of PyTorch's `scaled_dot_product_attention`."""
    inputs = {"dq": work.q, "dk": work.k, "dv": work.v}
    mask = work.options.get("mask", work.options.get("bias"))
    if work.shape.dense == "learned bias":
        inputs["dbias"] = work.options["bias"]
    leaves = [x.detach().requires_grad_(work.backward) for x in inputs.values()]
    q, k, v, mask = *leaves[:3], leaves[3] if "dbias" in inputs else mask
    if repeats_heads and work.shape.group > 1:  # this is not timed
        k, v = (x.repeat_interleave(work.shape.group, 1) for x in (k, v))
    forward = functools.partial(function, q, k, v, mask, is_causal=work.shape.causal, enable_gqa=q.size(1) != k.size(1))
    if work.dout is None:
        return lambda: {"out": forward()}
    if work.training:
        return lambda: dict(zip(inputs, torch.autograd.grad(forward(), leaves, work.dout), strict=True))
    out = forward()
    return lambda: dict(zip(inputs, torch.autograd.grad(out, leaves, work.dout, retain_graph=True), strict=True))


def _torch_by_hand(work: Workload) -> Run:
    """PyTorch's function as a model calls it for latent attention, indices or documents, none of which it takes."""
    shape, options, attend = work.shape, work.options, torch.nn.functional.scaled_dot_product_attention
    if shape.documents:
        (starts, stops), keys = options["key_ranges"].unbind(-1), torch.arange(shape.n, device=work.device)
        mask = (starts <= keys) & (keys < stops)
        return lambda: {"out": attend(work.q, work.k, work.v, mask)}
    if not shape.latent:
        return _torch(work)
    q = torch.cat([options["qv"], work.q], -1).transpose(1, 2)  # the heads of a token share its keys, as rows do
    cache = torch.cat([work.v, work.k], -1)
    sequences = torch.arange(shape.batch, device=work.device).view(-1, 1, 1)

    def run() -> dict[str, torch.Tensor]:
        keys = cache[sequences, 0, options["key_indices"][:, 0]] if shape.indices else cache
        keys = keys.expand(-1, shape.nq, -1, -1)
        # Its fused kernel needs V as wide as K. The unfused one is at best a little faster, and often far slower.
        return {"out": attend(q, keys, keys)[..., : shape.latent].transpose(1, 2)}

    return run


def _packed_flash_attention_3(splits: int, work: PackedWorkload) -> Run:
    flash = importlib.import_module("fa3_fwd_interface").flash_attn_varlen_func
    inputs = work.q, work.k, work.v, work.cu_seqlens_q, work.cu_seqlens_k, *work.longest
    return lambda: {"out": flash(*inputs, causal=True, num_splits=splits)}


def _flash_attention_3(work: Workload, splits: int | None = None) -> Run:
    flash, shape = importlib.import_module("fa3_fwd_interface").flash_attn_func, work.shape
    if shape.dtype not in ("bfloat16", FP8):
        raise NotImplementedError("the fa3-fwd wheel takes only bfloat16 and FP8")
    q, k, v = (x.transpose(1, 2) for x in (work.q, work.k, work.v))
    more = {"qv": work.options["qv"].transpose(1, 2)} if shape.latent else {}
    if shape.dtype == FP8:
        more |= {f"{x}_descale": work.options[f"{x}_scale"].view(1, -1).repeat(shape.batch, 1) for x in "qkv"}
    if splits is None:
        splits = 1 if shape.queries is None else 0  # 0 lets it choose
    return lambda: {"out": flash(q, k, v, causal=shape.causal, num_splits=splits, **more).transpose(1, 2)}


def _whole_flash_attention_3(work: Workload | PackedWorkload) -> Run:
    return _packed_flash_attention_3(1, work) if isinstance(work, PackedWorkload) else _flash_attention_3(work, 1)


def _flex_attention(work: Workload) -> Run:
    """Compiled, with the block mask of the documents built beforehand."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    starts = work.options["key_ranges"][0, :, 0, 0].contiguous()
    n = work.shape.n
    blocks = flex.create_block_mask(lambda b, h, i, j: (starts[i] <= j) & (j <= i), None, None, n, n, work.device)
    attend = torch.compile(flex.flex_attention, dynamic=False)
    return sdpa(lambda q, k, v, _, is_causal, enable_gqa: attend(q, k, v, None, blocks, enable_gqa=enable_gqa), work)


def _read(reduce: Callable[[torch.Tensor], object], work: Workload) -> Run:
    """Reads the cache and computes next to nothing: the memory's speed, with no answer to judge."""
    words = [x.view(torch.float32).reshape(-1, 4096) for x in (work.k, work.v)]

    def run() -> dict[str, torch.Tensor]:
        for x in words:
            reduce(x)
        return {}

    return run


_torch = functools.partial(sdpa, torch.nn.functional.scaled_dot_product_attention)
_BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA-2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def setting(name: str) -> contextlib.AbstractContextManager[object]:
    """What a contender runs within. Entering it takes longer than a small call does, so that is never timed."""
    return sdpa_kernel(_BACK_ENDS[name]) if name in _BACK_ENDS else contextlib.nullcontext()


PEERS: dict[str, Contender] = {
    "PyTorch": _torch,
    "PyTorch, by hand": _torch_by_hand,
    "cuDNN": _torch,
    "FA-2": _torch,
    "efficient": functools.partial(_torch, repeats_heads=True),  # it has no grouped heads
    "FA-3, split": functools.partial(_packed_flash_attention_3, 0),  # 0 lets it choose
    "FA-3, whole": _whole_flash_attention_3,
    "FA-3": _flash_attention_3,
    "FlexAttention": _flex_attention,
    "ORT": runtimes.onnx_attention,
    "ORT MHA": runtimes.onnx_multi_head,
    "OpenVINO": runtimes.openvino_attention,
    "read (sum)": functools.partial(_read, torch.sum),
    "read (mv)": functools.partial(_read, lambda x: x @ x[0]),
}
