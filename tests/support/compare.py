"""Checks that are exact to the bit."""

import numpy as np
from hypothesis import strategies as st

import xpu
from tests.support.layouts import resident
from xpu.verification.comparison import difference


def to_numpy(result):
    """Any library's array, or a Quantized of them, on the host."""
    if isinstance(result, xpu.Quantized):
        parts = (to_numpy(part) for part in (result.values, result.scale, result.zero_point))
        return xpu.Quantized(*parts, result.block_size)
    if isinstance(result, tuple):
        return tuple(map(to_numpy, result))
    if result is None or isinstance(result, int | float | np.generic | np.ndarray):
        return result
    return np.asarray(xpu.asarray(result, device="numpy"))


def assert_same(got, expected, **arguments):
    fault = difference(to_numpy(got), to_numpy(expected), arguments)
    assert fault is None, fault


def check(op, device, **arguments):
    """Run an op and hold it to the reference. Its arguments must come out as they went in."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    before = {name: array.tobytes() for name, array in arrays.items()}
    got = getattr(xpu, op)(**arguments, device=device)
    assert_same(got, getattr(xpu.reference, op)(**arguments), **arguments)
    assert before == {name: array.tobytes() for name, array in arrays.items()}
    return got


def check_resident(op, device, **arguments):
    """As `check`, with the arrays already on the device, in the layouts that `relaid` gave them."""

    def moved(value):
        if isinstance(value, xpu.Quantized):
            parts = map(moved, (value.values, value.scale, value.zero_point))
            return xpu.Quantized(*parts, value.block_size)
        return resident(value, device) if isinstance(value, np.ndarray) else value

    there = {name: moved(value) for name, value in arguments.items()}
    got = getattr(xpu, op)(**there)
    assert_same(got, getattr(xpu.reference, op)(**arguments), **arguments)


# Staging packs host arrays on their way to a GPU, so only resident ones show kernels every stride.
checks = st.sampled_from((check_resident, check))
