"""Elementary functions and activations of float32 arrays, from correctly rounded steps alone.

These are the steps of kernels_src/xpu/math.h and kernels_src/ops/activations.h.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpu.core.dtypes import Values
from xpu.reference.floats import float32, fma

_ROUNDER = np.float32(1.5 * 2**23)  # Floats next to it are 1 apart.
_ODD_ROUNDER = _ROUNDER + np.float32(1)
_LN2, _LN2_REST = 0.6931472, -1.9046542e-09
_HALF_PI, _HALF_PI_REST = 1.5707964, -4.371139e-08
_ROOT_HALF = 0x3F3504F3
LARGEST_ANGLE = 2.0**22

# Minimax polynomials, highest coefficient first.
_EXP = 0.0013820911, 0.00836867, 0.041668262, 0.16666521, 0.49999994, 1, 1
_EXP2 = 0.00015326471, 0.0013390807, 0.009618506, 0.0555036, 0.24022648, 0.6931472, 1
_LOG = (
    0.08738831,
    -0.1430779,
    0.14916374,
    -0.16570309,
    0.19962238,
    -0.25001776,
    0.33333945,
    -0.4999999,
)
_TANH = -0.005692296, 0.020628167, -0.053736515, 0.13331406, -0.3333328
_ERF = 7.806903e-05, -0.0007997853, 0.005187162, -0.026853347, 0.11283579, -0.37612626, 0.12837917
_LOG2_ERFC = (
    0.00026773245,
    -0.0042409976,
    0.031458545,
    -0.14865169,
    -0.92076486,
    -1.6259751,
    -0.00051030173,
)
_SIN = -0.00019326659, 0.008330322, -0.16666614
_COS = 2.4260673e-05, -0.0013885505, 0.0416666, -0.5, 1
_LOG2_PHI = (
    -1.0116578e-06,
    4.4174998e-05,
    -0.0007985092,
    0.00806327,
    -0.05325429,
    -0.45896626,
    -1.1511225,
    -1,
)


def _horner(x: Values, coefficients: tuple[float, ...]) -> Values:
    y = float32(coefficients[0])
    for coefficient in coefficients[1:]:
        y = fma(y, x, coefficient)
    return y


def _scaled(x: Values, n: Values) -> Values:
    """x * 2^n, rounded once."""
    return float32(np.ldexp(x.astype(np.float64), np.nan_to_num(n).astype(np.int32)))


def _times_sign(x: Values, of: Values) -> Values:
    return np.where(np.signbit(of), -x, x)


def _nearest(x: Values, factor: float, rounder: np.float32 = _ODD_ROUNDER) -> Values:
    """The integer nearest to the exact product. A tie goes to one that is odd if the rounder is."""
    return float32(fma(x, factor, rounder) - rounder)


def exp(x: Values) -> Values:
    x = np.clip(x, np.float32(-132.5), np.float32(89))
    n = _nearest(x, 1.442695)
    return _scaled(_horner(fma(n, -_LN2_REST, fma(n, -_LN2, x)), _EXP), n)


def exp2(x: Values) -> Values:
    x = np.clip(x, np.float32(-191), np.float32(128))
    n = _nearest(x, 1)
    return _scaled(_horner(x - n, _EXP2), n)


def log(x: Values) -> Values:
    is_tiny = x < np.float32(2**-126)
    offset = np.where(is_tiny, x * np.float32(2**23), x).view(np.int32) - _ROOT_HALF
    e = (offset >> 23) - 23 * is_tiny
    f = ((offset & 0x7FFFFF) + _ROOT_HALF).view(np.float32) - 1
    y = fma(e, _LN2, fma(_horner(f, _LOG) * f, f, f))
    return float32(np.select([x == 0, x < 0, np.isfinite(x)], [-np.inf, np.nan, y], x))


def tanh(x: Values) -> Values:
    a = np.minimum(abs(x), 10)
    small = fma(_horner(a * a, _TANH) * (a * a), a, a)
    n = _nearest(a, 2.88539)
    divisor = _scaled(_horner(fma(a, 2.88539, -n), _EXP2), n) + 1
    return _times_sign(np.where(a < 0.625, small, 1 - 2 * (1 / divisor)), x)


def erf(x: Values) -> Values:
    a = np.minimum(abs(x), 4)
    small, large = fma(_horner(a * a, _ERF), a, a), 1 - exp2(_horner(a, _LOG2_ERFC))
    return _times_sign(np.where(a < 1, small, large), x)


def _sine(x: Values, quarter_turns: int) -> Values:
    a = np.where(abs(x) <= LARGEST_ANGLE, abs(x), np.float32(np.nan))
    n = _nearest(a, 0.63661975, _ROUNDER)
    r = fma(n, -_HALF_PI_REST, fma(n, -_HALF_PI, a))
    odd, even = fma(_horner(r * r, _SIN) * (r * r), r, r), _horner(r * r, _COS)
    return np.choose(
        (np.nan_to_num(n).astype(np.int32) + quarter_turns) % 4, [odd, even, -odd, -even]
    )


def sin(x: Values) -> Values:
    return _times_sign(_sine(x, 0), x)


def cos(x: Values) -> Values:
    return _sine(x, 1)


def _gated(x: Any, z: Values) -> Values:
    """x * sigmoid(z)"""
    t = exp(-abs(z))
    return float32(np.maximum(x, np.float32(-256)) * np.where(z < 0, t, 1) * (1 / (1 + t)))


def sigmoid(x: Values) -> Values:
    return _gated(np.float32(1), x)


def silu(x: Values) -> Values:
    return _gated(x, x)


def gelu_tanh(x: Values) -> Values:
    return _gated(x, x * fma(x * x, 0.071354814, 1.5957692))


def gelu(x: Values) -> Values:
    a = np.minimum(abs(x), 16)
    return fma(-a, exp2(_horner(a, _LOG2_PHI)), np.where(x < 0, np.float32(-0.0), x))


FUNCTIONS: dict[str, Callable[[Values], Values]] = {
    **{
        f.__name__: f for f in (exp, exp2, log, tanh, erf, sin, cos, sigmoid, silu, gelu, gelu_tanh)
    },
    "sqrt": np.sqrt,
    "identity": np.asarray,
}


@np.errstate(all="ignore")
def evaluate(function: str, x: Any) -> Values:
    """One of the functions, for floats of any dtype and rank. The result is float32."""
    x = float32(x)
    return FUNCTIONS[function](x.reshape(-1)).reshape(x.shape)
