"""Ops for the loops that no public op uses in full: many operands, a gather and a float sum."""

from pathlib import Path

import numpy as np

from xpu.core import arguments, arrays
from xpu.kernels.loops import elementwise, sums
from xpu.kernels.loops.layout import Body
from xpu.reference.floats import float32, rounded
from xpu.reference.sums import pairwise_sum
from xpu.tracing.call import op
from xpu.tracing.trace import lower, result


@np.errstate(all="ignore")
def horner_reference(x, a, b, c, d):
    x, a, b, c, d = map(float32, (x, a, b, c, d))
    return rounded(((a * x + b) * x + c) * x + d, "float32")


@op(horner_reference, rows=("x",), name="dot")
def horner(x, a, b, c, d, *, device=None):
    inputs = [arguments.floats(*pair) for pair in zip("xabcd", (x, a, b, c, d), strict=True)]
    y = result(inputs[0].shape, "float32")
    lower(elementwise.elementwise, Body(str(Path(__file__).with_name("horner.c"))), y, *inputs)
    return y


def take_reference(table, indices):
    rows = len(table)
    return table.astype(table.dtype.newbyteorder("="))[np.clip(indices, -rows, rows - 1), ...]


@op(take_reference, rows=("indices",), name="asarray")
def take(table, indices, *, device=None):
    table, indices = arrays.read("table", table), arrays.read("indices", indices)
    rows, bits = result(indices.shape + table.shape[1:], table.dtype), f"uint{8 * table.itemsize}"
    lower(elementwise.gather, Body("take.c"), rows.retyped(bits), table.retyped(bits), indices)
    return rows


def total_reference(x):
    return rounded(pairwise_sum(x), "float32")


@op(total_reference, rows=("x",), name="dot")
def total(x, *, device=None):
    terms = arguments.floats("x", x)
    lower(sums.pairwise_sum, sums.PLAIN, sum_ := result(terms.shape[:-1], "float32"), terms)
    return sum_
