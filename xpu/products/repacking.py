"""Lines of codes as a GPU's products read them: the host's side of products/repack.c."""

import struct
from collections.abc import Sequence

from xpu.arrays.view import View
from xpu.products.product import pieces_in
from xpu.runtime.call import Argument, Call
from xpu.walks.layout import VECTOR_BYTES

_LINE = 128  # bytes in a GPU's cache line. Long lines start at one, or each fetch would take two.
_LONGEST_STRIDE = 1 << 40  # that a tensor map takes


def is_padded(lines: View) -> bool:
    """Whether a GPU can read the lines in whole, aligned chunks of 16 bytes."""
    _, count, length = lines.shape
    if lines.strides[2] != 1 or length % VECTOR_BYTES or (count > 1 and not lines.strides[1]):
        return False
    starts, reach = lines.narrowed(2, 0, 1).unbroadcast(), length
    # In a tensor map, each axis has to step over the whole of the one before it.
    for stride, extent in sorted(zip(starts.strides, starts.shape, strict=True)):
        if extent > 1:
            if not reach <= stride < _LONGEST_STRIDE:
                return False
            reach = stride * extent
    return starts.is_aligned(VECTOR_BYTES)


def padded(length: int) -> int:
    return pieces_in(length, VECTOR_BYTES) * VECTOR_BYTES


def pitch(length: int) -> int:
    return padded(length) if padded(length) < 4 * _LINE else pieces_in(length, _LINE) * _LINE


def repack(call: Call, copies: Sequence[tuple[View, View]]) -> None:
    """Fill one or two dense targets, each from its lines and then with zeros."""
    group, groups = 256 if call.facts.max_group >= 256 else 64, 0
    defines: dict[str, int | str] = {"GROUP": group}
    arguments: list[Argument] = []
    for k, (target, lines) in enumerate(copies, start=1):
        batches, count, width = target.shape
        kind = "ALONG" if lines.strides[2] == 1 else "ACROSS" if lines.strides[1] == 1 else "APART"
        in_words = lines.narrowed(1 if kind == "ACROSS" else 2, 0, 1).is_aligned(4)
        defines[f"LAYOUT{k}"] = f"{kind} | WORDS" if in_words and kind != "APART" else kind
        wide = 32 if kind == "ALONG" else 8
        down, along = pieces_in(count, 4 * group // wide), pieces_in(width, VECTOR_BYTES * wide)
        groups += (tiles := batches * down * along)
        sizes = count, lines.shape[2], width, down, along, tiles
        source = struct.pack("4q6I", lines.offset, *lines.strides, *sizes)
        arguments += target.memory, lines.memory, source
    call.launch("products/repack.c", "repack", defines, (groups, 1, 1), (group, 1, 1), arguments)
