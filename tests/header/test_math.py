"""The header's elementary functions, and the activations: a sample of `xpu verify --exhaustive`."""

import numpy as np
import pytest

import xpu
from tests.support.compare import assert_same
from xpu.reference import elementary
from xpu.reference.floats import fma, rounded
from xpu.verification import sweeps
from xpu.verification.inputs import floats, moderate, noise

# Every sign and exponent, and within each its ends and some noise.
STARTS = np.arange(512, dtype=np.uint32) << 23
OFFSETS = np.concatenate([np.uint32([0, 1, 0x7FFFFF]), noise((509,), "uint32", 1) >> 9])

each_function = pytest.mark.parametrize("function", sweeps.BOUNDS)


@each_function
def test_a_device_has_the_bits_of_the_reference(driven, function):
    got = sweeps.sweep(function, STARTS, OFFSETS, False, device=driven)
    assert_same(got, sweeps.expected(function, STARTS, OFFSETS, False))


@each_function
def test_the_error_is_within_its_bound_and_the_sweep_measures_it(cpu, function):
    errors, bound = sweeps.expected(function, STARTS, OFFSETS, True), sweeps.BOUNDS[function].error
    assert bound / 20 < errors.max() <= bound
    measured = sweeps.sweep(function, STARTS, OFFSETS, True, device=cpu)
    assert abs(measured - errors).max() < bound / 100


def test_a_sweep_finds_a_wrong_bit_and_a_large_error(cpu, monkeypatch):
    (outcome,), error = sweeps.check("log", [cpu], every=1000)
    assert (outcome.fault, error[-3:]) == (None, "ulp")
    monkeypatch.setitem(sweeps.BOUNDS, "log", sweeps.BOUNDS["log"]._replace(error=0.4))
    assert "past the bound of 0.4" in sweeps.check("log", [cpu], every=1000)[0][0].fault
    monkeypatch.setitem(elementary.FUNCTIONS, "log", lambda x: np.nextafter(elementary.log(x), 0))
    assert "differs among" in sweeps.check("log", [cpu], every=1000)[0][0].fault


@pytest.mark.parametrize(
    ("function", "results"),
    [
        ("exp", [1, 1, np.inf, 0]),
        ("exp2", [1, 1, np.inf, 0]),
        ("log", [-np.inf, -np.inf, np.inf, np.nan]),
        ("tanh", [0, -0.0, 1, -1]),
        ("erf", [0, -0.0, 1, -1]),
        ("sin", [0, -0.0, np.nan, np.nan]),
        ("cos", [1, 1, np.nan, np.nan]),
        ("sigmoid", [0.5, 0.5, 1, 0]),
        *((name, [0, -0.0, np.inf, -0.0]) for name in ("silu", "gelu", "gelu_tanh")),
    ],
)
def test_zeros_and_infinities(function, results):
    got = elementary.evaluate(function, [0, -0.0, np.inf, -np.inf])
    assert_same(rounded(got, "float32"), np.float32(results))


def test_fma_rounds_once(driven):
    """With an addend far below a tie, a product that is one rounds the other way in float64."""
    odd = (noise((2, 4096), "uint16", 1) % 2048 * 2 + 4097).astype(np.float32)
    near_ties = [*odd, moderate((4096,), 2) * np.float32(2**-60)]
    a, b, c = (
        np.concatenate([each, floats((4096,), "float32", 9 * k)])
        for k, each in enumerate(near_ties)
    )
    kernel = xpu.Kernel(
        """#include "xpu.h"
        XPU_KERNEL fused(XPU_GLOBAL float* a, XPU_GLOBAL const float* b,
                         XPU_GLOBAL const float* c) {
          const uint64_t i = xpu_global_id(0);
          a[i] = xpu_fma_f32(a[i], b[i], c[i]);
        }""",
        "fused",
    )
    right = rounded(fma(a, b, c), "float32")
    kernel(a, b, c, grid=len(a) // 64, block=64, device=driven)
    assert_same(a, right)
