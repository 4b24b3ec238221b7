"""What this machine is, and its two ceilings as measured on it."""

from __future__ import annotations

import functools
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tilewise
from tilewise.bench.timing import seconds_of, working_on
from tilewise.conformance.targets.libraries.adapter import hardware
from tilewise.reference.contract.formats import FP8

_PACKAGES = ("torch", "onnxruntime", "openvino", "fa3-fwd", "transformers")


def has_gpu() -> bool:
    return torch.cuda.is_available() and "cuda" in tilewise.backends()


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_threads(threads: int) -> None:
    """The same number for tilewise and for its peers."""
    tilewise.set_num_threads(threads)
    torch.set_num_threads(threads)


def last_cache_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties(0).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().rstrip("K")) * 1024 for path in sizes), default=2**27)


@functools.cache
def peak_flops(device: str, dtype: str, threads: int) -> float:
    """Of a large matrix product. On the CPU it is the best of that dtype and of float32."""
    n = 8192 if device == "cuda" else 512 * round((16 * threads) ** (1 / 3))
    with working_on(device):
        x = torch.randn(n, n, device=device)
        factors = [x.to(getattr(torch, dtype))]
        if dtype == FP8:
            one, y = torch.ones((), device=device), factors[0]
            return 2 * n**3 / seconds_of(lambda: torch._scaled_mm(y, y.T, one, one, out_dtype=torch.bfloat16), device)
        if device == "cpu" and dtype != "float32":
            factors.append(x)
        if device == "cpu" and torch.backends.mkldnn.is_available():  # twice as fast as torch's usual product on AMD
            factors.append(x.to_mkldnn())
        products = [functools.partial(torch.nn.functional.linear, y, y) for y in factors]
        tries = 3 if device == "cuda" else 12  # a neighbour on a shared core must not lower the ceiling
        return float(2 * n**3 / min(seconds_of(product, device, 1) for product in products * tries))


@functools.cache
def peak_bandwidth(device: str, threads: int) -> float:
    """Bytes a second: a copy's reads and writes on the GPU, and the faster of two reads on the CPU."""
    with working_on(device):
        x = torch.rand(
            max(2**28, (8 if device == "cuda" else 2) * last_cache_bytes(device)) // 2**14, 4096, device=device
        )
        if device == "cuda":
            return 2 * x.nbytes / seconds_of(lambda: x + 1, device)
        return x.nbytes / min(seconds_of(x.sum, device, 3), seconds_of(lambda: x @ x[0], device, 3))


def describe() -> dict[str, Any]:
    versions = {"tilewise": tilewise.__version__}
    versions |= {found.name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    if has_gpu():
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    return {"cpu": hardware("cpu"), "gpu": hardware("cuda") if has_gpu() else None, "versions": versions}
