"""The shorter GELU of 16-bit floats, and the rows of a large batch that take it."""

import numpy as np
import pytest

import xpu
from tests.support.compare import assert_same
from xpu.core.dtypes import to_numpy
from xpu.runtime import sources
from xpu.verification.inputs import moderate

SIXTEEN_BITS = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
GELU = """
XPU_KERNEL gelu(XPU_GLOBAL uint16_t* y) {
  y[xpu_global_id(0)] = xpu_float_to_TYPE_rn(gelu_TYPE(xpu_TYPE_to_float(xpu_global_id(0))));
}
"""


@SIXTEEN_BITS
def test_gelu_has_the_references_bits_for_every_input(gpu, dtype):
    source = sources.assemble("ops/activations.h", {}) + GELU.replace("TYPE", dtype)
    y = np.zeros(1 << 16, np.uint16)
    xpu.Kernel('#include "xpu.h"\n' + source, "gelu")(y, grid=1 << 10, block=64, device=gpu)
    x = np.arange(1 << 16, dtype=np.uint16).view(to_numpy(dtype))
    assert_same(y.view(x.dtype), xpu.reference.gelu(x))


@pytest.mark.parametrize(
    ("dtype", "length", "is_gated"),
    [("float16", 3072, False), ("float16", 1000, False), ("bfloat16", 1152, True)],
)
def test_many_rows_go_through_gelu_as_few_do(gpu, dtype, length, is_gated):
    def mlp(x, weight):
        activated = xpu.gelu(x)
        return xpu.linear(xpu.multiply(activated, x) if is_gated else activated, weight)

    few = (moderate((131, length), 1) / 32).astype(to_numpy(dtype))
    few[:3, 5] = np.inf, -np.inf, np.nan
    values = moderate((64, length), 2) / 1024
    expected = mlp(xpu.asarray(few, device="numpy"), xpu.Weight(values, device="numpy"))
    many = xpu.asarray(np.tile(few, (65, 1)), device=gpu)
    assert_same(xpu.jit(mlp)(many, xpu.Weight(values, device=gpu)), np.tile(expected, (65, 1)))
