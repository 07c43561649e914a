"""xpu keeps working among threads, signals, full memory and other libraries' settings."""

import numpy as np
import pytest

import xpu
from tests.support import needs, programs
from tests.support.compare import to_numpy


def play(scenario, device, *arguments, **env):
    done = programs.run("-m", "tests.server.scenarios", scenario, device.id, *arguments, **env)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def test_eight_threads_call_every_op_from_a_cold_start(real):
    play("threads", real)


def test_ctrl_c_ends_a_long_call_and_the_next_one_works(real):
    play("interrupt", real)


def test_calls_of_changing_shapes_hold_bounded_memory_and_kernels(real, request):
    play("many_calls", real, request.config.getoption("--calls"))


def test_results_hold_where_the_host_flushes_denormals(real, torch):
    play("flushed", real)


@pytest.mark.parametrize("masked", ["", "zerocopy"])
@pytest.mark.parametrize("name", ["cpu", "opencl_cpu"])
def test_memory_that_a_driver_would_claim_at_launch_is_an_error(request, name, masked):
    play("short_of_memory", request.getfixturevalue(name), XPU_DISABLE=masked)


def test_the_current_cuda_context_stays(gpu):
    if gpu.backend != "cuda":
        needs.missing("cuda", "the GPU is another vendor's")
    play("contexts", gpu)


def test_a_home_that_cannot_be_written(cpu, tmp_path):
    (file := tmp_path / "file").touch()
    code = "print(xpu.quantize([2.5], device='cpu'))"
    prelude = "import os; [os.environ.pop(n) for n in list(os.environ) if 'CACHE' in n]\n"
    assert programs.output_of(code, prelude, HOME=file / "home") == "[2]"


@pytest.mark.parametrize("home", ["numpy", "torch", "device"])
def test_a_result_that_cannot_fit_is_an_error_and_the_next_call_works(device, home):
    put = {
        "numpy": np.asarray,
        "torch": lambda host: needs.module("torch").from_numpy(host),
        "device": lambda host: xpu.asarray(host, device=device),
    }[home]
    column, row = put(np.ones((1 << 24, 1), np.int8)), put(np.ones((1, 1 << 24), np.int8))
    with pytest.raises(xpu.Error, match=r"out of memory|allocates at most"):
        xpu.matmul(column, row, device=device)
    assert to_numpy(xpu.dot_acc(row, row, device=device)).tolist() == [1 << 24]
