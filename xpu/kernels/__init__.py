"""Planners: views and a device's facts in, commands out. Their kernels are in kernels_src."""
