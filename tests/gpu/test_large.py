"""Every op past 2^32 elements. Only the last elements differ, so an index that wraps is seen."""

import fcntl
import tempfile
from pathlib import Path

import pytest

import xpu
from tests.support import needs

ROWS = (1 << 26) + 3  # of 64


@pytest.fixture
def ones(torch):
    """Makes arrays of ones whose last row is twos. Parallel tests take turns with the memory."""
    if torch.cuda.mem_get_info()[1] < 70 << 30:
        needs.missing("large-gpu", "this GPU has less than 70 GiB")

    def make(dtype, shape=(ROWS, 64)):
        x = torch.ones(shape, dtype=getattr(torch, dtype), device="cuda")
        x[-1] = 2
        return x

    with Path(tempfile.gettempdir(), "xpu-large-tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield make
        torch.cuda.empty_cache()


def assert_ends(x, usual, last):
    assert [end.item() for end in x[:-1].aminmax()] == [usual, usual]
    assert (x[-1] == last).all()


def test_quantize_and_dequantize(ones):
    assert_ends(xpu.quantize(ones("float16")), 1, 2)
    assert_ends(xpu.dequantize(ones("int8"), 3.0, dtype="float16"), 3, 6)


def test_quantize_dynamic(ones):
    q = xpu.quantize_dynamic(ones("float16").mul_(127))
    assert_ends(q.values, 127, 127)
    assert_ends(q.scale, 1, 2)
    for per in ("tensor", "column"):
        assert_ends(xpu.quantize_dynamic(ones("float16"), per=per).values, 64, 127)


def test_packing(ones):
    words = xpu.pack(ones("int8").T.contiguous().T)
    assert_ends(words, 0x01010101, 0x02020202)
    assert_ends(xpu.unpack(words.T.contiguous().T), 1, 2)


def test_dot_acc(ones):
    q = ones("int8")
    assert_ends(xpu.dot_acc(q, q), 64, 256)
    assert xpu.dot_acc(q.view(-1), q.view(-1)).item() == 2 * 64 + 256
    assert_ends(xpu.dot_acc(ones("int32"), 3), 3, 6)


def test_float_dots(ones):
    x = ones("float16").view(ROWS, 32, 2)
    assert_ends(xpu.dot(x, x), 2, 8)
    assert_ends(xpu.dot2add(x, x, 1.0), 3, 9)


def test_cumsum(ones):
    sums = xpu.cumsum(ones("int32").view(-1))
    assert sums[(1 << 32) - 1 :: 64].tolist() == [0, 64, 128, 256]
    del sums
    assert_ends(xpu.cumsum(ones("float16"))[:, -1], 64, 128)


def test_products(ones):
    rows = ones("int8")
    assert xpu.search(rows[0], rows, 3)[1].tolist() == [ROWS - 1, 0, 1]
    assert_ends(xpu.matmul(rows, rows[0]), 64, 128)
    assert_ends(xpu.matmul(rows[-65537:], rows[:65540].T), 64, 128)
    weight = xpu.Quantized(rows[:64], 1.0)
    assert_ends(xpu.linear(ones("float16").mul_(127), weight), 64 * 127, 128 * 127)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_result_that_the_gpu_cannot_hold(request, library):
    module = request.getfixturevalue(library)
    where = {"device": "cuda"} if library == "torch" else {}
    column = module.ones((1 << 20, 1), dtype=module.int8, **where)
    with pytest.raises(xpu.Error, match="out of memory"):
        xpu.matmul(column, column.T)
    assert xpu.matmul(column.T, column).item() == 1 << 20
