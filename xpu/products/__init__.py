"""The machinery behind matmul, linear and search: sums of rows by columns, and their scores."""
