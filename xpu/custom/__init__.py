"""Kernels that users write: xpu.Kernel."""
