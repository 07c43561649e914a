"""Run one kernel source, a block-quantized matrix-vector product, on every device."""

import hashlib
import sys
from pathlib import Path

import numpy as np

import xpu

ROWS, BLOCKS = 301, 77

random = np.random.default_rng(0)
matrix = random.standard_normal((ROWS, 32 * BLOCKS), np.float32)
x = random.standard_normal(32 * BLOCKS, np.float32)
weights = xpu.quantize_dynamic(matrix, block_size=32)

kernel = xpu.Kernel(Path(__file__).with_suffix(".c").read_text("utf-8"), "block_matvec")
y = np.empty(ROWS, np.float32)
arguments = weights.values, weights.scale, x, y, np.uint32(ROWS), np.uint32(BLOCKS)

digests = set()
for device in xpu.devices()[:-1]:  # The last one is NumPy, which compiles nothing.
    y.fill(np.nan)
    kernel(*arguments, grid=(ROWS + 3) // 4, block=4 * 32, device=device)
    digests.add(digest := hashlib.sha256(y.tobytes()).hexdigest()[:16])
    print(f"{device.id:9} digest {digest}  {device.name}")
if len(digests) != 1:
    sys.exit("The devices disagree." if digests else "There is no device. See `xpu devices`.")

error = np.linalg.norm(y - matrix @ x) / np.linalg.norm(matrix @ x)
print(f"Every device gave the same bits, within {error:.1%} of float32.")
