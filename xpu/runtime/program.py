"""A program: commands, and an arena for their temporaries. Planners write one through a Builder.

Commands name memory by slot, and each run gives the slots their addresses. Slot 0 is the address 0.
Then come the caller's arrays and the results, and last the blocks of the arena.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from xpu.backends.base import Function, Launch, Shape3, StreamedWeight, TensorMap
from xpu.core import dtypes
from xpu.core.symbols import apply
from xpu.core.view import Buffer, Shape, View, dense_view
from xpu.runtime import arena, dispatch, prefetch
from xpu.runtime.device import Device
from xpu.runtime.spec import KernelSpec, flattened

BLOCK_BYTES = 256 << 20  # the most that a planner puts into one temporary, where it has a choice

Layout = tuple[Shape, Shape]  # of new memory: its shape, and its strides in elements
Pointers = tuple[tuple[int, int], ...]


class Copy(NamedTuple):
    """Between host memory in any layout, and device memory where the same axes are dense."""

    pointers: Pointers  # the host's, and the device's
    shape: Shape
    strides: Shape  # on the host
    dtype: str
    swapped: bool
    uploads: bool


class Evaluate(NamedTuple):
    """The work of the device `numpy`: a function of its operands' addresses."""

    pointers: Pointers
    function: Callable[[list[int]], None]


Command: TypeAlias = Launch | Copy | Evaluate
Step: TypeAlias = tuple[Launch, ...] | Copy | Evaluate  # Launches come in runs.


class _Recorded(NamedTuple):
    """A command whose pointers are not known yet."""

    command: Command | Program | None  # None is a checkpoint.
    views: Sequence[View | None]


class Program(NamedTuple):
    steps: tuple[Step, ...]
    arena: tuple[Layout, ...]  # blocks of bytes
    literals: Sequence[Buffer]  # keeps alive the host memory that commands name by its address


# Takes the results' layouts and the addresses of the slots before theirs. It gives the results.
Run = Callable[[Program, Sequence[Layout], list[int]], Sequence[object]]


class Builder:
    """Takes the commands of a program, op after op. It touches the device only to load kernels."""

    def __init__(self, device: Device) -> None:
        self.device, self.shares_host_memory = device, device.shares_host_memory
        self.used: set[Buffer] = set()
        self.written: set[Buffer] = set()
        self.reads_values = False  # whether a host array's element is passed as an argument
        self._commands: list[_Recorded] = []
        self._kernels: dict[int, KernelSpec] = {}  # by the index of the command
        self._sizes: dict[Buffer, int] = {}  # of the temporaries
        if not device.is_reference:
            self.context, self.info = device.context, device.info
            self.block_bytes = min(BLOCK_BYTES, self.info.max_allocation, self.info.memory // 16)
            self.max_elements = dispatch.max_elements(self.info.units)

    def begin(self, op: str) -> None:
        self.variant = dispatch.variant(op, self.device.features)
        self._defines = dispatch.defines(op, self.device.features)

    @property
    def max_macs(self) -> int:
        """For one launch of a gemm."""
        return self.info.units * self.variant.macs_per_unit

    @property
    def default_group(self) -> int:
        """The group size for a kernel that works with any. Every GPU allows 64."""
        return 256 if self.info.max_group >= 256 else 64

    def temporary(self, shape: Shape, dtype: str, order: Shape | None = None) -> View:
        """Memory that lasts from the first command that uses it to the last."""
        return self.adopt(dense_view(Buffer(0), shape, dtype, order))

    def adopt(self, view: View) -> View:
        """Make a temporary of the buffer that a dense view covers."""
        view.buffer.on_host = self.shares_host_memory
        self._sizes[view.buffer] = math.prod(view.shape) * dtypes.SIZES[view.dtype]
        return view

    def launch(
        self,
        kernel: KernelSpec,
        groups: int,
        operands: Mapping[str, View | None],
        params: tuple[object, ...],
        *,
        written: Collection[str],
        tensor_maps: tuple[TensorMap, ...] = (),
        weight: StreamedWeight | None = None,
    ) -> None:
        """Launch one of xpu's kernels. `operands` has a view for each name that the kernel lists.

        The kernel gets a pointer to each view's first element, and null for None or a constant.
        """
        views = [operands[name] for name in kernel.operands]
        positions = [kernel.operands.index(name) for name in written]
        kernel = replace(kernel, defines={**self._defines, **kernel.defines}, isa=self.variant.isa)
        values = apply(kernel.packing.pack, *flattened(params))
        grid, block = (groups, 1, 1), (kernel.block, 1, 1)
        self._kernels[len(self)] = kernel
        self.context.compile_ahead(kernel)
        self.call(None, grid, block, views, values, positions, tensor_maps, weight)

    def load_kernels(self) -> None:
        """Wait for the compilers, and give each launch so far its function."""
        for index, kernel in self._kernels.items():
            launch, views = self._commands[index]
            if isinstance(launch, Launch) and launch.function is None:
                loaded = launch._replace(function=self.context.function(kernel))
                self._commands[index] = _Recorded(loaded, views)

    def call(
        self,
        function: Function,
        grid: Shape3,
        block: Shape3,
        operands: Sequence[View | None],
        values: bytes,
        written: Collection[int],
        tensor_maps: tuple[TensorMap, ...] = (),
        weight: StreamedWeight | None = None,
    ) -> None:
        """Launch any loaded function. `written` has positions in `operands`."""
        views = [view if view and view.constant is None else None for view in operands]
        extents: tuple[tuple[int, int, bool], ...] = ()
        if not self.context.driver.has_pointers:
            byte_ranges = [view.byte_range() if view else (0, 0) for view in views]
            extents = tuple((low, high, k in written) for k, (low, high) in enumerate(byte_ranges))
        launch = Launch(function, grid, block, (), values, tensor_maps, extents, weight)
        self._add(launch, views, written)

    def copy(self, host: View, dense: View, *, uploads: bool) -> None:
        """The views have one shape, and `dense` has no gaps."""
        host = host.permuted(dense.axis_order())
        command = Copy((), host.shape, host.strides, host.dtype, host.swapped, uploads)
        self._add(command, [host, dense], [int(uploads)])

    def evaluate(
        self, function: Callable[[list[int]], None], views: list[View], written: Collection[int]
    ) -> None:
        self._add(Evaluate((), function), views, written)

    def include(self, program: Program, arrays: Sequence[View], written: Collection[int]) -> None:
        """All of another program, with `arrays` for its slots from 1 on."""
        blocks = [self.temporary(shape, "uint8") for shape, _ in program.arena]
        self._add(program, [*arrays, *blocks], written)

    def checkpoint(self) -> None:
        """End a run of launches. OpenCL waits for each run on host memory, and sees Ctrl-C then."""
        if self.shares_host_memory and not self.context.driver.has_pointers:
            self._add(None, [], ())

    def _add(
        self,
        command: Command | Program | None,
        views: Sequence[View | None],
        written: Collection[int],
    ) -> None:
        self._commands.append(_Recorded(command, views))
        self.used.update(view.buffer for view in views if view)
        self.written.update(view.buffer for k, view in enumerate(views) if view and k in written)

    def __len__(self) -> int:
        return len(self._commands)

    def describe(self, index: int) -> str:
        """One command, for people."""
        command = self._commands[index].command
        if isinstance(command, Launch):
            kernel = self._kernels[index].file if index in self._kernels else "a Kernel"
            groups, threads = math.prod(command.grid), math.prod(command.block)
            return f"launch {kernel}, grid {groups}, block {threads}"
        if isinstance(command, Copy):
            return (
                f"{'upload' if command.uploads else 'download'} {command.dtype}{[*command.shape]}"
            )
        if isinstance(command, Program):
            return f"run a subprogram of {len(list(_commands_in(command)))} commands"
        return "wait"

    def finish(self, arrays: Sequence[Buffer]) -> Program:
        """`arrays` get the slots from 1 on."""
        self.load_kernels()
        uses = [[view.buffer for view in views if view] for _, views in self._commands]
        limit = math.inf if self.device.is_reference else self.info.max_allocation
        placements, blocks = arena.assign(uses, self._sizes, limit)
        starts = {buffer: (slot, 0) for slot, buffer in enumerate(arrays, 1)}
        for buffer, (block, offset) in placements.items():
            starts[buffer] = 1 + len(arrays) + block, offset
        literals = [buffer for buffer in self.used if buffer not in starts]
        starts |= {buffer: (0, buffer.address) for buffer in literals}

        def pointer(view: View | None) -> tuple[int, int]:
            if view is None:
                return 0, 0
            slot, start = starts[view.buffer]
            return slot, start + view.offset

        commands: list[Command | None] = []
        included: list[Buffer] = []
        for command, views in self._commands:
            pointers = tuple(map(pointer, views))
            if isinstance(command, Program):
                commands += _relocated(command, ((0, 0), *pointers))
                included += command.literals
            else:
                commands.append(command and command._replace(pointers=pointers))
        block_layouts = tuple(((size,), (1,)) for size in blocks)
        return Program(_steps(commands), block_layouts, literals + included)


def _commands_in(program: Program) -> Iterator[Command | None]:
    """With a checkpoint between two runs of launches."""
    for index, step in enumerate(program.steps):
        if isinstance(step, Copy | Evaluate):
            yield step
        else:
            yield from (None, *step) if index else step


def _relocated(program: Program, slots: Pointers) -> Iterator[Command | None]:
    """Its commands, where each of its slots is at a pointer of another program."""
    for command in _commands_in(program):
        if command is not None:
            pointers = [(slots[k][0], slots[k][1] + offset) for k, offset in command.pointers]
            command = command._replace(pointers=tuple(pointers))
        yield command


def _steps(commands: Iterable[Command | None]) -> tuple[Step, ...]:
    """Consecutive launches become one step. Any other command, or a checkpoint, ends it."""
    steps: list[Step] = []
    launches: list[Launch] = []
    for command in (*commands, None):
        if isinstance(command, Launch):
            launches.append(command)
            continue
        if launches:
            steps.append(prefetch.linked(launches))
            launches = []
        if command is not None:
            steps.append(command)
    return tuple(steps)
