"""Repeating a call without planning it again.

Checking and laying out a call takes far longer than launching it. But when all its arrays are on
the caller's stream, what it allocates and launches depends only on their dtypes, shapes, strides
and alignment, and on its other arguments. So the first such call is recorded, and later ones only
allocate, put new pointers into the recorded launches, and launch.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar

import numpy as np

from xpu import arrays
from xpu.arrays.kind import StreamKind
from xpu.arrays.view import Memory, Shape, View
from xpu.backends.base import Hardware, Relaunch
from xpu.quantized import Quantized
from xpu.runtime.device import Device

P = ParamSpec("P")
R = TypeVar("R")

MAX_PLANS = 1024  # for each op
ALIGNMENT = 256  # no kernel choice looks at more of an address than its remainder by this

_local = threading.local()


class Recording:
    """What one call did. `close` is called only if it never waited for the device."""

    def __init__(self) -> None:
        self.allocations: list[tuple[Memory, Shape, str, Shape]] = []
        self.launches: list[tuple[Relaunch, list[Memory]]] = []
        self.written: list[Memory] = []  # of the caller's arrays
        self.closed = False

    def close(
        self, hardware: Hardware, kind: StreamKind, model: Memory, operands: Mapping[str, View]
    ) -> None:
        self.hardware, self.kind, self.model, self.operands = hardware, kind, model, operands
        self.closed = all(v.on_host or v.memory.owner is v.memory.array for v in operands.values())


def recording() -> Recording | None:
    """The recording that this thread's next call is to fill."""
    current: Recording | None = getattr(_local, "recording", None)
    _local.recording = None
    return current


class _Plan:
    """A recording without its memory. Slots number the arguments' arrays, then the allocations."""

    def __init__(self, record: Recording, given: list[Any], result: Any) -> None:
        kind, model = record.kind, record.model.array
        self._enter, self._leave = record.hardware.enter, record.hardware.leave
        self._kind, self._pointer, self._stream = kind, kind.pointer, kind.stream_getter(model)
        self._makers = [kind.maker(model, *layout) for _, *layout in record.allocations]  # type: ignore[arg-type]
        made = [memory.array for memory, *_ in record.allocations]
        slots = {id(array): slot for slot, array in enumerate(given + made)}
        self._launches = [
            (relaunch, _picker([slots[id(memory.array)] for memory in memories]))
            for relaunch, memories in record.launches
        ]
        self._written = [slots[id(memory.array)] for memory in record.written]
        self._result = _rebuilder(result, slots)

        # Each input's span and that of `out`, from their pointers: these must stay apart.
        self.out: int | None = None
        self._spans: dict[int, tuple[int, int]] = {}
        if "out" in record.operands:
            self.out = slots[id(record.operands["out"].memory.array)]
            for view in record.operands.values():
                if not view.on_host:
                    low, high = view.span()
                    base = view.memory.address
                    self._spans[slots[id(view.memory.array)]] = low - base, high - base

    def applies(self, pointers: list[int]) -> bool:
        """False where `out` comes near an input, which the full checks then look into."""
        if self.out is None:
            return True
        low, high = (pointers[self.out] + reach for reach in self._spans[self.out])
        return all(
            slot == self.out or pointers[slot] + last <= low or high <= pointers[slot] + first
            for slot, (first, last) in self._spans.items()
        )

    def run(self, objects: list[Any], pointers: list[int]) -> Any:
        for make in self._makers:
            objects.append(array := make())
            pointers.append(self._pointer(array))
        stream = self._stream()
        previous = self._enter()
        try:
            for relaunch, pick in self._launches:
                relaunch(stream, pick(pointers))
        finally:
            self._leave(previous)
        for slot in self._written:
            self._kind.written(objects[slot])
        return self._result(objects)


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _rebuilder(result: Any, slots: Mapping[int, int]) -> Callable[[list[Any]], Any]:
    """A function from the arrays of a replayed call to its result."""
    if result is None:
        return lambda arrays: None
    if not isinstance(result, Quantized | tuple):
        return itemgetter(slots[id(result)])
    parts = result if isinstance(result, tuple) else _parts(result)
    pick = _picker([slots[id(part)] for part in parts if part is not None])
    if isinstance(result, tuple):
        return pick
    rest = (None, result.block_size) if result.zero_point is None else (result.block_size,)
    return lambda arrays: Quantized._trusted(*(*pick(arrays), *rest))


def _parts(quantized: Quantized) -> tuple[Any, ...]:
    return quantized.values, quantized.scale, quantized.zero_point


# For each type of argument: its StreamKind, or how else it enters a key, or None if it cannot.
_PLAIN, _NUMBER, _QUANTIZED = "plain", "number", "quantized"
_roles: dict[type, StreamKind | str | None] = {}


def _role(value: Any) -> StreamKind | str | None:
    if isinstance(kind := arrays.kind_of(value), StreamKind):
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
            key += cls, value if value and value == value else repr(value)  # -0.0 and NaN
        elif role is _QUANTIZED:
            key.append(cls)
            if not _describe((*_parts(value), value.block_size), key, objects, pointers):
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
            key += role, signature, slot, pointers[slot] % ALIGNMENT
    return True


def replayable(op: Callable[P, R]) -> Callable[P, R]:
    """Decorate an op that makes one Call, and returns arrays, a Quantized or nothing."""
    plans: dict[Hashable, _Plan] = {}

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
        if plan is not None and (plan.out is None or plan.applies(pointers)):
            return plan.run(objects, pointers)  # type: ignore[no-any-return]

        record = _local.recording = Recording()
        try:
            result = op(*args, **kwargs)
        finally:
            _local.recording = None
        if record.closed and (fresh := _Plan(record, objects, result)).applies(pointers):
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plans[key] = fresh
        return result

    return call
