"""The probe reads the rows of targets.py, on this processor and on described ones."""

import platform
import sys
from pathlib import Path

import pytest

from tests.support import needs
from xpu.backends.cpu import features, targets

VECTOR_SETS = [isa for isa in targets.INSTRUCTION_SETS if isa.extends]


@pytest.fixture(autouse=True)
def nothing_disabled(monkeypatch):
    monkeypatch.delenv("XPU_DISABLE", raising=False)


class DescribedProcessor:
    """It has exactly what some rows require, apart from one missing fact."""

    def __init__(self, rows, system="linux", missing=None):
        self.arch, self.system, self.requests = rows[0].arch, system, []
        self.facts = {fact for isa in rows for fact in facts_of(isa, system)} - {missing}

    def _word(self, source):
        return sum(1 << bit for where, bit in self.facts if where == source)

    def cpuid(self, *query):
        return self._word(query)

    def xcr0(self):
        return self._word("xcr0")

    def hwcap(self, kind):
        return self._word(kind)

    def sysctl(self, name):
        return (name, 0) in self.facts

    def request_xstate(self, component):
        self.requests.append(component)
        return ("permission", component) in self.facts


def facts_of(isa, system):
    if isa.arch == "aarch64" and system == "darwin":
        return [(isa.sysctl, 0)]
    words = {**isa.cpuid, **isa.hwcap, "xcr0": isa.xcr0}
    if isa.xstate_permission is not None:
        words["permission"] = [isa.xstate_permission]
    return [(source, bit) for source, bits in words.items() for bit in bits]


@pytest.mark.parametrize("system", ["linux", "darwin"])
@pytest.mark.parametrize("isa", VECTOR_SETS, ids=lambda isa: isa.name)
def test_a_set_needs_each_of_its_bits_and_the_sets_below_it(isa, system):
    rows = targets.lineage(isa.name)
    assert features.instruction_sets(DescribedProcessor(rows, system)) == {row.name for row in rows}
    assert facts_of(isa, system)
    for fact in DescribedProcessor(rows, system).facts:
        assert isa.name not in features.instruction_sets(DescribedProcessor(rows, system, fact))


def test_a_permission_is_asked_for_last_and_must_be_granted():
    rows = targets.lineage("amx")
    refusing = DescribedProcessor(rows, missing=("permission", 18))
    older = DescribedProcessor(rows, missing=((7, 0, "edx"), 25))
    older_system = DescribedProcessor(rows, missing=("xcr0", 18))
    for processor in refusing, older, older_system:
        assert features.instruction_sets(processor) == {row.name for row in rows[1:]}
    assert (refusing.requests, older.requests, older_system.requests) == ([18], [], [])


@pytest.mark.parametrize("names", ["mma, AMX", "simd", "portable"])
def test_no_permission_is_asked_for_a_disabled_set(monkeypatch, names):
    monkeypatch.setenv("XPU_DISABLE", names)
    processor = DescribedProcessor(targets.lineage("amx"))
    assert "amx" not in features.instruction_sets(processor)
    assert processor.requests == []


def test_the_probe_agrees_with_linux(cpu):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        needs.missing("x86", "only Linux on x86-64 lists these flags")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    names = {"vnni": "avx512_vnni", "avxvnni": "avx_vnni", "avx512": "avx512bw", "avx2": "avx2"}
    assert {name for name, flag in names.items() if flag in flags} == cpu.info.features & {*names}
