import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, checks
from tests.support.layouts import any_layout, broadcasting_to, seeds, shapes
from xpu.core.dtypes import FLOATS
from xpu.verification.inputs import floats

dtypes = st.sampled_from(FLOATS)


def operand(data, shape, last, dtype, seed):
    outer = data.draw(st.just(shape) | broadcasting_to(shape))
    return data.draw(any_layout(floats((*outer, *last), dtype, seed)))


@given(st.data(), shapes(max_rank=3), st.sampled_from((2, 3, 4)), dtypes, dtypes, seeds, checks)
def test_dot(device, data, shape, length, first, second, seed, check):
    a, b = (operand(data, shape, [length], t, seed + 9 * k) for k, t in enumerate((first, second)))
    check("dot", device, a=a, b=b)


@given(st.data(), shapes(max_rank=3), dtypes, seeds, checks)
def test_dot2add(device, data, shape, dtype, seed, check):
    a, b = (operand(data, shape, [2], "float16", seed + k) for k in (0, 9))
    check("dot2add", device, a=a, b=b, c=operand(data, shape, [], dtype, seed + 18))


def test_half_products_do_not_overflow(device):
    pair = np.float16([256, 0])
    assert_same(xpu.dot2add(pair, pair, device=device), np.array(65536, np.float32))


def test_products_are_rounded_and_added_from_the_left(device):
    x = 1 + 2.0**-12  # Its square needs 25 bits.
    assert xpu.dot(np.float32([x, x]), np.float32([x, -x]), device=device) == 0
    assert xpu.dot(np.float32([2**24, 1, 1, -(2**24)]), np.ones(4), device=device) == 0


def test_the_addend_may_be_the_result(device):
    a, c = floats((99, 2), "float16", 1), floats((99,), "float32", 7)
    expected = xpu.reference.dot2add(a, a, c)
    assert_same(xpu.dot2add(a, a, c, out=c, device=device), expected)


def test_bad_input():
    with pytest.raises(ValueError, match="same length there, of 2, 3 or 4"):
        xpu.dot(np.ones(5), np.ones(5))
    with pytest.raises(TypeError, match="a has dtype float64, but must be float16"):
        xpu.dot2add(np.ones(2), np.ones(2, np.float16))
