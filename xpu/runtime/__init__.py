"""Between the ops and the backends: devices, compiled kernels, memory and calls."""
