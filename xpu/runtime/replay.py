"""Repeating a call without planning it again.

Checking and laying out a call takes far longer than launching it. But what it allocates and
launches depends only on its arrays' dtypes, shapes, strides and alignment, and on its other
arguments. So the first such call is recorded, and later ones only allocate, and launch on the new
arrays. That holds where all are on the caller's stream, or in host memory that a CPU uses in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from xpu import arrays
from xpu.arrays.kind import ReplayKind
from xpu.quantized import Quantized
from xpu.runtime.device import Device
from xpu.runtime.plans import Plan, Recording

P = ParamSpec("P")
R = TypeVar("R")

MAX_PLANS = 1024  # for each op


# For each type of argument: its ReplayKind, or how else it enters a key, or None if it cannot.
_PLAIN, _NUMBER, _QUANTIZED = "plain", "number", "quantized"
_roles: dict[type, ReplayKind | str | None] = {}


def _role(value: Any) -> ReplayKind | str | None:
    if isinstance(kind := arrays.kind_of(value), ReplayKind):
        return kind
    if isinstance(value, Quantized):
        return _QUANTIZED
    if isinstance(value, float | np.floating):
        return _NUMBER
    is_torch_dtype = (type(value).__module__, type(value).__name__) == ("torch", "dtype")
    plain = isinstance(value, int | np.integer | str | Device | np.dtype | type | None)
    return _PLAIN if plain or is_torch_dtype else None


def _describe(values: Any, key: list[Any], objects: list[Any], pointers: list[int]) -> bool:
    """Add arguments to a key and collect their arrays. False if the call cannot be replayed."""
    for value in values:
        cls = type(value)
        try:
            role = _roles[cls]
        except KeyError:
            role = _roles[cls] = _role(value)
        if role is _PLAIN:
            key += cls, value
        elif role is _NUMBER:
            # Comparing cannot tell NaNs or zeros apart, nor denormals where the host flushes.
            key += cls, value if value and value == value else np.asarray(value).tobytes()
        elif role is _QUANTIZED:
            key.append(cls)
            fields = value.values, value.scale, value.zero_point, value.block_size
            if not _describe(fields, key, objects, pointers):
                return False
        elif role is None or (signature := role.signature(value)) is None:  # type: ignore[union-attr]
            return False
        else:
            # An array that is passed twice has one slot, so the key says where it was first seen.
            slot = 0
            for seen in objects:
                if seen is value:
                    break
                slot += 1
            else:
                objects.append(value)
                pointers.append(role.pointer(value))  # type: ignore[union-attr]
            key += cls, signature, slot, pointers[slot] % role.alignment  # type: ignore[union-attr]
    return True


def replayable(op: Callable[P, R]) -> Callable[P, R]:
    """Decorate an op that makes one Call, and returns arrays, a Quantized or nothing."""
    plans: dict[Hashable, Plan] = {}

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        parts: list[Any] = [len(args), *kwargs]
        objects: list[Any] = []
        pointers: list[int] = []
        values = (*args, *kwargs.values()) if kwargs else args
        if not _describe(values, parts, objects, pointers) or not objects:
            return op(*args, **kwargs)
        key = tuple(parts)
        plan = plans.get(key)
        if plan is not None and plan.applies(pointers):
            return plan.run(objects, pointers)  # type: ignore[no-any-return]

        with Recording() as record:
            result = op(*args, **kwargs)
        if (fresh := record.plan(objects, result)) and fresh.applies(pointers):
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plans[key] = fresh
        return result

    return call
