"""The kernel that feeds a gemm: a norm, the rotation and quantizing in one pass."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import loops
from tests.support.compare import assert_same
from tests.support.layouts import any_layout, resident, seeds, shapes
from xpu.core.dtypes import FLOATS, to_numpy
from xpu.verification.inputs import groups, moderate


def check_feed(device, *arrays, rotate):
    got = loops.feed(*(resident(array, device) for array in arrays), rotate=rotate)
    assert_same(got, loops.feed_reference(*arrays, rotate=rotate))


@pytest.mark.parametrize(
    ("length", "dtype", "parameters", "rotate"),
    [
        (1536, "bfloat16", 0, True),
        (5120, "bfloat16", 1, True),
        (14336, "bfloat16", 2, True),
        (200, "float32", 0, True),
        (576, "float16", 1, True),
        (384, "bfloat16", 2, False),
        (300_001, "float32", 2, True),
    ],
)
def test_rows_of_every_range(driven, length, dtype, parameters, rotate):
    x = groups((25 if length < 10_000 else 2, length), dtype, 1)
    weights = [moderate((length,), 2 + k).astype(to_numpy(dtype)) for k in range(parameters)]
    check_feed(driven, x, *weights, rotate=rotate)


@settings(max_examples=settings().max_examples // 3)
@given(st.data(), shapes(1, 3), st.sampled_from(FLOATS), st.integers(0, 2), seeds)
def test_any_layout(driven, data, shape, dtype, parameters, seed):
    x = data.draw(any_layout(moderate(shape, seed).astype(to_numpy(dtype))))
    weights = [data.draw(any_layout(moderate(shape[-1:], seed + k))) for k in range(parameters)]
    check_feed(driven, x, *weights, rotate=not parameters or seed % 2 == 0)


@pytest.mark.parametrize("length", [0, 70])
def test_host_rows(driven, length):
    x = moderate((2, 3, length), 1)
    assert_same(loops.feed(x, rotate=True, device=driven), loops.feed_reference(x, rotate=True))


@pytest.mark.parametrize(("length", "dtype"), [(1024, "float32"), (77, "bfloat16")])
def test_rotating_and_undoing_it(driven, length, dtype):
    x = groups((13, length), dtype, 1)
    assert_same(loops.there_and_back(x, device=driven), loops.there_and_back_reference(x))
