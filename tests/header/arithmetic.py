"""The input of arithmetic.c, and its results by the reference."""

import itertools

import numpy as np

from xpu import reference
from xpu.core import dtypes
from xpu.reference.elementary import evaluate
from xpu.reference.floats import fma, rounded
from xpu.verification.inputs import extremes, floats, integers, moderate

ROWS = 1024
FLOATS = np.concatenate(
    [floats((512, 8), "float32", 1), extremes((256, 8), 7), moderate((256, 8), 8)]
)
WORDS = integers((ROWS, 8), "uint32", 9)


def _extreme(pick, join, a, b):
    bits = join(a.view(np.uint32), b.view(np.uint32)).view(np.float32)
    return np.where(a == b, bits, np.where(np.isnan(a), b, np.where(np.isnan(b), a, pick(a, b))))


@np.errstate(all="ignore")
def expected():
    a, b, halves = FLOATS[:, 0], FLOATS[:, 4], WORDS.view(np.float16)
    floats = [
        *(reference.dot(FLOATS[:, :n], FLOATS[:, 4 : 4 + n]) for n in (2, 3, 4)),
        reference.dot2add(halves[:, :2], halves[:, 2:4], FLOATS[:, 2]),
        _extreme(np.minimum, np.bitwise_or, a, b),
        _extreme(np.maximum, np.bitwise_and, a, b),
        *(a / b, np.sqrt(abs(a)), halves[:, 0], halves[:, 0].view(dtypes.to_numpy("bfloat16"))),
    ]
    names = "exp", "exp2", "log", "tanh", "erf", "sin", "cos"
    math = [*(evaluate(name, a / 8) for name in names), fma(*FLOATS.T[:3])]
    signs = itertools.product(dtypes.WORDS, repeat=2)
    columns = [
        *(rounded(column, "float32").view(np.uint32) for column in floats),
        *(rounded(a, dtype).view(np.uint16) for dtype in ("float16", "bfloat16")),
        *(reference.quantize(a, dtype=dtype) for dtype in dtypes.CODES),
        *(reference.pack(reference.quantize(FLOATS[:, :4], dtype=t))[:, 0] for t in dtypes.CODES),
        *(
            reference.dot_acc(WORDS[:, 0].view(s), WORDS[:, 1].view(t), WORDS[:, 2])
            for s, t in signs
        ),
        *(rounded(column, "float32").view(np.uint32) for column in math),
    ]
    return np.stack([column.astype(np.uint32) for column in columns], axis=1)


def empty():
    return np.zeros((ROWS, 28), np.uint32)
