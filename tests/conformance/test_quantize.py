import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, broadcasting_to, relaid, seeds, shapes
from xpu.core import dtypes
from xpu.verification.inputs import floats, integers, scales


@st.composite
def grids(draw, shape, codes):
    """A scale and a zero point in any of their forms, as arguments."""
    seed = draw(seeds)
    form = draw(st.sampled_from(("broadcast", "scalar", "axis", "blocks")[: 4 if shape else 2]))
    if form == "scalar":
        return {"scale": float(scales((), seed)), "zero_point": int(integers((), codes, seed))}
    if form == "broadcast":
        entries, how = draw(broadcasting_to(shape)), {}
    else:
        how = {"axis": draw(st.integers(-len(shape), len(shape) - 1))}
        entries = (shape[how["axis"]],)
        if form == "blocks":
            how["block_size"] = draw(st.sampled_from((32, 1, 3, 5000)))
            entries = list(shape)
            entries[how["axis"]] = -(-shape[how["axis"]] // how["block_size"])
    scale = scales(tuple(entries), seed).astype(
        dtypes.to_numpy(draw(st.sampled_from(dtypes.FLOATS)))
    )
    zero_point = draw(any_layout(integers(tuple(entries), codes, seed)) | st.none())
    return {"scale": draw(any_layout(scale)), "zero_point": zero_point, **how}


@given(st.data(), checks, shapes(), st.sampled_from(dtypes.FLOATS), st.sampled_from(dtypes.CODES))
def test_quantize_in_any_form(device, data, check, shape, source, codes):
    x = data.draw(any_layout(floats(shape, source, data.draw(seeds))))
    check("quantize", device, x=x, dtype=codes, **data.draw(grids(shape, codes)))


@given(
    st.data(), checks, shapes(), st.sampled_from(dtypes.FLOATS[:3]), st.sampled_from(dtypes.CODES)
)
def test_dequantize_in_any_form(device, data, check, shape, target, codes):
    q = data.draw(any_layout(integers(shape, codes, data.draw(seeds))))
    check("dequantize", device, q=q, dtype=target, **data.draw(grids(shape, codes)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_is_read_exactly(device, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtypes.to_numpy(dtype))
    for scale in (2.0**-24, 2.0**-10, 1, 300):
        check("quantize", device, x=x, scale=scale, zero_point=-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_tie_between_two_halves_is_rounded_to_even(device, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtypes.to_numpy(dtype))
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float64)
        ties = ((wide[:-1] + wide[1:]) / 2).astype(np.float32)
    scale = np.append(ties.view(np.int32)[:, None] + np.int32([-1, 0, 1]), np.int32(0x477FF000))
    q = np.ones(scale.shape, np.int8)
    check("dequantize", device, q=q, scale=scale.view(np.float32), dtype=dtype)


def test_a_transposed_input_reaches_a_row_major_out(device):
    x = relaid(floats((133, 70), "float32", 1), order=(1, 0))
    out = np.empty(x.shape, np.int8)
    assert xpu.quantize(x, out=out, device=device) is out
    assert_same(out, xpu.reference.quantize(x))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1, 1), (2,) * 14])
def test_odd_ranks_and_extents(device, shape):
    x = relaid(floats(shape, "float32", 2), steps=[-1 if d % 2 else 1 for d in range(len(shape))])
    check_resident("quantize", device, x=x, scale=0.5)
    check("dequantize", device, q=check("quantize", device, x=x))


def test_python_values_are_float32(device):
    assert xpu.quantize([0.5, 1.5, 300, 1e300], device=device).tolist() == [0, 2, 127, 127]
    assert xpu.quantize(2.5 + 1e-9, device=device) == 2


def test_the_zero_point_decides_the_dtype(device):
    assert xpu.quantize([-1.0], 1, np.uint8(3), device=device).dtype == np.uint8
    assert xpu.quantize([-1.0], 1, 3, device=device).dtype == np.int8


def test_out_may_be_an_input(device):
    x, zero_point = floats((300,), "float32", 3), integers((300,), "int8", 4)
    expected = xpu.reference.quantize(x, 2, zero_point)
    assert_same(xpu.quantize(x, 2, zero_point, out=zero_point, device=device), expected)


def test_out_is_written_only_where_it_has_elements(device):
    x, whole = floats((5, 33), "float32", 5), np.full((7, 70), 99, np.int8)
    expected = whole.copy()
    expected[1:6, 2:68:2] = xpu.reference.quantize(x)
    xpu.quantize(x, out=whole[1:6, 2:68:2], device=device)
    assert_same(whole, expected)
