"""Files: what xpu saves, and the matrices that its commands read."""
