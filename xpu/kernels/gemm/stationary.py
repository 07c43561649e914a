"""Plans kernels_src/gemm/hopper/stationary.c, which keeps a Weight's columns in shared memory."""

from xpu.core.integers import cdiv
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import OUT, A, B, Gemm, K
from xpu.kernels.gemm.tma import BOX_BYTES, tensor_map
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines

_TILE_M = 64
_CONSUMERS = 3  # With two, the tensor cores still wait for epilogues, and it takes a tenth longer.
_MAX_K = 1152  # A longer one would need tiles of 96 columns, which are no faster than gemm.c.
_MAX_STAGES = 12
_SMEM_BYTES = 227 << 10
_MIN_TILES = 6  # for each block, over which loading its columns has to pay
_MIN_USE = 0.85  # of the multiprocessors, and of their columns


def _tile_n(gemm: Gemm) -> int:
    """The columns that fit 144 KB, which leaves the ring 6 stages. The registers fit 192."""
    return 192 if gemm.shape[K] <= 768 else 128


def suits(builder: Builder, gemm: Gemm) -> bool:
    batches, m, n, k = gemm.shape
    is_linear = gemm.views[B].buffer is gemm.weight_buffer and gemm.grouping is None
    if not (is_linear and batches == 1 and k <= _MAX_K and gemm.has_aligned_rows()):
        return False
    num_sms, width = builder.info.units, _tile_n(gemm)
    blocks_per_column = num_sms // cdiv(n, width)
    if blocks_per_column * n < _MIN_USE * num_sms * width:
        return False
    return m >= _MIN_TILES * blocks_per_column * _TILE_M


def launch(builder: Builder, gemm: Gemm, epilogue: Defines) -> None:
    _, _, n, k = gemm.shape
    steps, width = int(cdiv(k, BOX_BYTES)), _tile_n(gemm)
    n_tiles = cdiv(n, width)
    strip_bytes = 16 * (128 + 8 * gemm.views[OUT].itemsize)
    # The last 2 KB are for the columns' terms and the barriers.
    fixed_bytes = steps * width * BOX_BYTES + 4 * _CONSUMERS * strip_bytes + (2 << 10)
    stages = min((_SMEM_BYTES - fixed_bytes) // (_TILE_M * BOX_BYTES), _MAX_STAGES)
    smem_bytes = fixed_bytes + stages * _TILE_M * BOX_BYTES
    defines = {
        **epilogue,
        "TILE_N": width,
        "CONSUMERS": _CONSUMERS,
        "STEPS": steps,
        "STAGES": stages,
        "SMEM_BYTES": smem_bytes,
    }
    launch_kernel(
        builder,
        "hopper/stationary.c",
        gemm,
        defines,
        groups=builder.info.units // n_tiles * n_tiles,
        block=128 * (_CONSUMERS + 1),
        smem_bytes=smem_bytes,
        tensor_maps=(tensor_map(gemm, A, _TILE_M), tensor_map(gemm, B, width)),
        dependent=True,
    )
