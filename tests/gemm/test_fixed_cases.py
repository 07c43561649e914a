"""The products' cases of `xpu verify`."""

import pytest

from tests.support.digests import check_digest
from xpu.runtime import dispatch
from xpu.verification.cases import ROWS


@pytest.mark.parametrize("op", [op for op, row in ROWS.items() if row in dispatch.GEMM_OPS])
def test_digests_are_pinned(op, device):
    check_digest(op, device)
