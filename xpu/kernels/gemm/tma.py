"""How Hopper's copy engine, the TMA, fetches the operands of a gemm."""

from xpu.backends.base import TensorMap
from xpu.kernels.gemm.problem import Gemm

BOX_BYTES = 128  # along a box's first axis. That is the width of the swizzle, and one step of K.


def tensor_map(gemm: Gemm, operand: int, box_lines: int, num_lines: int | None = None) -> TensorMap:
    """`num_lines` is for an operand that goes on past the gemm's own lines.

    The axes go by their strides. `tma_coords` in the kernel orders its coordinates alike.
    """
    view = gemm.lines(operand)
    batches, lines, k = view.shape
    if num_lines is not None:
        lines = num_lines
    batch_stride = view.strides[0]
    line_stride = view.strides[1] if lines > 1 else k
    if 0 < batch_stride < line_stride:
        strides = batch_stride, line_stride
        return TensorMap(operand, (k, batches, lines), strides, (BOX_BYTES, 1, box_lines))
    if not batch_stride:  # All batches share these lines.
        batches, batch_stride = 1, lines * line_stride
    strides = line_stride, batch_stride
    return TensorMap(operand, (k, lines, batches), strides, (BOX_BYTES, box_lines, 1))
