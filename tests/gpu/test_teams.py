"""A few long rows get a cluster each, and some more of them one large group each."""

import pytest

import xpu
from tests.support import loops
from tests.support.compare import assert_same
from tests.support.layouts import resident
from xpu.core.dtypes import to_numpy
from xpu.verification.inputs import groups, moderate


@pytest.mark.parametrize("rows", [3, 64])
@pytest.mark.parametrize(
    ("length", "dtype"), [(4096, "float32"), (14336, "float32"), (5000, "float16")]
)
def test_few_long_rows(gpu, rows, length, dtype):
    x, gain = groups((rows, length), dtype, 1), moderate((length,), 2).astype(to_numpy(dtype))
    got = loops.feed(resident(x, gpu), resident(gain, gpu), rotate=True)
    assert_same(got, loops.feed_reference(x, gain, rotate=True))
    assert_same(xpu.log_softmax(x, device=gpu), xpu.reference.log_softmax(x))
