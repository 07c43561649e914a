import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, relaid, seeds, shapes
from xpu.core.dtypes import CODES, FLOATS
from xpu.verification.inputs import groups, moderate

groupings = st.sampled_from(
    [{"per": per} for per in ("row", "column", "tensor")]
    + [{"block_size": size} for size in (32, 1, 5, 128)]
)


@given(st.data(), checks, shapes(1), st.sampled_from(FLOATS), st.sampled_from(CODES), groupings)
def test_any_form(device, data, check, shape, source, codes, grouping):
    x = groups((math.prod(shape[:-1]), shape[-1]), source, data.draw(seeds)).reshape(shape)
    check("quantize_dynamic", device, x=data.draw(any_layout(x)), dtype=codes, **grouping)


@pytest.mark.parametrize("length", [100, 1001, 16384, 70001])
def test_the_extreme_is_found_at_either_end_of_a_row(device, length):
    x = relaid(moderate((3, length), 1), skip=4)
    x[0, 0], x[1, -1], x[2, length // 2] = -1000, 2000, -3000
    check_resident("quantize_dynamic", device, x=x, dtype="uint8")


def test_tall_columns_are_shared_out(device):
    x = moderate((20011, 12), 2)
    x[-1, 3], x[0, 5] = 500, -600
    check("quantize_dynamic", device, x=x, per="column")


@pytest.mark.parametrize("per", ["row", "column", "tensor"])
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1, 1)])
def test_groups_of_one_or_no_element(device, per, shape):
    check("quantize_dynamic", device, x=moderate(shape, 3), per=per, dtype="uint8")


def test_a_row_does_not_depend_on_its_batch(device):
    x = groups((25, 133), "float32", 4)
    whole = xpu.quantize_dynamic(x, device=device)
    assert_same(xpu.quantize_dynamic(x[7:9], device=device), whole[7:9])


def test_the_round_trip_is_within_half_a_step(device):
    x = moderate((25, 133), 5)
    q = xpu.quantize_dynamic(x, device=device)
    assert (abs(xpu.dequantize(q, device=device) - x) <= q.scale * 0.5001).all()
    assert (abs(q.values.astype(np.int32)).max(axis=1) == 127).all()
