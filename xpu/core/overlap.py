"""Whether writing one view could change another."""

import numpy as np

from xpu.core.view import View

# Exact overlap is NP-hard in the rank. Past this much work, views count as overlapping.
_MAX_WORK = 100_000


def same_elements(a: View, b: View) -> bool:
    """Whether each index means the same bytes in both, with `b` broadcast to `a`."""
    if a.address != b.address or a.itemsize != b.itemsize or b.ndim > a.ndim or a.size != b.size:
        return False
    return a.broadcast_to(a.shape).strides == b.broadcast_to(a.shape).strides


def overlaps(a: View, b: View) -> bool:
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    if a.on_host != b.on_host or max(a_low, b_low) >= min(a_high, b_high):
        return False
    # NumPy only computes with the addresses, which for device memory may not fit a pointer.
    origin = min(a_low, b_low) - 1
    first, second = (v.relaid(v.shape, v.strides, -origin).raw() for v in (a, b))
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type, call-overload, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    """False only if each axis steps over everything that the finer axes reach."""
    reach = view.itemsize
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride < reach:
            return view.size > 0
        reach += max(extent - 1, 0) * stride
    return False
