"""linear: y = x @ weight.T + bias, in int8.

It takes two launches. The first quantizes each row of x to int8 codes and a scale. The second is a
gemm of those codes and the weight's, whose epilogue applies both scales, the bias and any fused
ops. The loops here run once, unless x or the weight is too large for one temporary.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xpu.core.integers import round_up
from xpu.core.iteration import pieces
from xpu.core.view import View
from xpu.core.weight import PADDING, Stored
from xpu.kernels import weights
from xpu.kernels.gemm.problem import Epilogue, FusedEpilogue, Side, gemm_of
from xpu.kernels.quantize import quantized_rows
from xpu.runtime.program import Builder
from xpu.signatures.gemm import Rows


class _Chunk(NamedTuple):
    """Some rows of x, with the same rows of y and of a fused op's other operand."""

    x: Rows
    y: View
    other: View | None


class Linear(NamedTuple):
    """If x is already quantized and the weight is rotated, x's codes are those of rotated rows."""

    y: View
    x: Rows
    weight: Rows | Stored  # those of a Quantized, or a Weight
    bias: View | None
    fused: FusedEpilogue | None = None

    def plan(self, builder: Builder) -> None:
        if not self.y.size:
            return
        for chunk in self._chunks(max_rows(builder, self.x.values)):
            codes, scale = quantized_rows(builder, chunk.x, rotate=is_rotated(self.weight))
            blocks: Iterable[weights.Block]
            if isinstance(self.weight, Stored):
                codes = weights.padded(builder, codes, self.weight.layout.depth)
                blocks = weights.blocks_for(builder, self.weight, codes)
            else:
                blocks = [weights.Block(0, self.weight.values, self.weight.scale)]
            for block in blocks:
                self._multiply(builder, Side(codes, scale), block, chunk)

    def _multiply(self, builder: Builder, x: Side, block: weights.Block, chunk: _Chunk) -> None:
        """Finds the output features that one block of the weight's rows gives."""

        from xpu.kernels.gemm.blocks import multiply  # slow to import

        def features_of(view: View) -> View:
            return view.narrowed(view.ndim - 1, block.start, block.codes.shape[0])

        bias = features_of(self.bias).with_axis(1) if self.bias else None
        other = features_of(chunk.other) if chunk.other else None
        epilogue = Epilogue.BIASED if bias else Epilogue.SCALED
        weight = Side(block.codes, block.scale, bias)
        gemm = gemm_of(builder, epilogue, features_of(chunk.y), x, weight, other)
        buffer = self.weight.codes.buffer if isinstance(self.weight, Stored) else None
        gemm = gemm._replace(fused=self.fused, packed=block.packed, weight_buffer=buffer)
        multiply(builder, gemm)

    def _chunks(self, rows_per_chunk: int) -> Iterator[_Chunk]:
        x, y = self.x, self.y
        other = self.fused.other if self.fused else None
        if y.ndim == 1:  # A lone vector is one row.
            x = Rows(x.values.with_axis(0), x.scale.with_axis(0) if x.scale else None)
            y = y.with_axis(0)
            other = other.with_axis(0) if other else None

        is_quantized = x.scale is not None
        if is_quantized or math.prod(y.shape[:-1]) <= rows_per_chunk:
            yield _Chunk(x, y, other)
            return

        # Cut the views of each row's first element alike, and then give them their rows back.
        views = [y, other, x.values] if other else [y, x.values]
        row_starts = [view.permuted(range(y.ndim - 1)) for view in views]
        for piece in pieces(row_starts, rows_per_chunk):
            parts = [
                starts.with_axis(starts.ndim, view.shape[-1], view.strides[-1])
                for starts, view in zip(piece, views, strict=True)
            ]
            yield _Chunk(x=Rows(parts[-1]), y=parts[0], other=parts[1] if other else None)


class GatedLinear(NamedTuple):
    """y = activation(a) * b, where a and b are the two halves of each row of a linear's result."""

    y: View
    x: Rows
    weight: Stored
    activation: str

    def plan(self, builder: Builder) -> None:
        from xpu.kernels.gemm import many_rows  # slow to import

        codes, scale = quantized_rows(builder, self.x, rotate=is_rotated(self.weight))
        codes = weights.padded(builder, codes, self.weight.layout.depth)
        n, weight = self.y.shape[-1], self.weight
        gates = Side(weight.codes.narrowed(0, 0, n), weight.scale.narrowed(0, 0, n))
        gemm = gemm_of(builder, Epilogue.SCALED, self.y.with_axis(0), Side(codes, scale), gates)
        many_rows.launch(builder, gemm, self.activation)


def can_gate(builder: Builder, product: Linear) -> bool:
    """Whether the device has a kernel for it as a GatedLinear."""
    y, weight = product.y, product.weight
    if "wgmma" not in builder.device.features or product.bias or product.fused:
        return False
    if not isinstance(weight, Stored) or y.dtype != "float32" or y.ndim != 2:
        return False
    layout = weight.layout
    if layout.bits != 8 or layout.panels or weight.codes.on_host or layout.n % 2:
        return False

    from xpu.kernels.gemm import many_rows  # slow to import

    return many_rows.suits_shape(y.shape[0], layout.n // 2, layout.depth)


def is_rotated(weight: Rows | Stored) -> bool:
    return isinstance(weight, Stored) and weight.layout.rotated


def max_rows(builder: Builder, x: View) -> int:
    """How many rows of x can be quantized at once: their codes and scales fit one temporary."""
    row_bytes = round_up(x.shape[-1], PADDING) + 4
    return max(builder.block_bytes // row_bytes, 1)
