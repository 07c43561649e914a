"""Plans kernels_src/gemm/few_rows/gemm.c, which streams a large Weight past a few rows."""

from typing import NamedTuple

from xpu.backends.base import StreamedWeight, TensorMap
from xpu.core.integers import cdiv
from xpu.core.weight import STRIP
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import MIN_STREAMED_CODES, B, Gemm, N
from xpu.kernels.gemm.tma import BOX_BYTES
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder

_MAX_ROWS = 16
_MAX_TILE_N = 256  # A thread has one column. A wider weight streams well in the other kernels.
_BLOCK = 9 * 32  # threads: the consumers, and the producer
_STAGE_K = 1024
_HELD = 4  # stages whose part of the rows is in registers
_MAX_STAGES = 14  # Each has a named barrier.
_SMALL_BYTES = 256  # of shared memory, for the barriers and the rows' terms

# Stages that each multiprocessor has in flight. Two keep the memory almost busy. A third is worth
# its delay to other kernels only for a weight that is larger than the rings.
_RESIDENT_WINDOW, _STREAMED_WINDOW = 2, 3


class _Layout(NamedTuple):
    """As bytes.h and nibbles.h have it."""

    strip: int  # columns
    stage_bytes: int


_BYTES, _NIBBLES = _Layout(16, 16 << 10), _Layout(STRIP, 18 << 10)


def suits(builder: Builder, gemm: Gemm) -> bool:
    if builder.variant.family is not Family.HOPPER or gemm.grouping:
        return False
    batches, m, n, k = gemm.shape
    is_weight = gemm.packed is not None or gemm.views[B].buffer is gemm.weight_buffer
    has_whole_lines = gemm.packed is not None or k % BOX_BYTES == 0
    if not (is_weight and has_whole_lines and batches == 1):
        return False
    return n * k >= MIN_STREAMED_CODES and n <= _MAX_TILE_N * builder.info.units and m <= _MAX_ROWS


def launch(builder: Builder, gemm: Gemm) -> None:
    _, m, n, k = gemm.shape
    layout = _NIBBLES if gemm.packed else _BYTES
    tile_m = 8 if m <= 8 else 16
    if gemm.packed and m == 1:
        tile_m = 1
    units = builder.info.units
    strips = int(cdiv(n, layout.strip * units))
    tile_n = strips * layout.strip
    groups = int(cdiv(n, tile_n))
    rounds = int(cdiv(k, _STAGE_K))

    fixed_bytes = tile_m * tile_n * 4 + _SMALL_BYTES
    stages_that_fit = (builder.info.smem_bytes - fixed_bytes) // layout.stage_bytes
    stages = min(stages_that_fit, strips * rounds, _MAX_STAGES)
    smem_bytes = stages * layout.stage_bytes + fixed_bytes
    is_resident = stages == strips * rounds
    if is_resident:
        window = min(_RESIDENT_WINDOW * units // groups, stages)
    else:
        window = min(_STREAMED_WINDOW * units // groups, stages - 1)

    # The head of gemm.c explains these.
    defines = {
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "HELD": _HELD,
        "RELOADS": int(rounds > _HELD),
        "STAGES": stages,
        "RESIDENT": int(is_resident),
        "WINDOW": window,
        "SMEM_BYTES": smem_bytes,
    }
    column_bytes = gemm.packed.lines.strides[0] if gemm.packed else k
    launch_kernel(
        builder,
        "few_rows/gemm.c",
        gemm,
        defines,
        groups=groups,
        block=_BLOCK,
        tensor_maps=_tensor_maps(gemm),
        smem_bytes=smem_bytes,
        dependent=True,
        weight=StreamedWeight(B, n * column_bytes),
    )


def _tensor_maps(gemm: Gemm) -> tuple[TensorMap, ...]:
    """Their axes are the bytes of a line, the lines, and the columns or the strips."""
    _, _, n, k = gemm.shape
    line = BOX_BYTES
    if not gemm.packed:
        strides = line, gemm.views[B].strides[N]
        return (TensorMap(B, (line, k // line, n), strides, (line, 4, _BYTES.strip)),)

    # Each map ends where its part of a strip does, so that TMA gives zeros past K.
    strips, strip_bytes = cdiv(n, STRIP), STRIP * gemm.packed.lines.strides[0]
    word_lines, all_lines = STRIP * k // 2 // line, strip_bytes // line
    words = TensorMap(B, (line, word_lines, strips), (line, strip_bytes), (line, 128, 1))
    grids = TensorMap(B, (line, all_lines, strips), (line, strip_bytes), (line, 16, 1))
    return words, grids
