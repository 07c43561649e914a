"""linear: quantize rows, and multiply them with the scales and the bias in the epilogue."""

import math
from collections.abc import Iterable, Iterator

from xpu.core.iteration import pieces
from xpu.core.view import View
from xpu.core.weight import Stored
from xpu.kernels import weights
from xpu.kernels.gemm.blocks import multiply
from xpu.kernels.gemm.problem import Epilogue, Side, gemm_of
from xpu.kernels.quantize import quantized_rows
from xpu.reference.gemm_signatures import Rows
from xpu.runtime.program import Builder


def linear(builder: Builder, y: View, x: Rows, weight: Rows | Stored, bias: View | None) -> None:
    epilogue = Epilogue.BIASED if bias else Epilogue.SCALED
    rotates = isinstance(weight, Stored) and weight.form.rotated
    for rows, part in _batches(x, y, builder.block_bytes) if y.size else ():
        codes, scale = quantized_rows(builder, rows, rotate=rotates)
        if isinstance(weight, Rows):
            blocks: Iterable[weights.Block] = [weights.Block(0, *weight)]
        else:
            codes = weights.padded(builder, codes, weight.form.depth)
            blocks = weights.blocks_for(builder, weight, codes)
        for start, lines, column_scale, packed in blocks:
            count = lines.shape[0]
            columns = Side(
                lines, column_scale, bias and bias.narrowed(0, start, count).with_axis(1)
            )
            out = part.narrowed(part.ndim - 1, start, count)
            gemm = gemm_of(builder, epilogue, out, Side(codes, scale), columns)
            multiply(builder, gemm._replace(packed=packed))


def _batches(x: Rows, y: View, block_bytes: int) -> Iterator[tuple[Rows, View]]:
    """Few enough rows at a time that their codes and scales fit a block."""
    views = [y, x.values, *([x.scale] if x.scale else [])]
    views = [view if y.ndim > 1 else view.with_axis(0) for view in views]
    rows = views[0].shape[:-1]
    limit = max(block_bytes // (x.values.shape[-1] + 4), 1)
    if x.scale is None and math.prod(rows) > limit:
        starts = [view.permuted(range(len(rows))) for view in views]
        for piece in pieces(starts, limit):
            part, values = (
                start.with_axis(start.ndim, view.shape[-1], view.strides[-1])
                for start, view in zip(piece, views, strict=True)
            )
            yield Rows(values), part
    else:
        yield Rows(*views[1:]), views[0]
