"""Arithmetic, cache hints and atomics, through xpu.Kernel."""

import numpy as np

from tests.header import arithmetic, kernel
from tests.support.compare import assert_same
from xpu.verification.inputs import noise

HINTED = [
    (dtype, width) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "f4") for width in (1, 2, 4)
]
HINTED += [(dtype, width) for dtype in ("i8", "u8", "f8") for width in (1, 2)]


def test_arithmetic(driven):
    results = arithmetic.empty()
    run = kernel("arithmetic.c", "arithmetic")
    run(arithmetic.FLOATS, arithmetic.WORDS, results, grid=16, block=64, device=driven)
    assert_same(results, arithmetic.expected())


def test_each_hinted_access_moves_its_own_bytes_and_keeps_the_sign(best):
    source = noise((len(HINTED), 3, 16), "uint8", 1) & 0xBF | 0x80
    copies, negative = np.zeros_like(source), np.full(source.shape[:2], 7, np.int32)
    kernel("hints.c", "copies")(source, copies, negative, grid=1, block=1, device=best)
    sizes = np.array([np.dtype(dtype).itemsize * width for dtype, width in HINTED])
    assert_same(copies, source * (np.arange(16) < sizes[:, None, None]))
    assert negative.tolist() == [[dtype[0] != "u"] * 3 for dtype, _ in HINTED]


def test_vector_members_are_in_order_and_extend_their_sign(best):
    words = np.zeros(4, np.int32)
    kernel("hints.c", "members")(np.int8([-128, -1, 2, 127]), words, grid=1, block=1, device=best)
    assert words.tolist() == [127, 2, -1, -128]


def test_compare_and_swap_hands_out_each_number_once(best):
    groups, count = 32, 32 * 128
    narrow, wide, taken = np.zeros(2, "u4"), np.zeros(1, "u8"), np.zeros((count, 4), "u8")
    kernel("atomics.c", "contend")(narrow, wide, taken, grid=groups, block=128, device=best)
    assert (narrow.tolist(), wide.tolist()) == ([count, count], [count * 0x100000001])
    each = np.arange(count, dtype=np.uint64)
    assert_same(np.sort(taken, 0), np.stack([each, each * 0x100000001, each, each // groups], 1))
