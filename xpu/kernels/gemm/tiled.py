"""Gemms on any GPU: kernels_src/gemm/gemv.c for a few rows, and else tiles.c."""

from xpu.core.integers import cdiv, next_power_of_two
from xpu.kernels.gemm import problem
from xpu.kernels.gemm.problem import BATCH, GEMV_ROWS, Gemm, M
from xpu.kernels.gemm.repack import reads_in_place as reads_in_place
from xpu.kernels.gemm.repack import repacked as repacked
from xpu.runtime.program import Builder

RUNS: tuple[int, ...] = (32,)

_GROUP = 256


def launch(builder: Builder, gemm: Gemm) -> None:
    if gemm.gather or builder.info.max_group < _GROUP or gemm.shape[M] <= GEMV_ROWS:
        rows = next_power_of_two(min(gemm.shape[M], GEMV_ROWS))
        group = _GROUP if builder.info.max_group >= _GROUP else 64
        problem.launch(builder, "gemv.c", gemm, {"TILE_M": rows}, tile_count(gemm, rows, 32), group)
        return
    # Large tiles where there are enough of them to fill the device.
    is_large = gemm.shape[M] > 64 and 2 * tile_count(gemm, 128, 128) > builder.info.units
    m, n = (128, 128) if is_large else (32, 64)
    defines = {"TILE_M": m, "TILE_N": n, "MMA": 0, **builder.variant.defines}
    problem.launch(builder, "tiles.c", gemm, defines, tile_count(gemm, m, n), _GROUP)


def tile_count(gemm: Gemm, m: int, n: int) -> int:
    return gemm.shape[BATCH] * cdiv(gemm.shape[M], m) * cdiv(gemm.visited, n)


def top_k_kernel(builder: Builder, candidates: int) -> tuple[str, int]:
    return "gemm/top_k.c", min(builder.info.max_group, 1024 if candidates > 4096 else 256)
