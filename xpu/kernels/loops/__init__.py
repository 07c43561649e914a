"""Ways to run an op's arithmetic over any layout: maps, gathers, folds, sums and scans.

Those modules order and cut the operands. gpu.py and cpu.py then divide each piece among threads.
"""
