"""quantize and dequantize, with a scale that the caller gives."""

from functools import partial
from typing import Any

from xpu import signatures
from xpu.arrays.view import View
from xpu.grid import Grid
from xpu.reference.quantization import codes_of, values_of
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.walks.elementwise import elementwise
from xpu.walks.layout import Body


@replayable
def quantize(
    x: Any,
    scale: Any = 1.0,
    zero_point: Any = None,
    *,
    dtype: Any = None,
    axis: int | None = None,
    block_size: int | None = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Round `x / scale` to the nearest even integer, add `zero_point`, and saturate to 8 bits.

    NaN counts as 0. With the default scale this is the plain saturating conversion; to have a
    scale found for the data, use `quantize_dynamic`.

    `dtype` is int8 or uint8: by default that of `zero_point`, else int8. A `scale` or `zero_point`
    of more than one element has the rank of `x` and broadcasts to it. With `axis` it is 1-D along
    that axis. With `block_size` it has one entry for each block of `axis` (default: the last).
    """
    x, grid, dtype = signatures.quantize(x, scale, zero_point, dtype, axis, block_size)
    operands = {"x": x, "scale": grid.scale, "zero_point": grid.zero_point}
    with Call("quantize", device, operands, out) as call:
        codes = call.result(x.shape, dtype, x.axis_order(), in_place=operands)
        write_codes(call, codes, x, grid)
    return call.export(codes)


def write_codes(call: Call, codes: View, x: View, grid: Grid) -> None:
    body = Body("quantize.c", {"SHIFTED": int(grid.shifted)}, partial(codes_of, dtype=codes.dtype))
    for space in grid.over(codes, x):
        elementwise(call, body, *space)


@replayable
def dequantize(
    q: Any,
    scale: Any = None,
    zero_point: Any = None,
    *,
    dtype: Any = "float32",
    axis: int | None = None,
    block_size: int | None = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """`float32(q - zero_point) * scale`, rounded to `dtype`: float32, float16 or bfloat16.

    `q` is a `Quantized`, which brings the rest, or 8-bit codes with arguments as for `quantize`.
    """
    q, grid, dtype = signatures.dequantize(q, scale, zero_point, dtype, axis, block_size)
    operands = {"q": q, "scale": grid.scale, "zero_point": grid.zero_point}
    body = Body("dequantize.c", {}, partial(values_of, dtype=dtype))
    with Call("dequantize", device, operands, out) as call:
        x = call.result(q.shape, dtype, q.axis_order(), in_place=operands)
        for space in grid.over(x, q):
            elementwise(call, body, *space)
    return call.export(x)
