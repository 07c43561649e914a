"""Norms, softmax and rope."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, checks
from tests.support.layouts import any_layout, broadcasting_to, seeds, shapes
from xpu.core.dtypes import FLOATS, to_numpy
from xpu.verification.inputs import floats, moderate, noise

dtypes = st.sampled_from(FLOATS)
fewer = settings(max_examples=settings().max_examples // 2)


def laid_out(data, shape, seed):
    return data.draw(any_layout((moderate(shape, seed) / 8).astype(to_numpy(data.draw(dtypes)))))


@fewer
@given(st.data(), st.sampled_from(("rms_norm", "layer_norm")), shapes(1, 3), seeds, checks)
def test_a_norm_in_any_layout(driven, data, op, shape, seed, check):
    names = ("weight", "bias")[: 1 + (op == "layer_norm" and seed % 4 > 0)]
    own = st.one_of(st.just(shape[-1:]), broadcasting_to(shape))
    others = {name: laid_out(data, data.draw(own), seed + len(name)) for name in names}
    check(op, driven, x=laid_out(data, shape, seed), **others, eps=seed % 3 / 2)


@fewer
@given(st.data(), st.sampled_from(("softmax", "log_softmax")), shapes(1, 3), seeds, checks)
def test_softmax_in_any_layout(driven, data, op, shape, seed, check):
    check(op, driven, x=laid_out(data, shape, seed))


def test_softmax_of_rows_that_are_not_finite(device):
    inf, nan = np.inf, np.nan
    x = np.float32([[7, -inf, 7], [-inf] * 3, [1, nan, 2], [1, inf, 2], [-3.4e38, -inf, 3.4e38]])
    shares = [[0.5, 0, 0.5], [0] * 3, [nan] * 3, [nan] * 3, [0, 0, 1]]
    assert_same(xpu.softmax(x, device=device), np.float32(shares))
    half = -np.log(2)
    logarithms = [[half, -inf, half], [-inf] * 3, [nan] * 3, [nan] * 3, [-inf, -inf, 0]]
    assert_same(xpu.log_softmax(x, device=device), np.float32(logarithms))


def test_masking_the_end_of_a_row_changes_no_bit(best):
    x = moderate((3, 1000), 1) / 16
    masked = np.pad(x, [(0, 0), (0, 24)], constant_values=-np.inf)
    assert_same(xpu.softmax(masked, device=best)[:, :1000], xpu.reference.softmax(x))


@pytest.mark.parametrize("length", [4097, 6144])
def test_log_softmax_of_long_rows_in_place_and_off_a_vector(best, length):
    x = moderate((3, length + 1), 1)
    there = xpu.asarray(x.copy(), device=best)[:, 1:]
    assert_same(xpu.log_softmax(there, out=there), xpu.reference.log_softmax(x[:, 1:]))


def test_log_softmax_of_a_vocabulary_in_bfloat16_in_place(gpu):
    x = moderate((3, 128256), 1).astype(to_numpy("bfloat16"))
    there = xpu.asarray(x, device=gpu)
    assert_same(xpu.log_softmax(there, out=there), xpu.reference.log_softmax(x))


def test_a_row_too_long_to_hold_is_normed_in_place(best):
    x = moderate((2, 270_000), 1)
    there = xpu.asarray(x.copy(), device=best)
    assert_same(xpu.layer_norm(there, 2, out=there), xpu.reference.layer_norm(x, 2))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_nothing_in_gives_nothing_out(best, shape):
    x = np.zeros(shape, np.float32)
    check("softmax", best, x=x)
    check("rms_norm", best, x=x, weight=1)
    check("rope", best, x=x[None, None], positions=0, frequencies=np.ones(shape[1] // 2))


@fewer
@given(
    st.data(),
    st.tuples(*map(st.sampled_from, ((1, 2), (1, 7, 8, 9), (1, 5, 70), (2, 6, 64, 80)))),
    st.sampled_from(("int32", "int64")),
    seeds,
    checks,
)
def test_rope_in_any_layout(driven, data, shape, dtype, seed, check):
    asked = data.draw(broadcasting_to(shape[::2]))
    positions = data.draw(any_layout((noise(asked, "int32", seed) >> 10).astype(dtype)))
    x = data.draw(any_layout(floats(shape, data.draw(dtypes), seed)))
    check("rope", driven, x=x, positions=positions, frequencies=xpu.rope_frequencies(shape[3], 1e4))


def test_rope_in_place_on_transposed_heads(best):
    x, frequencies = moderate((2, 9, 8, 64), 1), xpu.rope_frequencies(64, 500_000)
    there = xpu.asarray(x.copy(), device=best).transpose(0, 2, 1, 3)
    xpu.rope(there, np.arange(9), frequencies, out=there)
    assert_same(there, xpu.reference.rope(x.transpose(0, 2, 1, 3), np.arange(9), frequencies))


@pytest.mark.parametrize(
    ("rows", "length"), [(17, 768), (17, 3000), (17, 32000), (2, 151936), (1, 530000)]
)
def test_softmax_of_rows_that_a_gpu_shares_out_in_different_ways(best, rows, length):
    check("softmax", best, x=(moderate((rows, length), 1) / 16).astype(to_numpy("bfloat16")))
