"""xpu's ops as the layers of a PyTorch model, for inference."""

from xpu.nn.conversion import convert
from xpu.nn.linear import Linear

__all__ = ["Linear", "convert"]
