"""Small random calls, and the judging of their results."""

import numpy as np

from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import judge
from tilewise.reference.contract.formats import ALL_DTYPES


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(ALL_DTYPES.get(dtype, dtype))


def qkv(b=2, hq=4, hkv=2, nq=9, nk=13, d=8, dv=5, dtype="float32", seed=0):
    shapes = (b, hq, nq, d), (b, hkv, nk, d), (b, hkv, nk, dv)
    return tuple(normal([seed, i], *shape, dtype=dtype) for i, shape in enumerate(shapes))


def option_sets():
    """Each option alone and all together, for the default shapes of `qkv`."""
    alone = {
        "scale": {"scale": -0.7},
        "causal": {"causal": True},
        "q_offset": {"causal": True, "q_offset": np.array([-3, 2])},
        "window": {"window": (3, 1)},
        "mask": {"mask": normal(1, 2, 1, 9, 13) > -0.5},
        "bias": {"bias": np.where(normal(2, 4, 1, 13) > -1, normal(3, 4, 1, 13), np.float32(-np.inf))},
        "softcap": {"softcap": 1.5},
        "alibi_slopes": {"alibi_slopes": np.abs(normal(4, 2, 4))},
        "sinks": {"sinks": normal(5, 4)},
        "kv_lens": {"kv_lens": np.array([13, 6])},
        "block_mask": {"block_mask": normal(6, 4, 3, 3) > -0.7, "block_size": (4, 5)},
    }
    return {"plain": {}, **alone, "all": {name: value for one in alone.values() for name, value in one.items()}}


def extended_sets(dtype="float32"):
    """The same for the options beyond the first contract. The last two have every option that they can."""
    rng = np.random.default_rng(0)
    alone = {
        "q_scale": {"q_scale": normal(11, 4, 9, 1)},
        "k_scale": {"k_scale": normal(12, 2, 2, 13, 4)},
        "v_scale": {"v_scale": normal(13, 2, 1, 13, 1)},
        "numbers": {"q_scale": 0.3, "k_scale": -2.5, "v_scale": 1.1},
        "key_ranges": {"key_ranges": np.sort(rng.integers(-2, 16, (2, 9, 3, 2)))},
        "dropout": {"dropout": 0.3, "dropout_seed": 2**63 + 12345},
        "qv": {"qv": normal(14, 2, 4, 9, 5, dtype=dtype)},
        "key_indices": {"key_indices": rng.integers(-2, 13, (2, 2, 9, 11))},
    }
    backward = option_sets()["all"] | {"window": (9, 1)}
    for name in ("q_scale", "k_scale", "v_scale", "key_ranges", "dropout"):
        backward |= alone[name]
    return {**alone, "all-backward": backward, "all-forward": backward | alone["qv"] | alone["key_indices"]}


def is_forward_only(options):
    return bool(options.keys() & {"qv", "key_indices"})


def assert_within_budget(call, **results):
    expected = expect(call)
    for name, got in results.items():
        assert judge(got, expected[name]).passes(), name
    return expected
