"""Embed real text, save it as int8, search it from the command line, and measure the recall."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sentences import embed, encoder, sentences

import xpu

ROWS, QUERIES, K = 3000, 400, 10

texts = sentences(ROWS + QUERIES)
corpus, queries = np.split(embed(encoder(), texts).numpy(), [ROWS])

outputs = set()
with tempfile.TemporaryDirectory() as folder:
    files = Path(folder, "corpus.safetensors"), Path(folder, "queries.npy")
    xpu.save(files[0], xpu.quantize_dynamic(corpus))
    np.save(files[1], queries)
    print(f"{corpus.nbytes:,} bytes of float32 are {files[0].stat().st_size:,} on disk")
    for device in xpu.devices():
        options = ["-k", str(K), "--json", "--device", device.id]
        output = subprocess.check_output([sys.executable, "-m", "xpu", "search", *files, *options])
        outputs.add(output)
        print(f"{device.id:9} digest {hashlib.sha256(output).hexdigest()[:16]}  {device.name}")

found = [json.loads(line)["indices"] for line in output.splitlines()]
exact = np.argsort(-(queries @ corpus.T))[:, :K]
recall = np.mean([np.isin(ours, theirs) for ours, theirs in zip(found, exact, strict=True)])
print(f"Query: {texts[ROWS]}\nFound: {texts[found[0][0]]}")
print(f"recall@{K} against float32 search: {recall:.4f}")
if len(outputs) > 1 or recall < 0.99:
    sys.exit("The devices disagree." if len(outputs) > 1 else "The recall is below 0.99.")
