"""The reference's own building blocks, against exact arithmetic."""

from fractions import Fraction

import numpy as np

from xpu.reference.floats import fma
from xpu.reference.rotation import rotate
from xpu.verification.inputs import moderate


def test_fma_rounds_once():
    # Each sum lies a hair off a tie of float32, and float64 would round it onto the tie.
    a, b = np.float32(1 + 2**-12), np.float32(1 + 2**-12)
    above, below = fma(a, b, 2**-80), fma(a, b, -(2**-80))
    assert (above, below) == (1 + 2**-11 + 2**-23, 1 + 2**-11)
    assert (fma(-a, b, -(2**-80)), fma(-a, b, 2**-80)) == (-above, -below)


def test_fma_gives_the_nearest_float():
    a, b, c = (moderate((200,), seed) for seed in range(3))
    for x, y, z, got in zip(*(v.tolist() for v in (a, b, c, fma(a, b, c))), strict=True):
        error = Fraction(x) * Fraction(y) + Fraction(z) - Fraction(got)
        assert 2 * abs(error) <= abs(float(np.spacing(np.float32(got))))


def test_rotating_keeps_dot_products_and_spreads_an_outlier():
    x = np.random.default_rng(0).standard_normal((5, 100), np.float32)
    rotated = rotate(x)
    assert rotated.shape == (5, 128)
    np.testing.assert_allclose(rotated @ rotated.T, x @ x.T, atol=1e-4)
    assert (np.abs(rotate(np.eye(64, dtype=np.float32))) == 1 / 8).all()
