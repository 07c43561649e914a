"""The cases of `xpu verify`. Users compare these digests between machines and releases."""

import pytest

from xpu import dispatch
from xpu.verification import runner

DIGESTS = {
    "quantize": "8c0c3784d58c9a9e",
    "dequantize": "4bd35c0807803f6f",
    "quantize_dynamic": "bbd33ab18bcbe5e1",
    "dot": "27a7727a60b9d0ad",
    "dot2add": "821f742397222d91",
    "cumsum": "c2a11be7bb555d45",
    "pack": "131eebb3dc34d58a",
    "unpack": "c237bf841cddfb0c",
    "dot_acc": "91234e76250c9c2d",
    "asarray": "bda4fcda77d5e646",
}


@pytest.mark.parametrize("op", dispatch.OPS)
def test_digests_are_pinned(op, device):
    outcome = runner.check(op, [device], lambda: None)[0]
    assert (outcome.fault, outcome.digest) == (None, DIGESTS[op])


def test_floats_around_each_rounding_and_saturation_edge(driven):
    edges = (0x3F000000, 0x42FF0000, 0x437F8000, 0x7F800000, 0xBF000000, 0xC3008000)
    batches = [bits // runner.FLOAT_BATCH for bits in edges]
    assert runner.check_floats(batches, [driven], lambda: None)[0].fault is None
