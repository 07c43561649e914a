"""Float ops on single elements, sums and lookups."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, broadcasting_to, relaid, seeds, shapes
from xpu.core.dtypes import FLOATS, to_numpy
from xpu.verification.inputs import floats, moderate, noise

UNARY = ("sqrt", "exp", "log", "tanh", "sigmoid", "silu", "gelu")
dtypes = st.sampled_from(FLOATS)


@given(st.data(), st.sampled_from(("add", "multiply", "divide")), shapes(max_rank=3), seeds, checks)
def test_two_operands_broadcast(driven, data, op, shape, seed, check):
    a, b = (
        data.draw(
            any_layout(floats(data.draw(broadcasting_to(shape)), data.draw(dtypes), seed + k))
        )
        for k in (0, 9)
    )
    check(op, driven, a=a, b=b)


@given(st.data(), st.sampled_from(UNARY), shapes(max_rank=3), dtypes, seeds, checks)
def test_one_operand_in_any_layout(driven, data, op, shape, dtype, seed, check):
    check(op, driven, x=data.draw(any_layout(floats(shape, dtype, seed, 2**-5))))


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float64", "float64", "float32"),
        ("float16", None, "float16"),
        (None, None, "float32"),
    ],
)
def test_the_dtype_of_a_sum_of_two(cpu, a, b, dtype):
    a, b = (np.ones(3, to_numpy(each)) if each else 0.1 for each in (a, b))
    assert check("add", cpu, a=a, b=b).dtype.name == dtype


def test_a_number_is_not_rounded_to_the_arrays_dtype_first(device):
    y = check("multiply", device, a=np.float16([2**-10]), b=2.0**20)
    assert y.tolist() == [1024]


@pytest.mark.parametrize("op", ["silu", "softmax"])
def test_a_result_may_replace_its_input(best, op):
    x = moderate((5, 96), 1) / 16
    there = xpu.asarray(x.copy(), device=best)
    getattr(xpu, op)(there, out=there)
    assert_same(there, getattr(xpu.reference, op)(x))


@given(
    st.data(),
    shapes(1, 3, 5000),
    shapes(0, 2, 200),
    st.sampled_from(("int8", "float16", "float32", "float64")),
    st.sampled_from(("int32", "int64")),
    checks,
)
def test_take_in_any_layout(driven, data, shape, asked, dtype, index_dtype, check):
    indices = noise(asked, "uint16", 1).astype(index_dtype) % (3 * shape[0]) - 3 * shape[0] // 2
    table, indices = (
        data.draw(any_layout(a)) for a in (noise(shape, dtype, 2), np.asarray(indices))
    )
    check("take", driven, table=table, indices=indices)


@pytest.mark.parametrize(("dtype", "fill"), [("float32", np.nan), ("int64", 0)])
def test_an_index_out_of_range_shows(device, dtype, fill):
    table = np.arange(1, 7, dtype=dtype).reshape(3, 2)
    taken = xpu.take(table, [2, -3, 3, -4, 2**32, -(2**63)], device=device)
    assert_same(taken, np.array([[5, 6], [1, 2], *[[fill] * 2] * 4], dtype))
    assert_same(xpu.take(table, 2**32, device=device), np.full(2, fill, dtype))


@given(st.data(), shapes(1, 3), dtypes, seeds, checks)
def test_a_sum_in_any_layout(driven, data, shape, dtype, seed, check):
    x = data.draw(any_layout(moderate(shape, seed).astype(to_numpy(dtype))))
    check("sum", driven, x=x, axis=seed % len(shape))


@pytest.mark.parametrize("length", [0, 4096, 70001])
def test_a_sum_depends_on_neither_the_batch_nor_the_layout(driven, length):
    x = moderate((3, length), 1)
    for each in (x, x[1:2], relaid(x, order=(1, 0)), relaid(x, skip=4)):
        check_resident("sum", driven, x=each)


def test_the_order_of_a_sum_is_a_tree_of_neighbours(device):
    big = 2.0**24  # Adding 1 to it changes nothing, but adding 2 does.
    x = np.float32([[big, 0, 1, 1, 0], [big, 1, 1, 0, 0], [1, 0, 0, 1, big], [-0.0] * 5])
    assert_same(xpu.sum(x, device=device), np.float32([big + 2, big, big + 2, -0.0]))
