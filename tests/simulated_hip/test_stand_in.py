"""The stand-in is worth something only if it fails when it should."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import xpu
from xpu.runtime import selfcheck, sources
from xpu.runtime.device import Site
from xpu.verification import runner

FILL = """#include "xpu.h"
XPU_IMPL_SIZED_KERNEL(64) fill(uint32_t* words, uint32_t value) { words[xpu_global_id(0)] = value; }
"""
SEVEN = np.uint32(7).tobytes()
ONE = (1, 1, 1)


@pytest.fixture
def hardware(simulated):
    """Of hip:0, which is current unless a test says otherwise."""
    return simulated["gfx906"]._site.hardware


@pytest.fixture
def fill(hardware):
    return hardware.load(hardware.compiler.compile(sources.with_header(FILL, {})), "fill")


def rebuilt(device):
    """The device with none of its kernels loaded."""
    return replace(device, _site=Site(device._site.hardware))


def test_it_catches_a_flipped_sign_flag(simulated, monkeypatch):
    right, wrong = "sudot4(true, a, false, b", "sudot4(false, a, true, b"
    assemble = sources.assemble
    monkeypatch.setattr(sources, "assemble", lambda *a: assemble(*a).replace(right, wrong))
    outcome = runner.check("dot_acc", [rebuilt(simulated["gfx1100"])], lambda: None)[0]
    assert outcome.variant == "sudot4"
    assert outcome.fault.startswith("int32 by uint32: result[0] is")


def test_it_catches_a_fused_multiply_add(simulated, monkeypatch):
    device = rebuilt(simulated["gfx906"])
    compiler = device._site.hardware.compiler
    flags = [flag for flag in compiler._flags if flag != "-ffp-contract=off"]
    monkeypatch.setattr(compiler, "_flags", flags)
    monkeypatch.setattr(compiler, "identity", f"{compiler.identity} fused")
    assert selfcheck.failures(device._site, device.features) == ["unfused multiply-add"]


def test_work_is_not_done_until_it_is_waited_for(hardware, fill):
    pointer, _ = hardware.allocate(256)
    host, queue = hardware.pin(256), hardware.queue()
    queue.launch(fill, ONE, (64, 1, 1), [pointer, SEVEN])
    queue.download(host, pointer, 0)
    assert set(host) == {0xA5}
    queue.wait()
    assert set(host.view(np.uint32)) == {7}


def test_it_refuses_arguments_of_the_wrong_size(hardware, fill):
    pointer, _ = hardware.allocate(256)
    for arguments in ([pointer], [pointer, bytes(8)]):
        with pytest.raises(AssertionError, match=r"takes \[8, 4\] bytes"):
            hardware.queue().launch(fill, ONE, ONE, arguments)


@pytest.mark.parametrize(("grid", "block"), [(ONE, (65, 1, 1)), ((0, 1, 1), ONE)])
def test_it_refuses_impossible_launches(hardware, fill, grid, block):
    with pytest.raises(xpu.Error, match="hipErrorInvalidConfiguration"):
        hardware.queue().launch(fill, grid, block, [None, SEVEN])


def test_it_refuses_pointers_that_are_freed_or_not_the_devices(hardware, fill):
    pointer, _ = hardware.allocate(256)
    host, queue = np.zeros(257, np.uint8), hardware.queue()
    with pytest.raises(xpu.Error, match="hipErrorInvalidValue"):
        queue.upload(pointer, 0, host)
    hardware.free(pointer)
    with pytest.raises(xpu.Error, match="hipErrorInvalidValue"):
        hardware.free(pointer)
    for address in (pointer, host.ctypes.data):
        with pytest.raises(xpu.Error, match="hipErrorIllegalAddress"):
            queue.launch(fill, ONE, ONE, [address, SEVEN])


def test_it_refuses_the_streams_and_kernels_of_another_gpu(simulated, hardware, fill):
    queue, other = hardware.queue(), simulated["gfx1100"]._site.hardware
    with contextlib.ExitStack() as stack:
        stack.callback(other.leave, other.enter())
        with pytest.raises(xpu.Error, match=r"hipErrorInvalid(Resource)?Handle"):
            queue.wait()
        with pytest.raises(xpu.Error, match="hipErrorNoBinaryForGpu"):
            other.queue().launch(fill, ONE, ONE, [None, SEVEN])
