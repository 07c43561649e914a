"""Linear layers on as many rows as an encoder's batch or a decoder's step has."""

import numpy as np
import pytest

import xpu
from tests.support import decoders
from tests.support.compare import assert_same
from xpu.core.dtypes import to_numpy
from xpu.verification.inputs import floats, moderate


@pytest.mark.parametrize(
    ("dtype", "k", "n", "repeats"),
    [
        ("float16", 768, 768, 201),  # Hopper keeps the first four weights in shared memory.
        ("bfloat16", 320, 1112, 133),
        ("float32", 100, 2304, 67),
        ("bfloat16", 1152, 768, 133),
        ("float16", 3072, 760, 67),
        ("bfloat16", 1536, 384, 133),
    ],
)
def test_a_linear_and_its_residual(gpu, dtype, k, n, repeats):
    """The rows repeat with an odd period, so that no two tiles in a row are alike."""

    def layer(x, residual, weight, bias):
        return xpu.linear(x, weight, bias), xpu.add(xpu.linear(x, weight, bias), residual)

    x = moderate((131, k), 1).astype(to_numpy(dtype))
    x[0, 0], x[1] = np.nan, x[1] * 2**-24
    residual = moderate((131, n), 2).astype(x.dtype)
    residual[:64] = floats((64, n), dtype, 3)
    values, bias = moderate((n, k), 4) / 16, moderate((n,), 5) * 2**-24

    def run(function, device, count):
        rows = [xpu.asarray(np.tile(each, (count, 1)), device=device) for each in (x, residual)]
        return function(*rows, xpu.Weight(values, device=device), xpu.asarray(bias, device=device))

    results = zip(run(xpu.jit(layer), gpu, repeats), run(layer, "numpy", 1), strict=True)
    for got, expected in results:
        assert_same(got, np.tile(expected, (repeats, 1)))


@pytest.mark.parametrize(
    ("activation", "hidden_size", "intermediate_size", "repeats"),
    [
        ("silu", 4096, 2048, 65),  # Hopper's blocks take several tiles of the widest kind.
        ("silu", 2052, 2564, 31),  # Every edge is ragged, and a tile's stores outlast the next.
        ("gelu", 2048, 3584, 4),
        ("silu", 2304, 2052, 1),
    ],
)
def test_a_decoders_mlp(gpu, activation, hidden_size, intermediate_size, repeats):
    x = moderate((131, hidden_size), 1)
    x[0, 0], x[1], x[2], x[3] = np.nan, x[1] * 2**-140, x[2] * 2**20, x[3] * 2**100
    gate_up = moderate((2 * intermediate_size, hidden_size), 2) * 2**-14
    down = moderate((hidden_size, intermediate_size), 3) * 2**-10

    def run(function, device, count):
        weights = [xpu.Weight(values, device=device) for values in (gate_up, down)]
        rows = xpu.asarray(np.tile(x, (count, 1)), device=device)
        return function(rows, *weights, getattr(xpu, activation))

    results = run(xpu.jit(decoders.mlp), gpu, repeats), run(decoders.mlp, "numpy", 1)
    for got, expected in zip(*results, strict=True):
        assert_same(got, np.tile(expected, (repeats, 1)))
