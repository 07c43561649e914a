"""Devices, compiled kernels and memory; programs, and the executors that run them."""
