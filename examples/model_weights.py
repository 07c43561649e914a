"""Quantize the weights of all-MiniLM-L6-v2 on every device, and apply each layer to a vector.

Needs the `examples` extra. The model (90 MB) comes from the Hugging Face Hub.
"""

import hashlib
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import xpu

tensors = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
matrices = [w for name, w in sorted(tensors.items()) if w.ndim == 2 and name.endswith("weight")]
print(f"{len(matrices)} matrices, {sum(w.nbytes for w in matrices) / 1e6:.1f} MB as float32")

digests = set()
for device in xpu.devices():
    digest, size, errors = hashlib.sha256(), 0, []
    for weight in matrices:
        x = np.random.default_rng(0).standard_normal(weight.shape[1], np.float32)
        q, q_x = (xpu.quantize_dynamic(each, device=device) for each in (weight, x))
        sums = xpu.dot_acc(q.values, q_x.values, device=device)
        for part in (q.values, q.scale, sums):
            digest.update(part.tobytes())
        size += q.values.nbytes + q.scale.nbytes
        y, exact = sums * q.scale[:, 0] * q_x.scale, weight @ x
        errors.append(np.linalg.norm(y - exact) / np.linalg.norm(exact))
    digests.add(digest.hexdigest())
    print(
        f"{device.id:9} digest {digest.hexdigest()[:16]}  {size / 1e6:.1f} MB  "
        f"error of a layer's output: median {np.median(errors):.2%}, worst {max(errors):.2%}"
    )

if len(digests) > 1:
    sys.exit("The devices disagree. `xpu verify` shows where.")
print("Every device gave the same bits.")
