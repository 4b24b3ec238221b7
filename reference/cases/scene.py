"""The inputs of a case while its family arranges them."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from ..contract.formats import DTYPES, Array, round_to, usual_bias_dtype
from .draw import Draw
from .limits import Limits, Shape

_KEY_BOOST = 15.0  # added to the size of each element of a dominant key, so that the other keys stay in the background
_MEAN_SIZE = 0.8  # of a unit-normal element
_ROLES = 64


class Scene:
    """Unit-normal `q`, `k` and `v` in float32, `[B, H, N, D]`, which a family changes in place.

    Packing, paging and rounding to the dtype come afterwards, so that a family need not know of them.
    """

    def __init__(self, shape: Shape, dtype: str, limits: Limits, draw: Draw) -> None:
        self.shape, self.limits, self.draw = shape, limits, draw
        self.format, self.dtype = dtype, usual_bias_dtype(dtype)  # of q, and of a bias
        self.kv: str | None = None  # the format of K and V, if it is another
        self.q = draw.normal(shape.b, shape.hq, shape.nq, shape.d)
        self.k = draw.normal(shape.b, shape.hkv, shape.nk, shape.d)
        self.v = draw.normal(shape.b, shape.hkv, shape.nk, shape.dv)
        self.options: dict[str, Any] = {}
        self.q_lens = np.full(shape.b, shape.nq)  # shorter only when packed
        self.k_lens = np.full(shape.b, shape.nk)
        self.packed = self.latent = False
        self.page_size = 16
        self.shuffled = True  # whether the pages lie in a random order
        self.index_dtype: type = np.int32  # of the page table
        self.shared_pages = 0  # how many leading pages all sequences have in common, as a cached prefix
        self.garbage: float | None = None  # what unused pages hold, if not ordinary values
        self.freed_pages: Array | int = 0  # how many leading pages of each sequence have been given back

    @property
    def scale(self) -> float:
        return float(self.options.get("scale", 1 / math.sqrt(self.shape.d + self.latent * self.shape.dv)))

    @property
    def keys(self) -> Array:
        return np.arange(self.shape.nk)

    @property
    def rows(self) -> Array:
        return np.arange(self.shape.nq)

    @property
    def role_count(self) -> int:
        return _ROLES if self.limits.narrow else self.shape.nq

    @cached_property
    def roles(self) -> Array:
        """A number under `role_count` for each row, by which a family treats rows differently.

        It is the index of the query. A narrow target may have one query, or few that see the last keys, so there the
        numbers are shuffled, and run on through the heads and the batch.
        """
        return np.resize(self.draw.permutation(_ROLES), self.q.shape[:3]) if self.limits.narrow else self.rows

    @property
    def signs(self) -> Array:
        """1 for half of the rows, and -1 for the others."""
        return 1 - 2 * (self.roles % 2)

    @property
    def last_seen(self) -> Array:
        """The last key that exists and that `causal` does not hide, `[B, 1, Nq or 1]`."""
        return np.minimum(self.lengths - 1, self.positions) if self.options.get("causal") else self.lengths - 1

    @property
    def lengths(self) -> Array:
        """How many keys exist, `[B, 1, 1]`."""
        return np.reshape(self.options.get("kv_lens", self.k_lens), (-1, 1, 1))

    @property
    def positions(self) -> Array:
        """Where each query stands among the keys, `[B or 1, 1, Nq]`."""
        default = 0 if self.limits.causal_align == "top-left" else self.lengths - self.q_lens.reshape(-1, 1, 1)
        return np.asarray(self.rows + np.reshape(self.options.get("q_offset", default), (-1, 1, 1)))

    @property
    def largest(self) -> float:
        """The largest finite value of the dtype."""
        return float(ml_dtypes.finfo(DTYPES[self.dtype]).max)

    def set_lengths(self, q_lens: Array, k_lens: Array) -> None:
        """Give the packed sequences the nearest lengths that the target takes."""
        self.k_lens = np.array([min(self.limits.fit_keys(n), self.shape.nk) for n in k_lens])
        q_lens = np.array([min(self.limits.fit_queries(n), self.shape.nq) for n in q_lens])
        self.q_lens = self.k_lens.copy() if self.limits.equal_lengths else q_lens

    def rounded(self, x: Array) -> Array:
        return round_to(np.asarray(x, np.float32), DTYPES[self.dtype])

    def sharpen(self, gain: float = 2.5) -> None:
        """Give the scores a spread of `gain`. Flat weights would hide most faults inside the budget."""
        self.q *= np.float32(gain / (abs(self.scale) * math.sqrt(self.shape.d) or 1))

    def aim(self, *targets: Array | int) -> None:
        """Make each query score highest on one key from each of `targets`, which broadcast to `[B, Hq, Nq]`.

        Together these keys outweigh the rest of the row, however long it is. A target that is no key is left out.
        """
        s = self.shape
        batch, kv_head = np.arange(s.b)[:, None, None], (np.arange(s.hq) // (s.hq // s.hkv))[:, None]
        height = 2 + 0.7 * s.nk.bit_length()  # a little over log(Nk)
        gain = np.float32(height / (self.scale * s.d * (_KEY_BOOST + _MEAN_SIZE)))
        dominant = np.zeros(self.k.shape[:3], bool)
        self.sharpen(1 / _KEY_BOOST)
        for target in targets:
            key = np.broadcast_to(target, self.q.shape[:3])
            inside, index = (key >= 0) & (key < s.nk), (batch, kv_head, key.clip(0, s.nk - 1))
            self.q += gain * np.sign(self.k[index]) * inside[..., None]
            dominant[index] = True
        self.k[dominant] += np.float32(_KEY_BOOST) * np.sign(self.k[dominant])

    def scattered(self) -> Array:
        """One key for each row, `[B, Hq, Nq]`: in a random order, and evenly over the keys that exist."""
        s = self.shape
        count = s.hq * s.nq
        slots = self.draw.permutation(count).reshape(s.hq, s.nq) * self.lengths
        return np.asarray((slots + self.draw.integers(self.lengths, s.b, s.hq, s.nq)) // count)

    def lift(self, levels: Array | float, signs: Array | float = 1.0) -> None:
        """Add `signs[i] * levels[j]` to the scores, through the first channel of Q and K alone."""
        product = np.asarray(levels, np.float64) / self.scale
        # A power of two near the square root keeps both factors inside float16, and Q exact.
        factor = 2.0 ** (math.frexp(float(np.abs(product).max(initial=1)))[1] // 2)
        self.q[..., 0] = np.asarray(signs) * factor
        self.k[..., 0] = product / factor

    def mark(self, keys: Array, value: float = 100.0) -> None:
        """Move the values of `keys` (bool, broadcasting to `[B, Hkv, Nk]`) far from the others: a leak then shows."""
        self.v += np.float32(value) * keys[..., None]
