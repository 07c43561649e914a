"""Finding devices. A backend is probed, and a device checked, only when somebody needs it."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from xpu import backends
from xpu.backends.base import Driver
from xpu.core.errors import DeviceError, Error
from xpu.runtime import dispatch, selfcheck
from xpu.runtime.device import NUMPY_DEVICE, Device, DeviceContext

_lock = threading.RLock()
_probes: dict[str, Probe] = {}
_inherited_drivers = False


class Candidate:
    """A device that a driver lists, and that may or may not work."""

    def __init__(self, backend: str, index: int, driver: Driver) -> None:
        self.id, self.backend, self.driver = f"{backend}:{index}", backend, driver
        self.fault: str | None = None  # why it is left out
        self._device: Device | None = None

    def device(self) -> Device | None:
        """The device, once it has passed its check."""
        if self._device is None and self.fault is None:
            with _lock:
                if self._device is None and self.fault is None:
                    try:
                        self._device = self._check()
                    except Error as error:
                        self.fault = str(error)
        return self._device

    def _check(self) -> Device:
        info, context = self.driver.info, DeviceContext(self.driver)
        features = (dispatch.features_of(info.arch) | info.features) - dispatch.disabled_features()
        fast = dispatch.variant("dot_acc", features)
        try:
            wrong = selfcheck.failures(context, features)
        except Error:
            if "XPU_DOT4" not in fast.defines:
                raise
            wrong = [selfcheck.DOT4]
        if selfcheck.DOT4 in wrong and "XPU_DOT4" in fast.defines:
            features -= fast.needs
            wrong = selfcheck.failures(context, features)
            if selfcheck.DOT4 not in wrong:
                message = f"{self.id} fails xpu's check of {fast.name}; using the scalar variant"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if selfcheck.DOT4 in wrong:
            raise DeviceError("it gives wrong integer dot products")
        if wrong:
            context.float_fault = f"its floats are not exact (wrong: {', '.join(wrong)})"
        for name in features & {"vnni", "avx2"}:
            works = selfcheck.vector_dots_work(context, name)
            if works is False:
                message = f"{self.id} fails xpu's check of {name}; using a slower variant"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            if not works:
                features -= {name}
        return Device(self.id, self.backend, info.name, info.arch, features, context)


@dataclass(frozen=True)
class Probe:
    candidates: tuple[Candidate, ...]
    reason: str | None  # why there are none
    remedy: str


def probe(name: str) -> Probe:
    require_own_drivers()
    if name not in _probes:
        with _lock:
            if name not in _probes:
                backend = backends.backend(name)
                try:
                    found = tuple(Candidate(name, *each) for each in enumerate(backend.probe()))
                    _probes[name] = Probe(found, None, backend.REMEDY)
                except Error as error:
                    _probes[name] = Probe((), str(error), backend.REMEDY)
    return _probes[name]


def candidates() -> Iterator[Candidate]:
    """Every listed device, best first."""
    for name in backends.NAMES:
        yield from probe(name).candidates


def devices() -> list[Device]:
    """The devices that work, best first: CUDA, HIP, OpenCL GPUs, OpenCL CPUs, and last `numpy`."""
    checked = (candidate.device() for candidate in candidates())
    return [*(device for device in checked if device is not None), NUMPY_DEVICE]


def require_own_drivers() -> None:
    if _inherited_drivers:
        raise DeviceError(
            "this process was forked after xpu had used a device, and drivers do not survive a "
            "fork; start workers with multiprocessing.get_context('spawn'), or pass device='numpy'"
        )


def _after_fork() -> None:
    global _inherited_drivers, _lock
    _lock = threading.RLock()
    _inherited_drivers = _inherited_drivers or any(p.candidates for p in _probes.values())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
