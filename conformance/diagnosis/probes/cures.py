"""Any fault can give NaN, 0 or a wrong factor. To be named, its own ingredient must be what the failure needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.conformance.diagnosis import designs
from tilewise.conformance.diagnosis.codes import exact, with_exact
from tilewise.conformance.diagnosis.lab import GROSS, NOTICEABLE, Answer
from tilewise.conformance.diagnosis.layouts import Layout
from tilewise.conformance.diagnosis.neutral import Neutral
from tilewise.conformance.diagnosis.probes.witness import Witness, observation
from tilewise.conformance.judging.traits import largest
from tilewise.reference.contract.formats import Array
from tilewise.reference.contract.slicing import offsets, with_options
from tilewise.reference.plain import score_matrix

_GAPS = 0.75  # any ordinary value


def _worst_row_is_right(w: Witness, call: Neutral) -> bool | None:
    """None if the target does not answer."""
    if (answer := w.lab.answer(call)) is None:
        return None
    row = w.trial.worst_row
    if w.trial.result == "lse" and not np.isclose(answer.got("lse")[row], answer.want("lse")[row], rtol=0.01, atol=1):
        return False
    got, want = answer.got()[row], answer.want()[row]
    return bool(np.linalg.norm(got - want) <= GROSS * np.linalg.norm(want))


def _cured(w: Witness, call: Neutral, words: str) -> str:
    return f"The worst row is right {words}." if _worst_row_is_right(w, call) else ""


def _with_queries_times(call: Neutral, factor: float) -> Neutral:
    return with_exact(call, q=factor * exact(call, "q"))


def _with_best_key(w: Witness, where: Array) -> Neutral:
    """The key that scores highest in the worst row takes these places."""
    k = exact(w.call, "k")
    return with_exact(w.call, k=np.where(where[:, None], k[:, :, [w.scores[w.trial.worst_row].argmax()]], k))


@observation
def by_lower_hidden_keys(w: Witness) -> str:
    hidden = ~w.visible[w.trial.worst_row]
    if hidden.all():
        return _cured(w, designs.flat(w.call), "when its hidden keys score 0")
    return _cured(w, _with_best_key(w, hidden), "when its hidden keys score as its best visible one does")


@observation
def by_a_milder_bias(w: Witness) -> str:
    """Such a bias also rounds the scores of its row to one number, which must not be what the failure needs."""
    bias = w.call.options["bias"]
    low = np.isfinite(bias) & (bias.astype(np.float64) < -1000)
    milder = with_options(w.call, bias=np.where(low, np.full_like(bias, -30), bias))
    if not low.any() or _worst_row_is_right(w, _with_queries_times(milder, 0)) is False:
        return ""
    return _cured(w, milder, "with -30 in place of the very negative bias")


@observation
def by_smaller_values(w: Witness) -> str:
    v = exact(w.call, "v")
    return _cured(w, with_exact(w.call, v=v / max(largest(v), 1)), "when V is scaled down to at most 1")


@observation
def by_inputs_in_range(w: Witness) -> str:
    """The scores stay as they are, while Q and K take equal shares of them."""
    q, k, v = (exact(w.call, name) for name in "qkv")
    shift = 2.0 ** np.round(np.log2(max(largest(q), 1e-30) / max(largest(k), 1e-30)) / 2)
    call = with_exact(w.call, q=q / shift, k=k * shift, v=v / max(largest(v), 1))
    return _cured(w, call, "with the same scores from inputs of a usual size")


@observation
def by_a_nearer_sink(w: Witness) -> str:
    best = w.maxima[w.trial.worst_row]
    if best == -np.inf:  # the rule for a sink in an empty row has that
        return ""
    near = with_options(w.call, sinks=np.full_like(w.call.options["sinks"], best))
    return _cured(w, near, "when the sink equals its best score")


@observation
def by_a_positive_scale(w: Witness) -> str:
    size = abs(w.call.scale) or w.call.score_width**-0.5
    return _cured(w, with_options(designs.tame(w.call), scale=size), f"with a scale of {size:.3g}")


@observation
def only_the_tanh_matters(w: Witness) -> str:
    """A cap of 1 keeps the scores small, whatever the argument of its tanh is."""
    cap = w.call.options["softcap"]
    same, small = (_with_queries_times(w.call, 1 / x) for x in (cap, max(largest(w.products), 1)))
    fails, passes = (_worst_row_is_right(w, with_options(call, softcap=1.0)) for call in (same, small))
    return "With a cap of 1, large arguments of tanh fail and small ones pass." if fails is False and passes else ""


@observation
def huge_equal_scores_fail(w: Witness) -> str:
    """With the keys equal, no difference of two scores is left to blame."""
    equal = _with_best_key(w, np.ones(w.call.nk, bool))
    fails, passes = _worst_row_is_right(w, equal), _worst_row_is_right(w, designs.flat(w.call))
    return "The worst row also fails when all its keys are equal." if fails is False and passes else ""


@observation
def only_scores_near_minus_cap_fail(w: Witness) -> str:
    """A key that scores -cap weighs as much as the others at one end of the curve, and nothing at the other.

    Padding that scores 0 would show halfway down already.
    """
    if "softcap" not in w.call.given:
        return ""
    low, half, high = (designs.scored(with_options(w.call, softcap=20.0), x) for x in (-80.0, -7.0, 80.0))
    holds = (trial := w.lab.trial(low)) and not trial.passed and w.lab.passes(high) and w.lab.copes(half)
    return "Equal scores near -cap fail, and those near +cap pass." if holds else ""


@observation
def fails_with_a_weightless_sink(w: Witness) -> bool:
    """Beside scores of 30, a sink has no weight even if it is read as 0."""
    return bool(w.lab.breaks(designs.scored(w.call, 30.0), NOTICEABLE))


@observation
def hidden_keys_fill_total(w: Witness) -> bool:
    """The sum of the worst row's weights comes right when the keys that it must not see score low."""
    row = w.trial.worst_row
    answer = w.lab.answer(designs.with_values(designs.scored(w.call, np.where(w.visible[row], 12.0, -12.0)), 1.0))
    return answer is not None and bool(np.abs(answer.got()[row] - answer.want()[row]).max() < NOTICEABLE)


@observation
def nan_needs_no_hidden_stretch(w: Witness) -> bool:
    """Whether a row gives NaN although it sees some of every 8 keys. Listed keys lie in no stretches."""
    call, most = w.call, np.arange(w.call.nk) % 4 < 3
    if "key_indices" in w.needed:
        return True
    for name in call.given.keys() & {"block_mask", "key_ranges"}:
        call = designs.hiding_nothing(call, name)
    loose: dict[str, Any] = {}
    if "kv_lens" in call.given and not call.implied:
        loose["kv_lens"] = np.full_like(call.options["kv_lens"], call.nk)
    if "q_offset" in w.needed:
        loose["q_offset"] = call.options["q_offset"] * 0 + call.nk - call.nq
    if "window" in call.given:
        left, right = call.options["window"]
        last = int(offsets(with_options(call, **loose)).max()) + call.nq - 1
        loose["window"] = (left if left is None else max(left, last - 3), right)
    for name, shown in (("mask", True), ("bias", 0)):
        if name in call.given and (x := call.options[name]).shape[-1] == call.nk:
            loose[name] = np.where(most, np.full_like(x, shown), x)
    if (answer := w.lab.answer(call := with_options(call, **loose))) is None:
        return False
    stretches = np.logical_or.reduceat(score_matrix(call) > -np.inf, np.arange(0, call.nk, 8), axis=3)
    return bool(np.isnan(answer.got())[stretches.all(-1)].any())


@observation
def later_rows_follow_the_first(w: Witness) -> bool:
    """Rows must not depend on the queries of an earlier tile."""
    q = exact(w.call, "q")
    first = int(w.trial.wrong_rows.any((0, 1)).argmax())
    other = w.lab.answer(with_exact(w.call, q=np.where(np.arange(w.call.nq)[:, None] < first, -q, q)))
    return other is not None and _differ(w.trial.got()[:, :, first:], other.got()[:, :, first:], w.trial)


def _differ(first: Array, second: Array, like: Answer) -> bool:
    size = np.sqrt(np.mean(np.square(np.nan_to_num(like.want()))))
    return not np.allclose(first, second, rtol=NOTICEABLE, atol=NOTICEABLE * size, equal_nan=True)


@observation
def memory_shows_through(w: Witness) -> str:
    """A path for views that is wrong in some other way gives one answer, however the views lie."""
    name = w.trial.result

    def answer_with(change: Callable[[Layout], Layout]) -> Answer | None:
        layouts = {each: replace(change(layout), gaps=_GAPS) for each, layout in w.call.layouts.items()}
        answer = w.lab.answer(replace(w.call, layouts=layouts))
        return answer if answer is not None and _differ(w.trial.got(name), answer.got(name), w.trial) else None

    if answer_with(lambda layout: layout):
        return "The answer changes with what lies between the elements."
    if answer_with(lambda layout: replace(layout, spare=(layout.spare[0] * 3, *(n + 16 for n in layout.spare[1:])))):
        return "The answer changes with the strides."
    turned = answer_with(lambda layout: replace(layout, order=layout.order[::-1]))
    return "With the axes in another order, it gives another wrong answer." if turned and turned.gross else ""
