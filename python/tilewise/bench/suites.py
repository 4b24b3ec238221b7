"""The rows of the speed table: what is timed on which shapes, against whom, and the ratio that is aimed at."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewise.bench import models, steps
from tilewise.bench.shapes import Batch, Shape, cpu_grid, cpu_shape, decoding, gpu_grid, gpu_shape, sparse
from tilewise.bench.steps import Step
from tilewise.reference.contract.formats import FP8

PLAIN = "tilewise, plain"  # the peer that is tilewise itself, without the window, the blocks, the pages or the 8 bits
_NARROW_CACHES = ("int8", "token"), ("int8", "group"), (FP8, "head"), (FP8, "token")  # a format, and what has a scale


@dataclass(frozen=True)
class Suite:
    name: str
    backend: str
    work: Literal["forward", "backward", "decode", "training", "model"]  # training is both passes, through autograd
    peers: tuple[str, ...]
    target: float
    shapes: Callable[[int], Sequence[Shape | Batch | Step]]  # given the bytes of the device's last cache
    drop_in: bool = False  # tilewise is called through `scaled_dot_product_attention`
    eager: bool = False  # on a GPU too, the host's time counts

    @property
    def device(self) -> str:
        return self.backend.partition(":")[0]


def _both(dtype: str) -> list[Shape]:
    return cpu_grid(dtype, False) + cpu_grid(dtype, True)


def _gpu_decoding(page: int | None = None) -> list[Shape]:
    sizes = (1, 8192), (1, 131072), (32, 8192), (8, 2048), (64, 1024)
    return [decoding(batch, n, page=page) for batch, n in sizes]


def _gpu_8_bit() -> list[Shape]:
    long, many, short = decoding(1, 131072), decoding(32, 8192), decoding(64, 1024)
    others = long, short, replace(many, page=16), replace(many, d=64), replace(many, d=256)
    return [
        *(replace(many, codes=codes, scaled_per=per) for codes, per in _NARROW_CACHES),
        *(replace(shape, codes=FP8, scaled_per="head") for shape in others),
    ]


def _fp8_grid() -> list[Shape]:
    shapes = (shape for shape in gpu_grid(FP8) if shape.group == 1 and shape.d in (64, 128, 256))
    return [replace(shape, codes=FP8, scaled_per="head") for shape in shapes]


def _cpu_decoding(cache: int, page: int | None = None) -> list[Shape]:
    """Each cache of keys and values is at least twice the processor's."""
    shapes = (
        decoding(1, 8192, "bfloat16", page),
        decoding(1, 8192, "float32", page),
        decoding(1, 65536, "bfloat16", page),
    )
    return [replace(shape, batch=-(-max(2 * cache, 2**28) // shape.cache_bytes)) for shape in shapes]


def _cpu_8_bit(cache: int) -> list[Shape]:
    """Even in 8 bits, each cache is at least twice the processor's."""
    shapes = (replace(decoding(1, 8192), codes=codes, scaled_per=per) for codes, per in _NARROW_CACHES)
    return [replace(shape, batch=-(-max(2 * cache, 2**27) // shape.cache_bytes)) for shape in shapes]


def _variants() -> list[Shape]:
    return models.variants_on_cpu("float32") + models.variants_on_cpu("bfloat16")


def _sparse(shape_of: Callable[[str, int, int], Shape], dtype: str, heads: int) -> list[Shape]:
    return [shape for d in (64, 128) for shape in sparse(replace(shape_of(dtype, 16384, d), heads=heads))]


def _llama(name: str, target: float, *timed: Step) -> Suite:
    return Suite(name, name.partition("-")[0], "model", ("sdpa",), target, lambda _: timed)


_FLOAT32_PEERS = ("PyTorch", "ORT", "ORT MHA")
_ALL_THREE = ("cuDNN", "FA-3", "FA-2")
_TORCH_BACK_ENDS = ("cuDNN", "efficient", "FA-2")
_wasm = functools.partial(Suite, backend="ts:wasm", work="forward", peers=("onnxruntime-web",), target=2.0)
_eager = functools.partial(Suite, drop_in=True, eager=True)

SUITES = {
    suite.name: suite
    for suite in (
        Suite("cuda-bfloat16", "cuda", "forward", _ALL_THREE, 1.03, lambda _: gpu_grid("bfloat16")),
        Suite("cuda-float16", "cuda", "forward", ("cuDNN",), 1.03, lambda _: gpu_grid("float16")),
        Suite("cuda-backward", "cuda", "backward", ("cuDNN", "FA-2"), 0.95, lambda _: gpu_grid("bfloat16")),
        Suite("cuda-decode", "cuda", "decode", _ALL_THREE, 1.0, lambda _: _gpu_decoding()),
        Suite("cuda-sm80", "cuda:sm80", "forward", ("FA-2",), 0.9, lambda _: gpu_grid("bfloat16")),
        Suite("cuda-float32", "cuda", "forward", ("efficient",), 1.0, lambda _: gpu_grid("float32")),
        Suite("cuda-sparse", "cuda", "forward", (PLAIN,), 5.0, lambda _: _sparse(gpu_shape, "bfloat16", 16)),
        Suite("cuda-paged", "cuda", "decode", (PLAIN,), 1 / 1.15, lambda _: _gpu_decoding(page=16)),
        Suite("cuda-models", "cuda", "forward", _TORCH_BACK_ENDS, 1.0, lambda _: models.FORWARD, drop_in=True),
        _eager("cuda-training", "cuda", "training", _TORCH_BACK_ENDS, 1.0, lambda _: models.TRAINING),
        _eager("cuda-call", "cuda", "forward", ("PyTorch",), 1 / 1.25, lambda _: models.TINY),
        _eager("cuda-call-training", "cuda", "training", ("PyTorch",), 1 / 1.5, lambda _: models.TINY),
        Suite("cuda-serving", "cuda", "forward", ("FA-3, split", "FA-3, whole"), 1.1, lambda _: models.serving()),
        Suite("cuda-fp8", "cuda", "forward", ("FA-3",), 1.0, lambda _: _fp8_grid()),
        Suite("cuda-8bit", "cuda", "decode", (PLAIN,), 1.8, lambda _: _gpu_8_bit()),
        Suite("cuda-latent", "cuda", "decode", ("FA-3", "FA-3, whole"), 1.05, lambda _: models.LATENT),
        Suite("cuda-expanded", "cuda", "forward", ("cuDNN", "FA-3"), 1.0, lambda _: models.EXPANDED),
        Suite("cuda-expanded-backward", "cuda", "backward", ("cuDNN",), 1.0, lambda _: models.EXPANDED),
        Suite("cuda-top-k", "cuda", "forward", ("PyTorch, by hand",), 1.0, lambda _: models.TOP_K),
        Suite("cuda-wide", "cuda", "forward", ("efficient",), 3.0, lambda _: models.WIDE),
        Suite("cuda-wide-backward", "cuda", "backward", ("efficient",), 4.0, lambda _: models.WIDE),
        Suite("cuda-ranges", "cuda", "forward", ("FlexAttention",), 1.3, lambda _: models.DOCUMENTS),
        Suite("cuda-ranges-training", "cuda", "training", ("FlexAttention",), 1.3, lambda _: models.DOCUMENTS),
        _llama("cuda-llama-padded-prefill", 1.25, Step(steps.GPU, "prefill", "padded")),
        _llama("cuda-llama-padded-training", 1.3, Step(steps.GPU, "training", "padded")),
        _llama("cuda-llama-packed-training", 2.5, Step(steps.GPU, "training", "packed")),
        _llama("cuda-llama-unpadded", 1.0, *steps.unpadded(steps.GPU)),
        Suite("cpu-float32", "cpu", "forward", _FLOAT32_PEERS, 1.05, lambda _: cpu_grid("float32", False)),
        Suite("cpu-causal", "cpu", "forward", _FLOAT32_PEERS, 2.0, lambda _: cpu_grid("float32", True)),
        Suite("cpu-bfloat16", "cpu", "forward", ("PyTorch",), 3.5, lambda _: _both("bfloat16")),
        Suite("cpu-backward", "cpu", "backward", ("PyTorch",), 2.0, lambda _: _both("float32") + _both("bfloat16")),
        Suite("cpu-models", "cpu", "forward", (*_FLOAT32_PEERS, "OpenVINO"), 1.1, lambda _: models.on_cpu("float32")),
        Suite(
            "cpu-models-bfloat16", "cpu", "forward", ("PyTorch", "OpenVINO"), 1.1, lambda _: models.on_cpu("bfloat16")
        ),
        # On a newer processor, the environment can hold these two peers to AVX2. ONNX Runtime has no such switch.
        Suite(
            "cpu-models-avx2", "cpu:avx2", "forward", ("PyTorch", "OpenVINO"), 1.1, lambda _: models.on_cpu("float32")
        ),
        _llama("cpu-llama", 1.0, *steps.every_step(steps.CPU)),
        Suite("cpu-decode", "cpu", "decode", ("read (sum)", "read (mv)"), 0.75, _cpu_decoding),
        Suite("cpu-8bit", "cpu", "decode", (PLAIN,), 1.8, _cpu_8_bit),
        Suite("cpu-variants", "cpu", "forward", ("PyTorch, by hand",), 1.1, lambda _: _variants()),
        Suite("cpu-sparse", "cpu", "forward", (PLAIN,), 5.0, lambda _: _sparse(cpu_shape, "float32", 2)),
        Suite("cpu-paged", "cpu", "decode", (PLAIN,), 1 / 1.15, lambda cache: _cpu_decoding(cache, page=16)),
        Suite(
            "wasm",
            "ts:wasm",
            "forward",
            ("onnxruntime-web", "js"),
            2.0,
            lambda _: [Shape("float32", 1, 1, 2048, d, causal) for d in (64, 128) for causal in (False, True)],
        ),
        _wasm("wasm-models", shapes=lambda _: models.on_cpu("float32")),
        _wasm("wasm-call", shapes=lambda _: [Shape("float32", 1, 1, 16, 64, queries=1)]),
    )
}
