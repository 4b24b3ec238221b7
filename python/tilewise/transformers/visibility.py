"""Which keys each query sees, as options of `attention` whose size is linear in the lengths."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .patterns import Pattern


@dataclass(frozen=True)
class Visibility:
    options: dict[str, Any] = field(default_factory=dict)  # `key_ranges` is `[B or 1, Nq or 1, 1, 2]` until the call
    blind: Tensor | None = None  # `[B, H or 1, Nq or 1]`: the queries that see no key

    def within(self, start: Tensor, stop: Tensor) -> Visibility:
        """Hide the keys outside one range for each query. Both ends broadcast to `[B, Nq]`."""
        if "key_ranges" in self.options:
            earlier = self.options["key_ranges"][:, :, 0]
            start, stop = start.maximum(earlier[..., 0]), stop.minimum(earlier[..., 1])
        ranges = torch.stack(torch.broadcast_tensors(start, stop.maximum(start)), -1)[:, :, None]
        return Visibility(self.options | {"key_ranges": ranges}, self.blind)

    def apart(self, starts: Tensor, sequence: Tensor) -> Visibility:
        """Keep each query to its `sequence`, `[B, N]`, which ends before the token `starts[sequence]`."""
        batch, length = sequence.shape
        rows = torch.arange(batch, device=starts.device)[:, None] * length
        return self.within(starts[sequence - 1] - rows, starts[sequence] - rows)

    def among(self, indices: Tensor, keys: int, group: int = 1) -> Visibility:
        """Hide all keys but `indices`, `[B, H / group or 1, Nq, K]`. A repeat, or no key, adds nothing."""
        ordered = torch.where((indices >= 0) & (indices < keys), indices, -1).sort().values
        chosen = ordered.masked_fill(ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) == 0, -1)
        blind = (chosen < 0).all(-1).repeat_interleave(group, 1)
        if (bias := self.options.get("bias")) is not None:  # `eager` hides all keys of such a row alike, chosen or not
            blind = blind | (bias == torch.finfo(bias.dtype).min).all(-1)
        return Visibility(self.options | {"key_indices": chosen}, blind if self.blind is None else blind | self.blind)

    def with_indices_as_mask(self, keys: int) -> Visibility:
        """The same, with a `mask` in place of `key_indices`."""
        options = dict(self.options)
        indices = options.pop("key_indices")
        slots = torch.where(indices < 0, keys, indices).long()
        mask = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool).scatter(-1, slots, True)[..., :keys]
        return Visibility(options | {"mask": options["mask"] & mask if "mask" in options else mask}, self.blind)


def of_pattern(pattern: Pattern, batch: int, offset: int | Tensor) -> Visibility:
    """`offset` is the key at which the first query stands."""
    options: dict[str, Any] = {}
    if pattern.right == 0:
        options["causal"] = True
    if pattern.left is not None or pattern.right not in (None, 0):
        options["window"] = pattern.left, pattern.right
    if options:
        options["q_offset"] = offset.repeat(batch) if isinstance(offset, Tensor) else offset
    visibility = Visibility(options)
    for start, stop in pattern.runs:
        visibility = visibility.within(start, stop)
    return visibility


def with_padding(
    visibility: Visibility, pattern: Pattern, real: Tensor, offset: int | Tensor, queries: int, may_read: bool
) -> Visibility:
    """Hide the keys that are not `real`, `[B, Nk]`, from queries of which the first stands at the key `offset`.

    Padding on the right becomes a length, that on the left a range, and holes a mask of one row. If the host
    `may_read` the tensors, it does so, and leaves out whichever of those would hide nothing.
    """
    if not real.numel() or (may_read and real.all()):
        return visibility
    keys, marks = real.shape[1], real.byte()
    first, end = marks.argmax(-1), keys - marks.flip(-1).argmax(-1)  # a row of padding alone counts as one hole
    left = right = holes = may_be_blind = True
    if may_read:
        firsts, ends, totals = torch.stack([first, end, marks.sum(-1)]).tolist()
        left, right, holes = max(firsts) > 0, min(ends) < keys, sum(totals) < sum(ends) - sum(firsts)
        may_be_blind = holes or not pattern.reaches(max(firsts), min(ends), int(offset), queries)
    options = visibility.options | ({"kv_lens": end} if right else {})
    options |= {"mask": real[:, None, None]} if holes else {}
    padded = Visibility(options, _blind(pattern, real, offset, queries) if may_be_blind else None)
    return padded.within(first[:, None], end[:, None]) if left else padded


def _blind(pattern: Pattern, real: Tensor, offset: int | Tensor, queries: int) -> Tensor:
    batch, keys = real.shape
    before = pad(real.cumsum(-1), (1, 0))  # how many real keys lie before each
    positions = torch.arange(queries, device=real.device) + offset
    start, stop = before.new_zeros(batch, 1), before.new_full((batch, 1), keys)
    if pattern.left is not None:
        start = start.maximum(positions - pattern.left)
    if pattern.right is not None:
        stop = stop.minimum(positions + pattern.right + 1)
    for run_start, run_stop in pattern.runs:
        start, stop = start.maximum(run_start), stop.minimum(run_stop)
    return (before.gather(1, stop.clamp(0, keys)) <= before.gather(1, start.clamp(0, keys)))[:, None]
