"""Attention's arithmetic: how near it is to float64, and what a row does not depend on."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.compare import assert_same
from tests.support.layouts import seeds
from xpu.reference import attention
from xpu.reference.floats import fma


def normal(seed, queries, keys, dim=64):
    random = np.random.default_rng(seed)
    return [random.standard_normal((1, 2, n, dim), np.float32) for n in (queries, keys, keys)]


def exact_weights(q, k, bias=0):
    scores = q.astype("f8") @ k.mT / np.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def exact(q, k, v, bias=0):
    return exact_weights(q, k, bias) @ v


def stated_bound(q, k, v, bias=None):
    """That of docs/attention.md, for each row."""
    anchor = k[:, :, :1] if bias is None else 0
    longest = np.linalg.norm(k - anchor, axis=-1).max(-1)[..., None]
    score_error = np.linalg.norm(q, axis=-1) * longest / 120  # The scale is 1 / sqrt(dim).
    weights = exact_weights(q, k, 0 if bias is None else bias)
    peakedness = np.maximum.reduceat(weights, np.arange(0, k.shape[2], 64), axis=-1).sum(-1)
    # Rounding the scores changes a weight by at most this factor.
    peakedness = np.minimum(peakedness * np.exp(np.minimum(2 * score_error + 0.016, 9)), 1)
    return np.abs(v).max((2, 3))[..., None] * (0.012 + 0.134 * peakedness + score_error)


def error(got, right):
    return np.linalg.norm(got - right) / np.linalg.norm(right)


@given(seed=seeds, keys=st.integers(1, 1500), dim=st.sampled_from(range(32, 257, 16)))
def test_normal_values_come_within_2_percent(seed, keys, dim):
    q, k, v = normal(seed, 9, keys, dim)
    bias = np.random.default_rng(seed).standard_normal((9, keys), np.float32)
    assert error(attention(q, k, v), exact(q, k, v)) < 0.02
    assert error(attention(q, k, v, bias=bias), exact(q, k, v, bias)) < 0.02


@given(
    seed=seeds,
    keys=st.integers(1, 700),
    length=st.sampled_from([0, 0.01, 0.1, 1]),
    spread=st.sampled_from([None, 0, 1, 3, 10]),
    offset=st.sampled_from([0, 100]),
)
def test_no_element_is_further_off_than_stated(seed, keys, length, spread, offset):
    q, k, v = normal(seed, 9, keys)
    q, v, bias = q * np.float32(length), v + np.float32(offset), None
    if spread is not None:
        bias = spread * np.random.default_rng(seed).standard_normal((9, keys), np.float32)
    errors = np.abs(attention(q, k, v, bias=bias) - exact(q, k, v, 0 if bias is None else bias))
    assert (errors.max(-1) <= stated_bound(q, k, v, bias)).all()


def one_key_ahead(gaps):
    """A row for each gap between the score of one of 64 keys and that of the others."""
    q, k = np.zeros((1, 1, len(gaps), 64), np.float32), np.zeros((1, 1, 64, 64), np.float32)
    bias = np.zeros((len(gaps), 64), np.float32)
    bias[:, 5] = gaps
    return {"q": q, "k": k, "v": np.ones_like(k), "bias": bias}


def test_small_weights_beside_a_large_one_come_near_the_stated_bound():
    arguments = one_key_ahead(np.arange(0, 12, 0.005))
    errors = np.abs(attention(**arguments) - 1).max(-1)
    assert (errors <= stated_bound(**arguments)).all()
    assert 0.11 < errors.max() < 0.146


@pytest.mark.parametrize(("gap", "result"), [(6.3, 0.90), (6.2, 1.11)])
def test_the_stated_example_of_one_key_that_scores_higher(gap, result):
    q, k = np.zeros((1, 1, 1, 64), np.float32), np.zeros((1, 1, 64, 64), np.float32)
    q[..., 0], k[:, :, 5, 0] = 8, gap
    assert np.abs(attention(q, k, np.ones_like(k)) - result).max() < 0.005


def test_the_stated_example_of_a_long_first_key():
    q, k, v = normal(0, 64, 300)
    k[:, :, 0] *= 30
    q *= -np.sign(q @ k[:, :, :1].mT)
    y = attention(q, k, v)
    assert 0.15 < error(y, exact(q, k, v)) < 0.25
    assert (np.abs(y - exact(q, k, v)).max(-1) <= stated_bound(q, k, v)).all()


@pytest.mark.parametrize("size", [0, 0.01, 1])
def test_a_first_key_that_takes_nearly_all_the_weight(size):
    q, k, v = normal(0, 9, 4096)
    v[:, :, 0] *= size
    v[:, :, 1:] += 1  # The others' 3% of the weight must not be lost.
    bias = np.float32([np.log(4096 * 1.6 / 0.03), *[0] * 4095])
    q[..., 0], k[..., 0], k[:, :, 0] = 8, 0, 0
    assert error(attention(q, k, v, bias=bias), exact(q, k, v, bias)) < 0.02
    k[:, :, 0, 0] = bias[0]
    assert error(attention(q, k, v), exact(q, k, v)) < 0.02


@pytest.mark.parametrize("keys", [1 << 15, 1 << 17])
def test_flat_attention_over_many_keys(keys):
    q, k, v = normal(0, 1, keys, 32)
    v += 1
    assert error(attention(0 * q, k, v), v.mean(2, keepdims=True, dtype="f8")) < 0.002


def test_an_offset_that_all_keys_share_costs_nothing():
    q, k, v = normal(0, 9, 300)
    k[..., ::7] += 300
    assert error(attention(q, k, v), exact(q, k, v)) < 0.02


def test_values_of_very_different_sizes():
    q, k, v = normal(0, 9, 300)
    v *= np.float32(2.0) ** np.linspace(-30, 30, 300, dtype=np.float32)[:, None]
    bias = -np.log(np.abs(v).max(-1))[:, :, None]
    assert error(attention(q, k, v, bias=bias), exact(q, k, v, bias)) < 0.02


@given(seed=seeds, keys=st.integers(1, 600), before=st.integers(0, 70), after=st.integers(0, 70))
def test_neither_the_batch_nor_padding_with_nan_changes_a_bit(seed, keys, before, after):
    alone, spans = normal(seed, keys, keys, 32), {"starts": [0, before], "lengths": [5, keys]}
    padding = [(1, 0), (0, 0), (before, after), (0, 0)]
    padded = [np.pad(x, padding, constant_values=np.nan) for x in alone]
    for causal in (False, True):
        y = attention(*padded, causal=causal, **spans)
        assert_same(y[1:, :, before : before + keys], attention(*alone, causal=causal))


@given(seed=seeds, cuts=st.sets(st.integers(1, 599), max_size=5))
def test_no_cut_into_prefill_and_decode_changes_a_bit(seed, cuts):
    q, k, v = normal(seed, 600, 600, 32)
    edges = sorted({0, 599, 600, *cuts})
    parts = [
        attention(q[:, :, first:end], k[:, :, :end], v[:, :, :end], causal=True)
        for first, end in itertools.pairwise(edges)
    ]
    assert_same(np.concatenate(parts, 2), attention(q, k, v, causal=True))


def test_grouped_heads_are_repeated_heads():
    q, k, v = normal(0, 6, 70)
    q = q.reshape(1, 6, 2, 64)
    assert_same(attention(q, k, v), attention(q, k.repeat(3, 1), v.repeat(3, 1)))


@pytest.mark.parametrize("fault", [np.nan, np.inf, 1e30])
def test_a_faulty_key_reaches_only_the_rows_that_attend_to_it(fault):
    q, k, v = normal(0, 3, 70)
    bias = np.zeros((3, 70), np.float32)
    bias[0, [0, 66]] = bias[2] = -np.inf
    clean = attention(q, k, v, bias=bias)
    k[0, 0, 0, 5] = v[0, 1, 66, 5] = fault
    y = attention(q, k, v, bias=bias)
    assert_same(y[:, :, 0], clean[:, :, 0])
    assert np.isnan(y[:, :, 1]).all()
    assert not y[:, :, 2].view("u4").any()


def test_queries_before_the_first_key_give_zeros():
    q, k, v = normal(0, 5, 5)
    y = attention(q, k, v, causal=True, starts=[2])
    assert not y[:, :, :2].any()
    assert error(y[:, :, 2], v[:, :, 2]) < 0.01


@pytest.mark.parametrize("ulps", range(-2, 3))
def test_one_newton_step_inverts_every_scale_exactly(ulps):
    """Hopper's kernels start from a guess that is within an ulp. A scale has 16 bits."""
    scales = np.arange(1 << 15, 1 << 16, dtype=np.float32)
    guesses = ((1 / scales).view(np.int32) + ulps).view(np.float32)
    assert_same(fma(guesses, fma(-scales, guesses, 1), guesses), 1 / scales)
