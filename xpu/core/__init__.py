"""What every layer speaks of: dtypes, errors, views of memory, and Quantized."""
