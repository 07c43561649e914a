"""xpu's arithmetic in plain NumPy. Every device gives these bits.

The functions take the arguments of the ops of the same name, without `device` and `out`.
"""

from xpu.reference.dots import dot, dot2add, dot_acc, pack, unpack
from xpu.reference.gemm import linear, matmul
from xpu.reference.quantization import dequantize, quantize, quantize_dynamic
from xpu.reference.scans import cumsum
from xpu.reference.searching import search

__all__ = [
    "cumsum",
    "dequantize",
    "dot",
    "dot2add",
    "dot_acc",
    "linear",
    "matmul",
    "pack",
    "quantize",
    "quantize_dynamic",
    "search",
    "unpack",
]
