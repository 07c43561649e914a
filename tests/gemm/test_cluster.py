"""search on Dask arrays."""

import os
import signal

import numpy as np
import pytest

import xpu
from tests.support import needs
from tests.support.compare import assert_same
from xpu.verification.inputs import integers, moderate, scales

# Each row comes three times, so that ties cross blocks.
CORPUS = xpu.Quantized(
    np.tile(integers((300, 48), "int8", 1), (3, 1)), np.tile(scales((300, 1), 3), (3, 1))
)
QUERIES = moderate((11, 48), 4)


@pytest.fixture(scope="module")
def lazy():
    needs.module("dask")
    return needs.module("dask.array").from_array


@pytest.mark.parametrize("chunks", [(900, 48), (37, 20), ((1, 0, 899), (48,))])
@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_the_result_does_not_depend_on_the_split(cpu, lazy, chunks, metric):
    codes = lazy(CORPUS.values, chunks)
    for queries, theirs, ours in (
        (QUERIES, xpu.Quantized(codes, lazy(CORPUS.scale, 100)), CORPUS),
        (QUERIES[0], xpu.Quantized(codes, 0.5), xpu.Quantized(CORPUS.values, 0.5)),
        (CORPUS.values[:3], codes, CORPUS.values),
    ):
        found = xpu.search(queries, theirs, 50, metric=metric, device=cpu)
        assert_same(found, xpu.reference.search(queries, ours, 50, metric=metric))


@pytest.mark.parametrize("shape", [(900,), (11, 900)])
def test_where_does_not_depend_on_the_split(cpu, lazy, shape):
    where = np.random.default_rng(0).random(shape) < 0.04
    scale = np.where(np.arange(900)[:, None] % 7, CORPUS.scale, np.float32("nan"))
    here = xpu.Quantized(CORPUS.values, scale)
    expected = xpu.reference.search(QUERIES, here, 50, where=where)
    assert (expected[1] < 0).any()
    for chunks in ((37, 48), ((1, 0, 899), (48,))):
        spread = xpu.Quantized(lazy(CORPUS.values, chunks), scale)
        for corpus, mask in ((spread, where), (spread, lazy(where, 200)), (here, lazy(where))):
            assert_same(xpu.search(QUERIES, corpus, 50, where=mask, device=cpu), expected)


def test_bad_arguments_are_refused_before_any_block_is_read(lazy):
    with pytest.raises(TypeError, match="quantize_dynamic"):
        xpu.search(QUERIES, lazy(QUERIES), 3)
    rows = lazy(CORPUS.values)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        xpu.search(CORPUS.values[0], rows[rows[:, 0] > 0], 3)


def test_dask_arrays_are_saved(lazy, tmp_path):
    xpu.save(tmp_path / "a.safetensors", xpu.Quantized(lazy(CORPUS.values, 99), lazy(CORPUS.scale)))
    assert_same(xpu.load(tmp_path / "a.safetensors"), CORPUS)


def test_a_cluster_outlives_a_worker_that_is_killed_midway(cpu, lazy, tmp_path):
    def fatal_once(block, block_id=None):
        if block_id[0] == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    codes = lazy(CORPUS.values, (90, 48)).map_blocks(fatal_once, meta=CORPUS.values[:0])
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    distributed = needs.module("distributed")
    with distributed.LocalCluster(host="127.0.0.1", **options) as cluster, cluster.get_client():
        found = xpu.search(QUERIES, xpu.Quantized(codes, CORPUS.scale), 50, device=cpu)
    assert (tmp_path / "killed").exists()
    assert_same(found, xpu.reference.search(QUERIES, CORPUS, 50))
