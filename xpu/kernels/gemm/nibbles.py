"""Weights in 4 bits. The kernels are in kernels_src/gemm/nibbles; cpu.py plans a CPU's products."""

import functools
from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two, round_up
from xpu.core.symbols import decide
from xpu.core.view import View
from xpu.core.weight import BLOCK, STRIP
from xpu.kernels.gemm import problem
from xpu.kernels.gemm.problem import GEMV_ROWS, Gemm
from xpu.kernels.gemm.tiled import tile_count
from xpu.kernels.placement import staged
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder
from xpu.runtime.spec import KernelSpec, u32

_STEP = 4 * BLOCK  # codes of a column that a wave takes at once
_TALLEST_MMA = 64


class Sizes(NamedTuple):
    columns: u32
    blocks: u32  # in each


class Tile(NamedTuple):
    m: int
    strips: int
    waves: int
    resident: int  # groups that a multiprocessor must have the registers for
    ahead: int  # steps


def fit(builder: Builder, lines: View, codes: View) -> None:
    """Both are dense, and have whole strips."""
    _convert(builder, "fit.c", lines, codes, codes, codes.size // BLOCK)


def expand(builder: Builder, codes: View, lines: View) -> None:
    items = codes.shape[0] * round_up(codes.shape[1], _STEP) // 64
    _convert(builder, "expand.c", codes, lines, codes, items, dependent=True)


def _convert(
    builder: Builder,
    file: str,
    target: View,
    source: View,
    codes: View,
    items: int,
    dependent: bool = False,
) -> None:
    group = 256 if builder.info.max_group >= 256 else 64
    kernel = KernelSpec(f"gemm/nibbles/{file}", {}, 2, Sizes, group, dependent=dependent)
    with staged(builder, [target, source], {0}) as views:
        sizes = Sizes(codes.shape[0], codes.shape[1] // BLOCK)
        builder.launch(kernel, cdiv(items, group), views, sizes)


def _has_mma(builder: Builder) -> bool:
    return "mma" in builder.device.features


def most_rows(builder: Builder) -> float:
    """For more, a GPU is quicker to expand the weight first."""
    if builder.variant.family is Family.CPU:
        return float("inf")
    return 2 * _TALLEST_MMA if _has_mma(builder) else 2 * GEMV_ROWS


@functools.lru_cache(maxsize=4096)
def choose(m: int, n: int, k: int, units: int, most_waves: int) -> Tile:
    """As many waves as run at once. With many rows, strips share them in a group's cache."""
    count, resident = cdiv(n, STRIP), 16 if m <= 16 else 8
    most_waves = min(most_waves, resident)
    strips = next((s for s in (4, 2) if m > 16 and count >= s * units * 3 // 4), 1)
    most = min(resident * units // count, cdiv(k, _STEP), most_waves // strips)
    waves = max(strips * next((s for s in (16, 8, 4, 2) if s <= most), 1), 2)
    return Tile(m, strips, waves, resident // waves, 4 if m in (8, 32) else 2)


def launch(builder: Builder, gemm: Gemm) -> None:
    (_, m, n, k), info, on_mma = gemm.shape, builder.info, _has_mma(builder)
    rows = next_power_of_two(min(max(m, 8), _TALLEST_MMA) if on_mma else min(m, GEMV_ROWS))
    most_waves = min(16 if on_mma else 8, info.max_group // 32)
    tile = decide(choose, rows, n, k, info.units, most_waves)
    defines = {
        "ON_MMA": int(on_mma),
        "TILE_M": tile.m,
        "STRIPS": tile.strips,
        "RESIDENT": tile.resident,
        "AHEAD": tile.ahead if on_mma else 2 if rows <= 2 else 1,
    }
    groups = tile_count(gemm, tile.m, tile.strips * STRIP)
    file, block = "nibbles/gemv.c", 32 * tile.waves
    problem.launch(builder, file, gemm, defines, groups, block, dependent=True)
