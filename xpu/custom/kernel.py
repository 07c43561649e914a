"""xpu.Kernel: one source, compiled for whichever device a call runs on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xpu import arguments, arrays
from xpu.arrays.view import Memory, View, host_view
from xpu.backends.base import Shape3
from xpu.custom import signature, text
from xpu.custom.placement import Placement
from xpu.errors import DeviceError
from xpu.runtime import sources
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable

# The tightest of the vendors' limits, so that a launch is not refused only after it is ported.
_MAX_GROUP = 1024
_LIMITS = {"grid": ((1 << 31) - 1, 65535, 65535), "block": (_MAX_GROUP, _MAX_GROUP, 64)}


def get_include() -> str:
    """The folder that holds xpu.h, for a compiler's -I."""
    return str(sources.ROOT)


class Kernel:
    """The kernel `name` of a source written with xpu.h. It is compiled at its first call.

    `defines` maps macro names to ints, floats (float32, unless np.float64) or one-line texts.
    """

    def __init__(self, source: str, name: str, *, defines: Mapping[str, Any] | None = None) -> None:
        self._text = text.read(source, name, defines)
        self._replayed = replayable(self._run)

    def __repr__(self) -> str:
        return f"xpu.Kernel(name={self._text.name!r})"

    def __reduce__(self) -> Any:
        return _restore, self._text[:3]

    def __call__(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        device: Device | str | None = None,
    ) -> None:
        """Launch `grid` groups of `block` work-items. Each is up to three numbers.

        Arguments are C-contiguous arrays and NumPy scalars. A writable host array behind a pointer
        that is not const is copied back.
        """
        self._replayed(*_shape("grid", grid), *_shape("block", block), device, *args)

    def _run(self, *everything: Any) -> None:
        grid, block, device, args = everything[:3], everything[3:6], everything[6], everything[7:]
        values = {f"argument {k + 1} of {self._text.name}": arg for k, arg in enumerate(args)}
        views = {n: _read(n, v) for n, v in values.items() if not isinstance(v, np.generic)}
        operands = views or {"no array": host_view("no array", np.zeros(()))}
        with Call("asarray", device, operands, floats=True) as call:
            loaded = self._load(call)
            self._check_launch(loaded, len(args), block)
            passed: dict[str, Memory | bytes | None] = {}
            written = []
            for (name, value), parameter in zip(values.items(), loaded.parameters, strict=True):
                if name in views and parameter.is_pointer:
                    signature.check_array(name, parameter, views[name])
                    _check_access(name, parameter, views[name])
                    written += [] if parameter.is_const else [name]
                else:
                    passed[name] = signature.scalar_bytes(name, parameter, value)
            if 0 in grid:
                return
            placement = Placement(call, views, written)
            passed.update(placement.memories)
            try:
                call.launch_loaded(loaded.function, grid, block, [passed[name] for name in values])
            except DeviceError as error:
                raise DeviceError(
                    f"{call.device.id} cannot launch {self._text.name} with grid {grid} and block "
                    f"{block}: {error}; if it lacks resources, use a smaller block"
                ) from None
            for name in written:
                if views[name].memory.writable:
                    call.will_write(views[name])
            placement.bring_back()

    def _load(self, call: Call) -> signature.Loaded:
        if call.on_numpy:
            raise DeviceError(
                f"{self._text.name} needs a compiler, and the device 'numpy' has none; "
                "pass another device (`xpu devices` says how to get one)"
            )
        site, features, (source, name, defines, _) = call.site, call.device.features, self._text
        key = features, source, name, tuple(defines.items())
        return site.loaded(key, lambda: signature.load(site, features, self._text))

    def _check_launch(self, loaded: signature.Loaded, count: int, block: Sequence[int]) -> None:
        name, size = self._text.name, math.prod(block)
        if count != len(loaded.parameters):
            raise TypeError(
                f"{name} takes {len(loaded.parameters)} arguments, but {count} were given"
            )
        if not 0 < size <= _MAX_GROUP:
            raise ValueError(f"block {block} has {size} work-items; use 1 to {_MAX_GROUP}")
        if self._text.uses_lanes and size % loaded.lanes:
            raise ValueError(
                f"block has {size} work-items, but {name} uses lane groups of {loaded.lanes}; "
                f"use a multiple of {loaded.lanes}"
            )


def _restore(source: str, name: str, defines: Mapping[str, str]) -> Kernel:
    return Kernel(source, name, defines=defines)


def _shape(name: str, value: Any) -> Shape3:
    numbers = [*value] if isinstance(value, tuple | list) else [value]
    if not 1 <= len(numbers) <= 3:
        raise ValueError(f"{name} has {len(numbers)} numbers; give one, two or three")
    for axis, (number, limit) in enumerate(zip(numbers, _LIMITS[name], strict=False)):
        numbers[axis] = number = number if type(number) is int else arguments.integer(name, number)
        if not 0 <= number <= limit:
            raise ValueError(f"{name} is {number} along {'xyz'[axis]}; keep it from 0 to {limit}")
    x, y, z, *_ = *numbers, 1, 1
    return x, y, z


def _read(name: str, value: Any) -> View:
    if isinstance(value, int | float):
        example = "np.float32" if isinstance(value, float) else "np.int32"
        raise TypeError(
            f"{name} is a Python {type(value).__name__}, which does not say how wide it is; "
            f"pass a NumPy scalar, such as {example}({value})"
        )
    if arrays.kind_of(value) is None:
        raise TypeError(f"{name} is a {type(value).__name__}; pass an array or a NumPy scalar")
    return arrays.read(name, value)


def _check_access(name: str, parameter: signature.Parameter, view: View) -> None:
    if view.on_host:
        return
    if not parameter.is_const and not view.memory.writable:
        raise ValueError(
            f"{name} is read-only or requires grad, but the kernel may write it; "
            "declare the pointer const, or pass a plain array"
        )
    if parameter.element and view.address % parameter.size:
        raise ValueError(
            f"{name} starts at an address that is no multiple of {parameter.size}, as the "
            "kernel's pointer must be; pass a copy"
        )
