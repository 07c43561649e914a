import dataclasses

import numpy as np
import pytest

import xpu
from tests.support.compare import assert_same
from xpu.verification.inputs import integers, moderate


@pytest.mark.parametrize("rows", [3, -1, slice(2, 5), slice(None, None, -2)])
@pytest.mark.parametrize("how", [{}, {"per": "tensor"}, {"per": "column"}, {"block_size": 4}])
def test_rows_keep_their_meaning(rows, how):
    q = xpu.reference.quantize_dynamic(moderate((7, 10), 1), dtype="uint8", **how)
    assert_same(xpu.reference.dequantize(q[rows]), xpu.reference.dequantize(q)[rows])
    assert np.shares_memory(q[rows].values, q.values)


def test_it_is_immutable_and_has_a_shape():
    q = xpu.Quantized(integers((3, 5), "int8", 2), 0.5)
    assert (q.shape, len(q), [row.shape for row in q]) == ((3, 5), 3, [(5,)] * 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = 1


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ((np.ones(3), 1.0), TypeError, "values has dtype float64"),
        ((np.ones((3, 3), np.int8), np.ones(3)), ValueError, "give scale the rank of values"),
        ((np.ones(3, np.int8), 1.0, np.ones(3, np.uint8)), TypeError, "zero_point has dtype uint8"),
        ((np.ones(5, np.int8), np.ones(2), None, 2), ValueError, r"must have shape \(3,\)"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, error, message):
    with pytest.raises(error, match=message):
        xpu.Quantized(*parts)
