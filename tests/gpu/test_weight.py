"""A Weight follows the stream of x, wherever it came from. And layers of real sizes."""

import numpy as np
import pytest

import xpu
from tests.support.compare import assert_same, to_numpy
from xpu.ops.weight import Weight

SLOW = 200_000_000  # cycles: about a tenth of a second


@pytest.fixture(params=["a tensor", "the host", "a state"])
def weight(request, torch, gpu):
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        w = torch.randn(72, 200, device="cuda")
        made = Weight(w.cpu() if request.param == "the host" else w, bits=4, device=gpu)
    return Weight.from_state(made.state(), gpu) if request.param == "a state" else made


def test_a_call_follows_the_stream_and_does_not_wait(torch, weight):
    x = torch.zeros(5, 200, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        xpu.linear(x.fill_(1), weight)
        torch.cuda.synchronize()
        torch.cuda._sleep(SLOW)
        y = xpu.linear(x.fill_(3), weight)
        assert not side.query()
    side.synchronize()
    assert y.is_cuda
    assert_same(y, xpu.reference.linear(to_numpy(x), weight))


def test_a_graph_captures_it_alone_and_in_jit(torch, weight):
    x = torch.randn(5, 200, device="cuda")
    calls = (lambda x: xpu.linear(x, weight), xpu.jit(lambda x: xpu.linear(x, weight)))
    for call in calls:
        call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call(x) for call in calls]
    x.normal_()
    graph.replay()
    for result in results:
        assert_same(result, xpu.reference.linear(to_numpy(x), weight))


def test_one_from_cupy_gives_cupy_arrays(cupy):
    w = cupy.random.default_rng(0).standard_normal((72, 200), np.float32)
    weight = Weight(w)
    assert isinstance(xpu.dequantize(weight), cupy.ndarray)
    assert_same(
        xpu.linear(w, weight), xpu.reference.linear(w.get(), Weight(w.get(), device="numpy"))
    )


def _as_quantized(torch, weight):
    """The same codes, which then go through the other kernels."""
    scale = torch.from_numpy(weight.state()["scale"]).cuda()
    return xpu.Quantized((xpu.dequantize(weight) / scale).round().to(torch.int8), scale)


@pytest.mark.parametrize("n", [1000, 7000, 14330, 28_000])
def test_each_tile_of_four_bits_and_its_tail(torch, n):
    weight = Weight(torch.randn(n, 2112, device="cuda") / 32, bits=4, rotate=False)
    plain = _as_quantized(torch, weight)

    def layer(x, w, residual):
        return xpu.add(xpu.silu(xpu.linear(x, w)), residual)

    for m in (1, 13, 30, 100, 700):
        x, residual = (torch.randn(m, k, device="cuda").bfloat16() for k in (2112, n))
        assert torch.equal(xpu.jit(layer)(x, weight, residual), layer(x, plain, residual))


@pytest.mark.parametrize(("n", "k"), [(41_992, 100), (41_992, 2112), (4008, 2368)])
@pytest.mark.parametrize("m", [1, 30, 64, 2500])
def test_a_large_weight_in_eight_bits(torch, m, n, k):
    """Few rows stream it. Many store one tile of 16-bit results during the next."""
    weight = Weight(torch.randn(n, k, device="cuda") / 32, rotate=False)
    plain = _as_quantized(torch, weight)
    x, bias = torch.randn(m, k, device="cuda"), torch.randn(n, device="cuda")
    expected = xpu.linear(x, plain, bias).half()
    assert torch.equal(xpu.linear(x, weight, bias, dtype="float16"), expected)


@pytest.mark.parametrize(("n", "k"), [(1096, 4160), (4008, 2368), (6008, 4160), (8200, 704)])
def test_few_rows_in_each_narrow_tile(torch, n, k):
    weight = Weight(torch.randn(n, k, device="cuda") / 32, rotate=False)
    plain = _as_quantized(torch, weight)
    for m in (1, 7, 16):
        x = torch.randn(m, k, device="cuda")
        for rows in (x, xpu.quantize_dynamic(x)):
            assert torch.equal(xpu.linear(rows, weight), xpu.linear(rows, plain))
