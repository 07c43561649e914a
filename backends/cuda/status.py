"""The driver's statuses as exceptions."""

from typing import Any

from cuda.bindings import driver

from xpu.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        _, text = driver.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA failed with {result[0].name}: {(text or b'').decode()}")
    return result[-1]
