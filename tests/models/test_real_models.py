"""Models from the hub, beside sentence-transformers. XPU_TEST_LARGE_MODELS=1 adds two more."""

import os
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.support import needs
from tests.support.checkpoints import MINILM, RERANKER, hub_model
from tests.support.compare import assert_same
from tests.support.digests import MODEL_DIGESTS
from xpu.verification import model_cases

E5 = "intfloat/e5-small-v2"
LARGE = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
] * bool(os.environ.get("XPU_TEST_LARGE_MODELS"))
BASE_MODELS = {
    "answerdotai/ModernBERT-base": "86014acaa165eb48",
    "distilbert/distilbert-base-uncased": "2acdc415d8e0d3f6",
}
T = "Rain is due on Friday."
LONG = " ".join(topics["exceptions"].split() + topics["execmodel"].split()[:600])
TEXTS = [
    *model_cases.TEXTS,
    LONG,
    *(" ".join(topics[k].split()[5:45]) for k in sorted(topics)[:16]),
]


@pytest.fixture(scope="module")
def peer():
    return needs.module("sentence_transformers")


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("name", [MINILM, E5, *LARGE])
def test_embeddings_are_those_of_sentence_transformers(peer, name):
    ours = hub_model(name).encode(TEXTS)
    theirs = peer.SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=2)
    assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
    assert cosines(ours, theirs).mean() >= 0.9993
    assert cosines(ours, theirs).min() >= 0.997
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (ours, theirs)), rtol=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "digest"), BASE_MODELS.items())
def test_a_base_model_is_close_to_float32_and_pinned(peer, name, digest):
    """LONG is many times as long as ModernBERT's window."""
    model = hub_model(name)
    ours = model.encode(TEXTS)
    theirs = peer.SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    assert cosines(ours, theirs).mean() >= 0.999
    assert cosines(ours, theirs).min() >= 0.99
    assert_same(model.encode(TEXTS[:1]), ours[:1])
    assert model_cases.digest(ours[: len(model_cases.TEXTS)]) == digest


def test_scores_are_those_of_sentence_transformers(peer):
    model, encoder = hub_model(RERANKER), peer.CrossEncoder(RERANKER, device="cpu")
    for query, texts in (("how are exceptions handled", TEXTS), (LONG[:2000], [T, LONG])):
        theirs = encoder.predict([(query, text) for text in texts], batch_size=2)
        np.testing.assert_allclose(model.score(query, texts), theirs, atol=0.15, rtol=0)


def test_the_reranker_is_pinned():
    model = hub_model(RERANKER)
    assert model_cases.digest(model_cases.output(model)) == MODEL_DIGESTS[model.fingerprint]


@pytest.mark.parametrize("name", [MINILM, RERANKER])
def test_the_usual_owner_may_be_left_out(name):
    model = hub_model(name)
    assert repr(type(model)(name.partition("/")[2])) == repr(model)


def test_a_long_neighbour_changes_no_bit():
    model, reranker = hub_model(MINILM), hub_model(RERANKER)
    assert_same(model.encode([LONG, T])[1:], model.encode([T]))
    assert_same(reranker.score("rain", [LONG, T])[1:], reranker.score("rain", [T]))


def test_minilm_pools_by_the_mean_and_normalizes():
    (vector,) = hub_model(MINILM).encode([T])
    np.testing.assert_allclose(vector[:3], [-0.0367, -0.0156, 0.1013], atol=0.003)
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-6)


def test_minilm_cuts_at_256_tokens_and_not_at_its_other_limits():
    words = [("rain", "snow", "wind")[k % 3] for k in range(600)]
    whole, at_256, at_255 = hub_model(MINILM).encode(" ".join(words[:n]) for n in (600, 254, 253))
    assert_same(whole, at_256)
    assert (whole != at_255).any()


def test_minilm_gets_lower_case_and_none_of_the_padding_in_its_tokenizer_file():
    tokens = hub_model(MINILM)._parts.tokenizer.encode([T, ""])
    assert tokens.ids.tolist() == [101, 4542, 2003, 2349, 2006, 5958, 1012, 102, 101, 102]


def test_a_prompt_is_a_prefix():
    model = hub_model(E5)
    assert_same(model.encode([T], prompt="query: "), model.encode([f"query: {T}"]))


@pytest.mark.parametrize("name", [MINILM, RERANKER])
def test_a_model_that_the_newest_libraries_saved_is_the_same_model(peer, name, tmp_path):
    original = hub_model(name)
    kind = peer.CrossEncoder if name == RERANKER else peer.SentenceTransformer
    kind(name, device="cpu").save(str(tmp_path), create_model_card=False)
    saved = type(original)(tmp_path)
    texts = [T, LONG]
    assert_same(model_cases.output(saved, texts), model_cases.output(original, texts))
    assert saved.fingerprint == original.fingerprint
