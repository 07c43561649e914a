"""Hopper's kernel for a few rows by a large Weight, planned and compiled without a GPU."""

import pytest

import xpu
from tests.compiled import nvidia
from tests.support import needs
from tests.support.recording import empty, idle_device, kernels_of, launches_of

FILE = "gemm/few_rows/gemm.c"
LAYERS = [(4096, 14336), (28672, 4096), (6144, 4096)]  # of Llama 3 8B


@pytest.mark.parametrize(("n", "k"), LAYERS if needs.THOROUGH else LAYERS[:1])
@pytest.mark.parametrize(("bits", "m"), [(8, 16), (4, 1), (4, 16)])
def test_it_needs_no_local_memory(bits, m, n, k):
    def work(device):
        weight = xpu.Weight(empty(device, (n, k), "bfloat16"), bits=bits)
        x, residual = (empty(device, (m, length), "float32") for length in (k, n))
        xpu.jit(lambda: xpu.add(residual, xpu.linear(x, weight)))()

    product = kernels_of("sm_90", work)[-1]
    assert product.file == FILE
    assert nvidia.compile_all("sm_90", product.source) == [0]


@pytest.mark.parametrize("bits", [8, 4])
def test_each_launch_gets_the_bounds_of_the_next_weight(bits):
    device = idle_device("sm_90")
    shapes = (4096, 2048), (2048, 4096), (6144, 2048)
    weights = [xpu.Weight(empty(device, shape, "bfloat16"), bits=bits) for shape in shapes]

    def layers(x):
        for weight in weights:
            x = xpu.linear(x, weight)
        return x

    launches = launches_of(device, lambda: xpu.jit(layers)(empty(device, (1, 2048), "float32")))
    products = [launch for launch in launches if launch.function.file == FILE]
    assert len(products) == len(shapes)
    for product, later, (n, k) in zip(products, products[1:], shapes[1:], strict=False):
        slot, start = later.pointers[later.function.operands.index("b")]
        num_bytes = n * k if bits == 8 else n * k * 9 // 16
        assert product.pointers[-2:] == ((slot, start), (slot, start + num_bytes))
    assert products[-1].pointers[-2:] == ((0, 0), (0, 0))
