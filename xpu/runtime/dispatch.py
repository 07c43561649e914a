"""Which architecture has which feature, and which kernel variant each op gets from them."""

import functools
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from xpu.backends import host
from xpu.backends.cpu.targets import INSTRUCTION_SETS, InstructionSet


class Architecture(NamedTuple):
    """Features of every architecture whose whole name matches. A name may match several rows."""

    pattern: str
    features: tuple[str, ...]
    except_for: str | None = None  # a pattern that is found in the names of products without them


ARCHITECTURES = (
    Architecture(r"sm_\d{2,3}", ("cvt", "fp64", "lookback")),
    Architecture(r"sm_(6[1-9]|[7-9]\d|\d{3})", ("dp4a",)),
    # The chips TU116 and TU117 have no tensor cores. They accept mma, but run it slowly.
    Architecture(r"sm_75", ("mma",), except_for=r"GTX 16|MX[45]\d0|\bT\d{3,4}\b"),
    Architecture(r"sm_([89]\d|\d{3})", ("mma",)),
    Architecture(r"sm_90", ("wgmma", "cluster")),
    Architecture(r"gfx([89]|1[012])[0-9a-f]{2}", ("cvt", "fp64", "lookback")),
    Architecture(r"gfx[89][0-9a-f]{2}", ("wave64",)),
    Architecture(r"gfx(90[68a]|94[012]|950|101[12]|103\d)", ("sdot4",)),
    Architecture(r"gfx(90[8a]|94[012]|950)", ("mfma",)),
    Architecture(r"gfx1[12][0-9a-f]{2}", ("sudot4",)),
    Architecture(r"gfx1(1[05]|20)\d", ("wmma",)),
)

# How vendors name architectures, those without a row included.
TARGET = re.compile(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}")

# What the backend `cpu` probes for. XPU_DISABLE=simd masks them all, and leaves "portable".
VECTOR_UNITS = frozenset(isa.name for isa in INSTRUCTION_SETS) - {"portable"}

# Names that XPU_DISABLE takes. Those that no row above gives come from a device's driver.
FEATURES = VECTOR_UNITS.union(
    {"simd", "portable", "zerocopy", "fp64"}, *(row.features for row in ARCHITECTURES)
)

# The float ops from add to the norms, softmax and rope share a row, which `xpu devices` calls this.
OTHER_FLOAT_OPS = "layers"
FLOAT_OPS = (
    "quantize",
    "dequantize",
    "quantize_dynamic",
    "dot",
    "dot2add",
    "cumsum",
    OTHER_FLOAT_OPS,
    "linear",
    "attention",
)
OPS = (*FLOAT_OPS, "pack", "unpack", "dot_acc", "asarray", "matmul", "search")
GEMM_OPS = ("matmul", "linear", "search", "attention")
_CVT_OPS = tuple(op for op in FLOAT_OPS if op not in GEMM_OPS)
_DOT4_OPS = ("dot_acc", *GEMM_OPS)


class Family(Enum):
    """Kernels that one planner serves."""

    HOPPER = auto()
    GPU = auto()
    CPU = auto()


class Variant(NamedTuple):
    name: str
    ops: tuple[str, ...]
    needs: frozenset[str]
    defines: Mapping[str, int | str]
    family: Family = Family.GPU
    # Multiply-adds that the slowest such multiprocessor or core does in a fraction of a second. No
    # launch gets more: a GPU that drives a display is reset after 2 s, and Ctrl-C should be prompt.
    macs_per_unit: int = 1 << 31

    @property
    def isa(self) -> str:
        """The instruction set that its kernels are compiled for, on the CPU."""
        return self.name if self.family is Family.CPU else ""


def _needing(
    feature: str,
    ops: tuple[str, ...],
    log2_macs: int = 31,
    family: Family = Family.GPU,
    **defines: int | str,
) -> Variant:
    return Variant(feature, ops, frozenset({feature}), defines, family, 1 << log2_macs)


def _cpu_variant(isa: InstructionSet) -> Variant:
    ops = {"everything": OPS, "dots": _DOT4_OPS, "matrices": GEMM_OPS}[isa.speeds_up]
    return _needing(isa.name, ops, isa.log2_macs, Family.CPU)


# An op gets the first row that lists it and whose needs the device meets.
VARIANTS = (
    _needing("wgmma", GEMM_OPS, 39, Family.HOPPER),
    _needing("mma", GEMM_OPS, 37, TILE="MMA"),
    _needing("mfma", GEMM_OPS, 36, TILE="MFMA"),
    _needing("wmma", GEMM_OPS, 35, TILE="WMMA"),
    _needing("dp4a", _DOT4_OPS, 34, XPU_DOT4="XPU_DOT4_DP4A"),
    _needing("sdot4", _DOT4_OPS, 34, XPU_DOT4="XPU_DOT4_SDOT4"),
    _needing("sudot4", _DOT4_OPS, 34, XPU_DOT4="XPU_DOT4_SUDOT4"),
    _needing("lookback", ("cumsum",), XPU_IMPL_CVT=1),
    _needing("cvt", _CVT_OPS, XPU_IMPL_CVT=1),
    *map(_cpu_variant, INSTRUCTION_SETS),
    Variant("scalar", OPS, frozenset(), {}),
)

_SCALAR_DEFINES: Mapping[str, int | str] = {
    "XPU_DOT4": "XPU_DOT4_SCALAR",
    "XPU_IMPL_CVT": 0,
}


def max_elements(units: int) -> int:
    """For one launch of a loop: as `macs_per_unit`, and few enough for a 32-bit index."""
    return min(units << 23, 1 << 30)


def has_lanes(backend: str) -> bool:
    """Whether 32 neighbouring work-items exchange values in hardware."""
    return backend not in ("opencl", "cpu")


def features_of(arch: str, product: str = "") -> frozenset[str]:
    """The features that an architecture's name implies; none for a name that is not known."""
    rows = (row for row in ARCHITECTURES if re.fullmatch(row.pattern, arch))
    kept = (row for row in rows if not (row.except_for and re.search(row.except_for, product)))
    return frozenset(feature for row in kept for feature in row.features)


def disabled_features() -> frozenset[str]:
    names = host.names_from_environment("XPU_DISABLE")
    if unknown := names - FEATURES:
        raise ValueError(
            f"XPU_DISABLE names {', '.join(sorted(unknown))}, which xpu does not know; "
            f"choose from {', '.join(sorted(FEATURES))}"
        )
    return names | VECTOR_UNITS if "simd" in names else names


@functools.cache
def variant(op: str, features: frozenset[str]) -> Variant:
    return next(row for row in VARIANTS if op in row.ops and row.needs <= features)


def ladder(op: str, features: frozenset[str]) -> Iterator[frozenset[str]]:
    """Features that select each variant of an op in turn, best first.

    Where the scalar variant takes masking to reach, every feature is masked with it.
    """
    yield features
    while needs := variant(op, features).needs - {"portable"}:
        features -= needs
        yield features if variant(op, features).needs else frozenset()


def defines(op: str, features: frozenset[str]) -> dict[str, int | str]:
    """How the choice for an op reaches its loops. Those of a gemm convert, and take dots."""
    result = {**_SCALAR_DEFINES, "HAS_FLOAT64": int("fp64" in features)}
    for part in ("quantize", "dot_acc") if op in GEMM_OPS else (op,):
        result.update(variant(part, features).defines)
    return result


def header_defines(features: frozenset[str]) -> dict[str, int | str]:
    """The choices that xpu.h takes, for a kernel that belongs to no single op."""
    chosen = defines("linear", features)
    return {name: value for name, value in chosen.items() if name.startswith("XPU_")}


def header_isa(features: frozenset[str]) -> str:
    """For a user's kernel on the CPU. kernels_src/xpu/cpu.h says why it gets no AVX-512."""
    return variant("quantize", features - {"avx512"}).isa
