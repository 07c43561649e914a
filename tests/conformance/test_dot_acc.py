import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import EXTENTS, any_layout, broadcasting_to, relaid, seeds, shapes
from xpu.core.dtypes import CODES, WORDS
from xpu.verification.inputs import integers


@st.composite
def operands(draw, shape, dtypes, vector=()):
    own = draw(st.just(shape) | broadcasting_to(shape))[draw(st.integers(0, min(len(shape), 1))) :]
    return draw(any_layout(integers(own + vector, draw(st.sampled_from(dtypes)), draw(seeds))))


@given(st.data(), checks, shapes())
def test_words_in_any_form(device, data, check, shape):
    a, b, c = (data.draw(operands(shape, WORDS)) for _ in range(3))
    check("dot_acc", device, a=a, b=b, c=c)


@given(st.data(), checks, shapes(max_rank=3, max_size=300), st.sampled_from(EXTENTS))
def test_vectors_in_any_form(device, data, check, shape, length):
    a, b = (data.draw(operands(shape, CODES, (length,))) for _ in range(2))
    check("dot_acc", device, a=a, b=b, c=data.draw(operands(shape, WORDS)))


@pytest.mark.parametrize("skip", [0, 3])
def test_long_vectors_whose_alignments_may_differ(device, skip):
    a = relaid(integers((2, 100_003), "int8", 1), skip=1)
    b = relaid(integers((2, 100_003), "uint8", 2), skip=1 + skip)
    check_resident("dot_acc", device, a=a, b=b, c=7)


def test_long_vectors_that_lie_in_columns(device):
    a = integers((5003, 8), "int8", 3).T
    check("dot_acc", device, a=a, b=a[::-1], c=integers((8,), "int32", 4))


@pytest.mark.parametrize("shape", [(3, 0), (0, 5), (0,)])
def test_empty_operands(device, shape):
    check("dot_acc", device, a=np.zeros(shape, np.int8), b=np.zeros(shape, np.uint8), c=-9)


@pytest.mark.parametrize(("dtype", "shape"), [("int32", (3,)), ("int8", (3, 40_000))])
def test_out_may_be_the_accumulator(device, dtype, shape):
    a, c = integers(shape, dtype, 5), integers((3,), "int32", 6)
    expected = xpu.reference.dot_acc(a, a, c)
    assert xpu.dot_acc(a, a, c, out=c, device=device) is c
    assert_same(c, expected)


def test_words_agree_with_their_bytes(device):
    a, b = integers((50, 4), "int8", 7), integers((50, 4), "uint8", 8)
    words = xpu.dot_acc(xpu.pack(a, device=device), xpu.pack(b, device=device), device=device)
    assert words[:, 0].tolist() == (a.astype(int) * b).sum(axis=1).tolist()
