"""A program's kernels compile side by side, and each of them once."""

import os
import threading

import numpy as np
import pytest

import xpu
from tests.support.recording import IdleDriver
from xpu.backends import cache, host
from xpu.runtime import dispatch
from xpu.runtime.device import Device, DeviceContext


@pytest.fixture
def device(monkeypatch):
    monkeypatch.delenv("XPU_COMPILERS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)
    monkeypatch.setattr(host, "cpu_quotas", lambda root: [])
    driver = IdleDriver("sm_80")
    driver.compiler = None
    driver.load = lambda binary, name, signature: binary
    return Device(
        "idle:0", "idle", "idle", "sm_80", dispatch.features_of("sm_80"), DeviceContext(driver)
    )


def softmax_twice(x):
    return xpu.softmax(xpu.cumsum(xpu.softmax(x)))


def test_kernels_compile_at_once_and_reach_their_own_launches(device, monkeypatch):
    sources, both = [], threading.Barrier(2, timeout=60)

    def compiled(compiler, source):
        sources.append(source)
        if len(sources) <= 2:
            both.wait()
        return source

    monkeypatch.setattr(cache, "compiled", compiled)
    xpu.jit(softmax_twice)(xpu.asarray(np.ones((4, 64), np.float32), device=device))
    first, *between, last = [launch.function for launch in device.context.driver.launches]
    assert first == last
    assert "xpu_kernel_softmax" in first
    assert sorted(sources) == sorted({first, *between})


def test_one_compiler_needs_no_thread(device, monkeypatch):
    threads = set()
    monkeypatch.setattr(cache, "compiled", lambda *_: threads.add(threading.current_thread()))
    x = xpu.asarray(np.ones((4, 64), np.float32), device=device)
    monkeypatch.setenv("XPU_COMPILERS", "many")
    with pytest.raises(ValueError, match="XPU_COMPILERS is 'many'"):
        xpu.softmax(x)
    monkeypatch.setenv("XPU_COMPILERS", "1")
    xpu.jit(softmax_twice)(x)
    assert threads == {threading.current_thread()}


def test_a_container_with_one_core_gets_one_compiler(device, monkeypatch):
    threads = set()
    monkeypatch.setattr(cache, "compiled", lambda *_: threads.add(threading.current_thread()))
    monkeypatch.setattr(host, "cpu_quotas", lambda root: [0.5])
    xpu.jit(softmax_twice)(xpu.asarray(np.ones((4, 64), np.float32), device=device))
    assert threads == {threading.current_thread()}


def test_a_compile_that_failed_is_tried_again(device, monkeypatch):
    def fail(compiler, source):
        raise xpu.Error("no memory")

    x = xpu.asarray(np.ones((4, 64), np.float32), device=device)
    monkeypatch.setattr(cache, "compiled", fail)
    with pytest.raises(xpu.Error, match="no memory"):
        xpu.softmax(x)
    monkeypatch.setattr(cache, "compiled", lambda compiler, source: source)
    xpu.softmax(x)
    assert "xpu_kernel_softmax" in device.context.driver.launches[-1].function
