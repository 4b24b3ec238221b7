"""Faults that come and go with one size: the number of keys or heads, the grouping, the head size, a ragged length."""

from __future__ import annotations

import numpy as np

from tilewise.conformance.diagnosis import probes, variations
from tilewise.conformance.diagnosis.inquiry import KIND_OF_OPTION, Cause, Inquiry, span

_INT16 = 2**15
_WIDEN = "Compute indices and offsets in 64 bits, or declare --max-length."


def index_overflow(inquiry: Inquiry) -> Cause | None:
    trial, call, lab = inquiry.trial, inquiry.call, inquiry.lab
    nk = call.k.shape[2]
    if not trial.gross:
        return _far_position(inquiry)
    if nk > _INT16:
        size = _INT16 - lab.declared.length_multiple
        if lab.copes(variations.with_keys(call, 0, size)) and lab.copes(variations.with_keys(call, nk - size, nk)):
            if not lab.copes(probes.with_ones(probes.flat(call)), 0.02) and lab.copes(probes.tame(call)):
                return None  # a sum that stalls, not an index that wraps
            evidence = f"Of {nk} keys, the first {size} alone pass, and so do the last {size}."
            return Cause("index-overflow", "An index wraps on very long rows.", evidence, _WIDEN, ["long"])
    rows, heads = np.flatnonzero(trial.wrong_rows.any((0, 1))), np.flatnonzero(trial.wrong_rows.any(2))
    if len(rows) and rows[0] >= _INT16 - 1 and rows[-1] - rows[0] > 256:
        evidence = f"Only {span('row', 'rows', rows)} fail."
        return Cause("index-overflow", "The index of a query wraps.", evidence, _WIDEN, ["long"])
    if len(heads) and heads[0] >= 127 and inquiry.needs_other_heads:
        evidence = f"Only {span('head', 'heads', heads)} fail (counting b * Hq + h), and the worst passes on its own."
        return Cause("index-overflow", "The index of a sequence or head wraps.", evidence, _WIDEN)
    return None


def _far_position(inquiry: Inquiry) -> Cause | None:
    """A position that wraps may change only a few keys of a long row. It is right for the same keys further left."""
    call, lab = inquiry.call, inquiry.lab
    nk, size = call.k.shape[2], _INT16 - lab.declared.length_multiple
    option = inquiry.needed(("causal", "window"))
    if option is None or nk <= _INT16 or not lab.passes(variations.with_keys(call, nk - size, nk)):
        return None
    evidence = f"With {option}, {nk} keys fail, and the last {size} of them alone pass."
    return Cause("index-overflow", "The position of a key or a query wraps.", evidence, _WIDEN, ["long"])


def grouping(inquiry: Inquiry) -> Cause | None:
    call = inquiry.call
    hq, hkv = call.q.shape[1], call.k.shape[1]
    if hq == hkv or not inquiry.trial.gross or not inquiry.cured_by(variations.with_equal_heads(call)):
        return None
    wrong = span("head", "heads", np.flatnonzero(inquiry.trial.wrong_rows.any((0, 2))))
    evidence = f"With {hq} heads on {hkv}, query {wrong} went wrong. They pass when each has its own copy of K and V."
    if option := inquiry.needed(("sinks", "alibi_slopes", "bias", "mask", "block_mask")):
        message = f"With grouped heads, {option} is read for the wrong head."
        return Cause(KIND_OF_OPTION[option], message, evidence, "It is indexed by the query head.", [option])
    hint = "Query head h reads KV head h // (Hq // Hkv). If it needs Hq = Hkv, declare --equal-heads."
    return Cause("gqa-mapping", "Grouped query heads are mixed up.", evidence, hint, ["grouped"])


def head_size(inquiry: Inquiry) -> Cause | None:
    call, lab = inquiry.call, inquiry.lab
    d, dv = call.q.shape[3], call.v.shape[3]
    others = [n for n in lab.declared.head_dims or (64, 128) if (n, n) != (d, dv)]
    if inquiry.tame is None or not inquiry.tame.gross or inquiry.tame.passed or not others:
        return None

    def works(n: int) -> bool:
        """Random values can miss another fault by luck; slopes both ways cannot."""
        other = probes.with_head_size(call, n)
        return lab.passes(other) and all(lab.copes(probes.ramp(other, rise)) for rise in (12, -12))

    good = next(filter(works, [d, others[0]] if d != dv else others[:1]), None)
    if good is None:
        return None
    size, flag = (f"D = {d}", "--head-dim") if d == dv else (f"D = {d} and Dv = {dv}", "--equal-dims")
    evidence = f"The same lengths and options pass with D = Dv = {good}."
    hint = f"If it does not take such heads, declare {flag}."
    return Cause("head-size", f"It fails with {size}.", evidence, hint, [] if good == d == dv else ["odd head"])


def ragged_length(inquiry: Inquiry) -> Cause | None:
    """Ordinary values fail at these lengths, and pass at round ones."""
    call, lab = inquiry.call, inquiry.lab
    nq, nk = call.q.shape[2], call.k.shape[2]
    if inquiry.needs or inquiry.needs_other_heads or inquiry.tame is None or not inquiry.tame.gross:
        return None
    hint = "Mask every load of the last tile. If it only takes whole tiles, declare --length-multiple."
    for tile in probes.ROUND_LENGTHS:
        whole = -(-nk // tile) * tile
        if whole != nk and lab.copes(probes.resized(call, lab.declared, nq, whole)):
            if lab.copes(probes.resized(call, lab.declared, nq, whole + (nk % 256 or 256) + 1024)) and nk < 600:
                evidence = f"It fails with {nk} keys, and passes on long rows, ragged or not."
                return Cause("split-merge", "Short rows fail, as when some splits get no keys.", evidence)
            evidence = f"Ordinary values fail with {nk} keys, and pass with {whole}."
            return Cause("tile-tail", "The last, partial tile of keys goes wrong.", evidence, hint)
        if nq % tile and not lab.declared.equal_lengths and lab.copes(probes.resized(call, lab.declared, tile, nk)):
            evidence = f"Ordinary values fail with {nq} queries, and pass with {tile}."
            return Cause("tile-tail", "The last, partial tile of queries goes wrong.", evidence, hint)
    return None


def other_heads(inquiry: Inquiry) -> Cause | None:
    """A head that is right alone and wrong in company, with ordinary values and no option."""
    if inquiry.needs or not inquiry.needs_other_heads or inquiry.tame is None or not inquiry.tame.gross:
        return None
    b, h = inquiry.trial.worst_head
    return Cause(
        "strides",
        "One head's data is confused with another's: an offset along the batch or head axis is wrong.",
        f"Head {h} of sequence {b} fails in this call, and passes as a call of its own.",
    )
