"""Plans kernels_src/gemm/hopper/gemm.c: list the tiles, prune them, and take the cheapest."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from xpu.core.integers import cdiv, round_up
from xpu.core.symbols import apply, decide
from xpu.kernels.gemm import many_rows, stationary, tiled
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import MIN_STREAMED_CODES, OTHER, OUT, A, B, Gemm, N
from xpu.kernels.gemm.repack import reads_in_place as reads_in_place
from xpu.kernels.gemm.repack import repacked as repacked
from xpu.kernels.gemm.tiled import top_k_kernel as top_k_kernel
from xpu.kernels.gemm.tma import BOX_BYTES, tensor_map
from xpu.runtime.program import Builder

RUNS: tuple[int, ...] = (32, 64, 128, 256)

_WIDTHS = (16, 32, 48, 64, 96, 112, 128, 160, 192, 208, 224, 256)  # of tiles
_WARPGROUP = 128  # threads

# Shared memory
_SMEM_BYTES = 227 << 10
_EPILOGUE_BYTES = 14 << 10  # for each consumer
_BARRIER_BYTES = 1 << 10
_MAX_STAGES = 32
# Below this K, a ring of more steps makes a small layer up to a quarter slower.
_LONG_K = 2048
_MAX_STEPS_FOR_SHORT_K = 8

# Streaming a weight past L2
_IN_FLIGHT_BYTES = 64 << 10  # for each multiprocessor, while earlier kernels may still run

# The cost model. Rates are in bytes for each clock.
_L2_RATE = 5800  # to all multiprocessors together
_LOAD_RATE = 48  # into one multiprocessor
_STORE_RATE = 32  # out of one
_MIN_STEP_CLOCKS = 150
_TILE_CLOCKS = 800
_CLUSTER_CLOCKS = 2000


class Tile(NamedTuple):
    m: int
    n: int
    cluster: int = 1  # thread blocks that share their b, one above the other

    @property
    def consumers(self) -> int:
        """Warpgroups, of which each multiplies 64 rows."""
        return cdiv(self.m, 64)

    @property
    def step_bytes(self) -> int:
        return (self.m + self.n) * BOX_BYTES

    def number_in(self, batches: int, m: int, n: int) -> int:
        return cdiv(m, self.m * self.cluster) * (self.cluster * batches * cdiv(n, self.n))

    def steps_per_stage(self, k: int) -> int:
        """A small tile takes several, or it would spend most of its time at the barriers."""
        if self.cluster == 1:
            for steps in (4, 2):
                if steps * self.step_bytes <= 48 << 10 and 4 * steps * BOX_BYTES <= k:
                    return steps
        return 1


# Each tile is a kernel to compile. By the cost model, these few serve the layers of small models
# within 2% of the best tile on average.
_SMALL_LAYER = 4096
_SMALL_LAYER_TILES = {
    *(Tile(m, 32) for m in (16, 32, 64)),
    *(Tile(64, n) for n in (48, 96)),
    *(Tile(128, n) for n in (96, 160, 192, 256)),
}


def launch(builder: Builder, gemm: Gemm) -> None:
    if gemm.gather:  # TMA cannot follow a list of columns.
        tiled.launch(builder, gemm)
        return
    if many_rows.suits(gemm):
        many_rows.launch(builder, gemm)
        return
    # An axis of one element may have any stride, which a tensor map may refuse. This makes it 0.
    out, a, b, *terms = gemm.views
    gemm = gemm._replace(views=[out, a.broadcast_to(a.shape), b.broadcast_to(b.shape), *terms])
    batches, m, n, k = gemm.tiled_shape
    num_sms = builder.info.units
    is_aligned = gemm.has_aligned_rows()
    only_adds = bool(gemm.fused and gemm.fused.operator == "add" and not gemm.fused.activation)
    epilogue = {
        "ONLY_ADDS": int(only_adds),
        "ADJACENT": int(out.strides[N] == out.itemsize),
        "ALIGNED": int(is_aligned),
        "OTHER_ALIGNED": int(is_aligned and _has_aligned_other(gemm)),
    }
    if stationary.suits(builder, gemm):
        stationary.launch(builder, gemm, epilogue)
        return

    # No tile tells these values of M apart, and rounding lets more calls share one plan.
    padded_m = round_up(m, 16 if m <= 64 else 64)
    grouped = gemm.grouping is not None
    tile = decide(choose, batches, padded_m, n, k, gemm.run, out.itemsize, num_sms, grouped)

    # The ring gets as many stages as fit.
    steps = tile.steps_per_stage(k)
    stage_bytes = steps * tile.step_bytes
    fixed_bytes = tile.consumers * _EPILOGUE_BYTES + _BARRIER_BYTES
    max_stages = _MAX_STAGES if k >= _LONG_K else _MAX_STEPS_FOR_SHORT_K // steps
    stages = min((_SMEM_BYTES - fixed_bytes) // stage_bytes, max_stages)
    smem_bytes = stages * stage_bytes + fixed_bytes

    # The head of gemm.c explains these options.
    streams_weight = b.buffer is gemm.weight_buffer and n * k >= MIN_STREAMED_CODES and m <= 64
    defers_stores = out.itemsize == 2 and tile.m == 128 and is_aligned and not gemm.fused
    # The ring must stop the first consumer before it signals again, in its next tile.
    can_stagger = tile.consumers == 2 and stages > 1 and max(stages - 2, 1) * steps * BOX_BYTES < k
    defines = {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "CLUSTER": tile.cluster,
        "STEPS": steps,
        "STAGES": stages,
        "SMEM_BYTES": smem_bytes,
        "STREAM_WEIGHT": int(streams_weight),
        "WINDOW": max(round(_IN_FLIGHT_BYTES / (tile.n * steps * BOX_BYTES)), 1),
        "DEFER_STORES": int(defers_stores),
        "STAGGERED": int(gemm.filtered and can_stagger),
        **epilogue,
    }

    # The kernel is persistent: it has at most one block on each multiprocessor.
    max_groups = num_sms // tile.cluster * tile.cluster
    launch_kernel(
        builder,
        "hopper/gemm.c",
        gemm,
        defines,
        groups=apply(min, tile.number_in(batches, m, n), max_groups),
        block=_WARPGROUP * (tile.consumers + 1),
        smem_bytes=smem_bytes,
        tensor_maps=(tensor_map(gemm, A, tile.m), tensor_map(gemm, B, tile.n // tile.cluster)),
        dependent=True,
    )


@functools.lru_cache(maxsize=4096)
def choose(
    batches: int, m: int, n: int, k: int, run: int, itemsize: int, num_sms: int, grouped: bool
) -> Tile:
    def clocks(tile: Tile) -> float:
        tiles = tile.number_in(batches, m, n)
        # A step takes as long as the slowest of these.
        tensor_cores = tile.consumers * 2 * tile.n
        shared_memory = tile.consumers * (64 + tile.n) + tile.m + tile.n
        l2 = (tile.m + tile.n / tile.cluster) * BOX_BYTES * min(tiles, num_sms) / _L2_RATE
        loads = tile.step_bytes / _LOAD_RATE
        step = max(tensor_cores, shared_memory, l2, loads, _MIN_STEP_CLOCKS)

        stores = tile.m * tile.n * itemsize / run / _STORE_RATE
        per_tile = cdiv(k, BOX_BYTES) * step + stores + _TILE_CLOCKS
        waves = cdiv(tiles, num_sms)
        return waves * per_tile + (_CLUSTER_CLOCKS if tile.cluster > 1 else 0)

    candidates = list(_candidates(m, run))
    if grouped:  # Two blocks of rows may have different experts, and so share no b.
        candidates = [tile for tile in candidates if tile.cluster == 1]
    elif run == 1 and k < _SMALL_LAYER and n <= _SMALL_LAYER:
        candidates = [tile for tile in candidates if tile in _SMALL_LAYER_TILES]
    return min(candidates, key=clocks)


def _candidates(m: int, run: int) -> Iterator[Tile]:
    heights = [64, 128]
    if m <= 64:
        heights = [min(height for height in (16, 32, 64) if m <= height)]
    widths = _WIDTHS if run == 1 else _WIDTHS[-1:]  # Search needs whole runs in a tile.
    for height, width in itertools.product(heights, widths):
        yield Tile(height, width)
        if m > height:
            yield Tile(height, width, cluster=2)


def _has_aligned_other(gemm: Gemm) -> bool:
    """Whether a fused operand can be loaded in the chunks in which the result is stored."""
    views = gemm.views
    if len(views) <= OTHER or views[OTHER].dtype != views[OUT].dtype:
        return False
    return gemm.has_aligned_rows(OTHER)
