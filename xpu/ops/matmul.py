"""matmul: 8-bit matrix products, exact in int32."""

from typing import Any

import numpy as np

from xpu.arrays.view import View, host_view
from xpu.ops.dot_acc import dot_vectors
from xpu.products import operands
from xpu.products.blocks import multiply
from xpu.products.operands import Factor
from xpu.products.placement import Placer
from xpu.products.product import Side, product_of
from xpu.reference.products import shifted_sums
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.walks.elementwise import copy
from xpu.walks.layout import ZERO

_SMALL_MATRIX = 16  # results; a batch of such matrices would leave most of each tile empty


@replayable
def matmul(
    a: Any,
    b: Any,
    *,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """`(a - a_zero_point) @ (b - b_zero_point)` as int32, wrapping, with NumPy's shape rules.

    Each of `a` and `b` is int8 or uint8. A zero point is a scalar, or an array of its codes' dtype
    that broadcasts as `(..., M, 1)` for `a`, and as `(..., 1, N)` or `(N,)` for `b`.
    """
    rows, columns, shape, missing = operands.matmul(a, b, a_zero_point, b_zero_point)
    names = "a", "a_zero_point", "b", "b_zero_point"
    given = {name: view for name, view in zip(names, (*rows, *columns), strict=True) if view}
    with Call("matmul", device, {"a": rows.lines, "b": columns.lines, **given}, out) as call:
        result = call.result(shape, "int32")
        matrices = result
        for axis in missing:
            matrices = matrices.with_axis(axis)
        if call.on_numpy:
            matrices.assign(shifted_sums(rows, columns))
        elif result.size:
            _write(call, matrices, rows, columns)
    return call.export(result)


def _write(call: Call, result: View, a: Factor, b: Factor) -> None:
    is_shifted = bool(a.zero_point or b.zero_point) and a.lines.shape[-1] > 0
    if not is_shifted and result.shape[-1] * result.shape[-2] <= _SMALL_MATRIX:
        rows, columns = a.lines.with_axis(a.lines.ndim - 1), b.lines.with_axis(b.lines.ndim - 2)
        dot_vectors(call, result, rows, columns, ZERO)
        return
    sides = Side(a.lines), Side(b.lines)
    if is_shifted:
        sides = _shifted(call, a, b), _shifted(call, b, a)
    multiply(Placer(call), product_of("SHIFTED" if is_shifted else "SUMS", result, *sides))


def _shifted(call: Call, own: Factor, other: Factor) -> Side:
    """The other side's zero point multiplies the sum of each line."""
    sums = None
    if other.zero_point:
        shape = own.lines.shape[:-1]
        sums = call.scratch(shape, "int32", tuple(range(len(shape))))
        ones = call.scratch(own.lines.shape[-1:], "uint8", (0,))
        copy(call, ones, host_view("one", np.ones((), np.uint8)))
        dot_vectors(call, sums, own.lines, ones, ZERO)
        sums = sums.with_axis(sums.ndim)
    return Side(own.lines, own.zero_point, sums)
