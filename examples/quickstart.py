"""Quantize vectors, take their dot products, and see every device give the same bits."""

import hashlib
import sys

import numpy as np

import xpu

random = np.random.default_rng(0)
vectors = random.standard_normal((20_000, 385), np.float32)  # Any length will do.
query = vectors[1234] + random.standard_normal(385, np.float32)

digests = set()
for device in xpu.devices():
    rows = xpu.quantize_dynamic(vectors, device=device)  # int8 codes, and a scale for each row
    probe = xpu.quantize_dynamic(query, device=device)
    sums = xpu.dot_acc(rows.values, probe.values, device=device)  # exact, in int32

    scores = sums * rows.scale[:, 0] * probe.scale
    digest = hashlib.sha256(rows.values.data.tobytes() + scores.tobytes()).hexdigest()[:16]
    digests.add(digest)
    print(f"{device.id:9} digest {digest}  best row {scores.argmax()}  {device.name}")

exact = vectors @ query
error = np.linalg.norm(scores - exact) / np.linalg.norm(exact)
print(f"The codes take a quarter of the memory, and the scores are within {error:.1%} of float32.")
if len(digests) > 1:
    sys.exit("The devices disagree. `xpu verify` shows where.")
print("Every device gave the same bits.")
