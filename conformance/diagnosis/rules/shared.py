"""The hints and models that several rules use. Each model takes the rule's message."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tilewise.conformance.diagnosis.codes import exact
from tilewise.conformance.diagnosis.models import Advice, Model
from tilewise.conformance.diagnosis.probes import memory, sight, slopes, weights
from tilewise.conformance.diagnosis.probes.call import is_flat
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.options import POSITIONAL
from tilewise.reference.contract.slicing import with_options, without
from tilewise.reference.plain import score_matrix

LOG2_E = 1 / math.log(2)
MERGE = "Weigh each part by exp(lse_part - largest lse), give an empty part a weight of 0, and divide by their sum."
WIDEN = "Compute indices and offsets in 64 bits."
HEAD_DIM = Advice("--head-dim", "If it only takes some head sizes, declare them with --head-dim.")
SELECT = "Hide a key by selecting -inf for its score, and start the running maximum at -inf."
_MOST_PAIRS = 2**24
_HIDING = ("causal", "window", "mask", "block_mask", "key_ranges", "key_indices")
HIDES = (*_HIDING, "kv_lens", "bias")


@observation
def unhidden_scores(w: Witness) -> Array:
    """The score of every key in memory, as if nothing were hidden."""
    call = w.call
    if POSITIONAL & call.options.keys():
        call = with_options(call, q_offset=-call.ahead[:, 0, 0, 0])
    if (bias := call.options.get("bias")) is not None:
        call = with_options(call, bias=np.where(bias == -np.inf, np.zeros_like(bias), bias))
    return np.nan_to_num(score_matrix(without(call, *_HIDING, "kv_lens")))


def counted_keys(w: Witness, message: str) -> Iterator[Model]:
    """Each key counts as often as it did with equal scores, and padding joins in with a score of 0."""
    seen, padding = sight.sight(w), sight.padding(w)
    if seen is not None and padding is not None:
        results = w.attend(np.where(seen.counts > 0, unhidden_scores(w) + np.log(seen.counts), -np.inf))
        lse = np.logaddexp(results["lse"], np.log(padding))
        share = np.nan_to_num(np.exp(results["lse"] - lse))[..., None]
        yield Model(message, results={"out": results["out"] * share, "lse": lse}, lost=~seen.counts.any(-1))


def stored_keys(w: Witness, message: str) -> Iterator[Model]:
    """Attention over the slots of memory that each row read with equal scores."""
    if not is_flat(w) and (found := memory.sources(w)) is not None:
        k, v = (np.nan_to_num(x[w.call.kv_heads]) for x in (found.k, found.v))
        scores = w.call.scale * exact(w.call, "q") @ k.swapaxes(1, 2) + np.log(found.shares)
        p = np.nan_to_num(np.exp(scores - scores.max(-1, keepdims=True)))
        yield Model(message, results={"out": p @ v / p.sum(-1, keepdims=True).clip(1e-300)})


def moved_rows(w: Witness, rows: Array) -> tuple[str, Array] | None:
    """`out` with the nearest right row of the whole call in each of these rows, and the words for the first of them."""
    want, got = w.trial.want().reshape(rows.size, -1), w.trial.got()[rows]
    if is_flat(w) or want.shape[1] < 8 or not 0 < len(got) * len(want) <= _MOST_PAIRS or not np.isfinite(got).all():
        return None
    source, out = np.nan_to_num(np.square(want).sum(1) - 2 * got @ want.T, nan=np.inf).argmin(1), w.trial.want().copy()
    out[rows] = want[source]
    if len(np.unique(source)) < min(len(got), 2) or not got.any(1).all():  # zeros are the answer of any empty row
        return None
    theirs = list(map(int, np.unravel_index(source[0], rows.shape)))
    return f"out{np.argwhere(rows)[0].tolist()} holds the answer of out{theirs}", out


def weighed_in_blocks(w: Witness, message: str) -> Iterator[Model]:
    """The weights are right within each tile or split, which is then off by one factor."""
    if not slopes.steps_are_irregular(w) and (used := weights.weights_used(w)) is not None and np.isfinite(used).all():
        edges = np.union1d(slopes.steps(w), [*range(0, w.call.nk, 16), w.call.nk])
        shares = np.exp(w.scores - np.maximum.reduceat(w.scores, edges[:-1], axis=3).repeat(np.diff(edges), 3))
        blocks = weights.shared_out(np.add.reduceat(used, edges[:-1], axis=3), np.nan_to_num(shares), edges)
        yield Model(message, results={"out": blocks @ w.values})


def wrong_totals(w: Witness, message: str) -> Iterator[Model]:
    """Each row is right but for one factor, which V = 1 shows."""
    if (factors := weights.row_factors(w)) is not None:
        yield Model(message, results={"out": w.trial.want() * factors})


def leaking(w: Witness, message: str) -> Iterator[Model]:
    """Hidden keys take some of the weight, and the visible ones share the rest as they should."""
    if (used := weights.weights_used(w)) is not None and np.isfinite(used).all():
        rest = (used * w.visible).sum(-1, keepdims=True) / w.weights.sum(-1, keepdims=True).clip(1e-300)
        yield Model(message, results={"out": np.where(w.visible, w.weights * rest, used) @ w.values})


def any_weights(w: Witness, message: str) -> Iterator[Model]:
    """The fault lies in the weights alone: with those that one-hot values show, V gives the wrong answer."""
    if (used := weights.weights_used(w)) is not None:
        yield Model(message, results={"out": used @ w.values})


def any_values(w: Witness, message: str) -> Iterator[Model]:
    """The fault lies in reading V alone: the right weights, with the values that it reads, give the wrong answer."""
    if (read := weights.values_read(w)) is not None:
        yield Model(message, results={"out": w.weights @ read})
