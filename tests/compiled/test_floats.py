"""The machine code of the float ops."""

import re

import pytest

import xpu
from tests.compiled import amd, nvidia
from tests.compiled.test_cpu import kernels, listing
from tests.support import loops
from tests.support.recording import empty, kernels_of
from xpu.runtime import sources


def rows_of_models(device):
    for rows, length in ((64, 384), (64, 14336), (1, 14336), (64, 28672), (64, 70001)):
        x, weight = (empty(device, shape, "bfloat16") for shape in ((rows, length), (length,)))
        loops.feed(x, weight, weight, rotate=True)
    for dtype, length in (("bfloat16", 50257), ("bfloat16", 262144), ("float32", 151936)):
        xpu.log_softmax(empty(device, (64, length), dtype))


@pytest.mark.parametrize("arch", ["sm_61", "sm_90"])
def test_the_longest_rows_need_no_local_memory(arch):
    sources = (kernel.source for kernel in kernels_of(arch, rows_of_models))
    assert set(nvidia.compile_all(arch, *sources)) == {0}


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_the_longest_rows_need_no_scratch(arch):
    kernels = kernels_of(arch, rows_of_models)
    assert {amd.disassemble(arch, kernel.source).scratch for kernel in kernels} == {0}


@pytest.mark.parametrize("arch", nvidia.ARCHITECTURES)
def test_the_reciprocal_is_the_assemblers_own_correctly_rounded_one(arch):
    """Both take one step of Newton's method from the hardware's estimate."""
    text = '#include "xpu.h"\nXPU_KERNEL k(float* p) { *p = RECIPROCAL(*p); }'
    names = "xpu_impl_reciprocal", "__frcp_rn"
    for code in nvidia.disassemble(
        arch, *(sources.with_header(text, {"RECIPROCAL": n}) for n in names)
    ):
        steps = re.findall(r"\b(MUFU\.RCP|FFMA|FMUL|STG)\b", code)
        assert steps[:4] == ["MUFU.RCP", "FFMA", "FFMA", "STG"]


def test_an_x86_without_fma_needs_no_math_library(cpu, tmp_path):
    for kernel in kernels():
        called = set(re.findall(r"<(\w+)@plt>", listing(tmp_path, kernel)))
        assert called <= {"memcpy", "memmove", "memset", "__tls_get_addr"}, kernel.file
