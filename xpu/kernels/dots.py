"""Dot products of words, of vectors of bytes, and of a few floats."""

from xpu.core.iteration import coalesce
from xpu.core.view import View
from xpu.kernels.loops import folds
from xpu.kernels.loops.elementwise import copy, elementwise
from xpu.kernels.loops.layout import Body, broadcast, signs_of
from xpu.kernels.loops.schedules import schedule
from xpu.kernels.placement import by_value, is_reachable, streamed
from xpu.runtime.program import Builder


def dot_words(builder: Builder, result: View, a: View, b: View, c: View) -> None:
    elementwise(builder, Body("dot_words.c", signs_of(a, b)), result, a, b, c)


def dot_vectors(builder: Builder, result: View, a: View, b: View, c: View) -> None:
    body, shape = Body("dot_vectors.c", signs_of(a, b)), (*result.shape, a.shape[-1])
    if not (result.size and shape[-1]):
        copy(builder, result, c)
        return
    addend = by_value(builder, c).with_axis(c.ndim)
    operands = broadcast(shape, result.with_axis(result.ndim), a, b, addend)
    if folds.fits_one_pass(operands):
        folds.fold_whole(builder, body.given(PARTIAL=0), operands)
        return
    sums = result
    if not is_reachable(builder, result):
        sums = builder.temporary(result.shape, "int32", result.axis_order())
    copy(builder, sums, c)
    folds.fold_parts(
        builder, body.given(PARTIAL=1), broadcast(shape, sums.with_axis(sums.ndim), a, b)
    )
    if sums is not result:
        copy(builder, result, sums)


def dot_floats(builder: Builder, result: View, a: View, b: View, c: View | None) -> None:
    if not result.size:
        return
    body = Body("dot_floats.c", {"LENGTH": int(a.shape[-1]), "ADDS": int(c is not None)})
    addend = c and by_value(builder, c).with_axis(c.ndim)
    operands = broadcast((*result.shape, a.shape[-1]), result.with_axis(result.ndim), a, b, addend)
    for piece in streamed(builder, coalesce(operands, keep_last=True), {0}, keep_last=True):
        runs = [piece[0].unbroadcast(), *piece[1:3], piece[3].narrowed(piece[3].ndim - 1, 0, 1)]
        schedule(builder).map_tuples(builder, body, piece, [v for v in runs if v.constant is None])
