"""A device as users see it, and what xpu keeps for it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from xpu import dispatch, dtypes
from xpu.arrays.numpy_kind import host_empty
from xpu.arrays.view import Memory, Shape, View, dense_strides
from xpu.backends.base import Function, Hardware
from xpu.runtime import cache, sources
from xpu.runtime.pool import Lease, Pool
from xpu.runtime.staging import Stage

T = TypeVar("T")


class Site:
    """The state that all variants of one piece of hardware share."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.pool = Pool(hardware)
        self.stage = Stage(hardware)
        self.float_fault: str | None = None  # how its floats failed the self-check
        self._loaded: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def loaded(self, key: Hashable, load: Callable[[], T]) -> T:
        """What `load` gave the first time. Code is never unloaded: a graph may still launch it."""
        if key not in self._loaded:
            with self._lock:
                if key not in self._loaded:
                    self._loaded[key] = load()
        return cast(T, self._loaded[key])

    def function(
        self, file: str, name: str, defines: Mapping[str, int | str], shared: int | None = None
    ) -> Function:
        """A kernel of xpu's own. With `shared`, it is as from `Hardware.specialised`."""

        def load() -> Function:
            binary = cache.compiled(self.hardware.compiler, sources.assemble(file, defines))
            function = self.hardware.load(binary, name)
            return function if shared is None else self.hardware.specialised(function, shared)

        return self.loaded((file, name, shared, *defines.items()), load)


@dataclass(frozen=True)
class Device:
    """One entry of `xpu.devices()`. Pass it, or its `id`, as an op's `device=`."""

    id: str
    backend: str
    name: str
    arch: str
    features: frozenset[str]
    _site: Site | None = field(default=None, repr=False, compare=False)  # None for the reference

    def __str__(self) -> str:
        return self.id

    @property
    def _uses_host_memory(self) -> bool:
        return self._site is None or "zerocopy" in self.features

    def _variants(self, op: str) -> dict[str, Device]:
        """This device as it runs each variant of an op that it can, by the variant's name."""
        if self._site is None:
            return {"numpy": self}
        if op in dispatch.FLOAT_OPS and self._site.float_fault:
            return {}
        return {
            dispatch.variant(op, features).name: replace(self, features=features)
            for features in dispatch.ladder(op, self.features)
        }

    def _empty(self, shape: Shape, dtype: str, order: Shape) -> View:
        """New memory that this device's kernels reach without a copy."""
        if self._site is None or self._uses_host_memory:
            return host_empty(shape, dtype, order)
        return self._allocate(shape, dtype, order)

    def _allocate(self, shape: Shape, dtype: str, order: Shape) -> View:
        """New memory from the driver, which a launch can use as it is."""
        assert self._site is not None
        itemsize = dtypes.SIZES[dtype]
        lease = self._site.pool.take(math.prod(shape) * itemsize)
        memory = Memory(lease.block.address, lease, lease.block.handle, self.id)
        return View(memory, 0, shape, dense_strides(shape, itemsize, order), dtype)

    def _lend(self, memory: Memory) -> None:
        """Note that work which xpu does not wait for may use this memory."""
        if isinstance(memory.owner, Lease):
            memory.owner.block.lent = True


NUMPY_DEVICE = Device("numpy", "numpy", "NumPy reference", "host", frozenset())
