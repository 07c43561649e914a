"""One call of an op: its device, its stream, its results and its launches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import TracebackType
from typing import Any

from xpu import arrays, dispatch
from xpu.arrays import overlap
from xpu.arrays.kind import Kind, StreamKind
from xpu.arrays.numpy_kind import NUMPY
from xpu.arrays.view import Memory, Shape, View
from xpu.backends.base import Boxes, Facts, Function, Queue, Shape3
from xpu.errors import OutOfMemory
from xpu.runtime import choice, plans, sharing, sources
from xpu.runtime.device import Device, Site
from xpu.runtime.spaces import Space, Work, hosted_in, pieces

LAUNCH_LIMIT = 1 << 30  # elements; kernels index a launch with 32 bits

Argument = Memory | bytes | Boxes | None


class Call:
    """A context in which the device is current.

    On leaving it waits for the device, unless everything is ordered by the caller's own stream.
    """

    queue: Queue

    def __init__(
        self,
        op: str,
        device: Device | str | None,
        operands: Mapping[str, View],
        out: Any = None,
        *,
        floats: bool | None = None,
    ) -> None:
        """`floats` says whether the call needs exact floats, if that does not follow from `op`."""
        self._operands = dict(operands)
        if out is not None:
            if arrays.kind_of(out) is None:
                raise TypeError(f"out must be an array, not {type(out).__name__}")
            self._operands["out"] = arrays.read("out", out)
        floats = op in dispatch.FLOAT_OPS if floats is None else floats
        self.device = choice.choose(device, self._operands, floats=floats)
        self.variant = dispatch.variant(op, self.device.features).name
        self.defines = dispatch.defines(op, self.device.features)

        # Results are like the first device array, else like the first array.
        memories = [view.memory for view in self._operands.values()]
        self._residents = [memory for memory in memories if memory.home]
        self._model = [*self._residents, *(m for m in memories if m.kind), *memories][0]
        self._kind: Kind = self._model.kind or NUMPY
        self._on_callers_stream = bool(self._residents) and isinstance(self._kind, StreamKind)
        self._waits = not self._on_callers_stream
        self._held: list[View] = []
        self._recording = plans.claim_recording()

    @property
    def on_numpy(self) -> bool:
        return self.device._site is None

    @property
    def on_simd(self) -> bool:
        """Whether kernels are loops for a CPU's vector units rather than work-groups."""
        return bool(self.defines["SIMD"])

    @property
    def facts(self) -> Facts:
        return self.site.hardware.facts

    @property
    def site(self) -> Site:
        assert self.device._site is not None
        return self.device._site

    def __enter__(self) -> Call:
        if not self.on_numpy:
            hardware = self.site.hardware
            self._previous = hardware.enter()
            try:
                self._join_streams()
            except BaseException:
                hardware.leave(self._previous)
                raise
        return self

    def _join_streams(self) -> None:
        hardware = self.site.hardware
        stream = self._kind.stream(self._model) if self._on_callers_stream else None
        self.queue = hardware.queue(stream)
        for memory in self._residents:
            theirs = memory.kind.stream(memory) if memory.kind else None
            if theirs is not None and theirs != stream:
                self.queue.follow(hardware.queue(theirs).mark())
            if memory.kind is not self._kind:
                self._waits = True  # Its owner may reuse it as soon as the caller lets go.

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self.on_numpy:
            self._finish(succeeded=error is None)
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemory):
            raise OutOfMemory.after(error) from error

    def _finish(self, succeeded: bool) -> None:
        try:
            if self._waits:
                self.queue.wait()
            if succeeded and self._recording is not None and self._is_repeatable:
                self._recording.close(self.site, self._model, self._operands)
        finally:
            self.site.hardware.leave(self._previous)

    @property
    def _is_repeatable(self) -> bool:
        if self._residents or not self._model.kind:
            return not self._waits
        in_place = self.on_simd and self.device._uses_host_memory
        return in_place and self.site.hardware.share_alignment <= plans.ALIGNMENT

    def empty(self, shape: Shape, dtype: str, order: Shape | None = None) -> View:
        """A new result, with its axes in `order`, outermost first."""
        order = tuple(range(len(shape))) if order is None else order
        view = self._kind.empty(self._model, self.device, shape, dtype, order)
        self._held.append(view)
        if self._recording is not None:
            self._recording.allocations.append((view, order))
        return view

    def scratch(self, shape: Shape, dtype: str, order: Shape) -> View:
        """Memory that kernels reach in place, until the call ends."""
        if self._on_callers_stream:
            return self.empty(shape, dtype, order)
        self._held.append(self.device._allocate(shape, dtype, order))
        return self._held[-1]

    def result(
        self,
        shape: Shape,
        dtype: str,
        order: Shape | None = None,
        *,
        in_place: Collection[str] = (),
    ) -> View:
        """The caller's `out`, else a new result. `out` may be one of the operands `in_place`."""
        out = self._operands.get("out")
        if out is None:
            return self.empty(shape, dtype, order)
        if out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the result is {dtype}; match them")
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but the result has {shape}; match them")
        if not out.memory.writable:
            raise ValueError("out is read-only or requires grad; pass a plain array, or none")
        if overlap.overlaps_itself(out):
            raise ValueError(
                "out has elements that share memory; pass an array that is no broadcast"
            )
        for name, view in self._operands.items():
            allowed = view is out or (name in in_place and overlap.same_elements(out, view))
            if not allowed and overlap.overlaps(out, view):
                raise ValueError(f"out overlaps {name}; pass a separate array, or none")
        self.will_write(out)
        return out

    def will_write(self, operand: View) -> None:
        assert operand.memory.kind is not None
        operand.memory.kind.written(operand.memory.array)
        if self._recording is not None:
            self._recording.written.append(operand.memory)

    def export(self, result: View) -> Any:
        """The caller's object for a result, once the context has been left."""
        if result is self._operands.get("out"):
            return result.memory.array
        return self._kind.export(result, self._model, self.device)

    def wait_at_end(self) -> None:
        """Note that the call uses memory which the caller's stream does not protect."""
        self._waits = True

    def reaches(self, view: View) -> bool:
        """Whether kernels can both read and write a view where it is."""
        return not view.on_host or self.device._uses_host_memory

    def sweep(
        self, space: Space, written: Collection[int], work: Work, *, keep_last: bool = False
    ) -> None:
        """Call `work` on pieces of a space that fit one launch and lie in device memory."""
        if not hosted_in(space):
            for piece in pieces(space, LAUNCH_LIMIT, keep_last=keep_last):
                work(piece)
            return
        self.wait_at_end()
        if self.device._uses_host_memory:
            sharing.sweep(self.site.hardware, self.queue, space, written, work, keep_last)
        else:
            self.site.stage.sweep(self.queue, space, written, work, keep_last)

    def launch(
        self,
        file: str,
        name: str,
        defines: Mapping[str, int | str],
        grid: Shape3,
        block: Shape3,
        arguments: Sequence[Argument],
        shared: int = 0,
    ) -> None:
        """Launch one of xpu's kernels. Bytes are passed by value, and None is a null pointer."""
        is_early = self.variant == "wgmma" and sources.takes_turns(file)
        function = self.site.function(
            file, name, {**self.defines, **defines}, shared if is_early else None
        )
        self.launch_loaded(function, grid, block, arguments)

    def launch_loaded(
        self,
        function: Function,
        grid: Shape3,
        block: Shape3,
        arguments: Sequence[Argument],
    ) -> None:
        handles = [a.handle if isinstance(a, Memory) else a for a in arguments]
        relaunch = self.queue.launch(function, grid, block, handles)
        if self._recording is not None:
            self._recording.launches.append(
                plans.Launch(function, grid, block, arguments, relaunch)
            )
