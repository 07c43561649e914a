"""The device header and xpu's own kernels, as package data."""
