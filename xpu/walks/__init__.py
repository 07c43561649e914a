"""Ways to run an op's arithmetic over any layout. Their kernels are in kernels_src/walks."""
