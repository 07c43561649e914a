"""linear: quantize rows, and multiply them with the scales and the bias in the epilogue."""

import math
from collections.abc import Iterator

from xpu.core.iteration import pieces
from xpu.core.view import View
from xpu.kernels.gemm.blocks import multiply
from xpu.kernels.gemm.problem import Epilogue, Side, gemm_of
from xpu.kernels.quantize import quantized_rows
from xpu.reference.gemm_signatures import Rows
from xpu.runtime.program import Builder


def linear(builder: Builder, y: View, x: Rows, weight: Rows, bias: View | None) -> None:
    epilogue = Epilogue.BIASED if bias else Epilogue.SCALED
    columns = Side(weight.values, weight.scale, bias and bias.with_axis(1))
    for rows, part in _batches(x, y, builder.block_bytes) if y.size else ():
        codes = Side(*quantized_rows(builder, rows))
        multiply(builder, gemm_of(builder, epilogue, part, codes, columns))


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
