"""A model gives one digest on every device and variant, however its texts are batched."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints, encoders, needs
from tests.support.compare import assert_same
from tests.support.digests import MODEL_DIGESTS
from xpu.models import Embedder
from xpu.models.source import locate
from xpu.verification.model_cases import TEXTS, digest, output


def test_a_seeded_encoder_is_pinned(device, tmp_path):
    network = encoders.network(checkpoints.write(tmp_path), device)
    assert digest(encoders.pooled(network)) == MODEL_DIGESTS["seeded bert"]
    network.budget = 140
    assert digest(encoders.pooled(network)) == MODEL_DIGESTS["seeded bert"]


def test_a_seeded_mpnet_is_pinned(best, tmp_path):
    network = encoders.network(checkpoints.write(tmp_path, "mpnet"), best, "cls")
    assert digest(encoders.pooled(network)) == MODEL_DIGESTS["seeded mpnet"]


@pytest.fixture(scope="module")
def minilm():
    """XPU_TEST_MINILM may name a folder with that model, in float32 or cast to float16."""
    needs.module("tokenizers")
    if folder := os.environ.get("XPU_TEST_MINILM"):
        return folder
    return checkpoints.hub_model(checkpoints.MINILM)._name


def test_minilm_is_pinned_for_any_batching(device, minilm):
    model = Embedder(minilm, device=device)
    whole = output(model)
    assert digest(whole) == MODEL_DIGESTS[model.fingerprint]
    assert_same(model.encode(TEXTS[:1]), whole[:1])
    assert_same(model.encode(TEXTS[4::-1]), whole[4::-1])


def test_minilm_in_float16_is_pinned(cpu, minilm, tmp_path):
    folder = locate(minilm, None, "").find("config.json").parent
    copy = Path(shutil.copytree(folder, tmp_path / "half"))
    tensors = load_file(folder / "model.safetensors")
    halves = {name: x.astype(np.float16) for name, x in tensors.items() if x.dtype.kind == "f"}
    save_file(halves, copy / "model.safetensors")
    model = Embedder(copy, device=cpu)
    assert digest(output(model)) == MODEL_DIGESTS[model.fingerprint]
