"""int8 compute that gives the same bits on every device."""

from xpu import reference
from xpu.arrays.array import Array
from xpu.errors import Error
from xpu.ops.dot_acc import dot_acc
from xpu.ops.dynamic import quantize_dynamic
from xpu.ops.packing import pack, unpack
from xpu.ops.quantize import dequantize, quantize
from xpu.ops.transfer import asarray
from xpu.quantized import Quantized
from xpu.runtime.device import Device
from xpu.runtime.discovery import devices

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Device",
    "Error",
    "Quantized",
    "asarray",
    "dequantize",
    "devices",
    "dot_acc",
    "pack",
    "quantize",
    "quantize_dynamic",
    "reference",
    "unpack",
]
