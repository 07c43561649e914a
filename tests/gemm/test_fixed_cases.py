"""The products' cases of `xpu verify`."""

import pytest

from tests.support.digests import check_digest
from xpu.runtime import dispatch


@pytest.mark.parametrize("op", dispatch.GEMM_OPS)
def test_digests_are_pinned(op, device):
    check_digest(op, device)
