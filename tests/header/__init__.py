"""xpu.h and xpu.Kernel. The kernels that these tests run are the .c files beside them."""

import functools
from pathlib import Path

import xpu

HERE = Path(__file__).parent


def source(file):
    return (HERE / file).read_text("utf-8")


@functools.cache
def kernel(file, name, **defines):
    return xpu.Kernel(source(file), name, defines=defines)
