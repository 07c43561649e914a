"""Plans kernels_src/gemm/hopper/many_rows.c, for a decoder's linear layers on many rows."""

import functools

from xpu.core.integers import cdiv, round_up
from xpu.core.symbols import apply, decide
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import A_FIRST, B_FIRST, OTHER, OUT, A, B, Epilogue, Gemm, M
from xpu.kernels.gemm.tma import BOX_BYTES, tensor_map
from xpu.runtime.program import Builder

_TILE_M = 128
_WIDTHS = (256, 224, 192, 160, 128, 96, 64)  # of tiles, in rows of the weight
_CLUSTER = 2
_MIN_K = 2048  # A shorter tile has too few stages in which to store the one before it.
_STRIP = 32  # columns
_MAX_ROW_BYTES = 1 << 32

# Shared memory. A fourth stage gains more than two more slots would.
_SMEM_BYTES = 224 << 10  # for the ring and the slots
_SLOT_BYTES = _TILE_M * _STRIP * 4  # of one slot for each warp
_MIN_SLOTS = 2
_OTHER_SMEM_BYTES = 3 << 10  # for the scales and the barriers

# The cost model
_TILE_CLOCKS = 800
_STORE_CLOCKS = 24  # for each column of a block's last tile


def suits_shape(m: int, n: int, k: int) -> bool:
    """A tile must fit within the result, whose rows consist of chunks of 4 floats."""
    return k >= _MIN_K and n >= max(_WIDTHS) and n % 4 == 0 and m > _TILE_M


def suits(gemm: Gemm) -> bool:
    """It takes a Weight without a bias, float32 results, and any residual that is like them."""
    batches, m, n, k = gemm.shape
    views, fused = gemm.views, gemm.fused
    is_linear = views[B].buffer is gemm.weight_buffer and gemm.epilogue is Epilogue.SCALED
    if not (is_linear and gemm.grouping is None and batches == 1):
        return False
    if fused and (fused.activation or fused.operator != "add" or fused.dtype != "float32"):
        return False
    scales = views[A_FIRST], views[B_FIRST]
    if any(view.dtype != "float32" or view.constant is not None for view in scales):
        return False
    has_float_rows = all(
        views[operand].dtype == "float32"
        and gemm.has_aligned_rows(operand)
        and 0 <= views[operand].strides[M] < _MAX_ROW_BYTES
        for operand in ((OUT, OTHER) if fused else (OUT,))
    )
    return has_float_rows and suits_shape(m, n, k)


def launch(builder: Builder, gemm: Gemm, gate: str | None = None) -> None:
    """With the activation of a gate, b and its scales go on for as many rows again."""
    _, m, n, k = gemm.shape
    factors = 2 if gate else 1
    max_groups = builder.info.units // _CLUSTER * _CLUSTER
    width = decide(_choose_width, cdiv(m, _TILE_M), factors * n, k, max_groups)
    columns = width // factors

    stage_bytes = (_TILE_M + width) * BOX_BYTES
    stages = (_SMEM_BYTES - _MIN_SLOTS * _SLOT_BYTES) // stage_bytes
    max_slots = (_SMEM_BYTES - stages * stage_bytes) // _SLOT_BYTES
    slots = factors * min(max_slots // factors, cdiv(columns, _STRIP))
    smem_bytes = stages * stage_bytes + slots * _SLOT_BYTES + _OTHER_SMEM_BYTES
    defines: dict[str, int | str] = {
        "TILE_N": width,
        "CLUSTER": _CLUSTER,
        "STAGES": stages,
        "SLOTS": slots,
        "SMEM_BYTES": smem_bytes,
    }
    if gate:
        defines["GATE"] = f"{gate}_f32"
    tiles = round_up(cdiv(m, _TILE_M) * cdiv(n, columns), _CLUSTER)
    launch_kernel(
        builder,
        "hopper/many_rows.c",
        gemm,
        defines,
        groups=apply(min, tiles, max_groups),
        block=3 * 128,
        smem_bytes=smem_bytes,
        tensor_maps=(tensor_map(gemm, A, _TILE_M), tensor_map(gemm, B, width // 2, factors * n)),
        dependent=True,
    )


@functools.lru_cache(maxsize=4096)
def _choose_width(m_tiles: int, weight_rows: int, k: int, max_groups: int) -> int:
    def clocks(width: int) -> int:
        # Shared memory sets the pace of a stage. Only in the widest tile do the tensor cores too.
        stage = 2 * (64 + width) + _TILE_M + width
        waves = cdiv(m_tiles * cdiv(weight_rows, width), max_groups)
        return waves * (cdiv(k, BOX_BYTES) * stage + _TILE_CLOCKS) + _STORE_CLOCKS * width

    return min(_WIDTHS, key=clocks)
