"""Every op on every device and variant against the reference: the work behind `xpu verify`."""
