import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, broadcasting_to, seeds
from xpu.core.dtypes import CODES
from xpu.kernels.gemm import blocks
from xpu.runtime import program
from xpu.verification.inputs import integers

SIDES = st.sampled_from((1, 2, 7, 8, 9, 33, 64, 65, 130, 257))
DEPTHS = st.sampled_from((1, 3, 16, 63, 64, 130, 400))


@given(data=st.data(), m=SIDES, n=SIDES, k=DEPTHS, run=checks, seed=seeds)
def test_any_shape_and_layout(device, data, m, n, k, run, seed):
    a, b = integers((m, k), "int8", seed), integers((k, n), "int8", seed + 2)
    run("matmul", device, a=data.draw(any_layout(a)), b=data.draw(any_layout(b)))


@given(data=st.data(), batch=st.sampled_from([(3,), (2, 3), (2, 1, 4)]), seed=seeds)
def test_batches_and_zero_points_broadcast(best, data, batch, seed):
    def operand(shape, dtype, seed):
        own = data.draw(broadcasting_to(batch))[data.draw(st.integers(0, len(batch))) :]
        return data.draw(any_layout(integers((*own, *shape), dtype, seed)))

    a, b = operand((9, 32), "uint8", seed), operand((32, 12), "int8", seed + 2)
    whole = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a_zero, b_zero = integers((*whole, 9, 1), "uint8", seed), integers((12,), "int8", seed)
    data.draw(checks)("matmul", best, a=a, b=b, a_zero_point=a_zero, b_zero_point=b_zero)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(CODES, CODES)))
def test_every_sign_pair_with_few_rows(driven, first, second):
    a, b = integers((3, 1040), first, 1), integers((70, 1040), second, 3)
    check("matmul", driven, a=a, b=b.T)


def test_a_result_of_many_tiles(driven):
    a, b = integers((1100, 48), "int8", 1), integers((1032, 48), "int8", 3)
    check_resident("matmul", driven, a=a, b=b.T)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((40,), (40,)),
        ((40,), (40, 33)),
        ((33, 40), (40,)),
        ((40,), (2, 40, 33)),
        ((500, 2, 5), (500, 5, 3)),
    ],
)
def test_vectors_and_small_matrices_follow_numpy(best, a, b):
    a, b = integers(a, "int8", 1), integers(b, "int8", 3)
    assert_same(check("matmul", best, a=a, b=b), np.asarray(a.astype(np.int32) @ b))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 5, 3), (3, 5, 0), (5, 0, 7)])
def test_empty_operands(device, m, k, n):
    a, b = np.ones((m, k), np.int8), np.ones((k, n), np.uint8)
    assert_same(xpu.matmul(a, b, a_zero_point=3, device=device), np.zeros((m, n), np.int32))


def test_known_answers(device):
    def product(a, a_dtype, b, b_dtype):
        a, b = np.tile(np.array(a, a_dtype), (9, 1)), np.tile(np.array(b, b_dtype), (9, 1))
        return np.unique(xpu.matmul(a, b.T, device=device)).tolist()

    assert product([255, 255], "uint8", [127, 127], "int8") == [64770]
    assert product([-128, 127], "int8", [255, 255], "uint8") == [-255]
    assert product([1, -1, 1, -1], "int8", [1, 1, 1, 1], "int8") == [0]
    ones = np.ones((1024, 1024), np.int8)
    assert (xpu.matmul(ones[:1], ones.T, device=device) == 1024).all()


def test_a_sum_wraps_inside_one_kernel(driven, monkeypatch):
    monkeypatch.setattr(blocks, "_split_length", lambda batches, m, n, k, units: k)
    a = np.full((9, 65536), 255, np.uint8)
    assert (xpu.matmul(a, a.T, device=driven) == 255 * 255 * 65536 - 2**32).all()


def test_a_deep_product_with_zero_points(best):
    a, b = integers((2, 9, 40001), "int8", 1), integers((40001, 11), "uint8", 3)
    check("matmul", best, a=a, b=b, a_zero_point=-3, b_zero_point=200)


@pytest.mark.parametrize("shape", [(1, 70, 90), (7, 9, 10)])
def test_operands_larger_than_a_block(best, monkeypatch, shape):
    monkeypatch.setattr(program, "BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(program.Builder, "max_macs", 1 << 16)
    batch, m, n = shape
    a, b = integers((batch, m, 66), "int8", 1)[..., ::2], integers((batch, 33, n), "int8", 3)
    check("matmul", best, a=a, b=b, b_zero_point=integers((n,), "int8", 5))


@given(data=st.data())
def test_out_in_any_layout(best, data):
    a, b = integers((33, 16), "int8", 1), integers((16, 68), "int8", 3)
    out = data.draw(any_layout(np.zeros((33, 68), np.int32)))
    assert xpu.matmul(a, b, out=out, device=best) is out
    assert (out == xpu.reference.matmul(a, b)).all()


CODES_3_BY_4 = np.zeros((3, 4), np.int8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": CODES_3_BY_4}, ValueError, r"4 elements and b's columns 3.*pass b\.T"),
        ({"a": np.zeros((3, 4))}, TypeError, "a has dtype float64"),
        ({"a": np.int8(1)}, ValueError, "a is 0-d"),
        ({"a": xpu.Quantized(CODES_3_BY_4, 1.0)}, TypeError, "xpu.linear"),
        ({"a_zero_point": np.zeros(3, np.int8)}, ValueError, r"broadcasts to \(3, 1\)"),
        ({"b_zero_point": 128}, ValueError, "b_zero_point 128 does not fit int8"),
        ({"b_zero_point": np.zeros(3, np.uint8)}, TypeError, "b_zero_point has dtype uint8"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for module in (xpu, xpu.reference):
        with pytest.raises(error, match=message):
            module.matmul(**{"a": CODES_3_BY_4, "b": CODES_3_BY_4.T, **arguments})
