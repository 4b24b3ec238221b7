"""What is lost if a kernel reads subnormal inputs as zero, which the contract allows."""

from __future__ import annotations

import numpy as np

from ..contract.arrays import Tensor, namespace
from ..contract.heads import Heads
from ..contract.scales import scaled
from .precision import SMALLEST_NORMAL, at_least


def _least_kept(scale: Tensor) -> Tensor:
    """A scaled element is lost if it is subnormal, or if its code or its scale is."""
    size = abs(scale)
    return namespace(size).where((size > 0) & (size < SMALLEST_NORMAL), np.inf, SMALLEST_NORMAL * at_least(size, 1.0))


def may_flush(sizes: Tensor, scale: Tensor | None = None) -> bool:
    """A quick look at these magnitudes, which is False only if `flushed` is 0 throughout."""
    xp = namespace(sizes)
    least = SMALLEST_NORMAL
    if scale is not None and all(scale.shape):
        least = float(xp.max(_least_kept(xp.where(xp.isfinite(scale), scale, 1.0))))
    return bool(xp.any((sizes < least) & (sizes > 0)))


def flushed(sizes: Tensor, scale: Tensor | None = None) -> Tensor:
    """Those of the magnitudes that may be read as zero, and 0 for the others. They include their `scale`."""
    xp = namespace(sizes)
    least = SMALLEST_NORMAL if scale is None else scaled(xp.ones_like(sizes), _least_kept(scale))
    return xp.where(sizes < least, sizes, 0.0)


def flushed_cache(heads: Heads) -> tuple[Tensor, Tensor]:
    """`flushed` for k and for v."""
    width = heads.k.shape[-1] - heads.v.shape[-1] * heads.latent
    k, v = flushed(abs(heads.k[..., :width]), heads.scales.get("k")), flushed(abs(heads.v), heads.scales.get("v"))
    return heads.xp.concat([k, v], axis=-1) if heads.latent else k, v
