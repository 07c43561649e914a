"""pyopencl's exceptions as xpu's."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import pyopencl as cl

from xpu.core.errors import DeviceError

P = ParamSpec("P")
R = TypeVar("R")


def reporting(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def reported(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed: {error}") from error

    return reported
