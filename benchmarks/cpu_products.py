"""matmul and linear on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.on_host import onnx_session
from benchmarks.products import INT_MM, linear_work, matmul_work
from benchmarks.work import CPU, Run, Work
from xpu.backends import cache
from xpu.backends.base import POINTER, Launch, Signature
from xpu.core.dtypes import CODES
from xpu.runtime import choice, dispatch, sources

PEAK = "the instructions' peak"


def _cpu_has(word: str) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and word in info.read_text()


def _variant() -> dispatch.Variant:
    return dispatch.variant("matmul", choice.named(CPU).features)


def _peak(macs: int) -> Run:
    """As many multiply-adds, in registers, on every thread."""
    driver, count = choice.named(CPU).context.driver, np.array([macs], np.uint64)
    source = sources.assemble(
        str(Path(__file__).with_name("peak.c")), {"A_SIGNED": 1, "B_SIGNED": 1}
    )
    binary = cache.compiled(driver.compiler_for(_variant().isa), source)
    function = driver.load(binary, "peak", Signature((POINTER,), True))
    launch = Launch(function, (16 * driver.info.units, 1, 1), (1, 1, 1), ((0, 0),), b"")
    return lambda: driver.launch([launch], [count.ctypes.data], 0)


def _onnxruntime(a: torch.Tensor, b: torch.Tensor) -> Run:
    """Its fastest form takes an unsigned A with a zero point, and a row-major B."""
    session = onnx_session("""
        matmul (uint8[M, K] a, int8[K, N] b) => (int32[M, N] y) <uint8 zero = {128}> {
            y = MatMulInteger(a, b, zero)
        }""")
    inputs = {"a": a.numpy().view(np.uint8) ^ 128, "b": b.contiguous().numpy()}
    return lambda: session.run(None, inputs)[0]


def _matmul(side: int, *dtypes: torch.dtype) -> Work:
    """Peers take the same bytes as signed. Only those that are exact set a target."""
    a, b = torch.randint(-128, 128, (2, side, side), dtype=torch.int8)
    peers: dict[str, Run] = {INT_MM: partial(torch._int_mm, a, b.T)}
    peers["onnxruntime"] = _onnxruntime(a, b.T)
    exact = (a[:64].double() @ b.T.double()).int()
    fair = [name for name, run in peers.items() if torch.equal(torch.as_tensor(run())[:64], exact)]
    if _cpu_has("amx_int8"):  # The peers use it, even where xpu may not.
        is_compared = _variant().name == "amx" and side == 4096
        fair = [name for name in fair if is_compared and name == INT_MM]
    targets = {name: float(name in fair) for name in peers}
    work = matmul_work(a.view(dtypes[0]), b.view(dtypes[1]).T, {}, {**targets, PEAK: 0})
    return replace(work, yardsticks={**peers, PEAK: _peak(side**3)})


def _linear(m: int, k: int, n: int, target: float) -> Work:
    x, weight = torch.randn(m, k), torch.randn(n, k) * k**-0.5
    work = linear_work(x, weight, "torch float32", target)
    peers: dict[str, Run] = {
        **work.peers,
        "NumPy float32": partial(np.matmul, x.numpy(), weight.numpy().T),
    }
    work = replace(work, peers=peers, targets=dict.fromkeys(peers, target))
    if m < 256:
        return work
    return replace(work, yardsticks={PEAK: _peak(m * k * n)}, targets={**work.targets, PEAK: 0})


def cpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    for side, first, second in itertools.product((1024, 4096), CODES, CODES):
        dtypes = getattr(torch, first), getattr(torch, second)
        yield f"matmul {side}^3, {first} by {second}", partial(_matmul, side, *dtypes)
    widened = 1.3 if _cpu_has("GenuineIntel") else 1.6
    many = widened if _variant().name in ("avx512", "avx2", "portable") else 3.2
    for m, k, n, target in ((1, 4096, 4096, 3.5), (256, 4096, 4096, many), (16, 384, 384, 1)):
        yield f"linear {m} x {k} x {n}", partial(_linear, m, k, n, target)
