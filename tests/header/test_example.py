"""The kernels in examples/ against the same steps in NumPy."""

import numpy as np

import xpu
from tests.header import kernel
from tests.support.compare import assert_same
from xpu.verification.inputs import moderate


def test_the_block_matvec_gives_numpy_s_bits(driven):
    rows, blocks = 7, 77
    x = moderate((32 * blocks,), 1)
    w = xpu.reference.quantize_dynamic(moderate((rows, 32 * blocks), 2), block_size=32)
    q = xpu.reference.quantize_dynamic(x, block_size=32)
    dots = xpu.reference.dot_acc(w.values.reshape(rows, blocks, 32), q.values.reshape(blocks, 32))
    terms = np.pad(dots.astype(np.float32) * (w.scale * q.scale), ((0, 0), (0, -blocks % 32)))
    sums = sum(terms[:, first : first + 32] for first in range(0, blocks, 32))
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]

    y = np.zeros(rows, np.float32)
    arguments = w.values, w.scale, x, y, np.uint32(rows), np.uint32(blocks)
    matvec = kernel("../../examples/block_matvec.c", "block_matvec")
    matvec(*arguments, grid=2, block=128, device=driven)
    assert_same(y, sums[:, 0])


def test_a_user_s_softmax_has_the_bits_of_the_op(driven):
    x = moderate((8, 27), 1) / 8
    right = xpu.reference.softmax(x)
    kernel("../../examples/softmax.c", "softmax")(
        x, np.uint32(27), grid=2, block=128, device=driven
    )
    assert_same(x, right)
