"""Rows of floats as the codes and scales that a product takes."""

from xpu.dtypes import CODES
from xpu.grid import Grid
from xpu.ops.dynamic import quantize_groups
from xpu.products.operands import Rows
from xpu.products.placement import Placer
from xpu.walks.layout import UNUSED


def quantized(placer: Placer, rows: Rows) -> Rows:
    """As quantize_dynamic gives them, in scratch. Codes are left as they are."""
    x = rows.values
    if x.dtype in CODES:
        return rows
    codes = placer.room("codes", x.shape, "int8")
    scale = placer.room("scales", (*x.shape[:-1], 1), "float32")
    zero_point = UNUSED.broadcast_to((1,) * x.ndim)
    quantize_groups(placer.call, codes, x, Grid(scale, zero_point, shifted=False))
    return Rows(codes, scale)
