"""xpu beside its peers and the copy ceiling, in one run. See docs/benchmarks.md."""
