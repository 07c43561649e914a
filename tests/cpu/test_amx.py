"""AMX's kernels on a stand-in for its instructions. A CPU that has them runs tests/gemm too,
and the tests here of Linux's permission."""

import subprocess
import sys

import numpy as np
import pytest

import xpu
from tests.cpu import amx_stand_in
from tests.support import needs, programs
from tests.support.compare import assert_same, check
from tests.support.digests import check_digest
from xpu.runtime import dispatch
from xpu.verification.attention_cases import operands
from xpu.verification.cases import ROWS
from xpu.verification.inputs import integers, moderate


def with_amx(features):
    if "amx" in dispatch.disabled_features():
        needs.missing("amx", "XPU_DISABLE names it")
    device = amx_stand_in.device(features)
    assert dispatch.variant("matmul", device.features).name == "amx"
    return device


@pytest.fixture(scope="module")
def amx(cpu):
    return with_amx(cpu.features)


def check_products(device, signs):
    """Few rows go to VNNI. More leave a band, a tile, a panel and a step along K part full."""
    for m, n, k in (9, 33, 3), (17, 64, 64), (35, 97, 130), (113, 600, 70), (48, 70, 1100):
        a, b = integers((m, k), signs[0], m), integers((n, k), signs[1], n)
        check("matmul", device, a=a, b=b.T)


def test_products_of_ragged_shapes(amx):
    check_products(amx, ("int8", "int8"))


def test_attention_of_ragged_shapes(amx):
    check("attention", amx, **operands(1, 3, 70, 150, 128), causal=True)


@pytest.mark.thorough
@pytest.mark.parametrize("signs", [("int8", "uint8"), ("uint8", "int8"), ("uint8", "uint8")])
def test_the_other_signs(amx, signs):
    check_products(amx, signs)


@pytest.mark.thorough
@pytest.mark.parametrize("bits", [8, 4])
def test_a_weight_with_any_number_of_rows(amx, bits):
    weight = xpu.Weight(moderate((200, 330), 1), bits=bits, device=amx)
    x = moderate((70, 330), 2)
    expected = xpu.reference.linear(x, weight)
    for m in range(1, len(x) + 1):
        assert_same(np.asarray(xpu.linear(x[:m], weight, device=amx)), expected[:m])


@pytest.mark.thorough
@pytest.mark.parametrize("op", [op for op, row in ROWS.items() if row in dispatch.GEMM_OPS])
def test_digests_are_pinned(amx, op):
    check_digest(op, amx)


@pytest.mark.thorough
def test_the_stand_in_needs_no_avx512(cpu):
    device = with_amx(cpu.features - {"vnni", "avx512"})
    check_products(device, ("int8", "int8"))
    check("attention", device, **operands(1, 3, 70, 150, 128), causal=True)


SMALL_SIGNAL_STACK = """
import ctypes, os, struct
import numpy as np
import xpu

memory = ctypes.create_string_buffer(8192)  # A signal's frame with tiles takes 11 KB.

def takes_small_stack():
    stack = struct.pack("PiN", ctypes.addressof(memory), 0, len(memory))
    return ctypes.CDLL(None).sigaltstack(stack, None) == 0

def multiplies_on():
    ones = np.ones((256, 256), np.int8)
    assert (xpu.matmul(ones, ones, device="cpu:0") == 256).all()
    return next(iter(xpu.asarray(ones, device="cpu:0").device.variants("matmul")))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("steps", "printed"),
    [
        ("print(takes_small_stack(), multiplies_on())", "True vnni"),
        ("print(multiplies_on(), takes_small_stack())", "amx False"),
        (
            "os.environ['XPU_DISABLE'] = 'amx'; print(multiplies_on(), takes_small_stack())",
            "vnni True",
        ),
        ("multiplies_on(); os.wait() if os.fork() else print(multiplies_on())", "amx"),
    ],
    ids=["refused", "granted", "not asked for", "inherited"],
)
def test_linuxs_permission(cpu, steps, printed):
    if "amx" not in cpu.features:
        needs.missing("amx", "this CPU has no AMX")
    command = [sys.executable, "-c", SMALL_SIGNAL_STACK + steps]
    output = subprocess.check_output(command, cwd=programs.ROOT, text=True, timeout=120)
    assert output.strip() == printed
