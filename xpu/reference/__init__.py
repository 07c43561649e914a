"""xpu's arithmetic in plain NumPy. Every device gives these bits.

The functions take the arguments of the ops of the same name, without `device` and `out`.
"""

from xpu.reference.dots import dot_acc, pack, unpack
from xpu.reference.quantization import dequantize, quantize, quantize_dynamic

__all__ = ["dequantize", "dot_acc", "pack", "quantize", "quantize_dynamic", "unpack"]
