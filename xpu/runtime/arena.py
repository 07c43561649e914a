"""Places for temporaries. Two share memory if one's last use is before the other's first."""

from collections.abc import Mapping, Sequence

from xpu.core.integers import round_up
from xpu.core.view import Buffer

GRANULE = 256
MAX_BLOCK = float("inf")  # A memory checker needs 0, which gives each temporary an allocation.

_Taken = list[tuple[int, int, Buffer]]  # starts and ends in one block, in order


def assign(
    uses: Sequence[Sequence[Buffer]], sizes: Mapping[Buffer, int], max_allocation: float
) -> tuple[dict[Buffer, tuple[int, int]], tuple[int, ...]]:
    """From each command's buffers: each temporary's block and offset, and the blocks' sizes."""
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    places: dict[Buffer, tuple[int, int]] = {}
    blocks: list[_Taken] = []
    ends: list[int] = []
    for time, buffers in enumerate(uses):
        for buffer in (each for each in buffers if each in sizes and each not in places):
            size = round_up(sizes[buffer], GRANULE)
            for block, taken in enumerate(blocks):  # noqa: B007 (it is read after the loop)
                taken[:] = [each for each in taken if last_use[each[2]] >= time]
                position, start = _first_gap(taken, size)
                if start + size <= min(max_allocation, MAX_BLOCK):
                    break
            else:
                block, position, start = len(blocks), 0, 0
                blocks.append([])
                ends.append(0)
            blocks[block].insert(position, (start, start + size, buffer))
            places[buffer], ends[block] = (block, start), max(ends[block], start + size)
    return places, tuple(ends)


def _first_gap(taken: _Taken, size: int) -> tuple[int, int]:
    free = 0
    for position, (start, end, _) in enumerate(taken):
        if start is not free and start - free >= size:
            return position, free
        free = end
    return len(taken), free
