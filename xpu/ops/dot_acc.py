"""dot_acc: 8-bit dot products added to an int32."""

from typing import Any

from xpu import signatures
from xpu.arrays.view import Shape, View
from xpu.ops.packing import as_words
from xpu.reference.dots import vector_dots, word_dots
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.walks import folds
from xpu.walks.elementwise import copy, elementwise
from xpu.walks.layout import Body, by_value, signs_of, space_of


@replayable
def dot_acc(
    a: Any, b: Any, c: Any = 0, *, out: Any = None, device: Device | str | None = None
) -> Any:
    """`c + sum(a_i * b_i)` as int32, wrapping.

    int32 and uint32 operands are words of four signed or unsigned bytes, taken elementwise; so is
    a Python int, as signed bytes. int8 and uint8 operands are vectors of any one length along the
    last axis. Signs mix freely, and all three operands broadcast.
    """
    a, b, c, shape = signatures.dot_acc(a, b, c)
    with Call("dot_acc", device, {"a": a, "b": b, "c": c}, out) as call:
        in_place = ("a", "b", "c") if a.itemsize == 4 else ("c",)
        if a.itemsize == 1 and a.shape[-1] == 4:
            a, b = _as_word_operands(a, b)
        result = call.result(shape, "int32", _order(shape, a, b, c), in_place=in_place)
        if a.itemsize == 4:
            elementwise(call, Body("dot_words.c", signs_of(a, b), word_dots), result, a, b, c)
        elif result.size:
            dot_vectors(call, result, a, b, c)
    return call.export(result)


def _as_word_operands(a: View, b: View) -> tuple[View, View]:
    """Vectors of four as words, if both lie in memory as words do."""
    first, second = as_words(a), as_words(b)
    if first is None or second is None:
        return a, b
    return first.permuted(range(a.ndim - 1)), second.permuted(range(b.ndim - 1))


def _order(shape: Shape, *operands: View) -> Shape:
    """The result's axes lie as those of the largest operand do."""
    outer = [view.permuted(range(view.ndim - (view.itemsize == 1))) for view in operands]
    return max(outer, key=lambda view: view.unbroadcast().size).broadcast_to(shape).axis_order()


def dot_vectors(call: Call, result: View, a: View, b: View, c: View) -> None:
    signs = signs_of(a, b)
    if call.on_numpy:
        result.assign(vector_dots(a.numpy(), b.numpy(), c.numpy()))
        return
    shape = (*result.shape, a.shape[-1])
    if not shape[-1]:
        copy(call, result, c)
        return
    space = space_of(shape, [result.with_axis(result.ndim), a, b, by_value(c).with_axis(c.ndim)])
    if folds.fits_one_pass(space):
        folds.fold_whole(call, Body("dot_vectors.c", {**signs, "PARTIAL": 0}), space)
        return
    sums = result
    if not call.reaches(result):
        sums = call.scratch(result.shape, "int32", result.axis_order())
    copy(call, sums, c)
    space = space_of(shape, [sums.with_axis(sums.ndim), a, b])
    folds.fold_parts(call, Body("dot_vectors.c", {**signs, "PARTIAL": 1}), space, written={0})
    if sums is not result:
        copy(call, result, sums)
