"""Maps of many operands."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support import loops
from tests.support.compare import assert_same
from tests.support.layouts import any_layout, broadcasting_to, resident, seeds, shapes
from xpu.verification.inputs import floats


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
