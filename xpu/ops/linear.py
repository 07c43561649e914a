"""linear: quantize, multiply, scale and add a bias, without writing the int32 sums."""

import math
from collections.abc import Iterator
from typing import Any

from xpu.arrays.view import View
from xpu.products import operands
from xpu.products.activations import quantized
from xpu.products.blocks import BLOCK_BYTES, multiply
from xpu.products.operands import Rows
from xpu.products.placement import Placer
from xpu.products.product import Side, product_of
from xpu.reference.products import linear_of
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.runtime.spaces import pieces


@replayable
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    dtype: Any = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """`x @ weight.T + bias` in 8 bits. A row's result does not depend on the other rows.

    `weight` is a symmetric `Quantized` of shape `(N, K)` with a scale for each row, or one for all.
    `x` is `(..., K)`: such a `Quantized`, or floats, which go through `quantize_dynamic`. `dtype`
    is by default that of a float16 or bfloat16 `x`, and else float32.
    """
    x, weight, bias, dtype = operands.linear(x, weight, bias, dtype)
    given = {**x.named("x"), **weight.named("weight"), **({"bias": bias} if bias else {})}
    with Call("linear", device, given, out) as call:
        result = call.result((*x.values.shape[:-1], weight.values.shape[0]), dtype)
        if call.on_numpy:
            result.assign(linear_of(x, weight, bias, dtype))
        elif result.size:
            placer, form = Placer(call), "BIASED" if bias else "SCALED"
            columns = Side(weight.values, weight.scale, bias and bias.with_axis(1))
            for rows, part in _batches(x, result):
                multiply(placer, product_of(form, part, Side(*quantized(placer, rows)), columns))
    return call.export(result)


def _batches(x: Rows, result: View) -> Iterator[tuple[Rows, View]]:
    """Few enough rows at a time that their codes and scales fit a block."""
    views = [result, x.values, *([x.scale] if x.scale else [])]
    views = [view if result.ndim > 1 else view.with_axis(0) for view in views]
    rows = views[0].shape[:-1]
    limit = max(BLOCK_BYTES // (x.values.shape[-1] + 4), 1)
    if x.scale is None and math.prod(rows) > limit:
        starts = [view.permuted(range(len(rows))) for view in views]
        for piece in pieces(starts, limit):
            part, values = (
                start.with_axis(start.ndim, view.shape[-1], view.strides[-1])
                for start, view in zip(piece, views, strict=True)
            )
            yield Rows(values), part
    else:
        yield Rows(*views[1:]), views[0]
