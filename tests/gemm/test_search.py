import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, checks
from tests.support.layouts import any_layout, seeds
from xpu.kernels.gemm import top_k
from xpu.verification.inputs import floats, integers, moderate, scales

METRICS = ("dot", "cosine", "l2")


@given(
    data=st.data(),
    queries=st.sampled_from([(), (1,), (3,), (9,), (70,)]),
    n=st.sampled_from((1, 31, 257, 3001)),
    d=st.sampled_from((1, 20, 64, 100)),
    k=st.sampled_from((1, 5, 30)),
    seed=seeds,
)
def test_any_shape_and_layout(best, data, queries, n, d, k, seed):
    asked, corpus = integers((*queries, d), "int8", seed), integers((n, d), "int8", seed + 2)
    asked, corpus = data.draw(any_layout(asked)), data.draw(any_layout(corpus))
    data.draw(checks)("search", best, queries=asked, corpus=corpus, k=k)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scaled", [False, True])
def test_every_metric_with_hard_scales(best, metric, scaled):
    queries, corpus = integers((11, 48), "uint8", 1), integers((2051, 48), "uint8", 3)
    queries[0] = corpus[5] = 0
    if scaled:
        queries = xpu.Quantized(queries, floats((11, 1), "float32", 5))
        corpus = xpu.Quantized(corpus, floats((2051, 1), "float32", 11))
    check("search", best, queries=queries, corpus=corpus, k=6, metric=metric)
    check("search", best, queries=queries[:2], corpus=corpus, k=6, metric=metric)


def test_ties_go_to_the_lower_index_whatever_k_is(device):
    for rows, k in ((6, 2), (6, 3), (9000, 3), (9000, 2048)):
        corpus = np.ones((rows, 16), np.int8)
        scores, indices = xpu.search(corpus[0], corpus, k, device=device)
        assert (scores.tolist(), indices.tolist()) == ([16] * k, list(range(k)))


def test_the_zeros_tie_and_nan_is_last(device):
    scale = np.float32([np.nan, -0.0, -np.inf, 0.0, -0.0, 1])
    corpus = xpu.Quantized(np.ones((6, 16), np.int8), scale[:, None])
    query = xpu.Quantized(np.ones(16, np.int8), 1.0)
    scores, indices = xpu.search(query, corpus, 9, device=device)
    assert indices.tolist() == [5, 1, 3, 4, 2, 0]
    assert_same(scores, np.float32([16, -0.0, 0.0, -0.0, -np.inf, np.nan]))


@pytest.mark.parametrize("step", [1, -1])
def test_a_sorted_corpus(driven, step):
    corpus = xpu.Quantized(np.ones((20001, 16), np.int8), np.arange(20001.0)[::step, None] - 20002)
    check("search", driven, queries=np.ones((9, 16), np.float32), corpus=corpus, k=7)


def test_when_most_scores_are_nan_the_first_of_them_fill_up(best):
    scale = np.full((3001, 1), np.nan, np.float32)
    scale[-1] = 1
    corpus = xpu.Quantized(np.ones((3001, 16), np.int8), scale)
    _, indices = xpu.search(np.ones(16, np.float32), corpus, 4, device=best)
    assert indices.tolist() == [3000, 0, 1, 2]


@pytest.mark.parametrize(("k", "metric"), [(3, "dot"), (3, "l2"), (900, "cosine")])
def test_the_result_does_not_depend_on_the_blocks(best, monkeypatch, k, metric):
    monkeypatch.setattr(top_k, "block_sizes", lambda *_: (832, 9))
    codes = np.tile(integers((500, 48), "int8", 1), (5, 1))
    corpus = xpu.Quantized(codes, np.tile(scales((500, 1), 3), (5, 1)))
    check("search", best, queries=moderate((11, 48), 4), corpus=corpus, k=k, metric=metric)


def test_the_largest_distance_fits(best):
    corpus = np.full((2, 32768), 255, np.uint8)
    scores, _ = xpu.search(0 * corpus[0], corpus, 1, metric="l2", device=best)
    assert scores.tolist() == [255 * 255 * 32768]


@pytest.mark.parametrize(("q", "n", "d"), [(0, 5, 4), (3, 0, 4), (3, 5, 0)])
def test_empty_operands(best, q, n, d):
    queries, corpus = np.ones((q, d), np.int8), np.ones((n, d), np.int8)
    scores, indices = check("search", best, queries=queries, corpus=corpus, k=2, metric="l2")
    assert scores.shape == indices.shape == (q, min(n, 2))


@pytest.mark.parametrize("metric", METRICS)
def test_the_reference_ranks_as_float_arithmetic_does(metric):
    corpus, queries = (xpu.reference.quantize_dynamic(moderate((n, 64), n)) for n in (500, 4))
    c, q = (xpu.reference.dequantize(each).astype(float) for each in (corpus, queries))
    lengths = np.linalg.norm(q, axis=1)[:, None] * np.linalg.norm(c, axis=1)
    exact = {"dot": q @ c.T, "cosine": q @ c.T / lengths, "l2": -((q[:, None] - c) ** 2).sum(-1)}
    scores, indices = xpu.reference.search(queries, corpus, 5, metric=metric)
    assert (indices == np.argsort(-exact[metric])[:, :5]).all()
    assert np.allclose(scores, abs(np.take_along_axis(exact[metric], indices, 1)), rtol=1e-5)


CODES = np.zeros((3, 4), np.int8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"corpus": np.zeros((3, 4))}, TypeError, r"xpu\.quantize_dynamic\(corpus\)"),
        ({"queries": np.zeros(4)}, TypeError, "so queries must be too"),
        ({"queries": CODES.T}, ValueError, "with the same D"),
        ({"queries": CODES.view("u1"), "metric": "l2"}, TypeError, "codes of one kind"),
        ({"k": 0}, ValueError, "k is 0; keep it from 1 to 2048"),
        ({"k": 2049}, ValueError, "k is 2049"),
        ({"k": 1.0}, TypeError, "k must be an int"),
        ({"metric": "ip"}, ValueError, "metric must be"),
        (dict.fromkeys(("queries", "corpus"), np.zeros((1, 32769), "i1")), ValueError, "32768"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for module in (xpu, xpu.reference):
        with pytest.raises(error, match=message):
            module.search(**{"queries": CODES, "corpus": CODES, "k": 1, **arguments})
