"""A fault that only resembles a known one, in its conditions or in its damage, does not get that one's cause."""

from dataclasses import replace

import numpy as np
import pytest
from zoo.kernel import INF, F, Kernel
from zoo.reported.example import example
from zoo.specimen import Specimen

from tilewise.conformance.diagnosis import explain
from tilewise.conformance.diagnosis.neutral import Neutral, Pages
from tilewise.conformance.targets import Declaration, FunctionTarget
from tilewise.reference import attention
from tilewise.reference.contract.formats import round_to
from tilewise.reference.contract.slicing import with_options

SINKS = np.float32([4])


def small(nq=6, nk=90, **options):
    return example(1, 1, 1, nq, nk, 32, **options)()


def sharp(call, q=1, v=1):
    return replace(call, q=round_to(q * call.q.astype(F), call.q.dtype), v=round_to(v * call.v.astype(F), call.v.dtype))


def with_spread_keys(call):
    return replace(call, k=call.k.repeat(2, 3)[..., ::2])


def paged(call, size):
    return replace(Neutral.of(call), pages=Pages(size)).stored()


def cause(kernel, call, **declared):
    target = FunctionTarget(kernel, dtypes=[call.q.dtype.name], **declared)
    return explain(target, call, target.run(call))


def counted(times, start, stop):
    return {"weights": lambda k, p, *_: np.where((start <= k.j) & (k.j < stop), times * p, p)}


HALVED = {"finish": lambda k, out, _: out / 2}
TURNED = {"dot": lambda k, _, q, keys: Kernel.dot(k, np.roll(q, 1, -1), keys)}
NAN = {"finish": lambda k, out, _: out * F("nan")}
HIDES_BY_PRODUCT = {"hide": lambda k, _, s, seen: s + -INF * ~seen if not seen[..., k.j < k.n].all() else _}
WIDE_ROWS_NAN = {"exp": lambda k, p, x: np.where((x < -60) & (x > -INF), F("nan"), p)}

# By name: what selects the path, its fault, a call, and the kinds that would be true.
LOOK_ALIKES = {
    "a path for views has other scores": ("views", TURNED, with_spread_keys(small()), ""),
    "a path for views halves out": ("views", HALVED, replace(small(), v=with_spread_keys(small()).k), ""),
    "rows share the weights of splits": (
        None,
        {"tile": 16, "splits": 2, "share": lambda k, share, *_: share[:, :, :1]},
        small(nk=64, causal=True, q_offset=29),
        "split-merge",
    ),
    "a path for large pages loses a key": (
        lambda call: call["page_size"] == 32,
        counted(0, 40, 41),
        paged(small(), 32),
        "",
    ),
    "a path for large pages has other scores": (lambda call: call["page_size"] == 32, TURNED, paged(small(), 32), ""),
    "a path for caps has other products": ("softcap", TURNED, small(softcap=30.0), ""),
    "a path for caps halves out": ("softcap", HALVED, small(softcap=30.0), ""),
    "a path for caps gives NaN": ("softcap", NAN, sharp(small(softcap=2.0), 8), ""),
    "exp fails under a cap": (
        "softcap",
        WIDE_ROWS_NAN,
        sharp(small(softcap=50.0), 200),
        "",
    ),
    "a path for caps leaves its padding": (
        "softcap",
        {"tile": 16, "exists": lambda k, _, j: j >= 0},
        sharp(small(nk=20, softcap=30.0), 0.1),
        "tile-tail",
    ),
    "a path for sinks halves out": ("sinks", HALVED, small(sinks=SINKS), ""),
    "a path for sinks halves one row": ("sinks", HALVED, small(1, sinks=SINKS), ""),
    "a path for sinks gives NaN": ("sinks", NAN, small(sinks=SINKS), ""),
    "a path for windows halves out": ("window", HALVED, small(window=(30, 0)), ""),
    "a path for windows gives NaN": ("window", NAN, small(window=(30, 0)), ""),
    "a path for short caches gives NaN": ("kv_lens", NAN, small(kv_lens=np.int32([40])), ""),
    "a path for offsets gives NaN": ("q_offset", NAN, small(causal=True, q_offset=20), "unwritten-output"),
    "a path for blocks gives NaN": ("block_mask", NAN, small(nk=300, block_mask=np.array([[False, True, True]])), ""),
    "a path for masks loses its tail": ("mask", counted(0, 64, 90), small(mask=np.arange(90) % 3 > 0), "tile-tail"),
    "a path for masks is always causal": (
        "mask",
        {"band": lambda k, band: (band[0], 0)},
        small(40, mask=np.arange(90) % 3 > 0),
        "causal-alignment",
    ),
    "a path for sinks reads past kv_lens": (
        "sinks",
        {"length": lambda k, n: min(n + 8, k.nk)},
        small(sinks=SINKS, kv_lens=np.int32([40])),
        "garbage-read",
    ),
    "one key is lost where it is the only one": (None, {"length": lambda k, n: n - 1}, small(1, 1), "tile-tail"),
    "a partly hidden tile gives NaN": ("mask", HIDES_BY_PRODUCT, small(mask=np.tri(6, 90, 30, dtype=bool)), ""),
    "a path for scales gives NaN": ("scale", NAN, small(scale=-0.2), ""),
    "later rows are doubled": (
        None,
        {"finish": lambda k, out, _: out * (1 + (k.i[0] > 0))},
        small(80, 40),
        "",
    ),
    "exp fails far below a huge maximum": (None, WIDE_ROWS_NAN, sharp(small(), 2**18), ""),
    "exp fails beside large values": (None, WIDE_ROWS_NAN, sharp(small(), 30, 2**17), ""),
    "exp fails beside hidden keys": ("window", WIDE_ROWS_NAN, sharp(small(1, window=(9, 0)), 128), ""),
    "exp fails beside a low bias": (
        "bias",
        {"dot": lambda k, s, *_: np.where(np.abs(s) > 3e4, F("nan"), s)},
        sharp(small(bias=np.full((6, 90), -1e6, F)), 4096),
        "precision",
    ),
    "the first tile counts twice": (None, counted(2, 0, 16), small(), ""),
    "a tile in the middle is skipped": (None, counted(0, 320, 384), small(nk=600), ""),
    "keys past a limit are dropped": (None, counted(0, 2048, 10**6), small(1, 2600), "split-merge"),
    "with kv_lens a key counts twice": ("kv_lens", counted(2, 0, 16), small(kv_lens=np.int32([70])), ""),
    "the last of many sequences is skipped": (
        lambda call: call["batch"] > 140,
        {"sequences": lambda k, _: range(140)},
        example(150, 1, 1, 1, 4, 8)(),
        "unwritten-output",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_gets_a_true_cause_or_none(name):
    path, steps, call, kinds = LOOK_ALIKES[name]
    found = cause(Specimen(name, when=(lambda call: call[path]) if isinstance(path, str) else path, **steps), call)
    assert found.kind in (kinds or "unexplained", "unexplained"), found.message


def halves_v_scale(q, k, v, v_scale=None):
    return attention(q, k, v, v_scale=None if v_scale is None else v_scale / 2)[0].astype(q.dtype)


def test_a_fitted_factor_wins_over_a_stated_one_that_is_only_near():
    call = small(nk=300, v_scale=1.35)
    assert cause(halves_v_scale, call).message.startswith("v_scale counts 0.5 times")
    dump = {"out": halves_v_scale(call.q, call.k, call.v, 1.35)}
    assert explain(Declaration(), call, dump).kind == "unexplained"


def test_a_fitted_scale_wins_over_a_stated_one_that_is_only_near():
    found = cause(Specimen("near", scale=lambda k, scale: scale * F(1.47)), small())
    assert found.kind == "scale" and "log2(e)" not in found.message


def test_a_scale_for_each_page_is_stored_as_one_again():
    call = paged(small(kv_dtype="int8"), 16)
    call = with_options(call, v_scale=np.linspace(1, 2, len(call.v), dtype=F).reshape(-1, 1, 1, 1))
    again = Neutral.of(call).stored()
    assert again.options["v_scale"].shape[1:] == (1, 1, 1)
    first, second = (attention(x.q, x.k, x.v, **x.options)[0] for x in (call, again))
    assert np.array_equal(first, second)
