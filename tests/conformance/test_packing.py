import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, checks
from tests.support.layouts import any_layout, seeds, shapes
from xpu.core.dtypes import CODES, WORDS
from xpu.verification.inputs import integers


@given(st.data(), checks, shapes(1, max_size=5000), st.sampled_from(CODES), seeds)
def test_pack_in_any_layout(device, data, check, shape, dtype, seed):
    q = integers((*shape[:-1], 4 * shape[-1]), dtype, seed)
    check("pack", device, q=data.draw(any_layout(q)))


@given(st.data(), checks, shapes(max_size=5000), st.sampled_from(WORDS), seeds)
def test_unpack_in_any_layout(device, data, check, shape, dtype, seed):
    check("unpack", device, words=data.draw(any_layout(integers(shape, dtype, seed))))


def test_both_are_views_where_the_layout_allows(device):
    q = integers((6, 16), "int8", 1)[::2, 4:12]
    words = xpu.pack(q, device=device)
    assert np.shares_memory(words, q)
    assert np.shares_memory(xpu.unpack(words, device=device), q)


def test_out_is_filled_even_where_a_view_would_do(device):
    q, out = integers((6, 16), "uint8", 2), np.zeros((6, 4), np.uint32)
    assert xpu.pack(q, out=out, device=device) is out
    assert_same(xpu.unpack(out, out=np.zeros_like(q), device=device), q)
