"""Making a failing call as small and plain as it can be, and noting what it cannot do without."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tilewise.conformance.diagnosis import codes, designs
from tilewise.conformance.diagnosis.lab import NOTICEABLE, Lab, Trial
from tilewise.conformance.diagnosis.neutral import Neutral, Pages, is_garbage
from tilewise.conformance.targets import Declaration
from tilewise.reference.contract.formats import DTYPES, FP8, Array, round_to
from tilewise.reference.contract.options import OPTIONS, POSITIONAL
from tilewise.reference.contract.scales import SCALES
from tilewise.reference.contract.slicing import key_counts, offsets, part, with_options, without

LAST_FIRST = tuple(sorted(OPTIONS, key=lambda name: -OPTIONS[name].turn))
"""The options, from the most special to the most basic."""

_FEW_PAGES = 32


@dataclass
class Shrinker:
    """`trial` is the smallest failing call so far.

    `conditions` holds what the failure needs: the name of an option or a trait, with the change that cures the call.
    """

    lab: Lab
    trial: Trial
    conditions: dict[str, str] = field(default_factory=dict)
    tamed: bool = False  # whether ordinary values have replaced the call's own
    for_flat: list[str] = field(default_factory=list)  # the options that stay only because equal scores need them

    @property
    def call(self) -> Neutral:
        return self.trial.call

    def attempt(self, simpler: Neutral, condition: str = "", cure: str = "") -> bool:
        """Go on with the simpler call if it fails in the same way."""
        before, after = self.trial, self.lab.trial(simpler)
        if after is None:
            return False
        alike = after.result == before.result and (after.error > NOTICEABLE) >= (before.error > NOTICEABLE)
        if not after.passed and alike and after.empty_rows.any() <= before.empty_rows.any():
            self.trial = after
        elif condition and after.passed:
            self.conditions[condition] = cure
        elif condition:
            self.conditions[condition] = ""  # something else fails then, or less does
        return self.trial is after

    def survives_storing(self) -> bool:
        """Every probe is stored anew, so the witness must be too. If that cures it, no other change proves anything."""
        stored_apart = self.call.pages or self.call.packs or self.call.views
        if not stored_apart or self.attempt(self.call) or not self.lab.passes(self.call):
            return True
        again = self.lab.repeat(self.trial)
        if again is None or self.lab.judge(self.call, again.results).passed:  # it is wrong only sometimes
            return True
        self.conditions["stored anew"] = "when the same numbers are stored anew"
        return False

    def memory(self) -> None:
        """Copy each view and clear away garbage. Neither changes the right answer."""
        for name in self.call.views:
            self.attempt(self.call.copied(name), "strided", f"with a contiguous copy of {name}")
        if self.call.pages and self.call.pages.freed:
            kept = replace(self.call, pages=replace(self.call.pages, freed=False))
            if not self.attempt(kept, "garbage", "with ordinary values in the pages before the window"):
                self.conditions["freed"] = ""
                return
        if (clean := _without_garbage(self.call)) is not self.call:
            self.attempt(clean, "garbage", "with ordinary values in the memory that it must not use")

    def nans(self) -> None:
        if np.isnan(self.trial.want()).any():
            self.attempt(designs.without_nan(self.call), "NaN", "with 0 in place of the NaN")

    def formats(self) -> None:
        """Exact values in a plain dtype in place of codes and scales, or else each format on its own."""
        call, dtypes = self.call, self.lab.declared.dtypes
        plain = next(
            (name for name in (call.q.dtype.name, *reversed(DTYPES)) if name in DTYPES and name in dtypes), None
        )
        if not codes.is_coded(call) or plain is None or self.attempt(codes.decoded(call, plain)):
            return
        if codes.is_fp8(call):
            self.attempt(codes.in_formats(call, plain, FP8), "FP8", f"with q in {plain}")
        if self.call.k.dtype.name != plain:
            self.attempt(codes.in_formats(self.call, plain, plain), "codes", f"with K and V in {plain}")

    def batch(self) -> None:
        size, b = len(self.call.q), self._worst()[0]
        cuts = [(b, b + 1), (max(b - 1, 0), b + 1), (b, min(b + 2, size)), (0, b + 1)]
        for start, stop in dict.fromkeys(cut for cut in cuts if 0 < cut[1] - cut[0] < size):
            alone = ("batch", "with that sequence alone") if stop - start == 1 else ()
            if self.attempt(self.call.sequences(slice(start, stop)), *alone):
                return

    def heads(self) -> None:
        h = self._worst()[1]
        if self.call.q.shape[1] > 1:
            self.attempt(part(self.call, heads=slice(h, h + 1)), "heads", "with that head alone")
        if (kv_heads := self.call.k.shape[1]) > 2:
            group = self.call.q.shape[1] // kv_heads
            first = max(h // group - 1, 0) * group
            self.attempt(part(self.call, heads=slice(first, first + 2 * group)))
        if self.call.q.shape[1] > self.call.k.shape[1]:
            self.attempt(designs.with_equal_heads(self.call), "grouped", "with a KV head for each query head")

    def storage(self) -> None:
        if self.call.packs and not self.call.implied:
            self.attempt(replace(self.call, packs=False), "packed", "as a dense batch")
        elif self.call.packs and "batch" in self.conditions:
            self.conditions["packed"] = ""
        if self.call.pages:
            self.attempt(replace(self.call, pages=None), "page_table", "without pages")
        if (pages := self.call.pages) and pages.pool > _FEW_PAGES:  # every probe fills the whole pool
            self.attempt(replace(self.call, pages=replace(pages, pool=0)))

    def values(self) -> None:
        self.tamed = self.attempt(designs.tame(self.call), "values", "with ordinary random values")

    def options(self) -> None:
        """An option also stays if equal scores need it to fail, so that a fault of the scores cannot hide its own."""
        if self.call.dlse is not None:
            self.attempt(replace(self.call, dlse=None), "dlse", "without dlse")
        for name in LAST_FIRST:
            if (
                name not in self.call.given
                or not OPTIONS[name].finding
                or is_convention(self.call, name, self.lab.declared)
            ):
                continue
            simpler, before = dropped(self.call, name), self.trial
            if self.attempt(simpler, name, f"without {name}") and self._only_flat_needs(before.call, simpler):
                self.trial, self.conditions[name] = before, ""
                self.for_flat.append(name)

    def lengths(self) -> None:
        while not self.call.implied and any(map(self.attempt, _shorter(self.call))):
            pass

    def _worst(self) -> tuple[int, ...]:
        name = self.trial.result
        if name not in ("dq", "dk", "dv"):
            return self.trial.worst_row
        used = self.trial.used(name)
        b, h = np.unravel_index(used.argmax(), used.shape)[:2]
        return int(b), int(h) * self.call.q.shape[1] // used.shape[1]

    def _only_flat_needs(self, call: Neutral, simpler: Neutral) -> bool:
        return call.dout is None and bool(self.lab.breaks(designs.flat(call))) and self.lab.copes(designs.flat(simpler))


def shrink(lab: Lab, trial: Trial, *, tame: bool) -> Shrinker:
    """With `tame`, ordinary values take the place of the call's own if they fail too."""
    shrinker = Shrinker(lab, trial)
    if lab.target is None or not shrinker.survives_storing():
        return shrinker
    shrinker.memory()
    shrinker.nans()
    shrinker.batch()
    shrinker.heads()
    shrinker.storage()
    shrinker.formats()
    if tame and not shrinker.conditions.keys() & {"garbage", "NaN"}:
        shrinker.values()
    shrinker.options()
    shrinker.lengths()
    return shrinker


def is_convention(call: Neutral, name: str, declared: Declaration) -> bool:
    """A target that aligns top-left is not given an offset of 0."""
    top_left = declared.causal_align == "top-left" and bool(call.options.keys() & POSITIONAL)
    return name == "q_offset" and top_left and not np.any(call.options[name])


def _without_garbage(call: Neutral) -> Neutral:
    """Ordinary values past the end of each sequence and in unused pages. The call itself if it has no others there."""
    real = call.real_keys
    if call.pages and call.pages != (clean_pages := Pages(call.pages.size, call.pages.pool, whole=call.pages.whole)):
        call = replace(call, pages=clean_pages)

    def cleared(name: str, x: Array, keep: Array) -> Array:
        if np.broadcast_shapes(x.shape, keep.shape) != x.shape or not is_garbage(x[~np.broadcast_to(keep, x.shape)]):
            return x
        return np.where(keep, x, designs.normal(name, x))

    k, v = cleared("k", call.k, real), cleared("v", call.v, real)
    if k is not call.k or v is not call.v:
        call = replace(call, k=k, v=v)
    for name, x in call.options.items():
        if OPTIONS[name].axes(x)[-1:] == ("Nk",) and (clean := cleared(name, x, real.swapaxes(2, 3))) is not x:
            call = with_options(call, **{name: clean})
        elif name in ("k_scale", "v_scale") and not np.isfinite(x).all():
            call = with_options(call, **{name: np.where(np.isfinite(x), x, np.float32(1))})
    return call


def dropped(call: Neutral, name: str) -> Neutral:
    """Without `kv_lens`, the keys end where the longest sequence did, but pages keep one.

    A scale goes into its tensor.
    """
    if name == "kv_lens":
        longest = _cut(call, slice(None), slice(int(key_counts(call).max(initial=bool(call.pages)))))
        call = replace(_without_garbage(longest), pages=call.pages)
    if name == "scale" and not codes.is_fp8(call):
        factor = call.scale / without(call, name).scale
        given = {"q": call.q, "qv": call.options.get("qv")}
        moved = {n: round_to(x.astype(np.float64) * factor, x.dtype) for n, x in given.items() if x is not None}
        call = with_options(replace(call, q=moved["q"]), qv=moved.get("qv"))
    if name in SCALES.values():
        return codes.without_scale(call, name[0])
    return codes.with_fitting_dout(without(call, name))


def _cut(call: Neutral, queries: slice, keys: slice) -> Neutral:
    """A part with no option that the call lacks, even if its queries must then stand elsewhere."""
    cut = part(call, queries=queries, keys=keys)
    return cut if np.any(call.options.get("q_offset", 0)) else with_options(cut, q_offset=call.options.get("q_offset"))


def _shorter(call: Neutral) -> Iterator[Neutral]:
    """Rows and keys go in whole tiles, and enough stay for several tiles, so that mistakes still differ."""

    def ends(n: int, least: int, tile: int) -> Iterator[slice]:
        shortest, half = (n - least) % tile + least, n - n // 2 // tile * tile
        for kept in sorted({kept for kept in (shortest, half) if shortest <= kept < n}):
            yield from (slice(kept), slice(n - kept, n))

    if call.nq == call.nk:
        yield from (_cut(call, both, both) for both in ends(call.nk, 192, 256))
        return
    shifted = offsets(call).any()
    for queries, keys in (
        *((rows, slice(None)) for rows in ends(call.nq, 33, 64)),
        *((slice(None), keys) for keys in ends(call.nk, 192, 256)),
    ):
        if offsets(cut := _cut(call, queries, keys)).any() == shifted:
            yield cut
