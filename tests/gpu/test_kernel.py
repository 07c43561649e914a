"""xpu.Kernel on torch and CuPy arrays."""

import numpy as np
import pytest

import xpu

ADD = xpu.Kernel(
    """#include "xpu.h"
    XPU_KERNEL add(XPU_GLOBAL const float* x, XPU_GLOBAL float* y, float term) {
      y[xpu_global_id(0)] = x[xpu_global_id(0)] + term;
    }""",
    "add",
)


def add(x, y, term):
    ADD(x, y, np.float32(term), grid=len(x) // 64, block=64)


def test_a_kernel_follows_the_stream_and_is_not_waited_for(torch):
    x, y = torch.zeros((2, 256), device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        add(x, y, 1)
        torch.cuda._sleep(200_000_000)
        add(x.fill_(3), y, 1)
        assert not side.query()
    side.synchronize()
    assert (y == 4).all()


def test_a_repeated_launch_takes_new_arrays_and_scalars(torch):
    for term in (1, 1, 2):
        x, y = torch.randn((2, 256), device="cuda")
        add(x, y, term)
        assert torch.equal(y, x + term)


def test_a_graph_captures_a_kernel(torch):
    x, y = torch.zeros((2, 256), device="cuda")
    add(x, y, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(x, y, 1)
    x.fill_(5)
    graph.replay()
    assert (y == 6).all()


def test_autograd_learns_of_a_write(torch):
    x, y = torch.ones(256, device="cuda", requires_grad=True), torch.ones(256, device="cuda")
    product = (x * y).sum()
    add(x, y, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_host_array_beside_a_cupy_array_is_copied_back(cupy):
    y = np.zeros(256, np.float32)
    add(cupy.ones(256, np.float32), y, 2)
    assert (y == 3).all()
