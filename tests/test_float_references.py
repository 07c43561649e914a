"""The references of the float ops against float64. tests/header/test_math.py has the functions."""

from fractions import Fraction

import numpy as np
import pytest

from xpu import reference
from xpu.verification.inputs import moderate

ULP = 2.0**-23
lengths = pytest.mark.parametrize("length", [3, 384, 262_144])


@lengths
def test_a_sum_is_within_half_an_ulp_for_each_level(length):
    x = abs(moderate((4, length), 1))
    bound = (length - 1).bit_length() * ULP / 2
    np.testing.assert_allclose(reference.sum(x), x.sum(-1, float), rtol=bound)


@lengths
def test_norms(length):
    x, weight, bias = moderate((4, length), 1) + 50, *moderate((2, length), 2) / 128

    def scaled(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * weight

    wide = x.astype(float)
    np.testing.assert_allclose(reference.rms_norm(x, weight, 0.5), scaled(wide), rtol=1e-6)
    exact = scaled(wide - wide.mean(-1, keepdims=True)) + bias
    np.testing.assert_allclose(reference.layer_norm(x, weight, bias, 0.5), exact, 0, 1e-6)


@lengths
def test_softmax(length):
    x = moderate((4, length), 1) / 16 + 1000
    shifted = x.astype(float) - 1000
    exact = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    np.testing.assert_allclose(reference.log_softmax(x), exact, 1e-6, 1e-6)
    np.testing.assert_allclose(reference.softmax(x), np.exp(exact), rtol=1e-6)


def test_rope_multiplies_each_pair_as_a_complex_number():
    x, positions = moderate((2, 3, 4, 16), 1) / 128, np.int32([[0, 1, 2, 3], [-7, 99, 4096, 2**20]])
    frequencies = reference.rope_frequencies(16, 1e4)
    angles = (positions.astype(np.float32)[:, None, :, None] * frequencies).astype(float)
    turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * angles)
    exact = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(reference.rope(x, positions, frequencies), exact, 0, 5e-7)


@pytest.mark.parametrize(("dim", "base"), [(64, 10_000), (128, 500_000), (6, 0.3)])
def test_each_frequency_is_the_nearest_float32(dim, base):
    for i, frequency in enumerate(reference.rope_frequencies(dim, base)):
        sides = (np.nextafter(frequency, np.float32(to)) for to in (0, np.inf))
        low, high = ((Fraction(float(frequency)) + Fraction(float(side))) / 2 for side in sides)
        assert low**dim < Fraction(base) ** (-2 * i) < high**dim
