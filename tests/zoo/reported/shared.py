"""The conditions and the damage that several sets of reported faults use."""

import numpy as np

from ..features import at_least, at_most, between
from ..kernel import F
from .report import FP8

ONE, FEW, SEVERAL, SPLIT = at_most(1), between(2, 8), at_least(2), at_least(513)
HALF, SIXTEEN_BITS = ["float16"], ["bfloat16", "float16"]

# Conditions that a trigger cannot state.


def is_power_of_two(n):
    return n & (n - 1) == 0


def shape_of(call, name):
    """That of a mask or a bias, with four axes."""
    return (1, 1, 1, 1, *call.options[name].shape)[-4:]


def axes_of(call, name):
    """The shape of an option, with as many axes as it has after broadcasting."""
    shape = np.shape(call.options[name])
    return (1,) * (call.k.ndim - len(shape)) + shape


def has_left(call):
    return call.left is not None


def has_a_keyless_sequence(call):
    return ((call.lengths == 0) & (call.rows > 0)).any()


def has_fp8_cache(call):
    return call["kv_dtype"] == FP8 and not call.fp8


def is_dense(call):
    return not (call.packed or call.paged)


def is_self_attention(call):
    return not (call.packed or call.paged) and call.q.shape[2] == call.k.shape[2]


# Damage.


def group(k):
    return k.hq // k.hkv


def rubbish(k, i, j):
    """What lies past the end of a mask or a bias, `[H, rows, tile]`."""
    return np.sin((k.b + np.arange(k.hq)[:, None, None] * 3 + i[:, None] * 7 + j * 11) ** 2).astype(F)


def only_scale_of_q(k, scale, name):
    return scale if name == "q" else np.asarray(1, F)


def values_to_end_of_page(k, tile, x, j):
    size = k.given["v"].shape[2]
    return np.where((j < -(-k.n // size) * size)[:, None], x[:, j.clip(0, k.nk - 1)], 0) if x is k.v else tile


def refuse(message):
    def step(k, *_):
        raise RuntimeError(message)

    return step


def abort(message):
    return {"forward": refuse(message)}
