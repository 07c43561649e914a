import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same
from tests.support.layouts import any_layout, seeds, shapes
from xpu import dtypes
from xpu.runtime import sharing, staging
from xpu.verification.inputs import floats, groups, integers, moderate, noise


@given(st.data(), shapes(), st.sampled_from(sorted(dtypes.SIZES.keys() - {"bool"})), seeds)
def test_every_bit_comes_back(device, data, shape, dtype, seed):
    values = noise(shape, dtype, seed)
    array = xpu.asarray(data.draw(any_layout(values)), device=device)
    assert (array.shape, array.dtype, array.device) == (shape, values.dtype, device)
    assert_same(np.asarray(array), values)


def test_results_stay_on_the_device(device):
    x = groups((25, 133), "float32", 1)
    q = xpu.quantize_dynamic(xpu.asarray(x, device=device))
    restored = xpu.dequantize(q[3:9])
    assert (type(restored), restored.device, q.scale.device) == (xpu.Array, device, device)
    assert_same(restored, xpu.reference.dequantize(xpu.reference.quantize_dynamic(x[3:9])))


def test_a_quantized_moves_whole(device):
    q = xpu.reference.quantize_dynamic(moderate((4, 70), 2), block_size=32, dtype="uint8")
    moved = xpu.asarray(q, device=device)
    assert {moved.values.device, moved.scale.device, moved.zero_point.device} == {device}
    assert moved.block_size == 32
    assert_same(moved, q)


def test_host_operands_join_a_device_array(device):
    a, b = integers((9, 40), "int8", 3), integers((40,), "uint8", 4)
    result = xpu.dot_acc(b, xpu.asarray(a, device=device), np.arange(9, dtype=np.int32))
    assert isinstance(result, xpu.Array)
    assert_same(result, xpu.reference.dot_acc(b, a, np.arange(9, dtype=np.int32)))


@pytest.mark.parametrize("rows", [2, -1, slice(1, 4), slice(None, None, -2), slice(4, 2)])
def test_rows_are_indexed_as_in_numpy(device, rows):
    x = moderate((5, 3), 5)
    assert_same(xpu.asarray(x, device=device)[rows], x[rows])


def test_copies_and_pickles_go_by_value(device):
    x = moderate((5, 3), 6)
    array = xpu.asarray(x, device=device)
    for twin in (copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert twin.device.id == device.id
        assert_same(twin, x)


def test_a_large_array_goes_in_pieces(driven, monkeypatch):
    monkeypatch.setattr(staging, "SLOT_BYTES", 1 << 16)
    monkeypatch.setattr(sharing, "PIECE", 1 << 12)
    monkeypatch.setattr(driven._site, "stage", staging.Stage(driven._site.hardware))
    x, q = floats((301, 133), "float32", 7), integers((3, 30_011), "int8", 8)
    assert_same(xpu.quantize(x, device=driven), xpu.reference.quantize(x))
    assert_same(xpu.dot_acc(q, q[::-1], device=driven), xpu.reference.dot_acc(q, q[::-1]))
    for shape in ((301, 133), (2, 40_009)):
        x = moderate(shape, 9)
        for per in ("row", "column", "tensor"):
            got = xpu.quantize_dynamic(x, per=per, device=driven)
            assert_same(got, xpu.reference.quantize_dynamic(x, per=per))
