"""The rules that every row of the table of options brings, and those about single options."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.conformance.diagnosis.lab import golden
from tilewise.conformance.diagnosis.models import Model, fit
from tilewise.conformance.diagnosis.probes import cures, memory, sight, weights
from tilewise.conformance.diagnosis.probes.call import (
    blames,
    gives_nan,
    hides,
    hides_keys,
    ordinary_values_pass,
    takes,
)
from tilewise.conformance.diagnosis.probes.witness import Witness
from tilewise.conformance.diagnosis.rules import shared
from tilewise.conformance.diagnosis.rules.rule import Basis, meaning, rule
from tilewise.reference.contract.formats import Array, round_to
from tilewise.reference.contract.options import OPTIONS, Option
from tilewise.reference.contract.scales import SCALES
from tilewise.reference.contract.slicing import with_options, without

_OWN_RULES = ("causal", "q_offset", "page_table", "out_dtype", *SCALES.values())  # other modules have all of theirs
# keys.py tells a wrong `kv_lens` from a lost tail.
_HIDE_NO_KEY = ("kv_lens", "scale", "softcap", "alibi_slopes", "sinks", "qv", "dropout")
_KNOTS = 32
_AXES = {"B": "sequence", "Hq": "head", "Hkv": "KV head", "Nq": "query"}


def _setting(name: str, value: Any) -> str:
    """A message names the value, since others may work: `scale or default` loses only a scale of 0."""
    if isinstance(value, np.ndarray):
        return f"{name} of shape {list(value.shape)}"
    return f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"


def _misread(w: Witness, option: Option) -> Iterator[tuple[str, Any]]:
    x = w.call.options[option.name]
    axes = option.axes(x)
    for axis, name in enumerate(axes):
        if name in _AXES and x.shape[axis] > 1:
            yield f"of the first {_AXES[name]} serves for all", x.take([0] * x.shape[axis], axis)
        if name == "Hq" and x.shape[axis] > w.call.k.shape[1]:
            yield "is indexed by the KV head", x.take(w.call.kv_heads, axis)
    if axes[-2:] in (("Nq", "Nk"), ("query blocks", "key blocks")) and x.shape[-1] == x.shape[-2]:
        yield "is transposed", x.swapaxes(-1, -2)
    if "bool" in option.dtypes:
        yield "is inverted", ~x
    if "float32" in option.dtypes:
        factors = {"is multiplied by the scale": w.call.scale, "has the wrong sign": -1, "is doubled": 2}
        factors |= {"lacks the factor log2(e) of an exp2 softmax": 1 / shared.LOG2_E}
        for words, factor in (*factors.items(), ("has a factor log2(e) too many", shared.LOG2_E)):
            yield words, np.where(np.isfinite(x), x.astype(np.float64) * factor, x.astype(np.float64))


def _could_be_another_option(w: Witness) -> bool:
    """Rows of zeros do not show where an edge lies, so they cannot tell which of two needed options has the fault."""
    hiding = [name for name in shared.HIDES if name != "kv_lens" and w.conditions.get(name)]
    return len(hiding) > 1 and not w.trial.got()[w.trial.wrong_rows].any()


def _add_rules(option: Option, kind: str) -> None:
    name, hint = option.name, meaning(option.name)
    is_given = takes(name)

    # Ordinary values may never reach a number such as the cap, but they always show an array.
    @rule(
        kind,
        Basis.STATED,
        needs=[is_given],
        refuted_by=[ordinary_values_pass] * option.is_array,
        hint=hint,
        reach=[name],
    )
    def ignored(w: Witness) -> Iterator[Model]:
        yield Model(f"It ignores {_setting(name, w.call.options[name])}.", without(w.call, name))

    @rule(kind, Basis.STATED, needs=[is_given], refuted_by=[ordinary_values_pass], hint=hint, reach=[name])
    def misread(w: Witness) -> Iterator[Model]:
        for words, value in _misread(w, option):
            yield Model(f"The {name} option {words}.", with_options(w.call, **{name: value}))

    if "float32" in option.dtypes and name != "sinks":

        @rule(kind, Basis.PROBED, needs=[blames(name)], refuted_by=[sight.high_equal_scores_fail], hint=hint)
        def adds_something_else(w: Witness) -> Iterator[Model]:
            if (added := weights.added_scores(w)) is not None and not w.call.options.keys() & {"softcap", "sinks"}:
                message = f"What it adds to the scores for {name} is wrong."
                yield Model(message, results={"out": w.attend(w.products + added)["out"]})


def _add_rules_of_hiding(name: str, kind: str) -> None:
    hint = meaning(name)

    @rule(
        kind,
        Basis.PROBED,
        needs=[hides(name), hides_keys, sight.sees_wrong_keys],
        refuted_by=[
            memory.wrong_pages,
            sight.short_of_16_bits_passes,
            _could_be_another_option,
            sight.errs_with_nothing_hidden,
            sight.another_option_leaks,
            cures.only_scores_near_minus_cap_fail,
        ],
        hint=hint,
    )
    def wrong_keys(w: Witness) -> Iterator[Model]:
        how = "hidden keys get weight" if sight.sees_hidden_keys(w) else "visible keys are skipped or counted twice"
        return shared.counted_keys(w, f"With {name}, {how}.")

    @rule(
        kind,
        Basis.MEASURED,
        needs=[hides(name), hides_keys, sight.total_is_too_large, cures.hidden_keys_fill_total],
        hint=hint,
    )
    def hidden_in_total(w: Witness) -> Iterator[Model]:
        return shared.wrong_totals(w, f"Keys that {name} hides count in total: they are hidden after exp, not before.")


for _option in OPTIONS.values():
    if _option.finding and _option.name not in _OWN_RULES:
        _add_rules(_option, _option.finding)
        if _option.name not in _HIDE_NO_KEY:
            _add_rules_of_hiding(_option.name, _option.finding)


@rule("bias", Basis.STATED, needs=[takes("bias")], hint="Add it in float32.")
def bias_rounded(w: Witness) -> Iterator[Model]:
    bias, dtype = w.call.options["bias"], w.call.q.dtype
    yield Model(f"The bias is rounded to {dtype.name}.", with_options(w.call, bias=round_to(bias, dtype)))


@rule("alibi", Basis.STATED, needs=[takes("alibi_slopes")], hint=meaning("alibi_slopes"))
def wrong_distance(w: Witness) -> Iterator[Model]:
    slope = np.asarray(w.call.options["alibi_slopes"], np.float64)[..., None, None]
    message = "ALiBi uses the signed distance, slope * (j - pos), as cuDNN and FlashInfer do."
    yield Model(message, results=w.attend(w.scores + slope * (np.abs(w.call.ahead) + w.call.ahead)))
    for words, step in (("large", 1), ("small", -1)):
        yield Model(f"Every ALiBi distance is too {words} by 1.", results=w.attend(w.scores - step * slope))


def _is_saturated(w: Witness) -> bool:
    """Every score lies at one end of the curve, so that any wrong level of the scores looks like another cap."""
    return bool(np.abs(np.tanh(w.products / w.call.options["softcap"]).mean()) > 0.95)


@rule(
    "softcap",
    Basis.STATED,
    needs=[takes("softcap")],
    refuted_by=[_is_saturated],
    hint=meaning("softcap"),
    reach=["softcap"],
)
def wrong_cap(w: Witness) -> Iterator[Model]:
    cap = w.call.options["softcap"]
    added = w.scores - cap * np.tanh(w.products / cap)
    for message, size in (("before the scale", cap * abs(w.call.scale)), ("to scores in base 2", cap / shared.LOG2_E)):
        yield Model(f"The cap is applied {message}.", with_options(w.call, softcap=size or None))
    yield Model("The cap is a clamp, with no tanh.", results=w.attend(w.products.clip(-cap, cap) + added))
    late = np.where(w.visible, cap * np.tanh((w.products + added) / cap), -np.inf)
    yield Model("The cap is applied after the bias or ALiBi, not before.", results=w.attend(late))


@rule(
    "softcap",
    Basis.PLACES,
    needs=[takes("softcap"), gives_nan, cures.only_the_tanh_matters],
    hint="Use a tanh that takes any argument.",
)
def tanh_overflows(w: Witness) -> Iterator[Model]:
    large = np.abs(w.products / w.call.options["softcap"]) > 5
    yield Model("The tanh of the cap overflows for large scores.", lost=large.any(-1))


@rule(
    "softcap",
    Basis.MEASURED,
    needs=[takes("softcap"), cures.only_scores_near_minus_cap_fail],
    hint=meaning("softcap"),
    reach=["softcap"],
)
def cap_after_hiding(w: Witness) -> Iterator[Model]:
    return shared.leaking(w, "The cap is applied after hiding or padding, which turns -inf into -cap.")


@rule(
    "softcap",
    Basis.WEIGHTS,
    needs=[takes("softcap"), sight.equal_scores_pass],
    hint=meaning("softcap"),
    reach=["softcap"],
)
def wrong_curve(w: Witness) -> Iterator[Model]:
    """Whatever the curve is, a score depends on its own product alone. It is fitted as straight pieces."""
    used = weights.weights_used(w)
    if used is None or not np.isfinite(used).all() or np.count_nonzero(w.visible) < 4 * _KNOTS:
        return
    knots = np.unique(np.quantile(w.products[w.visible], np.linspace(0, 1, _KNOTS)))
    pieces = [np.interp(w.products, knots, one) for one in np.eye(len(knots))]
    floor = max(weights.weights_underflow(w.call), 1e-30)
    trust = np.sqrt(used.clip(0)) * w.visible * (used > 16 * floor)

    def centred(x: Array) -> Array:
        """A constant in each row changes no weight."""
        return (
            trust * (x - (trust**2 * x).sum(-1, keepdims=True) / (trust**2).sum(-1, keepdims=True).clip(1e-300))
        ).ravel()

    gaps = np.where(trust > 0, np.log(used) - w.scores, 0)
    heights = np.linalg.lstsq(np.stack([centred(piece) for piece in pieces], 1), centred(gaps))[0]
    results = w.attend(w.scores + np.interp(w.products, knots, heights))
    yield Model("The capped scores follow another curve.", results={"out": results["out"]})


@rule(
    "sinks",
    Basis.STATED,
    needs=[takes("sinks")],
    refuted_by=[cures.fails_with_a_weightless_sink],
    hint=meaning("sinks"),
)
def miscounted_sink(w: Witness) -> Iterator[Model]:
    yield Model("The sink is missing from lse.", results={"lse": golden(without(w.call, "sinks"))["lse"]})
    for n in range(2, 9):
        message = f"The sink is counted {n} times, as if once in each tile or split."
        yield Model(message, with_options(w.call, sinks=w.call.options["sinks"] + np.float32(math.log(n))))


@rule(
    "sinks",
    Basis.FITTED,
    needs=[takes("sinks")],
    refuted_by=[cures.fails_with_a_weightless_sink],
    hint=meaning("sinks"),
)
def other_sink(w: Witness) -> Iterator[Model]:
    sinks, keys_alone = w.call.options["sinks"], golden(without(w.call, "sinks"))

    def shifted(by: float) -> dict[str, Array]:
        lse = np.logaddexp(keys_alone["lse"], sinks[:, None] + by)
        return {"out": keys_alone["out"] * np.exp(keys_alone["lse"] - lse)[..., None], "lse": lse}

    by = fit(w.trial, shifted, np.linspace(-16, 16, 9))
    yield Model(f"The logit of the sink is off by {by:+.3g}.", results=shifted(by))


@rule("sinks", Basis.PLACES, needs=[takes("sinks"), cures.by_a_nearer_sink], hint="Count the sink in the maximum.")
def sink_overflows(w: Witness) -> Iterator[Model]:
    gap = np.abs(w.maxima - w.call.options["sinks"][:, None])
    yield Model("A row breaks when its sink lies far from its scores, or when it has no key.", lost=gap > 10)


@rule(
    "sinks",
    Basis.MEASURED,
    needs=[takes("sinks")],
    refuted_by=[cures.fails_with_a_weightless_sink],
    hint=meaning("sinks"),
)
def wrong_share_of_sink(w: Witness) -> Iterator[Model]:
    return shared.wrong_totals(w, "The sink takes the wrong share of the weight.")
