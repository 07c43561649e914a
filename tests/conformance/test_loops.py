"""Maps of many operands, gathers, and float sums in the order of their indices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import loops
from tests.support.compare import assert_same
from tests.support.layouts import any_layout, broadcasting_to, relaid, resident, seeds, shapes
from xpu.core.dtypes import FLOATS, to_numpy
from xpu.verification.inputs import floats, moderate, noise


def check(name, device, *arrays):
    got = getattr(loops, name)(*(resident(array, device) for array in arrays))
    assert_same(got, getattr(loops, f"{name}_reference")(*arrays))


@given(st.data(), shapes(max_rank=3), seeds)
def test_a_map_of_six_operands(driven, data, shape, seed):
    own = [shape, *(data.draw(broadcasting_to(shape)) for _ in range(4))]
    dtypes = "float32", "float16", "float32", "bfloat16", "float32"
    inputs = [
        floats(each, dtype, seed + 9 * k)
        for k, (each, dtype) in enumerate(zip(own, dtypes, strict=True))
    ]
    check("horner", driven, data.draw(any_layout(inputs[0])), *inputs[1:])


@given(
    st.data(),
    shapes(1, 3, 5000),
    shapes(0, 2, 200),
    st.sampled_from(("int8", "float16", "float32")),
    st.sampled_from(("int32", "int64")),
)
def test_a_gather_stays_inside_its_table(driven, data, shape, asked, dtype, index_dtype):
    indices = noise(asked, "uint16", 1).astype(index_dtype) % (3 * shape[0]) - 3 * shape[0] // 2
    table, indices = (
        data.draw(any_layout(a)) for a in (noise(shape, dtype, 2), np.asarray(indices))
    )
    check("take", driven, table, indices)


def test_a_gather_of_whole_rows_and_of_extreme_indices(driven):
    table = noise((50, 384), "bfloat16", 1)
    check("take", driven, table, np.int64([[0, 49, -1], [2**32, -(2**32), -(2**63)]]))
    indices = np.int32([7, -(2**31), 2**31 - 1])
    assert_same(loops.take(table, indices, device=driven), table[[7, 0, 49]])


@given(st.data(), shapes(1, 3), st.sampled_from(FLOATS), seeds)
def test_a_sum_in_any_layout(driven, data, shape, dtype, seed):
    check("total", driven, data.draw(any_layout(moderate(shape, seed).astype(to_numpy(dtype)))))


@pytest.mark.parametrize("length", [0, 4096, 70001])
def test_a_sum_depends_on_neither_the_batch_nor_the_layout(driven, length):
    x = moderate((3, length), 1)
    for each in (x, x[1:2], relaid(x, order=(1, 0)), relaid(x, skip=4)):
        check("total", driven, each)


def test_the_order_of_a_sum_is_a_tree_of_neighbours(device):
    big = 2.0**24  # Adding 1 to it changes nothing, but adding 2 does.
    x = np.float32([[big, 0, 1, 1, 0], [big, 1, 1, 0, 0], [1, 0, 0, 1, big], [-0.0] * 5])
    assert_same(loops.total(x, device=device), np.float32([big + 2, big, big + 2, -0.0]))
