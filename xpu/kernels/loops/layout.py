"""The operands of a loop kernel, as its defines and its Layout. See kernels_src/loops/layout.h."""

import functools
import math
from collections.abc import Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Annotated, NamedTuple

from xpu.core import dtypes
from xpu.core.iteration import Operands
from xpu.core.symbols import apply
from xpu.core.view import Shape, View
from xpu.kernels.placement import UNUSED
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines, KernelSpec, i64, u32

MAX_RANK = 12  # a piece's axes, and two more for tiles
_MIN_OPERANDS = 4

# A body knows its operands by name. The loops serve every body, and know the first few by role.
RESULT = 0  # what a map or a reduction stores
INPUT = 1  # the main input, which the loop is arranged to read well
SECOND_INPUT = 2  # the other input of a reduction
REDUCED = (INPUT, SECOND_INPUT)
TABLE, INDICES = INPUT, SECOND_INPUT  # in a gather


class Axis(NamedTuple):
    extent: u32
    multiplier: u32  # With the shift, it divides by the extent.
    shift: u32
    stride: Annotated[Sequence[i64], "OPERANDS"]  # in bytes


class Layout(NamedTuple):
    step: Annotated[Sequence[i64], "OPERANDS"]  # strides along the axis that is reduced or indexed
    value: Annotated[Sequence[u32], "OPERANDS"]  # of each constant
    length: u32  # the extent of that axis
    size: u32  # the product of the other extents, below 2^31
    rank: u32  # axes in use
    batch: u32  # on a CPU, the part of `size` that one task takes
    axes: Annotated[Sequence[Axis], "RANK"]  # innermost first


class Loop(StrEnum):
    MAP = "MAP"
    ROWS = "ROWS"  # This one and the next run along the last axis.
    COLUMNS = "COLUMNS"


class Mode(StrEnum):
    """Where the neighbours of an element lie, from cheapest to most general."""

    CONSTANT = "CONSTANT"
    REPEATED = "REPEATED"
    DENSE = "DENSE"
    ADJACENT = "ADJACENT"
    STEPPED = "STEPPED"
    SCATTERED = "SCATTERED"


class TableAxis(NamedTuple):
    """The axis of a gather's table that the indices select on. It is not one of the loop's."""

    extent: int
    stride: int


class Body(NamedTuple):
    """An op's arithmetic, which a loop runs over any layout.

    `operands` names the views in the order that they are passed: the result, and then the main
    input. In the file, "scale" is the constant SCALE, with SCALE_TYPE and SCALE_MODE.
    """

    file: str  # A name without a folder is in kernels_src/ops.
    operands: tuple[str, ...]
    defines: Defines = MappingProxyType({})
    written: tuple[str, ...] = ()  # By default, the kernel writes only the first operand.
    table_axis: TableAxis | None = None
    dependent: bool = False  # as in KernelSpec
    heavy: bool = False  # whether an element takes some twenty instructions
    # The rest describe passes over rows.
    rereads: bool = False  # whether the passes need nothing of each other but sums
    light: bool = False  # whether a thread holds little but the row
    sums_rows: bool = True  # whether a pass sums floats, which has to happen in a fixed order
    padded: str | None = None  # the operand whose rows are filled up to the rotation's blocks

    def given(self, **defines: int | str) -> "Body":
        """The same body with more defines."""
        return self._replace(defines={**self.defines, **defines})

    @property
    def written_positions(self) -> list[int]:
        return [self.operands.index(name) for name in self.written] or [RESULT]


def broadcast(shape: Shape, *views: View | None) -> Operands:
    """The operands of a loop, at least four. One that is missing is the constant 0."""
    padded = [*views, *[None] * (_MIN_OPERANDS - len(views))]
    return [(view or UNUSED).broadcast_to(shape) for view in padded]


def type_name(view: View) -> str:
    """The name of a view's element type in kernels_src/elements.h."""
    return "WORD" if view.dtype in dtypes.WORDS else view.dtype.upper()


def signs_of(a: View, b: View) -> dict[str, int]:
    return {"A_SIGNED": int(a.dtype.startswith("int")), "B_SIGNED": int(b.dtype.startswith("int"))}


def without_last_axis(view: View) -> View:
    """The first element of each row."""
    return view.permuted(range(view.ndim - 1))


def mode_along(view: View, axis: int = -1) -> Mode:
    if view.constant is not None:
        return Mode.CONSTANT
    stride = view.strides[axis]
    if stride == 0:
        return Mode.REPEATED
    return Mode.ADJACENT if stride == view.itemsize else Mode.STEPPED


def stepped_modes(operands: Operands) -> list[Mode]:
    """The modes that are right for any strides."""
    return [Mode.STEPPED if view.constant is None else Mode.CONSTANT for view in operands]


def with_table(body: Body, modes: list[Mode]) -> list[Mode]:
    """In a gather whose neighbours have different indices, each looks up its own element."""
    if body.table_axis and modes[TABLE] != Mode.CONSTANT:
        is_uniform = modes[INDICES] in (Mode.CONSTANT, Mode.REPEATED)
        if not is_uniform:
            modes[TABLE] = Mode.SCATTERED
    return modes


def largest_input(operands: Operands) -> int:
    """Of a reduction's two inputs, the one with more memory. The loop follows its order."""
    return max(REDUCED, key=lambda k: operands[k].unbroadcast().size)


def count_of(loop: Loop, operands: Operands) -> int:
    """The number of elements in a map, or else of rows or columns."""
    shape = operands[RESULT].shape
    return math.prod(shape if loop == Loop.MAP else shape[:-1])


def launch(
    builder: Builder,
    body: Body,
    loop: Loop,
    operands: Operands,
    modes: Sequence[Mode],
    *,
    groups: int,
    block: int,
    max_rank: int,
    batch: int = 0,
) -> None:
    """Launch a body in a loop. The kernel is compiled for up to `max_rank` axes."""
    names = _padded_names(body.operands, len(operands))
    views = dict(zip(names, operands, strict=True))
    shape = operands[RESULT].shape
    rank = len(shape) if loop == Loop.MAP else len(shape) - 1
    length = shape[-1]
    steps = [view.strides[-1] for view in operands]
    if body.table_axis:
        length, steps[TABLE] = body.table_axis.extent, body.table_axis.stride
        views[names[TABLE]] = operands[TABLE].with_axis(0, length, steps[TABLE])

    axes = [
        Axis(n, apply(_multiplier, n), apply(_shift, n), [view.strides[d] for view in operands])
        for d, n in reversed(list(enumerate(shape[:rank])))
    ]
    axes += [Axis(0, 0, 0, [0] * len(operands))] * (max_rank - rank)
    values = [0 if view.constant is None else view.constant for view in operands]
    layout = Layout(steps, values, length, math.prod(shape[:rank]), rank, batch, axes)

    file = body.file if "/" in body.file else f"ops/{body.file}"
    defines = _operand_defines(body, names, operands, modes)
    defines.update(body.defines, LOOP=loop, RANK=max_rank, DEPENDENT=int(body.dependent))
    kernel = KernelSpec(file, defines, names, Layout, block, dependent=body.dependent)
    builder.launch(kernel, groups, views, layout, written=body.written or [names[RESULT]])


@functools.cache
def _padded_names(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """A body's names, and then names for the operands that `broadcast` added."""
    return (*names, *(f"unused{k}" for k in range(len(names), count)))


def _operand_defines(
    body: Body, names: Sequence[str], operands: Operands, modes: Sequence[Mode]
) -> dict[str, int | str]:
    """Each operand's type and mode, and which operand has which role."""
    constants = [name.upper() for name in names]
    defines: dict[str, int | str] = {"GATHERS": int(body.table_axis is not None)}
    for constant, view, mode in zip(constants, operands, modes, strict=True):
        defines[constant + "_TYPE"] = "WORD" if mode == Mode.CONSTANT else type_name(view)
        defines[constant + "_MODE"] = mode
    defines.update(zip(("RESULT", "INPUT", "SECOND_INPUT"), constants, strict=False))
    if body.table_axis:
        defines.update(TABLE=constants[TABLE], INDICES=constants[INDICES])
    if body.padded:
        defines["PADDED"] = body.padded.upper()
    return defines


def _shift(extent: int) -> int:
    return (extent - 1).bit_length()


def _multiplier(extent: int) -> int:
    """m such that i // extent == ((i * m >> 32) + i) >> shift for every i below 2^31."""
    return ((1 << 32) * ((1 << _shift(extent)) - extent)) // extent + 1
