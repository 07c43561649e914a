"""Device and compiler trouble. Bad arguments raise TypeError or ValueError instead."""


class Error(RuntimeError):
    """The base of everything that a device, a driver or a compiler can go wrong with."""


class DeviceError(Error):
    """A device is absent, unfit for the op, out of memory, or has failed."""


class LaunchError(DeviceError):
    """A driver has refused to start a kernel."""


class OutOfMemory(DeviceError, MemoryError):
    """An array library has refused a result or scratch."""

    @classmethod
    def after(cls, refusal: BaseException) -> "OutOfMemory":
        return cls(f"out of memory ({refusal}); free some arrays, or pass fewer rows at a time")


class CompileError(Error):
    """A kernel did not compile."""
