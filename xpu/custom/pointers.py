"""Giving a user's kernel each of its arrays whole, at a plain pointer."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from xpu.core import overlap
from xpu.core.view import ALIGNMENT, View
from xpu.kernels.loops.elementwise import copy
from xpu.runtime.program import Builder


@contextmanager
def placed(
    builder: Builder, views: Mapping[str, View], written: Collection[str]
) -> Iterator[list[View | None]]:
    """Arrays are used in place where they can be, and else copied there, and back if written."""
    pointers: dict[str, View | None] = dict.fromkeys(views)
    twins: dict[object, list[str]] = {}  # One array may be passed twice.
    for name, view in views.items():
        if view.size and not view.on_host and builder.context.driver.has_pointers:
            pointers[name] = view
        elif view.size:
            twins.setdefault((view.on_host, *view.span()), []).append(name)

    results = []
    for names in twins.values():
        view = views[names[0]]
        others = [n for n in views if n not in names and overlap.overlaps(view, views[n])]
        apart = [n for n in others if view.on_host or views[n].address != view.address]
        if apart and any(n in written and views[n].buffer.writable for n in names + apart):
            raise ValueError(
                f"{names[0]} overlaps {apart[0]}, and the kernel may write one of them; "
                "pass separate arrays, or the very same one twice"
            )
        writers = [views[name] for name in names if name in written]
        view = next((each for each in writers if each.buffer.writable), view)
        there = data = view.retyped("uint8").relaid([view.size * view.itemsize], [1])
        # Kernels may cast to vector types, which any other device's copy would be aligned for.
        is_shared = builder.shares_host_memory and not others and view.address % ALIGNMENT == 0
        if view.on_host and (not is_shared or (writers and not view.buffer.writable)):
            copy(builder, there := builder.temporary(data.shape, "uint8"), data)
            results += [(data, there)] if writers and view.buffer.writable else []
        pointers.update(dict.fromkeys(names, there))
    yield list(pointers.values())
    for data, there in results:
        copy(builder, data, there)
