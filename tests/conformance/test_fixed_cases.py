"""The cases of `xpu verify`."""

import pytest

from tests.support.digests import check_digest
from xpu.runtime import dispatch
from xpu.verification import runner


@pytest.mark.parametrize(
    "op", [op for op, row in runner.ROWS.items() if row not in dispatch.GEMM_OPS]
)
def test_digests_are_pinned(op, device):
    check_digest(op, device)


def test_floats_around_each_rounding_and_saturation_edge(driven):
    edges = (0x3F000000, 0x42FF0000, 0x437F8000, 0x7F800000, 0xBF000000, 0xC3008000)
    batches = [bits // runner.FLOAT_BATCH for bits in edges]
    assert runner.check_floats(batches, [driven], lambda: None)[0].fault is None
