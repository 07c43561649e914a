"""Sums over runs of rows, as a model pools the tokens of packed texts."""

from typing import Any

import numpy as np

from xpu.core import arguments, arrays
from xpu.core.dtypes import Values
from xpu.core.view import View
from xpu.reference.floats import float32, rounded


def signature(x: Any, starts: Any, ends: Any) -> tuple[View, View, View]:
    rows = arguments.floats("x", x)
    if rows.ndim != 2 or not (rows.size and rows.is_contiguous):
        raise ValueError(f"x has shape {rows.shape}; pass a contiguous matrix that is not empty")
    first, last = arrays.read("starts", starts), arrays.read("ends", ends)
    if {first.dtype, last.dtype} != {"int32"} or first.ndim != 1 or first.shape != last.shape:
        raise ValueError("starts and ends must be int32 vectors of one length")
    return rows, first, last


@np.errstate(all="ignore")
def segment_sum(x: Any, starts: Any, ends: Any) -> Values:
    rows, *bounds = (arguments.on_host("x", view) for view in signature(x, starts, ends))
    sums = np.zeros((len(bounds[0]), rows.shape[1]), np.float32)
    for total, start, end in zip(sums, *np.maximum(bounds, 0), strict=True):
        for row in float32(rows[start:end]):
            total += row
    return rounded(sums, "float32")
