import functools
import operator

import numpy as np
import pytest

import xpu
from tests.header import kernel
from tests.support.compare import assert_same
from xpu.reference.floats import rounded
from xpu.verification.inputs import extremes, integers, moderate, noise

TYPES = {"i32": "int32", "u32": "uint32", "i64": "int64", "u64": "uint64"}
TYPES |= {"f32": "float32", "f64": "float64"}


def masks_for(width):
    """A mask for each lane of each group. In the last groups, two masks share out the lanes."""
    whole = (1 << width) - 1
    fixed = [0, 1, 1 << width - 1, 0xFF0, 0x5555555555555555, 0xAAAAAAAAAAAAAAAA, 2**64 - 1, whole]
    fixed += [whole - 1, whole >> 1, 0xF0F0FFF7FFFFFFFF, 0x7FFFFFFEFFFFFFFF, 1 << 32, 2**64 - 2**40]
    random = noise((26,), "uint64", width).tolist()
    rows = [[mask] * width for mask in fixed + random[:18]]
    rows += [[m if m >> lane & 1 else whole & ~m for lane in range(width)] for m in random[18:]]
    return np.array(rows, np.uint64)


def values_for(shape, dtype):
    if "int" in dtype:
        return integers(shape, dtype, 1)
    x = moderate(shape, 1).astype(dtype) / 3
    with np.errstate(invalid="ignore"):
        x[::5] = extremes(x[::5].shape, 2)
    x[6], x[7, 1:] = np.where(np.arange(shape[1]) == 9, 0.0, -0.0), np.nan
    return x


def larger(a, b):
    return max(a, b, key=lambda v: (v == v, v if v == v else 0, not np.signbit(v)))


@functools.cache
@np.errstate(all="ignore")
def problem(dtype, width):
    masks = masks_for(width)
    lanes = noise(masks.shape, "uint32", 3) % np.uint32(width + 4)
    x = values_for(masks.shape, dtype)
    results, ballots = np.zeros((*x.shape, 5), dtype), np.zeros(x.shape, np.uint64)
    for group, row in enumerate(masks.tolist()):
        for mask in set(row):
            active = [lane for lane in range(width) if mask >> lane & 1]
            v = x[group, active]
            for d in (1, 2, 4, 8, 16, 32):
                v[d:] = v[:-d] + v[d:]
            largest = np.array(functools.reduce(larger, x[group, active]) if active else 0, dtype)
            if "float" in dtype:
                v, largest = rounded(v, dtype), rounded(largest, dtype)
            votes = [1 << lane for lane in active if lanes[group, lane] & 2]
            for rank, lane in enumerate(active):
                read = lanes[group, lane]
                shuffled = x[group, read] if read in active else 0
                for k, value in enumerate((shuffled, x[group, active[0]], v[rank], v[-1], largest)):
                    results[group, lane, k] = value
                ballots[group, lane] = functools.reduce(operator.or_, votes, 0)
    return masks, lanes, x, results, ballots


def check_lanes(device, name, width, **defines):
    masks, lanes, x, expected, expected_ballots = problem(TYPES[name], width)
    results, ballots = np.zeros_like(expected), np.zeros_like(expected_ballots)
    run = kernel("lanes.c", "lanes", T=name, XPU_LANES=width, **defines)
    run(masks, lanes, x, results, ballots, grid=x.size // 128, block=(16, 8), device=device)
    assert_same(ballots, expected_ballots, masks=masks)
    assert_same(results, expected)


def has_native_lanes(device, width):
    is_wide = device.arch[:4] in ("gfx8", "gfx9")
    return device.backend in ("cuda", "hip") and (width == 32 or is_wide)


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("name", TYPES)
def test_every_function_with_every_kind_of_mask(best, name, width):
    check_lanes(best, name, width)


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("name", ["i32", "f32", "u64"])
def test_divergent_calls_are_right_or_do_not_compile(best, name, width):
    if has_native_lanes(best, width):
        check_lanes(best, name, width, DIVERGENT=1)
    else:
        with pytest.raises(xpu.Error, match="XPU_DIVERGENT_LANE_GROUP needs lanes in hardware"):
            check_lanes(best, name, width, DIVERGENT=1)
