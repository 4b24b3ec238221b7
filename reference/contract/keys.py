"""Reading the exact keys and values of some heads: through pages and indices, and times their scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .arrays import Tensor, moved, namespace, to_numpy, wide, zeros
from .formats import Array
from .heads import Index, within
from .scales import SCALES, scaled

_PIECE = 2**19  # elements


@dataclass(frozen=True)
class Keys:
    """Those at `index` of the `views` of `k`, `v` and their scales, of which the first `count` exist."""

    views: Mapping[str, Tensor]
    index: Index
    count: int
    page_table: Array | None
    freed_pages: int

    def exact(self, keys: slice | Tensor) -> dict[str, Tensor]:
        """`k`, `v` and their scales in float64. A key that must not be read is 0, and its scale is 1.

        `keys` is a stretch of those that exist, or a table `[query, K]` of their numbers, with -1 for no key.
        """
        read, found = self._reader(keys), {}
        for name in "kv":
            if (scale := self.views.get(SCALES[name])) is not None:
                found[SCALES[name]] = wide(scale) if math.prod(scale.shape[:3]) == 1 else read(scale, 1.0)
            found[name] = scaled(read(self.views[name], 0.0), found.get(SCALES[name]))
        return found

    def _reader(self, keys: slice | Tensor) -> Callable[[Tensor, float], Tensor]:
        """Takes these keys from one of the views, and gives a value to those that are not read."""
        sequences, heads, span = self.index
        if isinstance(keys, slice) and self.page_table is None:
            own = sequences, heads, slice(span.start + keys.start, span.start + keys.stop)
            return lambda x, _: wide(x[within(x.shape, own)][:, :, : keys.stop - keys.start])  # one key may be too many

        numbers = (np.arange(keys.start, keys.stop)[None] if isinstance(keys, slice) else to_numpy(keys))[None]
        if self.page_table is None:
            unread, blocks, rows = numbers < 0, np.full((1, 1, 1), sequences.start), numbers + span.start
        else:
            pages, rows = np.divmod(numbers, self.views["k"].shape[2])
            unread, table = pages < self.freed_pages, self.page_table[sequences]
            blocks = np.zeros((len(table), 1, 1), int) if unread.all() else table[:, pages[0] * ~unread[0]]
        places = (blocks * ~unread, np.arange(heads.start, heads.stop)[:, None], rows * ~unread)

        def read(x: Tensor, otherwise: float) -> Tensor:
            if unread.all():  # there may be no key at all
                return zeros((*np.broadcast_shapes(*(at.shape for at in places)), x.shape[-1]), x) + otherwise
            x = wide(x[tuple(moved(at * (size != 1), x) for at, size in zip(places, x.shape, strict=False))])
            return namespace(x).where(moved(unread[..., None], x), otherwise, x) if unread.any() else x

        return read

    @cached_property
    def garbage(self) -> Tensor:
        """The numbers of the keys of one head that are not finite, or whose values are not."""
        k, v = self.views["k"], self.views["v"]
        xp, step, finite = namespace(k), _PIECE // (k.shape[-1] + v.shape[-1]), [zeros((0,), k) == 0]
        for first in range(0, self.count, step):
            exact = self.exact(slice(first, min(first + step, self.count)))
            finite.append(xp.isfinite(xp.sum(exact["k"], axis=-1) + xp.sum(exact["v"], axis=-1))[0, 0])
        return xp.nonzero(~xp.concat(finite))[0]
