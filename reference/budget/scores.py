"""Bounds the error of the scores of a block of rows. docs/budget.md explains each term by its name here."""

from __future__ import annotations

from ..contract.arrays import Tensor, namespace, products, wide
from ..plain import Rows
from .dequantising import Dequantising, rounded
from .flushing import flushed, may_flush
from .precision import FP8_PRODUCTS, FP8_STEP, OVERFLOW, RANGE, SMALLEST_NORMAL, Profile, W, at_most
from .unspecified import Oddities


class ScoreError:
    """`delta` is the most that each score may be off by.

    The roundings of dequantising mostly cancel along the head. So `probable` is the most that is likely, `usual` is the
    size to expect, and `trials` are the signed errors of the designs that dequantise. Without those roundings both are
    `delta`. `folded` has those of a design that multiplies q by the scale of k instead, if that is one for all keys.
    """

    def __init__(self, rows: Rows, profile: Profile, oddities: Oddities, lost: Dequantising) -> None:
        heads, span, xp = rows.heads, (rows.rows, rows.keys), rows.xp
        options, scale, d = heads.options, abs(heads.scale), rows.q.shape[-1]
        q, k = abs(rows.q), heads.k[:, :, rows.keys]
        magnitudes = products(q, k, abs)
        limit = RANGE / max(1, scale) if scale < OVERFLOW else 0.0
        self.out_of_range: Tensor | bool = False
        if not d * float(xp.max(q)) * oddities.largest_k < limit:
            self.out_of_range = xp.any(rows.seen[..., : rows.width] & (magnitudes >= limit), axis=-1, keepdims=True)

        scaling = 2 * W * len(heads.scales.keys() & {"q", "k", *["v"] * heads.latent})
        dot_product = ((d + 2) * W + scaling + profile.score_rounding) * magnitudes
        if profile.is_fp8:
            dot_product += _fp8_steps(rows.q, k, magnitudes)
        dot_product += at_most(magnitudes, 2 * d * SMALLEST_NORMAL)  # underflow, which a huge scale shows
        q_scale = heads.scale_of("q", rows.rows)
        self.flushed_q = flushed(q, q_scale) if may_flush(q, q_scale) else None
        if self.flushed_q is not None:
            dot_product += products(self.flushed_q, k, abs)
        if oddities.flushed_k is not None:
            dot_product += products(q, oddities.flushed_k[:, :, rows.keys])
        delta = scale * dot_product
        dequantising, probable, usual, self.trials = _dequantising(rows, profile, lost)
        self.folded = _folded_into_q(rows, profile) if self.trials else []

        size = abs(rows.products)  # of the terms that are added to make the score
        self.softcap_slope: Tensor | float = 0.0  # the error of the softcap's derivative
        if softcap := options.get("softcap"):
            tanh = xp.tanh(size / softcap)
            tanh_error = at_most(delta / softcap, 2.0) + profile.tanh * tanh + 4 * W
            size, delta = softcap * tanh, softcap * tanh_error
            if self.trials:
                dequantising = at_most(dequantising, 2 * softcap)
                self.trials, self.folded = ([x * (1 - tanh**2) for x in each] for each in (self.trials, self.folded))
                tanh_error = tanh_error + dequantising / softcap
            self.softcap_slope = rows.with_sink((2 * tanh + tanh_error) * tanh_error)
        if "alibi_slopes" in options:  # a causal kernel may add slope * j instead
            slopes = abs(wide(heads.part("alibi_slopes", *span)))
            size += slopes * xp.maximum(heads.distance(*span), wide(heads.grid(*span)[1]))
        if "bias" in options:
            size += abs(wide(heads.part("bias", *span)))

        sink = abs(wide(heads.part("sinks", *span))) if "sinks" in options else 0.0
        additions = (4 * W + profile.score_rounding) * rows.with_sink(size, sink)
        exponential = 4 * W * (abs(rows.m) + 2)
        self.delta = self.probable = self.usual = xp.where(
            rows.seen, rows.with_sink(delta) + additions + exponential, 0.0
        )
        if self.trials:
            sizes = (dequantising, xp.minimum(probable, dequantising), xp.minimum(usual, dequantising))
            self.delta, self.probable, self.usual = (self.delta + _where_seen(rows, x) for x in sizes)
            self.trials, self.folded = ([_where_seen(rows, x) for x in each] for each in (self.trials, self.folded))


def _fp8_steps(q: Tensor, k: Tensor, magnitudes: Tensor) -> Tensor:
    """An instruction cuts each of its terms towards zero, so the losses of opposite signs can only cancel."""
    xp, starts = namespace(q), range(0, q.shape[-1], FP8_PRODUCTS)
    lost = so_far = xp.zeros_like(magnitudes)
    for columns in (slice(start, start + FP8_PRODUCTS) for start in starts):
        left, right = q[..., columns], k[..., columns]
        of_one_sign = (left.shape[-1] + abs(products(xp.sign(left), right, xp.sign))) / 2
        largest = xp.sqrt(xp.sqrt(products(xp.square(left * left), right, lambda x: xp.square(x * x))))
        before, so_far = abs(so_far), so_far + products(left, right)
        lost = lost + (of_one_sign + 1) * xp.maximum(before, largest) + abs(so_far)
    return FP8_STEP * xp.maximum(lost, (len(starts) + 1) * magnitudes)


def _where_seen(rows: Rows, x: Tensor) -> Tensor:
    return rows.xp.where(rows.seen, rows.with_sink(x), 0.0)


def _folded_into_q(rows: Rows, profile: Profile) -> list[Tensor]:
    """Every key meets the same errors of q, so among keys that are alike they do not cancel."""
    heads, xp = rows.heads, rows.xp
    of_k = heads.scales.get("k")
    if of_k is None or of_k.shape[2:] != (1, 1):
        return []
    width = rows.q.shape[-1] - heads.v.shape[-1] * heads.latent
    exact = rows.q[..., :width] * of_k
    errors = (rounded(exact, profile) - exact) / xp.where(of_k == 0, 1.0, of_k)
    errors = xp.where(abs(errors) <= profile.u * abs(rows.q[..., :width]), errors, 0.0)  # an underflow is no rounding
    return [heads.scale * products(errors, heads.k[:, :, rows.keys, :width], wide)]


def _dequantising(rows: Rows, profile: Profile, lost: Dequantising) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """What dequantising q and k does to the scaled products: at worst, probably, usually, and in each trial."""
    xp, scale, k = rows.xp, rows.heads.scale, rows.heads.k[:, :, rows.keys]
    of_q, of_k = lost.q and lost.q.at(rows.rows), lost.k and lost.k.at(rows.keys)
    sides = []  # for q and for k: the two factors of the bound, and of each trial
    if of_q:
        sides.append([(wide(x), k) for x in of_q])
    if of_k:
        sides.append([(rows.q, x) for x in of_k])
    worst, probable, squares, trials = 0.0, 0.0, 0.0, []
    for (left, right), *signed in sides:
        own = [scale * products(*factors, wide) for factors in signed]
        measured, of_scale = xp.maximum(*map(abs, own)), profile.u * abs(rows.products)
        of_products = abs(scale) / 2 * xp.sqrt(products(left**2, right, lambda x: wide(x) ** 2))
        worst += abs(scale) * products(abs(left), right, lambda x: abs(wide(x)))
        probable += xp.maximum(measured, of_scale + 2 * of_products)
        squares += xp.maximum(measured**2, of_scale**2 + of_products**2)
        trials += own
    if of_q and of_k:
        worst += abs(scale) * products(wide(of_q.bound), of_k.bound, wide)
    return worst, probable, squares**0.5, trials
