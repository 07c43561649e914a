"""An AMD GPU, used through the HIP runtime that torch and CuPy use too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hip import hip

from xpu.backends.base import Facts, Queue, Relaunch, Shape3
from xpu.backends.hip import bindings, libraries
from xpu.backends.hip.bindings import checked
from xpu.backends.hip.compiler import Hiprtc
from xpu.backends.streams import StreamHardware, StreamQueue
from xpu.errors import DeviceError

_MAX_ITEMS = (1 << 32) - 1  # along each axis of a grid
_MAX_GROUPS = ((1 << 31) - 1, 1 << 16, 1 << 16)


def list_devices() -> list[HipHardware]:
    count = bindings.count_devices()
    if not count:
        raise DeviceError("ROCm lists no GPU; if there is one, check your access to /dev/kfd")
    version = checked(hip.hipRuntimeGetVersion())
    if version < 60_000_000:  # Its device properties have another layout.
        raise DeviceError(f"ROCm {version // 10_000_000} is too old")
    driver = f"HIP {version // 10_000_000}.{version // 100_000 % 100}.{version % 100_000}"
    return [HipHardware(ordinal, driver) for ordinal in range(count)]


class HipHardware(StreamHardware):
    driver = bindings.DRIVER

    def __init__(self, ordinal: int, driver: str) -> None:
        found = bindings.properties(ordinal)
        arch = found.target.partition(":")[0]
        self.facts = Facts(
            name=found.name or f"AMD {arch}",  # empty for a card that libdrm does not know
            arch=arch,
            driver=driver,
            is_cpu=False,
            memory=found.memory,
            max_allocation=found.memory,
            max_group=found.max_group,
            units=found.units,
        )
        self.compiler = Hiprtc(found.target)
        self._ordinal = ordinal
        self._binaries: list[bytes] = []
        self._trusted_streams: set[int | None] = {None}

    def enter(self) -> int | None:
        current = checked(hip.hipGetDevice())
        if current == self._ordinal:
            return None
        checked(hip.hipSetDevice(self._ordinal))
        return int(current)

    def leave(self, previous: int | None) -> None:
        if previous is not None:
            checked(hip.hipSetDevice(previous))

    def load(self, binary: bytes, name: str) -> Any:
        self._binaries.append(binary)  # A module keeps pointing into its image.
        return super().load(binary, name)

    def queue(self, stream: int | None = None) -> Queue:
        if stream not in self._trusted_streams:
            if len(runtimes := libraries.loaded_runtimes()) > 1:
                raise DeviceError(
                    f"two HIP runtimes are loaded ({' and '.join(map(str, runtimes))}), and they "
                    "cannot share arrays; import torch or CuPy before xpu's first call"
                )
            self._trusted_streams.add(stream)
        return super().queue(stream)

    def _queue_on(self, stream: int) -> Queue:
        return HipQueue(self.driver, stream)


class HipQueue(StreamQueue):
    def launch(
        self, function: Any, grid: Shape3, block: Shape3, arguments: Sequence[int | bytes | None]
    ) -> Relaunch:
        # The bindings and the runtime let some of these wrap around, and run part of the grid.
        for axis, groups, size, limit in zip("xyz", grid, block, _MAX_GROUPS, strict=True):
            if groups > (most := min(limit, _MAX_ITEMS // max(size, 1))):
                raise DeviceError(
                    f"the grid has {groups} groups of {size} along {axis}, and HIP launches at "
                    f"most {most}; give each work-item more to do, or launch in parts"
                )
        return super().launch(function, grid, block, arguments)
