"""Each of the newer encoders gives one digest on every device, however its texts are batched."""

import pytest

from tests.support import encoder_families, encoders, needs
from tests.support.compare import assert_same
from xpu.models import Embedder, Reranker
from xpu.verification import model_cases
from xpu.verification.model_cases import digest

POOLINGS = {"distilbert": "mean", "modernbert": "mean", "nomic_bert": "cls", "qwen3": "lasttoken"}
DIGESTS = {
    "distilbert": "f1423ef3a3b7c79a",
    "modernbert": "50b45d4943359a02",
    "nomic_bert": "308297dc45657fbf",
    "qwen3": "a8caca79f4c45802",
}
FINGERPRINTS = {
    "distilbert": "eaca1b39403ec7c81dbf87a9cd6636a0",
    "modernbert": "f42df07b749390c8d6dd17c45c661cdb",
    "nomic_bert": "8b436a6f27a6793590ad1f27522b6cd8",
    "qwen3": "831d4b925dfc040199f25fd22fe405e5",
}
SCORE_DIGESTS = {
    "distilbert": "58d8f9ebaaca42cd",
    "modernbert": "9068e05798a44c20",
    "nomic_bert": "a32478c55c599280",
}


@pytest.mark.parametrize("family", encoder_families.FAMILIES)
def test_a_family_is_pinned(device, family, tmp_path):
    needs.module("tokenizers")
    network = encoders.network(encoder_families.write(tmp_path, family), device, POOLINGS[family])
    whole = encoders.pooled(network)
    assert digest(whole) == DIGESTS[family]
    if needs.THOROUGH:
        network.max_batch_tokens = 140
        assert_same(encoders.pooled(network), whole)


@pytest.mark.parametrize("family", encoder_families.ENCODERS)
def test_a_familys_scores_are_pinned(best, family, tmp_path):
    needs.module("tokenizers")
    model = Reranker(encoder_families.write(tmp_path, family, classifies=True), device=best)
    assert digest(model_cases.output(model)) == SCORE_DIGESTS[family]


@pytest.mark.parametrize("family", encoder_families.FAMILIES)
def test_a_familys_fingerprint_is_pinned(family, tmp_path):
    needs.module("tokenizers")
    assert Embedder(encoder_families.write(tmp_path, family)).fingerprint == FINGERPRINTS[family]
