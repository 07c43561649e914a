"""Float functions of single elements, lookups and rope."""

from xpu.core.iteration import coalesce
from xpu.core.view import View, constant
from xpu.kernels.loops.elementwise import as_word_pairs, copy, elementwise, gather
from xpu.kernels.loops.layout import Body
from xpu.kernels.loops.schedules import schedule
from xpu.kernels.placement import streamed
from xpu.reference.floats import QUIET_NAN
from xpu.runtime.program import Builder


def unary(builder: Builder, y: View, x: View, function: str) -> None:
    """`function` is a name in xpu.reference.elementary.FUNCTIONS."""
    body = Body(
        "unary.c", {"FUNCTION": f"{function}_f32"}, dependent=True, heavy=function != "identity"
    )
    elementwise(builder, body, y, x)


def binary(builder: Builder, y: View, a: View, b: View, function: str) -> None:
    """`function` is add, multiply or divide."""
    elementwise(builder, Body("binary.c", {"FUNCTION": f"{function}_f32"}, dependent=True), y, a, b)


def take(builder: Builder, taken: View, table: View, indices: View) -> None:
    if not taken.size:
        return
    fill, rows = QUIET_NAN.get(table.dtype, 0), constant(table.shape[0], "uint32")
    for k, (target, source) in enumerate(zip(_words(taken), _words(table), strict=True)):
        word = constant(fill >> 32 * k & 0xFFFFFFFF, "uint32")
        gather(builder, Body("take.c", dependent=True), target, source, indices, rows, word)


def concatenate(builder: Builder, targets: list[View], parts: list[list[View]]) -> None:
    """Each target from its parts, along the first axis."""
    for target, views in zip(targets, parts, strict=True):
        first = 0
        for view in filter(lambda view: view.size, views):
            rows, first = target.narrowed(0, first, view.shape[0]), first + view.shape[0]
            if view.dtype == target.dtype:
                copy(builder, rows, view)
            else:
                unary(builder, rows, view, "identity")


def _words(view: View) -> list[View]:
    """The elements as unsigned integers: 64 bits as their low words, and their high words."""
    if view.itemsize < 8:
        return [view.retyped(f"uint{8 * view.itemsize}")]
    pairs = as_word_pairs(view)
    return [pairs.narrowed(view.ndim, k, 1).permuted(range(view.ndim)) for k in range(2)]


def rope(builder: Builder, y: View, x: View, positions: View, frequencies: View) -> None:
    if not y.size:
        return
    heads, half = int(x.shape[1]), x.shape[3] // 2
    sharers = next(n for n in (4, 3, 2, 1) if heads % n == 0)
    halves = [view.narrowed(3, k * half, half) for view, k in ((y, 0), (x, 0), (x, 1), (y, 1))]
    operands = [
        view.blocked(1, 0, heads // sharers, sharers).permuted((0, 1, 3, 4, 2))
        for view in (*halves, positions, frequencies)
    ]
    body = Body("rope.c", {"HEADS": sharers}, (0, 3), dependent=True)
    for piece in streamed(
        builder, coalesce(operands, keep_last=True), body.written, keep_last=True
    ):
        schedule(builder).map_columns(builder, body, piece)
