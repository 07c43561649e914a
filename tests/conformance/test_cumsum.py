import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, broadcasting_to, seeds, shapes
from xpu.verification.inputs import floats, integers, moderate, noise

INTEGERS = ("int32", "uint32", "int64", "uint64")
FLOATS = ("float32", "float64", "float16", "bfloat16")


def terms(shape, dtype, seed):
    if dtype in INTEGERS:
        return integers(shape, dtype, seed)
    return (moderate(shape, seed) / np.float64(3)).astype(xpu.core.dtypes.to_numpy(dtype))


@given(st.data(), shapes(1), st.sampled_from(INTEGERS + FLOATS), seeds, checks)
def test_any_axis_layout_and_mask(device, data, shape, dtype, seed, check):
    arguments = {
        "x": data.draw(any_layout(terms(shape, dtype, seed))),
        "axis": data.draw(st.integers(-len(shape), len(shape) - 1)),
    }
    if data.draw(st.booleans()):
        where = noise(data.draw(broadcasting_to(shape)), "uint8", seed) < 128
        arguments["where"] = data.draw(any_layout(where))
    check("cumsum", device, **arguments)


@pytest.mark.parametrize("check", [check, check_resident])
def test_long_rows_and_long_columns(device, check):
    x = terms((3, 3 * 8192 + 5), "float32", 1)
    check("cumsum", device, x=x)
    check("cumsum", device, x=np.ascontiguousarray(x.T), axis=0, where=x.T > 0)


def test_more_blocks_than_one_window_of_the_look_back(device):
    check_resident("cumsum", device, x=terms((140 * 8192 + 1,), "float32", 2))


def test_a_result_depends_on_the_elements_up_to_it_alone(device):
    x = terms((20000,), "float32", 3)
    whole = xpu.reference.cumsum(x)
    for length in (1, 32, 8192, 8193):
        assert_same(xpu.cumsum(x[:length], device=device), whole[:length])


def test_the_order_is_the_documented_tree(device):
    big = 2.0**24  # Adding 1 to it changes nothing, but adding 2 does.
    assert xpu.cumsum(np.float32([big, 0, 1, 1]), device=device)[-2:].tolist() == [big, big + 2]
    x = np.zeros(4 * 8192, np.float32)
    x[[0, 2 * 8192, 3 * 8192]] = big, 1, 1
    assert xpu.cumsum(x, device=device)[-1] == big  # Blocks add up one by one.


def test_zeros_keep_their_sign_and_a_masked_element_is_positive(device):
    x = np.full(8200, -0.0, np.float32)
    assert np.signbit(np.asarray(xpu.cumsum(xpu.asarray(x, device=device)))).all()
    sums = xpu.cumsum(np.float32([-0.0, np.nan, 1]), where=[True, False, True], device=device)
    assert_same(sums, np.float32([-0.0, 0, 1]))


def test_float64_is_exact_on_hard_pairs(device):
    x = np.concatenate([floats((999, 2), "float64", 4), noise((999, 2), "float64", 10)])
    near = (
        x[:, :1].view(np.uint64)
        ^ noise((len(x), 1), "uint64", 11) >> noise((len(x), 1), "uint8", 12) % 64
    )
    tiny = (noise((999, 2), "uint64", 13) & 0x803F_FFFF_FFFF_FFFF).view(np.float64)
    x = np.concatenate([x, np.hstack([x[:, :1], -near.view(np.float64)]), tiny, [[1.7e308] * 2]])
    check("cumsum", device, x=x)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "x has dtype int16.*cast it", {"x": np.int16([1])}),
        (ValueError, "axis is 1", {"x": np.int32([1]), "axis": 1}),
        (TypeError, "where has dtype int32", {"x": np.int32([1]), "where": np.int32([1])}),
        (ValueError, "where has shape", {"x": np.int32([1]), "where": [True, False]}),
    ],
)
def test_bad_input(error, message, arguments):
    with pytest.raises(error, match=message):
        xpu.cumsum(**arguments)
