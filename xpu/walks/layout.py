"""The host's side of kernels_src/walks/layout.h: operands as defines and as a Layout struct."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpu import dtypes
from xpu.arrays.view import View, host_view
from xpu.runtime import plans
from xpu.runtime.call import Call
from xpu.runtime.spaces import Space

OPERANDS = 4
VECTOR_BYTES = 16  # the widest access that a GPU thread has
_MAX_RANK = 12  # a piece's axes, and two more for tiles
_TASKS_PER_CORE = 8
_SMALLEST_TASK = 1 << 14  # elements; less is not worth waking a core for

ZERO = host_view("zero", np.zeros((), np.int32))
_NOTHING = host_view("nothing", np.zeros((), np.uint32))


class Body(NamedTuple):
    """An op's arithmetic: a file in kernels_src/ops, and if elementwise, the same in NumPy."""

    file: str
    defines: Mapping[str, int | str]
    formula: Callable[..., Any] | None = None


class Tiling(NamedTuple):
    """How a GPU kernel divides its work."""

    width: int = 1  # neighbouring elements in a chunk
    chunks: int = 1  # chunks that a thread has in flight
    group: int = 1  # threads in a work-group
    team: int = 1  # threads that share a row


def by_value(view: View) -> View:
    """A single host element as a kernel argument, so that nothing has to be uploaded."""
    if view.size != 1 or not view.on_host:
        return view
    if view.memory.kind:
        plans.note_value_read()
    value = view.numpy()
    word = dtypes.to_float32(value) if view.dtype in dtypes.FLOATS else value.astype(np.int32)
    bits = word.view(np.uint32).item()
    return View(view.memory, view.offset, view.shape, view.strides, view.dtype, view.swapped, bits)


UNUSED = by_value(_NOTHING)


def space_of(shape: tuple[int, ...], views: Sequence[View | None]) -> Space:
    """Up to four operands, broadcast to a shape. Those that are missing are the constant 0."""
    padded = [*views, *[None] * (OPERANDS - len(views))]
    return [(view or UNUSED).broadcast_to(shape) for view in padded]


def type_name(view: View) -> str:
    """As kernels_src/elements.h has it."""
    return "WORD" if view.dtype in dtypes.WORDS else view.dtype.upper()


def signs_of(a: View, b: View) -> dict[str, int]:
    return {"SIGNED1": int(a.dtype.startswith("int")), "SIGNED2": int(b.dtype.startswith("int"))}


def chunk_width(view: View) -> int:
    return VECTOR_BYTES // min(view.itemsize, 4)


def stepped_modes(space: Space) -> list[str]:
    """The modes that are right for any strides."""
    return ["STEPPED" if view.constant is None else "CONSTANT" for view in space]


def cpu_mode(view: View, axis: int = -1) -> str:
    if view.constant is not None:
        return "CONSTANT"
    return {0: "REPEATED", view.itemsize: "ADJACENT"}.get(view.strides[axis], "STEPPED")


def gpu_mode(view: View, width: int, step: int = 0) -> str:
    """How chunks of `width` lie in a view. They are also taken at multiples of `step` from it."""
    if view.constant is not None:
        return "CONSTANT"
    alignment = min(width * view.itemsize, VECTOR_BYTES)
    aligned = math.gcd(view.address, step) % alignment == 0
    if aligned and view.is_contiguous:
        return "DENSE"
    if width == 1:
        return "STEPPED"
    if not any(view.strides):
        return "REPEATED"
    if view.ndim > 1 and view.shape[-1] % width:
        return "SCATTERED"
    mode = cpu_mode(view)
    rows_aligned = aligned and math.gcd(*view.strides[:-1]) % alignment == 0
    return "STEPPED" if mode == "ADJACENT" and not rows_aligned else mode


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def team_for(items: int, per_thread: int) -> int:
    """The smallest power of two of threads that holds `items`."""
    return power_of_two_above(-(-items // per_thread))


def launch_gpu(
    call: Call,
    body: Body,
    walk: str,
    space: Space,
    modes: Sequence[str],
    tiling: Tiling,
    groups_per_row: int = 1,
) -> None:
    """Launch a walk. Unless it is a map, it runs along the last axis of the space."""
    count = math.prod(space[0].shape if walk == "MAP" else space[0].shape[:-1])
    per_group = {
        "MAP": tiling.group * tiling.width * tiling.chunks,
        "TUPLES": tiling.group * tiling.width * tiling.chunks,
        "ROWS": tiling.group // tiling.team,
        "COLUMNS": tiling.group * tiling.width,
    }[walk]
    sizes = {name.upper(): size for name, size in tiling._asdict().items()}
    _launch(call, body, walk, space, modes, sizes, -(-count // per_group) * groups_per_row, 0)


def launch_cpu(
    call: Call, body: Body, walk: str, space: Space, modes: Sequence[str], granule: int = 1
) -> None:
    """Launch a walk as a few tasks for each core, each a multiple of `granule` long."""
    count = math.prod(space[0].shape if walk == "MAP" else space[0].shape[:-1])
    tasks = max(min(call.facts.units * _TASKS_PER_CORE, space[0].size // _SMALLEST_TASK), 1)
    batch = -(-count // (tasks * granule)) * granule
    _launch(call, body, walk, space, modes, {"GROUP": 1}, -(-count // batch), batch)


def _launch(
    call: Call,
    body: Body,
    walk: str,
    space: Space,
    modes: Sequence[str],
    sizes: Mapping[str, int],
    groups: int,
    batch: int,
) -> None:
    shape = space[0].shape
    rank = len(shape) - (walk != "MAP")
    capacity = _MAX_RANK if rank > 4 or call.on_simd else rank
    defines = {**body.defines, **sizes, "WALK": walk, "RANK": capacity}
    for k, (view, mode) in enumerate(zip(space, modes, strict=True)):
        defines[f"TYPE{k}"] = "WORD" if mode == "CONSTANT" else type_name(view)
        defines[f"MODE{k}"] = mode

    starts = [view.offset if view.constant is None else view.constant for view in space]
    steps = [view.strides[-1] for view in space]
    layout = struct.pack("4q4q4I", *starts, *steps, shape[-1], math.prod(shape[:rank]), rank, batch)
    for d in reversed(range(rank)):
        strides = [view.strides[d] for view in space]
        layout += struct.pack("4I4q", shape[d], *_divider(shape[d]), 0, *strides)
    layout += bytes(struct.calcsize("4I4q") * (capacity - rank))

    memories = [view.memory if view.constant is None else None for view in space]
    block = (sizes["GROUP"], 1, 1)
    call.launch(f"ops/{body.file}", "walk", defines, (groups, 1, 1), block, [*memories, layout])


def _divider(extent: int) -> tuple[int, int]:
    """(m, s) such that i // extent == ((i * m >> 32) + i) >> s for every i below 2^31."""
    shift = (extent - 1).bit_length()
    return ((1 << 32) * ((1 << shift) - extent)) // extent + 1, shift
