"""dot and dot2add: dot products of short float vectors."""

from functools import partial
from typing import Any

from xpu import signatures
from xpu.arrays.view import View
from xpu.reference.dots import float_dots
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.runtime.spaces import Space, simplify
from xpu.walks import layout
from xpu.walks.layout import Body, Tiling


@replayable
def dot(a: Any, b: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """Dot products of float vectors of 2, 3 or 4 along the last axis, which broadcast otherwise.

    The float32 products are added from left to right. The result is float32, or float16 if both
    inputs are.
    """
    a, b, shape, dtype = signatures.dot(a, b)
    with Call("dot", device, {"a": a, "b": b}, out) as call:
        result = call.result(shape, dtype)
        _write(call, result, a, b, None)
    return call.export(result)


@replayable
def dot2add(
    a: Any, b: Any, c: Any = 0.0, *, out: Any = None, device: Device | str | None = None
) -> Any:
    """`(a0 * b0 + a1 * b1) + c` in float32, for pairs of float16 along the last axis."""
    a, b, c, shape = signatures.dot2add(a, b, c)
    with Call("dot2add", device, {"a": a, "b": b, "c": c}, out) as call:
        result = call.result(shape, "float32", in_place=("c",))
        _write(call, result, a, b, c)
    return call.export(result)


def _write(call: Call, result: View, a: View, b: View, c: View | None) -> None:
    if call.on_numpy:
        result.assign(float_dots(a.numpy(), b.numpy(), c.numpy() if c else None, result.dtype))
    elif result.size:
        addend = c and layout.by_value(c).with_axis(c.ndim)
        operands = [result.with_axis(result.ndim), a, b, addend]
        space = simplify(layout.space_of((*result.shape, a.shape[-1]), operands), keep_last=True)
        call.sweep(space, {0}, partial(_launch, call, c is not None), keep_last=True)


def _launch(call: Call, adds: bool, space: Space) -> None:
    runs = [space[0].unbroadcast(), *space[1:3], space[3].narrowed(space[3].ndim - 1, 0, 1)]
    packed = all(
        view.is_contiguous and (call.on_simd or view.address % layout.VECTOR_BYTES == 0)
        for view in runs
        if view.constant is None
    )
    length = space[0].shape[-1]
    body = Body("dot_floats.c", {"LENGTH": length, "ADDS": int(adds), "PACKED": int(packed)})
    modes = ["ADJACENT" if view.constant is None else "CONSTANT" for view in space]
    if call.on_simd:
        layout.launch_cpu(call, body, "TUPLES", space, modes, granule=64)
    else:
        tiling = _tiling(call, packed, length * max(view.itemsize for view in space[1:3]))
        layout.launch_gpu(call, body, "TUPLES", space, modes, tiling)


def _tiling(call: Call, packed: bool, vector_bytes: int) -> Tiling:
    """Neighbouring threads that read 64 bytes apart reach two thirds of the memory's speed."""
    group = min(128, call.facts.max_group)
    return Tiling(4 if vector_bytes < 16 else 2, 1, group) if packed else Tiling(1, 4, group)
