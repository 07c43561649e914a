"""Giving a user's kernel each of its arrays whole, at a plain pointer."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from xpu.arrays import overlap
from xpu.arrays.numpy_kind import host_empty
from xpu.arrays.view import Memory, View
from xpu.runtime.call import Call
from xpu.walks.elementwise import copy
from xpu.walks.layout import VECTOR_BYTES


class Placement:
    """Arrays are used in place where they can be, and else copied there, and back if written."""

    def __init__(self, call: Call, views: Mapping[str, View], written: Collection[str]) -> None:
        self._call, self._hardware = call, call.site.hardware
        self._returns: list[Callable[[], None]] = []
        self.memories: dict[str, Memory | None] = dict.fromkeys(views)

        twins: dict[tuple[bool, int, int], list[str]] = {}  # One array may be passed twice.
        for name, view in views.items():
            if not view.size:
                continue
            handle = (
                None if view.on_host else self._hardware.shifted(view.memory.handle, view.offset)
            )
            if handle is None:
                twins.setdefault((view.on_host, *view.span()), []).append(name)
            else:
                self.memories[name] = Memory(view.address, view, handle, array=view.memory.array)
        for names in twins.values():
            view = views[names[0]]
            others = [n for n in views if n not in names and overlap.overlaps(view, views[n])]
            if others and any(n in written and views[n].memory.writable for n in names + others):
                raise ValueError(
                    f"{names[0]} overlaps {others[0]}, and the kernel may write one of them; "
                    "pass separate arrays, or the very same one twice"
                )
            writers = [views[name] for name in names if name in written]
            view = next((each for each in writers if each.memory.writable), view)
            self.memories.update(
                dict.fromkeys(names, self._place(view, bool(writers), bool(others)))
            )

    def bring_back(self) -> None:
        for step in self._returns:
            step()

    def _place(self, view: View, writes: bool, crowded: bool) -> Memory:
        call, protected = self._call, writes and not view.memory.writable
        call.wait_at_end()
        data = view.retyped("uint8").relaid([view.size * view.itemsize], [1])
        there = data
        # Kernels may cast to vector types, which any other device's copy would be aligned for.
        if protected or crowded or not (view.on_host and call.reaches(view)) or not _aligned(view):
            there = self._scratch(data.size)
            copy(call, there, data)
        if not there.on_host:
            memory = there.memory
        else:
            memory = Memory(there.address, there, self._hardware.share(there.raw(), writes))
            if writes:
                self._returns += [partial(call.queue.publish, memory.handle), call.queue.wait]
        if writes and not protected and there is not data:
            self._returns.append(partial(copy, call, data, there))
        return memory

    def _scratch(self, size: int) -> View:
        if not self._call.device._uses_host_memory:
            return self._call.scratch((size,), "uint8", (0,))
        padded = host_empty((size + VECTOR_BYTES,), "uint8", (0,))
        return padded.narrowed(0, -padded.address % VECTOR_BYTES, size)


def _aligned(view: View) -> bool:
    return view.address % VECTOR_BYTES == 0
