"""Sums of rows by columns with an epilogue: the work behind matmul, linear and search."""
