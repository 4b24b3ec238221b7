"""8-bit caches under a bfloat16 q, which some paths multiply as pairs of bfloat16."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.inputs import assert_within_budget

import tilewise
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import ALL_DTYPES, EIGHT_BIT, FP8, round_to

BFLOAT16 = ALL_DTYPES["bfloat16"]


def every_code(dtype):
    return np.arange(256).astype(np.uint8).view(ALL_DTYPES[dtype])


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize("nq", [1, 7, 20])
@pytest.mark.parametrize("runs", [1, 8])
def test_every_code_of_a_value_is_read_exactly(tuned, dtype, nq, runs):
    v, scale = every_code(dtype).reshape(1, 1, 1, 256), np.float32(2.0 ** np.arange(runs))
    out = tilewise.attention(np.ones((1, 1, nq, 32), BFLOAT16), v[..., :32], v, v_scale=scale, k_scale=1, backend=tuned)
    want = v.astype(np.float32) * scale.repeat(256 // runs)
    assert_array_equal(out.astype(np.float32), np.broadcast_to(want, out.shape))


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize("nq", [1, 20])
def test_every_code_of_a_key_is_read_exactly(tuned, dtype, nq):
    """Each head has one key, with one code in it, so lse is that code."""
    k, heads = np.zeros((1, 256, 1, 64), ALL_DTYPES[dtype]), np.arange(256)
    k[0, heads, 0, heads % 64] = every_code(dtype)
    q, ones = np.ones((1, 256, nq, 64), BFLOAT16), {"scale": 1, "k_scale": 1, "v_scale": 1}
    _, lse = tilewise.attention(q, k, np.zeros_like(k), **ones, return_lse=True, backend=tuned)
    assert_array_equal(lse, np.broadcast_to(every_code(dtype).astype(np.float32)[:, None], lse.shape))


@pytest.mark.parametrize("key", [0, 37, 70])
def test_a_nan_value_spoils_its_column_alone(tuned, key):
    k, v = np.ones((2, 1, 1, 71, 96), ALL_DTYPES[FP8])
    v[0, 0, key, [5, 90]] = np.nan
    out = tilewise.attention(np.ones((1, 4, 1, 96), BFLOAT16), k, v, backend=tuned)
    assert_array_equal(out.astype(np.float32), np.broadcast_to(v[:, :, key, None].astype(np.float32), out.shape))


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize(
    "group, nk, d, dv, k_runs, v_runs, more",
    [
        (4, 1100, 128, 128, 1, 1, {}),
        (7, 301, 128, 128, 4, 4, {"window": (290, 0)}),
        (1, 65, 96, 96, 3, 1, {"dropout": 0.3, "dropout_seed": 1}),
        (2, 130, 192, 192, 6, 2, {"softcap": 5.0}),
        (3, 97, 64, 512, 2, 16, {"qv": True}),
        (4, 90, 32, 256, 1, 8, {"key_indices": True}),
        (2, 40, 192, 160, 2, 5, {}),
        (4, 33, 48, 64, 1, 2, {}),  # only the values can be paired
        (4, 33, 64, 64, 2, 4, {}),  # only the keys
        (16, 150, 72, 40, 3, 1, {"qv": True}),
    ],
)
def test_any_rows_widths_and_runs_are_within_budget(dtype, group, nk, d, dv, k_runs, v_runs, more):
    rng, size = np.random.default_rng(0), 40 if dtype == "int8" else 1

    def stored(width, runs):
        codes = round_to(rng.standard_normal((2, 2, nk, width), np.float32) * size, ALL_DTYPES[dtype])
        scales = np.float32(rng.uniform(-1, 1.5, (2, 2, nk, runs)) / size)
        codes.view(np.uint8)[1, :, nk - 10 :], scales[1, :, nk - 10 :] = 0x7F, np.nan
        return codes, scales

    (k, k_scale), (v, v_scale) = stored(d, k_runs), stored(dv, v_runs)
    q, qv = (rng.standard_normal((2, 2 * group, 1, width)).astype(BFLOAT16) for width in (d, dv))
    arrays = {"qv": qv, "key_indices": rng.integers(-9, nk, (2, 2, 1, 75))}
    options = {"k_scale": k_scale, "v_scale": v_scale, "kv_lens": np.array([nk, nk - 10])}
    options |= {name: arrays.get(name, value) for name, value in more.items()}
    for path in (name for name in tilewise.backends() if name.startswith("cpu:")):
        out, lse = tilewise.attention(q, k, v, **options, return_lse=True, backend=path)
        assert_within_budget(Call(q, k, v, options), out=out, lse=lse)
