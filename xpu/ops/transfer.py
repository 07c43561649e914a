"""asarray: arrays that stay on a device."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from xpu import arguments, arrays
from xpu.arrays.array import Array
from xpu.arrays.numpy_kind import host_empty
from xpu.arrays.view import View
from xpu.quantized import Quantized
from xpu.runtime import choice
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.walks.elementwise import copy


@overload
def asarray(x: Quantized, *, device: Device | str | None = None) -> Quantized: ...
@overload
def asarray(x: Any, *, device: Device | str | None = None) -> Array: ...
def asarray(x: Any, *, device: Device | str | None = None) -> Array | Quantized:
    """`x` as an `xpu.Array` on a device, or a `Quantized` as one of such arrays.

    Like np.asarray, it shares the memory of an array that is already where the device works.
    Python floats become float32.
    """
    if isinstance(x, Quantized):
        values = asarray(x.values, device=device)
        scale, zero_point = (
            entries if arrays.kind_of(entries) is None else asarray(entries, device=values.device)
            for entries in (x.scale, x.zero_point)
        )
        return Quantized._trusted(values, scale, zero_point, x.block_size)

    view = _read(x)
    stays = device is None or (isinstance(device, str) and choice.lives_on(view, device))
    target = choice.choose(device, {"x": view}) if stays else choice.named(device)
    if isinstance(x, Array) and x.device == target:
        return x
    if not view.on_host and view.memory.home != target.id:
        view = to_host(view)
    elif view.on_host:
        view = arrays.read("x", view.numpy()) if view.memory.home else view

    with Call("asarray", target, {"x": view}) as call:
        if not (call.reaches(view) and not view.swapped and view.is_aligned(view.itemsize)):
            source, view = view, target._empty(view.shape, view.dtype, view.axis_order())
            copy(call, view, source)
        if not call.on_numpy:
            call.queue.wait()  # An Array is complete, whichever stream was filling its memory.
    return Array._of(view, target)


def _read(x: Any) -> View:
    if isinstance(x, int | float | list | tuple) and not isinstance(x, np.generic):
        numbers = arguments.python_numbers("x", x)
        return arguments.floats("x", x) if numbers.dtype.kind == "f" else arrays.read("x", numbers)
    return arrays.read("x", x)


def to_host(view: View) -> View:
    """A copy of a device array in host memory."""
    with Call("asarray", None, {"x": view}) as call:
        host = host_empty(view.shape, view.dtype, view.axis_order())
        copy(call, host, view)
    return host
