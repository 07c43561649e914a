"""A repeated call on host arrays skips its planning, and must still see all that has changed."""

import numpy as np
import pytest

import xpu
from tests.support import needs
from tests.support.compare import assert_same
from tests.support.layouts import relaid
from xpu.runtime import call, plans
from xpu.verification.inputs import integers, moderate

OPS = {
    "quantize": lambda op, x: op("quantize", x, abs(x[:1, :1]) + 1),
    "rows": lambda op, x: op("quantize_dynamic", x),
    "tensor": lambda op, x: op("quantize_dynamic", x, per="tensor"),
    "cumsum": lambda op, x: op("cumsum", x.reshape(-1)),
    "linear": lambda op, x: op("linear", x, op("quantize_dynamic", x), x[:, 0].copy()),
    "search": lambda op, x: op("search", x, op("quantize_dynamic", x), 3),
}


@pytest.mark.parametrize("name", OPS)
def test_each_call_takes_its_own_arrays(cpu, name):
    def ours(op, *arguments, **options):
        return getattr(xpu, op)(*arguments, **options, device=cpu)

    def reference(op, *arguments, **options):
        return getattr(xpu.reference, op)(*arguments, **options)

    layouts = [{}, {}, {"skip": 16}, {"skip": 4}, {"skip": 4}, {"skip": 1}, {"skip": 1}]
    for seed, layout in enumerate([*layouts, {"swap": True}, {"swap": True}]):
        x = relaid(moderate((70, 144), seed) * (seed + 1), **layout)
        assert_same(OPS[name](ours, x), OPS[name](reference, x))


def test_a_repeated_call_is_not_planned_again(cpu, monkeypatch):
    if cpu._site.hardware.share_alignment > plans.ALIGNMENT:
        needs.missing("pocl", "only PoCL takes host arrays at any address")
    a, b = integers((20, 64), "int8", 1), integers((64, 30), "int8", 3)
    xpu.matmul(a.copy(), b.copy(), device=cpu)
    monkeypatch.delattr(call.Call, "__enter__")
    assert_same(xpu.matmul(a, b, device=cpu), xpu.reference.matmul(a, b))


def test_a_repeated_call_still_refuses_a_bad_out(cpu):
    words = np.ones(1024, np.int32)
    for _ in range(2):
        xpu.dot_acc(words[:256], 1, out=words[512:768], device=cpu)
    with pytest.raises(ValueError, match="out overlaps a"):
        xpu.dot_acc(words[:256], 1, out=words[128:384], device=cpu)
    words.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        xpu.dot_acc(words[:256], 1, out=words[512:768], device=cpu)
