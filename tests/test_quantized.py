import dataclasses

import numpy as np
import pytest

import xpu
from tests.support import needs
from tests.support.compare import assert_same, to_numpy
from xpu.verification.inputs import integers, moderate

KINDS = [{}, {"per": "tensor"}, {"per": "column"}, {"block_size": 4}]
floats_of = xpu.reference.dequantize


@pytest.mark.parametrize("rows", [3, -1, slice(2, 5), slice(None, None, -2)])
@pytest.mark.parametrize("how", KINDS)
def test_rows_keep_their_meaning(rows, how):
    q = xpu.reference.quantize_dynamic(moderate((7, 10), 1), dtype="uint8", **how)
    assert_same(xpu.reference.dequantize(q[rows]), xpu.reference.dequantize(q)[rows])
    assert np.shares_memory(q[rows].values, q.values)


@pytest.mark.parametrize("how", KINDS)
def test_rows_are_chosen_by_a_mask_or_a_list(best, how):
    q = xpu.reference.quantize_dynamic(moderate((7, 10), 1), dtype="uint8", **how)
    mask, there = np.arange(7) % 3 == 0, xpu.asarray(q, device=best)
    for rows in (mask, mask.tolist(), [6, -7, 6], np.uint8([2]), range(1, 4), []):
        for each in (q, there):
            assert_same(floats_of(to_numpy(each[rows])), floats_of(q)[rows])
    chosen = there[xpu.asarray(mask, device=best)]
    assert chosen.values.device == best
    assert_same(chosen, q[mask])


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([0, 3], IndexError, "row 3 is out of range for 3 rows"),
        (np.uint64([2**64 - 1]), IndexError, "out of range"),
        ([True, False], IndexError, "a mask of 3"),
        ([[0]], IndexError, "a flat list"),
        ([0.0], TypeError, "not by float64"),
        ((0, 1), TypeError, "not tuple"),
    ],
)
def test_rows_that_are_not_there_are_refused(rows, error, message):
    with pytest.raises(error, match=message):
        xpu.Quantized(integers((3, 5), "int8", 2), 0.5)[rows]


def unlike_parts():
    codes = integers((9, 12), "int8", 2)
    rows, columns = (
        xpu.reference.quantize_dynamic(moderate((5, 12), 3), per=per) for per in ("row", "column")
    )
    yield rows, rows[:0], xpu.Quantized(codes, 0.3), rows[:1]
    yield rows, columns, xpu.Quantized(codes, np.full((9, 1), 0.1, np.float16), -3)
    yield (xpu.reference.quantize_dynamic(moderate((5, 12), 4), block_size=8, dtype="uint8"),) * 2
    yield xpu.Quantized(codes[0], 0.5), xpu.Quantized(codes[1], np.float64([0.1]))


@pytest.mark.parametrize("parts", list(unlike_parts()))
def test_joined_rows_keep_their_meaning(best, parts):
    expected = xpu.concatenate(parts)
    assert_same(floats_of(expected), np.concatenate([floats_of(part) for part in parts]))
    there = [xpu.asarray(part, device=best) for part in parts]
    assert xpu.concatenate(there).values.device == best
    for joined in (xpu.concatenate(there), xpu.concatenate(parts, device=best)):
        assert_same(joined, expected)
    assert_same(xpu.concatenate(parts, device="numpy"), expected)


def test_rows_are_chosen_and_joined_in_torch_dask_and_jit(cpu, torch):
    q = xpu.reference.quantize_dynamic(moderate((7, 10), 1))
    expected = q[[0, 1, 5, 2]]

    def mixed(q):
        return xpu.concatenate([q[:2], q[[5, 2]]])

    for make in (torch.from_numpy, needs.module("dask.array").from_array):
        found = mixed(xpu.Quantized(make(q.values), make(q.scale)))
        assert type(found.values) is type(found.scale) is type(make(q.values))
        assert_same(xpu.Quantized(np.asarray(found.values), np.asarray(found.scale)), expected)
    assert_same(xpu.jit(mixed)(xpu.asarray(q, device=cpu)), expected)


def test_parts_that_differ_are_not_joined():
    q = xpu.Quantized(integers((3, 4), "int8", 2), 0.5)
    for parts, error, message in (
        (q, TypeError, "parts must be a list"),
        ([], ValueError, "parts is empty"),
        ([q, q.values], TypeError, r"parts\[1\] must be a Quantized"),
        ([q, q[0]], ValueError, r"parts\[1\] has rows of shape \(\)"),
        ([q[0][0]], ValueError, "no rows"),
        ([q, xpu.Quantized(q.values.view("u1"), 1.0)], ValueError, "has dtype uint8"),
        ([q, xpu.Quantized(q.values, 1.0, None, 2)], ValueError, "has block_size 2"),
    ):
        with pytest.raises(error, match=message):
            xpu.concatenate(parts)


def test_numpy_does_not_take_it_for_a_sequence():
    q = xpu.Quantized(integers((3, 5), "int8", 2), 0.5)
    for convert in (np.asarray, lambda q: np.concatenate([q, q]), lambda q: np.array([q])):
        with pytest.raises(TypeError, match="dequantize"):
            convert(q)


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
