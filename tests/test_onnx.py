"""The reference against ONNX's, which was written by others from the same definitions."""

import numpy as np
import pytest

import xpu
from tests.support import needs
from tests.support.compare import assert_same
from xpu.verification.inputs import integers, moderate, scales


def onnx_op(op, inputs, outputs=1, **attributes):
    onnx, reference = needs.module("onnx"), needs.module("onnx.reference")
    names = [f"input{i}" for i in range(len(inputs))]
    node = onnx.helper.make_node(op, names, [f"output{i}" for i in range(outputs)], **attributes)
    return reference.ReferenceEvaluator(node).run(None, dict(zip(names, inputs, strict=True)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((), {}),
        ((6,), {"axis": 0}),
        ((70,), {"axis": -1}),
        ((6, 3), {"axis": 1, "block_size": 32}),
        ((2, 70), {"axis": 0, "block_size": 4}),
    ],
)
def test_quantize_and_dequantize_linear(dtype, shape, how):
    x, grid = moderate((6, 70), 1), (scales(shape, 2), integers(shape, dtype, 3))
    (q,) = onnx_op("QuantizeLinear", (x, *grid), **how)
    assert_same(xpu.reference.quantize(x, *grid, **how), q)
    (restored,) = onnx_op("DequantizeLinear", (q, *grid), **how)
    assert_same(xpu.reference.dequantize(q, *grid, **how), restored)


@pytest.mark.parametrize("shift", [0, 200, -200])
def test_dynamic_quantize_linear(shift):
    x = moderate((999,), 4) + np.float32(shift)
    values, scale, zero_point = onnx_op("DynamicQuantizeLinear", (x,), outputs=3)
    expected = xpu.Quantized(values, np.reshape(scale, 1), np.reshape(zero_point, 1))
    assert_same(xpu.reference.quantize_dynamic(x, per="tensor", dtype="uint8"), expected)
