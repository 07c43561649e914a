"""Running a program: allocate its results and its arena, and queue its steps on a stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from xpu.backends import base
from xpu.core.arrays import Allocator
from xpu.core.errors import Error, OutOfMemory
from xpu.core.view import Shape
from xpu.runtime import staging
from xpu.runtime.device import Device
from xpu.runtime.program import Copy, Evaluate, Program

MAX_STREAMS = 8  # for which one program keeps a graph
_PER_THREAD_STREAM = 2  # The handle names another stream in each thread.

Allocation = tuple[Allocator, tuple[Shape, Shape]]  # with a shape and strides
StreamGetter = Callable[[], int]


class Ordering(NamedTuple):
    """How a program's work is ordered with the caller's."""

    stream: StreamGetter | None  # the caller's, or None for xpu's own
    after: Sequence[StreamGetter | None]  # other streams that may still be writing its inputs
    waits: bool  # whether it uses memory that its stream does not protect


def allocate(allocations: Sequence[Allocation], arrays: list[Any], addresses: list[int]) -> None:
    try:
        for (make, address, _), (shape, strides) in allocations:
            arrays.append(array := make(shape, strides))
            addresses.append(address(array))
    except Error:
        raise
    except (MemoryError, RuntimeError) as refusal:  # torch raises the latter
        raise OutOfMemory.after(refusal) from refusal


class Executor:
    """Launches one by one, with an arena that lasts for the call."""

    def __init__(
        self,
        device: Device,
        program: Program,
        ordering: Ordering,
        results: Sequence[Allocation],
        arena: Allocator,
    ) -> None:
        context = self._context = device._context
        self._program, self._ordering = program, ordering
        self._staging = None if device._shares_host_memory else device._driven.staging
        self._allocations = [*results, *((arena, ((size,), (1,))) for size in program.arena)]
        self._steps = self._prepared(context and context.driver.executor)

    def _prepared(self, prepare: Any) -> base.Executor:
        steps = self._program.steps
        if len(steps) == 1 and type(steps[0]) is tuple:
            return prepare(steps[0])  # type: ignore[no-any-return]
        stage = self._staging if Copy in map(type, steps) else None
        run: list[base.Executor] = []
        for step in steps:
            if isinstance(step, Copy):
                run.append(partial(staging.copy, stage, step))
            else:
                run.append(
                    partial(_evaluate, step) if isinstance(step, Evaluate) else prepare(step)
                )
        return partial(staging.run, stage, run)

    def run(self, arrays: list[Any], addresses: list[int]) -> None:
        """The lists hold the caller's arrays. The results are added to them."""
        allocate(self._allocations, arrays, addresses)
        self._queue(self._steps, addresses)

    def _queue(self, run: base.Executor, addresses: list[int]) -> None:
        context, (get_stream, after, waits) = self._context, self._ordering
        if context is None:
            return run(addresses, 0)
        driver = context.driver
        previous = driver.enter()
        try:
            stream = get_stream() if get_stream else driver.stream
            for get_other in after:
                if (other := get_other() if get_other else driver.stream) != stream:
                    driver.wait_event(stream, driver.record_event(other))
            try:
                return run(addresses, stream)
            finally:
                if waits:
                    driver.synchronize(stream)
        finally:
            if previous:
                driver.leave(previous)


def _evaluate(command: Evaluate, addresses: list[int], stream: int) -> None:
    command.function([addresses[slot] + offset for slot, offset in command.pointers])


class _Workspace:
    """One arena for all the graphs on a stream, which run one after another."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._blocks: dict[int, tuple[int, int, Any]] = {}  # size, address and owner

    def reserve(self, allocations: Sequence[Allocation]) -> list[int]:
        for k, allocation in enumerate(allocations):
            if (size := allocation[1][0][0]) > self._blocks.get(k, (-1,))[0]:
                self._blocks.pop(k, None)
                allocate([allocation], owners := [], addresses := [])  # type: ignore[var-annotated]
                self._blocks[k] = size, addresses[0], owners[0]
        return [self._blocks[k][1] for k in range(len(allocations))]


_workspaces: weakref.WeakValueDictionary[Any, _Workspace] = weakref.WeakValueDictionary()


class GraphExecutor(Executor):
    """Launches a graph. Its arena stays where it is, so that few nodes change between calls."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_block = len(self._allocations) - len(self._program.arena)
        self._graphs: dict[Any, tuple[_Workspace, base.Executor]] = {}

    def run(self, arrays: list[Any], addresses: list[int]) -> None:
        allocate(self._allocations[: self._first_block], arrays, addresses)
        self._queue(partial(self._launch, arrays), addresses)

    def _launch(self, arrays: list[Any], addresses: list[int], stream: int) -> None:
        assert self._context is not None
        driver, blocks = self._context.driver, self._allocations[self._first_block :]
        if driver.is_capturing(stream):  # The caller's graph has to own all that it uses.
            allocate(blocks, arrays, addresses)
            return self._steps(addresses, stream)
        thread = threading.get_ident() if stream == _PER_THREAD_STREAM else None
        if (found := self._graphs.get(key := (driver, stream, thread))) is None:
            found = _workspaces.setdefault(key, _Workspace()), self._prepared(driver.graph)
            self._graphs = dict([*self._graphs.items(), (key, found)][-MAX_STREAMS:])
        workspace, graph = found
        with workspace.lock:
            return graph(addresses + workspace.reserve(blocks), stream)
