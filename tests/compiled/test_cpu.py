"""The CPU's kernels for instruction sets and systems that this machine need not have."""

import functools
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from tests.header import source
from tests.support import needs
from tests.support.recording import idle_device, launches_of, private_ops
from xpu.backends import cache
from xpu.backends.cpu import driver, targets
from xpu.backends.cpu.compiler import Zig
from xpu.runtime import dispatch, sources
from xpu.verification import runner
from xpu.verification.cases import CASES


@functools.cache
def kernels(*features):
    """One of each file that the ops use, for each sign pair and layout of weights."""
    features = frozenset({*features, "portable", "zerocopy", "fp64"})
    device = replace(idle_device("cpu", is_cpu=True, units=2), features=features)
    cases = [(op, case) for op in CASES for case in CASES[op]() if not case.resident]
    launches = launches_of(device, lambda: [runner.run(*each, device) for each in cases])
    launches += launches_of(device, lambda: private_ops(device))
    specs = (each.function for each in launches)
    return {
        (k.file, k.defines.get("A_SIGNED"), k.defines.get("B_SIGNED"), k.defines.get("PACKED")): k
        for k in specs
    }.values()


def listing(tmp_path, kernel):
    if not shutil.which("objdump"):
        needs.missing("objdump", "it is not on the path")
    library = tmp_path / "kernel.so"
    library.write_bytes(cache.compiled(Zig("x86_64", "linux", kernel.isa), kernel.source))
    return subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", library], text=True)


def sets_of(arch):
    return [isa for isa in targets.INSTRUCTION_SETS if isa.arch in (arch, "any")]


@pytest.mark.parametrize("isa", sets_of("x86_64"), ids=lambda isa: isa.name)
def test_each_x86_variant_has_its_instructions_and_no_later_ones(cpu, tmp_path, isa):
    features = [row.name for row in targets.lineage(isa.name)]
    others = [row.any_pattern for row in sets_of("x86_64") if row.name not in features]
    unwanted = "|".join(["maddubs", "fmadd", *others])
    assert isa.dot_pattern
    gemms = [k for k in kernels(*features) if k.file in ("gemm/cpu/panels.c", "gemm/cpu/gemv.c")]
    assert len({k.file for k in gemms}) == 2
    if isa.has_tile_registers and not needs.THOROUGH:  # The rest of them is the set below.
        gemms = {k.defines["A_SIGNED"]: k for k in gemms if k.defines.get("IN_PLACE") == 0}.values()
        assert len(gemms) == 2
    for kernel in gemms:
        code = listing(tmp_path, kernel)
        uses_vectors = kernel.file.endswith("gemv.c") or (
            kernel.defines["PACKED"] == "NIBBLES" and kernel.defines["IN_PLACE"]
        )
        if isa.has_tile_registers and uses_vectors:  # They have too few rows for a tile.
            assert re.search(targets.BY_NAME[isa.extends].dot_pattern, code)
        else:
            assert re.search(isa.dot_pattern, code)
        if kernel.defines["PACKED"] == "NIBBLES":  # Those are too small to saturate it.
            code = code.replace("vpmaddubsw", "vpmaddwd")
        assert not re.search(unwanted, code)


def test_no_avx512_register_is_live_while_a_thread_local_is_found(cpu, tmp_path):
    assert dispatch.header_isa(dispatch.VECTOR_UNITS) == "avx2"
    for kernel in kernels("vnni", "avx512"):
        functions = listing(tmp_path, kernel).split("\n\n")
        (finder,) = (each for each in functions if re.search("call.*__tls_get_addr", each))
        assert "<xpu_impl_item()>:" in finder
        assert not re.search(r"[xyz]mm|%k\d", finder)


def test_everything_compiles_and_links_for_macos_on_arm(cpu):
    texts = [("portable", driver.runtime_source())]
    best, *others, _ = (isa.name for isa in sets_of("aarch64"))
    specs = list(kernels(best, *others))
    for name in others:
        specs += [kernel for kernel in kernels(name) if kernel.file.startswith("gemm/")]
    if not needs.THOROUGH:  # ci/arm compiles the other sign pairs, for Linux.
        specs = {(kernel.file, kernel.isa): kernel for kernel in specs}.values()
    texts += [(kernel.isa, kernel.source) for kernel in specs]
    lanes = sources.with_header(source("lanes.c"), {"T": "f32"}) + "XPU_IMPL_EXPORT(lanes)"
    for isa, text in [*texts, ("portable", lanes)]:
        library = cache.compiled(Zig("aarch64", "darwin", isa), text)
        assert library[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O, for arm64
        assert re.search(rb"_xpu_(entry_\w+|run)\0", library)
