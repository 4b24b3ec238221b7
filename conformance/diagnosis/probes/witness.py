"""The failing call that the rules look at, and the cache of what has been observed on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.codes import exact
from tilewise.conformance.diagnosis.lab import Lab, Trial
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.shrinking import LAST_FIRST
from tilewise.reference.contract.dropout import dropout_mask
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.options import OPTIONS
from tilewise.reference.contract.slicing import without
from tilewise.reference.plain import score_matrix

T = TypeVar("T")

_HIDING = ("causal", "window", "mask", "bias", "block_mask", "key_ranges", "key_indices")


@dataclass(eq=False)
class Witness:
    """`conditions` are those that shrinking found. The arrays are golden, in float64, with one head per query head."""

    lab: Lab
    trial: Trial
    conditions: Mapping[str, str] = field(default_factory=dict)
    ordinary: bool = False  # whether its values are random ones, in place of the case's own
    observed: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def call(self) -> Neutral:
        return self.trial.call

    @cached_property
    def needed(self) -> list[str]:
        """The options that are left because the failure needs them, not because the target always does."""
        return [name for name in self.call.given if name not in self.lab.declared.limits.always]

    @cached_property
    def suspect(self) -> str | None:
        """The most special of the options that are left, be they needed or not."""
        left = (name for group in (self.needed, self.call.given) for name in LAST_FIRST if name in group)
        return next((name for name in left if OPTIONS[name].finding), None)

    @cached_property
    def hider(self) -> str | None:
        """The most special of those that hide a key. One that hides none is not blamed for the keys that a row sees.

        Nor is one of several that still fails when it hides none, if another then passes: it only chooses the path.
        """
        needed = (name for name in LAST_FIRST if name in self.needed and name in _HIDING)
        hiding = [name for name in needed if ((score_matrix(without(self.call, name)) > -np.inf) > self.visible).any()]
        cured = (name for name in hiding if self.lab.copes(designs.flat(designs.hiding_nothing(self.call, name))))
        return next(cured, hiding[0]) if len(hiding) > 1 else next(iter(hiding), self.suspect)

    @cached_property
    def survives_resizing(self) -> bool:
        """Whether `designs.resized` keeps all the options that it needs. If not, such a call passes on another path."""
        return set(self.needed) <= {*designs.HARMLESS, *designs.KEPT}

    @cached_property
    def products(self) -> Array:
        """`[B, H, Nq, Nk]`: the scaled dot products, hidden or not."""
        latent = exact(self.call, "qv") @ self.values.mT if "qv" in self.call.options else 0
        return self.call.scale * (exact(self.call, "q") @ self.keys.mT + latent)

    @cached_property
    def scores(self) -> Array:
        return score_matrix(self.call)

    @cached_property
    def visible(self) -> Array:
        return self.scores != -np.inf

    @cached_property
    def maxima(self) -> Array:
        return self.scores.max(-1, initial=-np.inf)

    @cached_property
    def weights(self) -> Array:
        return np.where(self.visible, np.exp(self.scores - self.trial.want("lse")[..., None]), 0)

    @cached_property
    def gains(self) -> Array:
        """What dropout multiplies each weight by."""
        if not (rate := self.call.options.get("dropout")):
            return np.ones(())
        return np.asarray(dropout_mask(self.scores.shape, rate, self.call.options["dropout_seed"]) / (1 - rate))

    @cached_property
    def keys(self) -> Array:
        return self._of_each_head("k")

    @cached_property
    def values(self) -> Array:
        return self._of_each_head("v")

    def _of_each_head(self, name: str) -> Array:
        x = exact(self.call, name)
        return np.where(self.call.real_keys | np.isfinite(x), x, 0)[:, self.call.kv_heads]

    def scores_from(self, products: Array) -> Array:
        """The scores with these scaled products in place of the right ones."""
        if cap := self.call.options.get("softcap"):
            return np.asarray(self.scores + cap * (np.tanh(products / cap) - np.tanh(self.products / cap)))
        return self.scores + (products - self.products)

    def with_padding(self, count: Array) -> dict[str, Array]:
        """The results if each row has so many more keys, whose scores and values are 0."""
        lse = np.logaddexp(self.trial.want("lse"), np.log(count))
        return {"out": self.trial.want() * np.nan_to_num(np.exp(self.trial.want("lse") - lse))[..., None], "lse": lse}

    def attend(self, scores: Array) -> dict[str, Array]:
        """The results with these scores in place of the right ones."""
        sink = np.reshape(self.call.options.get("sinks", -np.inf), (-1, 1, 1)).astype(np.float64)
        m = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
        base = np.where(m == -np.inf, 0, m)
        p = np.exp(scores - base)
        total = p.sum(-1, keepdims=True) + np.exp(sink - base)
        return {
            "out": p * self.gains @ self.values / np.where(total == 0, 1, total),
            "lse": (m + np.log(total))[..., 0],
        }


def observation(observe: Callable[[Witness], T]) -> Callable[[Witness], T]:
    """Remember what the function returns for each witness."""

    @wraps(observe)
    def cached(witness: Witness) -> T:
        if cached not in witness.observed:
            witness.observed[cached] = observe(witness)
        found: T = witness.observed[cached]
        return found

    return cached


def is_observed(observe: Callable[[Witness], object], witness: Witness) -> bool:
    return observe in witness.observed
