"""The CPU's instruction sets, as one row of data each.

A set's compiler flags, its probe, its variant, its name in XPU_DISABLE, the layout of its weights
and its tests all follow from its row. A kernel is compiled for a set by its name, and never for
"this machine", so a cached kernel is valid wherever that set is.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class PanelLayout(NamedTuple):
    """How a set's tile wants a weight packed. See kernels_src/gemm/cpu/tile.h."""

    vectors: int  # across one strip of columns
    lanes: int  # 32-bit words in a vector
    k_bytes: Literal[2, 4, 8]  # bytes of one column that lie side by side
    is_unsigned: bool = False  # whether 128 is added to each code


class InstructionSet(NamedTuple):
    name: str
    arch: str
    extends: str | None  # A processor has this set only if it has that one too.
    flags: tuple[str, ...]  # for clang
    speeds_up: Literal["everything", "dots", "matrices"]
    log2_macs: int  # of the multiply-adds that its slowest core does in a fraction of a second
    panels: PanelLayout
    # Whether a weight in 4 bits is multiplied faster as nibbles than as int8, for any row count.
    prefers_nibbles: bool = False
    has_tile_registers: bool = False  # as AMX has, for which a gemm's tasks are cut otherwise

    # What the probe requires. The bit numbers are those of Intel's, Linux's and Apple's manuals.
    cpuid: Mapping[tuple[int, int, str], tuple[int, ...]] = {}  # by leaf, subleaf and register
    xcr0: tuple[int, ...] = ()  # registers that the system must save
    xstate_permission: int | None = None  # registers that Linux enables only for those who ask
    hwcap: Mapping[int, tuple[int, ...]] = {}  # on Arm under Linux, by getauxval's type
    sysctl: str | None = None  # on Arm under macOS

    # What the tests look for in objdump's listing of an x86 gemm.
    dot_pattern: str = ""  # Its own gemms must match this.
    any_pattern: str = ""  # The gemms of a set that does not extend it must not match this.


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_AVX512_FLAGS = ("-march=x86-64-v4", "-mprefer-vector-width=512")

# The best set of each architecture comes first.
INSTRUCTION_SETS = (
    InstructionSet(
        name="amx",
        arch="x86_64",
        extends="vnni",
        flags=(*_AVX512_FLAGS, "-mavx512vnni", "-mamx-tile", "-mamx-int8", "-mprfchw"),
        speeds_up="matrices",
        log2_macs=37,
        panels=PanelLayout(vectors=2, lanes=16, k_bytes=4, is_unsigned=True),
        has_tile_registers=True,
        cpuid={(7, 0, "edx"): (24, 25)},  # AMX-TILE, AMX-INT8
        xcr0=(17, 18),  # the tiles' shapes, and their data
        xstate_permission=18,
        dot_pattern=r"\ttdpb(su|us)d",
        any_pattern=r"%tmm|tilecfg|tilerelease",
    ),
    InstructionSet(
        name="vnni",
        arch="x86_64",
        extends="avx512",
        flags=(*_AVX512_FLAGS, "-mavx512vnni"),
        speeds_up="dots",
        log2_macs=36,
        panels=PanelLayout(vectors=4, lanes=16, k_bytes=4, is_unsigned=True),
        cpuid={(7, 0, "ecx"): (11,)},
        dot_pattern=r"\tvpdpbusd.*zmm",
        any_pattern=r"\tvpdp",
    ),
    InstructionSet(
        name="avxvnni",
        arch="x86_64",
        extends="avx2",
        flags=("-march=x86-64-v3", "-mavxvnni"),
        speeds_up="dots",
        log2_macs=35,
        panels=PanelLayout(vectors=2, lanes=8, k_bytes=4, is_unsigned=True),
        cpuid={(7, 1, "eax"): (4,)},
        dot_pattern=r"\{vex\} vpdpbusd.*ymm",
        any_pattern=r"\{vex\} vpdp",
    ),
    InstructionSet(
        name="avx512",
        arch="x86_64",
        extends="avx2",
        flags=_AVX512_FLAGS,
        speeds_up="everything",
        log2_macs=34,
        panels=PanelLayout(vectors=4, lanes=16, k_bytes=2),
        prefers_nibbles=True,
        cpuid={(7, 0, "ebx"): (16, 17, 28, 30, 31)},  # F, DQ, CD, BW, VL
        xcr0=(5, 6, 7),
        dot_pattern="vpmaddwd.*zmm",
        any_pattern=r"zmm|%k\d",
    ),
    InstructionSet(
        name="avx2",
        arch="x86_64",
        extends="portable",
        flags=("-march=x86-64-v3",),
        speeds_up="everything",
        log2_macs=34,
        panels=PanelLayout(vectors=2, lanes=8, k_bytes=2),
        prefers_nibbles=True,
        cpuid={
            (1, 0, "ecx"): (12, 22, 28, 29),  # FMA, MOVBE, AVX, F16C
            (7, 0, "ebx"): (3, 5, 8),  # BMI1, AVX2, BMI2
            (0x80000001, 0, "ecx"): (5,),  # LZCNT
        },
        xcr0=(1, 2),
        dot_pattern="vpmaddwd.*ymm",
        any_pattern=r"\tv[a-z]",
    ),
    InstructionSet(
        name="i8mm",
        arch="aarch64",
        extends="sdot",
        flags=("-march=armv8.2-a+dotprod+i8mm",),
        speeds_up="matrices",
        log2_macs=35,
        panels=PanelLayout(vectors=4, lanes=4, k_bytes=8),
        hwcap={_AT_HWCAP2: (13,)},
        sysctl="hw.optional.arm.FEAT_I8MM",
    ),
    InstructionSet(
        name="sdot",
        arch="aarch64",
        extends="portable",
        flags=("-march=armv8.2-a+dotprod",),
        speeds_up="dots",
        log2_macs=34,
        panels=PanelLayout(vectors=4, lanes=4, k_bytes=4),
        hwcap={_AT_HWCAP: (20,)},
        sysctl="hw.optional.arm.FEAT_DotProd",
    ),
    InstructionSet(
        name="portable",
        arch="any",
        extends=None,
        flags=(),
        speeds_up="everything",
        log2_macs=32,
        panels=PanelLayout(vectors=2, lanes=4, k_bytes=2),
        dot_pattern="pmaddwd|pmullw",
    ),
)
BY_NAME = {isa.name: isa for isa in INSTRUCTION_SETS}

# What "portable" is compiled with.
_BASELINE_FLAGS = {
    "x86_64": ("-march=x86-64",),
    "aarch64": ("-march=armv8-a", "-mno-outline-atomics"),
}
ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}  # by uname's name
SYSTEMS = {"linux": "linux-gnu", "darwin": "apple-macos11"}  # by sys.platform


def flags(arch: str, name: str) -> tuple[str, ...]:
    return BY_NAME[name].flags or _BASELINE_FLAGS[arch]


def lineage(name: str) -> list[InstructionSet]:
    """A set, and then each one that it builds on, down to "portable"."""
    isa = BY_NAME[name]
    if isa.extends is None:
        return [isa]
    return [isa, *lineage(isa.extends)]
