import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, checks
from tests.support.layouts import any_layout, seeds
from xpu.core.dtypes import FLOATS, to_numpy
from xpu.runtime import program
from xpu.verification.inputs import floats, groups, integers, moderate, scales

WEIGHT = xpu.reference.quantize_dynamic(moderate((72, 144), 1))
BIAS = moderate((72,), 2)


@given(
    data=st.data(),
    rows=st.sampled_from([(), (1,), (5,), (2, 9), (70,)]),
    n=st.sampled_from((1, 9, 72, 131)),
    k=st.sampled_from((5, 64, 200)),
    dtype=st.sampled_from(FLOATS),
    seed=seeds,
)
def test_any_shape_layout_and_dtype(best, data, rows, n, k, dtype, seed):
    x = data.draw(any_layout(moderate((*rows, k), seed).astype(to_numpy(dtype))))
    weight = xpu.Quantized(
        data.draw(any_layout(integers((n, k), "int8", seed))), scales((n, 1), seed)
    )
    bias = data.draw(st.just(None) | any_layout(floats((n,), dtype, seed)))
    data.draw(checks)("linear", best, x=x, weight=weight, bias=bias)


def test_a_row_depends_on_neither_its_batch_nor_the_device_or_variant(device):
    x = groups((150, 144), "float32", 3)
    expected = xpu.reference.linear(x, WEIGHT, BIAS)
    for rows in (slice(None), slice(8, 41), slice(96, 97)):
        assert_same(xpu.linear(x[rows], WEIGHT, BIAS, device=device), expected[rows])


def test_leading_axes_that_merge_into_the_rows(driven):
    check("linear", driven, x=moderate((2, 5, 144), 3), weight=WEIGHT, bias=BIAS)


def test_the_steps_are_those_of_the_other_ops():
    x = moderate((5, 144), 3)
    q = xpu.reference.quantize_dynamic(x)
    sums = q.values.astype(np.int32) @ WEIGHT.values.T
    expected = sums.astype(np.float32) * (q.scale * WEIGHT.scale.T) + BIAS
    assert_same(xpu.reference.linear(x, WEIGHT, BIAS), expected)
    assert_same(xpu.reference.linear(q, WEIGHT, BIAS), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_keep_nan_infinity_and_the_sign_of_zero(driven, dtype):
    x = xpu.Quantized(integers((13, 144), "uint8", 1), 2**-9)
    weight = xpu.Quantized(WEIGHT.values, floats((72, 1), "float32", 2, 2**-24))
    check("linear", driven, x=x, weight=weight, dtype=dtype)


def test_no_features_leave_the_bias(device):
    weight = xpu.Quantized(np.zeros((72, 0), np.int8), 1.0)
    y = xpu.linear(np.zeros((3, 0), np.float32), weight, BIAS, device=device)
    assert_same(y, np.tile(BIAS, (3, 1)))


def test_more_rows_than_a_block(best, monkeypatch):
    monkeypatch.setattr(program, "BLOCK_BYTES", 2000)
    weight = xpu.Quantized(WEIGHT.values[:, :133], WEIGHT.scale)
    check("linear", best, x=moderate((2, 30, 133), 3), weight=weight, bias=BIAS)


def test_a_deep_layer(best):
    weight = xpu.reference.quantize_dynamic(moderate((10, 33000), 1))
    check("linear", best, x=moderate((3, 33000), 2), weight=weight, bias=BIAS[:10])


def quantized(**options):
    return xpu.reference.quantize_dynamic(moderate((72, 144), 1), **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": moderate((72, 144), 1)}, TypeError, r"quantize_dynamic\(weight\)"),
        ({"weight": quantized(dtype="uint8")}, ValueError, "weight has a zero point"),
        ({"weight": quantized(per="column")}, ValueError, "scales for columns or blocks"),
        ({"x": quantized(block_size=32)}, ValueError, "x has scales for columns or blocks"),
        ({"x": WEIGHT.values}, TypeError, "x has dtype int8"),
        ({"x": moderate((3, 72), 1)}, ValueError, r"give weight the shape \(N, K\)"),
        ({"bias": BIAS[:5]}, ValueError, r"bias has shape \(5,\)"),
        ({"dtype": "int32"}, TypeError, "dtype must be float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for module in (xpu, xpu.reference):
        with pytest.raises(error, match=message):
            module.linear(**{"x": moderate((3, 144), 1), "weight": WEIGHT, **arguments})
