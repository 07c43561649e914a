"""Tells each kernel that streams a Weight which one is streamed next.

Between two such kernels, small ones leave the memory idle. A kernel that has asked for all of its
own weight can fill that time by prefetching the next into L2. Only a whole program knows which
that is. A wrong guess would cost time, and no bit.
"""

from collections.abc import Sequence

from xpu.backends.base import Launch


def linked(launches: Sequence[Launch]) -> tuple[Launch, ...]:
    """In each launch that has a `weight`, the last two pointers become the bounds of the next."""
    result = list(launches)
    next_bounds = (0, 0), (0, 0)
    for index in reversed(range(len(result))):
        launch = result[index]
        if launch.weight:
            result[index] = launch._replace(pointers=(*launch.pointers[:-2], *next_bounds))
            slot, start = launch.pointers[launch.weight.pointer]
            next_bounds = (slot, start), (slot, start + launch.weight.num_bytes)
    return tuple(result)
