"""pack and unpack: four bytes of the last axis as one word, first byte lowest."""

from typing import Any

from xpu import signatures
from xpu.arrays.view import View
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.walks.elementwise import copy


def pack(q: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """int8 to int32, or uint8 to uint32. The result is a view of `q` where the layout allows."""
    q = signatures.pack(q)
    with Call("pack", device, {"q": q}, out) as call:
        if out is None and (view := _view_as(q, as_words(q))) is not None:
            return view
        shape = (*q.shape[:-1], q.shape[-1] // 4)
        words = call.result(shape, signatures.WORD_OF[q.dtype])
        copy(call, _bytes_of(words), _fours(q))
    return call.export(words)


def unpack(words: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """int32 to int8, or uint32 to uint8. The result is a view where the layout allows."""
    words = signatures.unpack(words)
    dtype, shape = signatures.BYTE_OF[words.dtype], (*words.shape[:-1], 4 * words.shape[-1])
    with Call("unpack", device, {"words": words}, out) as call:
        if out is None and not words.swapped and (words.strides[-1] == 4 or shape[-1] == 4):
            same = words.retyped(dtype).relaid(shape, (*words.strides[:-1], 1))
            if (view := _view_as(words, same)) is not None:
                return view
        q = call.result(shape, dtype)
        copy(call, _fours(q), _bytes_of(words))
    return call.export(q)


def as_words(q: View) -> View | None:
    """The same memory as packed words, if their bytes are adjacent and aligned."""
    if q.strides[-1] != 1:
        return None
    shape, strides = (*q.shape[:-1], q.shape[-1] // 4), (*q.strides[:-1], 4)
    words = q.retyped(signatures.WORD_OF[q.dtype]).relaid(shape, strides)
    return words if words.is_aligned(4) else None


def _view_as(source: View, view: View | None) -> Any | None:
    kind = source.memory.kind
    return kind.reinterpret(source.memory.array, view) if kind and view else None


def _fours(q: View) -> View:
    return q.blocked(q.ndim - 1, 0, q.shape[-1] // 4, 4)


def _bytes_of(words: View) -> View:
    """The bytes of each word along a new last axis, lowest first."""
    lowest, step = (3, -1) if words.swapped else (0, 1)
    first = View(words.memory, words.offset + lowest, words.shape, words.strides, "uint8")
    return first.with_axis(words.ndim, 4, step)
