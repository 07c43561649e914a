"""What is particular to the HIP backend, through the real hip-python."""

import importlib
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import xpu
from tests.simulated_hip import ARCHITECTURES
from tests.support.compare import assert_same
from xpu.runtime import report

X = np.linspace(-200, 200, 4099, dtype=np.float32)


@pytest.fixture
def hip(simulated):
    return importlib.import_module("xpu.backends.hip.bindings").hip


def test_the_report_gives_each_gpu_its_dot(simulated):
    found = report.of_machine()["devices"][:3]
    assert [(d["id"], d["arch"], d["memory"], d["variants"]["dot_acc"]) for d in found] == [
        ("hip:0", "gfx906", 1 << 30, "sdot4"),
        ("hip:1", "gfx1030", 1 << 30, "sdot4"),
        ("hip:2", "gfx1100", 1 << 30, "sudot4"),
    ]
    assert simulated["gfx906"]._site.hardware.facts.units == 4
    assert tuple(simulated) == ARCHITECTURES


def test_the_current_device_stays_the_callers(hip):
    hip.hipSetDevice(1)
    try:
        assert_same(xpu.quantize(X, device="hip:2"), xpu.reference.quantize(X))
        assert hip.hipGetDevice()[1] == 1
    finally:
        hip.hipSetDevice(0)


def test_arrays_move_between_gpus_and_do_not_mix(simulated):
    first = xpu.asarray(X, device="hip:0")
    second = xpu.asarray(first, device="hip:2")
    assert_same(second, X)
    with pytest.raises(ValueError, match="x is on hip:0 and scale is on hip:2"):
        xpu.quantize(first, second)


def test_dlpack_says_rocm_and_shares_the_memory(simulated):
    array = xpu.asarray(X, device="hip:1")
    assert array.__dlpack_device__() == (10, 1)
    codes = xpu.quantize(SimpleNamespace(__dlpack__=array.__dlpack__))
    assert codes.device.id == "hip:1"
    assert_same(codes, xpu.reference.quantize(X))


def test_out_of_memory_is_an_error_that_leaves_no_trace(hip):
    held = xpu.asarray(np.zeros(1 << 26, np.uint8), device="hip:0")
    with pytest.raises(xpu.Error, match="hipErrorOutOfMemory"):
        xpu.asarray(np.broadcast_to(np.uint8(0), (1 << 30) - 512), device="hip:0")
    assert not hip.hipGetLastError()[0]
    assert not np.asarray(held).any()


def test_a_grid_that_would_wrap_around_is_refused(simulated):
    kernel = simulated["gfx906"]._site.function("selfcheck.c", "selfcheck", {})
    queue = simulated["gfx906"]._site.hardware.queue()
    with pytest.raises(xpu.Error, match="16777216 groups of 256 along x"):
        queue.launch(kernel, (1 << 24, 1, 1), (256, 1, 1), [None, None])


@pytest.fixture
def cupy(hip, monkeypatch):
    """As much of a ROCm build of CuPy as xpu uses, with a side stream as the current one."""

    class Array:
        device = SimpleNamespace(id=0)

        def __init__(self, shape, dtype):
            host = np.empty(shape, dtype)
            self.shape, self.dtype, self.strides = host.shape, host.dtype, host.strides
            self.data = SimpleNamespace(ptr=int(hip.hipMalloc(host.nbytes)[1]), device_id=0)

        def transpose(self, axes):
            assert axes == sorted(axes)
            return self

    stream = SimpleNamespace(ptr=int(hip.hipStreamCreateWithFlags(1)[1]))
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(is_hip=True),
        Device=nullcontext,
        get_current_stream=lambda device: stream,
    )
    module = SimpleNamespace(ndarray=Array, empty=Array, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", module)
    yield module
    del sys.modules["xpu.arrays.cupy_kind"]


def test_a_librarys_arrays_are_used_in_place_on_its_stream(simulated, cupy):
    hardware = simulated["gfx906"]._site.hardware
    queue = hardware.queue(cupy.cuda.get_current_stream(0).ptr)
    source, codes = hardware.pin(X.nbytes), hardware.pin(X.size)
    for values in (X, -X):  # The second call is a replay.
        x = cupy.empty(X.shape, X.dtype)
        source[:] = 0
        queue.upload(x.data.ptr, 0, source)
        result = xpu.quantize(x, 0.7)
        source[:] = values.view(np.uint8)  # Too late, had the call waited for the stream.
        queue.download(codes, result.data.ptr, 0)
        queue.wait()
        assert_same(codes.view(np.int8), xpu.reference.quantize(values, 0.7))
