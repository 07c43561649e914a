"""A few rows by a large Weight, which Hopper streams in a kernel of its own."""

import numpy as np
import pytest

import xpu
from tests.support.compare import assert_same, to_numpy

# A block has one strip or several, which fit its ring or do not. The last strip and stage are cut.
SHAPES = [(1096, 4224), (6008, 2944), (300, 17_280), (17_000, 3200), (33_000, 128)]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_each_tile_and_its_tails(torch, n, k, bits):
    torch.manual_seed(0)
    weight = xpu.Weight(torch.randn(n, k, device="cuda") / 32, bits=bits)
    x = torch.randn(16, k, device="cuda")
    expected = xpu.reference.linear(to_numpy(x), weight)
    for m in (1, 7, 16):
        assert_same(xpu.linear(x[:m], weight), expected[:m])


@pytest.mark.parametrize(("dtype", "code"), [("int8", -128), ("uint8", 255)])
@pytest.mark.parametrize(("bits", "k"), [(8, 4224), (4, 4160)])
def test_the_extreme_codes_of_rows(torch, gpu, bits, k, dtype, code):
    rng = np.random.default_rng(0)
    w = rng.choice(np.float32([-1, 1, 0.3]), (1096, k))
    weight = xpu.Weight(w, bits=bits, rotate=False, device=gpu)
    for m in (1, 3):
        codes = np.where(rng.random((m, k)) < 0.9, code, 1).astype(dtype)
        x = xpu.Quantized(codes, np.ones((m, 1), np.float32))
        assert_same(xpu.linear(x, weight, device=gpu), xpu.reference.linear(x, weight))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("m", [1, 11])
def test_layers_that_prefetch_each_other_and_add_a_residual(torch, m, bits):
    torch.manual_seed(0)
    shapes = (4104, 2048), (2048, 4104)
    up, down = (xpu.Weight(torch.randn(*each, device="cuda") / 32, bits=bits) for each in shapes)
    x, bias = torch.randn(m, 2048, device="cuda").bfloat16(), torch.randn(2048, device="cuda")

    def layers(ops, x, bias):
        for _ in range(2):
            x = ops.add(x, ops.linear(ops.linear(x, up), down, bias))
        return x

    got = xpu.jit(lambda x, bias: layers(xpu, x, bias))(x, bias)
    assert_same(got, layers(xpu.reference, to_numpy(x), to_numpy(bias)))
