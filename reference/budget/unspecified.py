"""The contract's rules for unusual inputs: which results must be NaN, and which may be anything."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..contract.arrays import Tensor, namespace, pieces, wide
from ..contract.heads import Heads
from ..contract.listed import Listed
from .flushing import flushed_cache, may_flush
from .precision import RANGE


class Oddities:
    """What is unusual in the q, k and v of some heads. Budgets are computed on `clean`, where all is finite."""

    def __init__(self, heads: Heads) -> None:
        self.heads, xp = heads, heads.xp
        self.not_finite = xp.any(~xp.isfinite(heads.q), axis=(2, 3), keepdims=True)  # for each head
        subnormal, largest = False, {"k": 0.0, "v": 0.0}
        for name in largest if heads.k.shape[2] else ():
            for sizes in map(abs, pieces(getattr(heads, name))):
                most = xp.max(sizes, axis=(2, 3), keepdims=True)
                self.not_finite = self.not_finite | ~xp.isfinite(most)
                subnormal = subnormal or may_flush(sizes, heads.scales.get(name))
                largest[name] = max(largest[name], float(xp.max(xp.where(xp.isfinite(most), most, np.inf))))
        self.largest_k, self.values_may_overflow = largest["k"], largest["v"] * heads.v.shape[2] >= RANGE
        self.found, self.clean = bool(xp.any(self.not_finite)), heads
        if self.found:
            q, k, v = (xp.where(xp.isfinite(x), x, xp.zeros_like(x)) for x in (heads.q, heads.k, heads.v))
            scales = {name: xp.where(xp.isfinite(x), x, 1.0) for name, x in heads.scales.items()}
            self.clean = replace(heads, q=q, k=k, v=v, scales=scales)
        self.flushed_k: Tensor | None = None
        self.flushed_v: Tensor | None = None
        if subnormal:
            self.flushed_k, self.flushed_v = flushed_cache(self.clean)
        self.unlisted = heads.misses_garbage() if isinstance(heads, Listed) else False  # for each query

    def unspecified_rows(self, rows: slice) -> Tensor:
        """The rows that meet an infinity, or from which a key or value that is not finite is hidden or dropped."""
        heads, xp = self.heads, self.heads.xp
        keys = slice(0, heads.k.shape[2])
        seen = heads.visible(rows, keys)
        used = seen & heads.kept(rows, keys) if "dropout" in heads.options else seen
        infinite, nan = (_any(test(heads.k)).mT | _any(test(heads.v)).mT for test in (xp.isinf, xp.isnan))
        return _any(infinite) | _any(nan & ~used) | (_any(xp.isinf(wide(heads.q[:, :, rows]))) & _any(seen))


def _any(x: Tensor) -> Tensor:
    return namespace(x).any(x, axis=-1, keepdims=True)
