"""The CPU backend's thread pool."""

import numpy as np
import pytest

import xpu
from tests.support.programs import output_of
from xpu.backends import host
from xpu.backends.cpu import cores

PRELUDE = """
import os, signal, threading, time
import numpy as np, xpu
from tests.support.compare import assert_same
os.environ["XPU_DEVICE"] = "cpu:0"
x = np.random.default_rng(0).standard_normal((700, 600), np.float32)
weight = xpu.reference.quantize_dynamic(x)
right = xpu.reference.linear(x, weight)
def check(): assert_same(xpu.linear(x, weight), right)
def threads(): return len(os.listdir("/proc/self/task"))
"""

# A launch that never ends, so that the order of events decides these tests, and not a clock.
WAITING = (
    PRELUDE
    + '''
SOURCE = """#include "xpu.h"
XPU_KERNEL nap(volatile uint32_t* state) {
  xpu_atomic_add_u32(state, 1);
  for (int i = 0; i < 100000 && !state[1]; i++) {}
}"""
state = np.zeros(16, np.uint32)
def nap(): xpu.Kernel(SOURCE, "nap")(state, grid=(1 << 30, 1 << 10), block=1, device="cpu:0")
def once_it_runs(action):
    def wait():
        while state[0] < 1000: time.sleep(0.001)
        action()
    threading.Thread(target=wait).start()
'''
)


@pytest.mark.parametrize("count", [1, 3, 19])
def test_results_do_not_depend_on_the_threads(cpu, count):
    code = """
        before = threads()
        check()
        assert_same(xpu.search(x, weight, 5), xpu.reference.search(x, weight, 5))
        assert_same(xpu.cumsum(x.ravel()), xpu.reference.cumsum(x.ravel()))
        print(threads() - before)
    """
    assert output_of(code, PRELUDE, XPU_THREADS=count) == str(count - 1)


def test_small_work_is_one_group_which_the_caller_runs(cpu, monkeypatch):
    launches = []
    weight = xpu.quantize_dynamic(x := np.ones((384, 384), np.float32), device=cpu)
    monkeypatch.setattr(cpu.context.driver, "launch", lambda run, *_: launches.extend(run))
    xpu.linear(x[:16], weight, device=cpu), xpu.search(x[0], weight, 10, device=cpu)
    assert {each.grid for each in launches} == {(1, 1, 1)}


def test_idle_workers_sleep(cpu):
    code = """
        before = set(os.listdir("/proc/self/task"))
        check()
        def state(task): return open(f"/proc/self/task/{task}/stat").read().split()[2]
        workers, deadline = set(os.listdir("/proc/self/task")) - before, time.time() + 60
        while {*map(state, workers)} != {"S"} and time.time() < deadline: time.sleep(0.01)
        print(*map(state, workers))
    """
    assert output_of(code, PRELUDE, XPU_THREADS=3) == "S S"


def test_a_child_that_is_forked_in_the_middle_of_a_job_has_a_pool_of_its_own(cpu):
    code = """
        def fork():
            if not os.fork():
                before = threads()
                check()
                os._exit(threads() - before)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
            os._exit(0)
        once_it_runs(fork), nap()
    """
    assert output_of(code, WAITING, XPU_THREADS=3) == "2"


def test_another_thread_and_ctrl_c_get_through_a_launch_that_would_take_years(cpu):
    code = """
        once_it_runs(lambda: (check(), os.kill(os.getpid(), signal.SIGINT)))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            nap()
        except KeyboardInterrupt:
            started = int(state[0])
            check()
            print(state[0] == started)
    """
    assert output_of(code, WAITING, XPU_THREADS=3) == "True"


def test_short_of_memory_it_does_without_threads_and_names_the_stacks(cpu):
    code = """
        import resource
        source = '#include "xpu.h"\\nXPU_KERNEL mark(int* p) { p[xpu_global_id(0)] += 1; }'
        kernel, p = xpu.Kernel(source, "mark"), np.zeros(1 << 22, np.int32)
        kernel(p, grid=1, block=1, device="cpu:0")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), limits[1]))
        kernel(p, grid=len(p), block=1, device="cpu:0")
        try:
            kernel(p, grid=2, block=2, device="cpu:0")
        except xpu.Error as error:
            print(p.sum() - len(p), "stacks" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        kernel(p, grid=2, block=2, device="cpu:0")
        print(p.sum() - len(p))
    """
    assert output_of(code, XPU_THREADS=64).split() == ["1", "True", "5"]


def test_workers_keep_denormals_and_the_caller_its_mode(cpu, torch):
    code = """
        import torch
        codes = np.ones(1 << 21, np.int8)
        tiny = np.full(codes.shape, 3, np.uint32).view(np.float32)
        torch.set_flush_denormal(True)
        print(set(xpu.dequantize(codes, tiny).view(np.uint32).tolist()), tiny[0] * np.float32(2))
    """
    assert output_of(code, PRELUDE, XPU_THREADS=3) == "{3} 0.0"


@pytest.mark.parametrize("asked", ["0", "-1", "two", "1e3", "9" * 5000])
def test_a_bad_thread_count_is_named(monkeypatch, asked):
    monkeypatch.setenv("XPU_THREADS", asked)
    with pytest.raises(ValueError, match=r"XPU_THREADS is .* from 1 to 1024"):
        cores.threads()


def test_the_pool_is_no_larger_than_the_quota(monkeypatch):
    monkeypatch.delenv("XPU_THREADS", raising=False)
    monkeypatch.setattr(host, "cpu_quotas", lambda root: [64.0, 0.5])
    assert cores.threads() == 1
