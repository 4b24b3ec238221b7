"""Laws that attention obeys, whatever the inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.inputs import normal, option_sets, qkv

from tilewise import reference

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds, gains = st.integers(0, 2**32), st.sampled_from([0.0, 1.0, 30.0, 1000.0])


def assert_same(got, want, atol=1e-9):
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b, rtol=1e-12, atol=atol)


@quick
@given(seeds, gains, st.integers(1, 15), st.sampled_from(list(option_sets().values())))
def test_any_tiling_gives_the_same_answer(seed, gain, tile, options):
    q, k, v = qkv(seed=seed)
    q = q * np.float32(gain)
    assert_same(reference.tiled_attention(q, k, v, tile=tile, **options), reference.attention(q, k, v, **options))


@quick
@given(seeds, gains, st.integers(0, 13), st.integers(0, 13))
def test_merging_is_associative_and_gives_the_whole(seed, gain, x, y):
    q, k, v = qkv(seed=seed)
    spans = slice(0, min(x, y)), slice(min(x, y), max(x, y)), slice(max(x, y), 13)
    a, b, c = (reference.attention(q, k[:, :, keys], v[:, :, keys], scale=gain) for keys in spans)
    whole = reference.attention(q, k, v, scale=gain)
    assert_same(reference.merge(*reference.merge(*a, *b), *c), whole)
    assert_same(reference.merge(*a, *reference.merge(*c, *b)), whole)


@quick
@given(seeds, st.permutations(range(13)))
def test_the_order_of_keys_does_not_matter(seed, order):
    q, k, v = qkv(seed=seed)
    assert_same(reference.attention(q, k[:, :, order], v[:, :, order]), reference.attention(q, k, v))


@quick
@given(seeds, st.floats(-1e5, 1e5))
def test_shifting_the_scores_moves_only_lse(seed, shift):
    out, lse = reference.attention(*qkv(seed=seed))
    assert_same(reference.attention(*qkv(seed=seed), bias=np.array(shift)), (out, lse + shift))


def test_merge_block_by_hand():
    state = reference.merge_block([0.0, -np.inf], [[2.0], [np.nan]], -np.inf, 0, [0.0])
    assert_same(state, (0, 1, [2]))
    assert_same(reference.merge_block([np.log(3)], [[6.0]], *state), (np.log(3), 4 / 3, [20 / 3]))


@pytest.mark.parametrize("state", [(-np.inf, 0.0, [0.0, 0.0]), (1.5, 2.0, [3.0, -1.0])])
@pytest.mark.parametrize("n", [0, 3])
def test_an_empty_or_hidden_block_changes_nothing(state, n):
    assert_same(reference.merge_block([-np.inf] * n, [[7.0, 7.0]] * n, *state), state, atol=0)


def test_merge_block_names_a_wrong_shape():
    with pytest.raises(ValueError, match=r"values has shape \[2, 1\]"):
        reference.merge_block([0.0], [[1.0], [2.0]], -np.inf, 0, [0.0])


@pytest.mark.parametrize("attention", [reference.attention, reference.tiled_attention])
def test_empty_rows(attention):
    q, k, v = qkv(nk=0)
    q[0] = np.nan
    out, lse = attention(q, k, v)
    assert (out == 0).all() and (lse == -np.inf).all()
    out, lse = attention(q, k, v, sinks=normal(0, 4))
    assert (out == 0).all() and (lse == normal(0, 4)[:, None]).all()


def test_the_only_key_of_a_call_is_not_lent_to_a_sequence_without_keys():
    q = np.ones((2, 1, 1, 4), np.float32)
    dense = reference.attention(q, q, q, kv_lens=[1, 0])
    packed = reference.attention_varlen(q[:, 0], q[0], q[0], np.int32([0, 1, 2]), np.int32([0, 1, 1]))
    for out, lse in (dense, packed):
        assert_array_equal(out[..., 0].ravel(), [1, 0])
        assert_array_equal(lse.ravel(), [2, -np.inf])


def test_nan_reaches_the_rows_and_columns_that_see_it():
    q, k, v = qkv(b=1, hq=1, hkv=1, nq=4, nk=4, dv=2)
    q[0, 0, 0, 0] = k[0, 0, 3, 0] = v[0, 0, 2, 1] = np.nan
    out, lse = reference.attention(q, k, v, causal=True)
    assert_array_equal(np.isnan(out[0, 0]), [[1, 1], [0, 0], [0, 1], [1, 1]])
    assert_array_equal(np.isnan(lse[0, 0]), [1, 0, 0, 1])
