"""Rows that a kernel goes over several times, as a norm does. See kernels_src/loops/passes.h."""

from xpu.core.iteration import Operands, coalesce
from xpu.kernels.loops.layout import Body
from xpu.kernels.loops.schedules import schedule
from xpu.kernels.placement import streamed
from xpu.runtime.program import Builder


def row_passes(builder: Builder, body: Body, operands: Operands) -> None:
    """Operand 1 is the input. Their shapes differ at most in the length of a row."""
    if not operands[1].size:
        return
    lengths = [view.shape[-1] for view in operands]
    merged = [
        view.narrowed(view.ndim - 1, 0, length)
        for view, length in zip(coalesce(operands, lead=1, keep_last=True), lengths, strict=True)
    ]
    for piece in streamed(builder, merged, body.written, keep_last=True):
        schedule(builder).pass_rows(builder, body, piece)
