"""The chunks of a step that checks drafts, which on Hopper go through the kernel for decodes."""

import numpy as np
import pytest

from tests.support.paged import PADDING, LayerPool, Pool, tune
from xpu.kernels.attention import paged
from xpu.tracing import cache

SINKS = np.float32([-3, 0.5, 9, -np.inf])
LONG = {"window": 600, "softcap": 6.0, "sinks": SINKS, "scale": 0.3}


def _check(pool, *chunks):
    pool.max_chunk = 16
    pool.step(chunks=chunks, spare_tokens=32 - sum(count for _, count in chunks))
    pool.max_chunk = None


def _from_the_first_token_and_across_pages(pool):
    first, second = pool.sequence(200), pool.sequence(30)
    _check(pool, (first, 16), (second, 1))
    _check(pool, (PADDING, 2), (first, 3), (PADDING, 0), (second, 15))
    pool.step([second], [(first, 38)])
    _check(pool, (second, 8), (first, 16))
    pool.step([second], [(first, 39)])
    _check(pool, (first, 16), (second, 0))
    _check(pool, (first, 7), (pool.sequence(70, prefix_of=first), 5))
    pool.step([first], [(second, 2)])


@pytest.mark.parametrize(
    ("head_dim", "gqa_ratio"),
    [
        (32, 2),
        pytest.param(64, 3, marks=pytest.mark.thorough),
        pytest.param(128, 1, marks=pytest.mark.thorough),
        pytest.param(128, 4, marks=pytest.mark.thorough),
        pytest.param(128, 7, marks=pytest.mark.thorough),
        pytest.param(256, 2, marks=pytest.mark.thorough),
    ],
)
def test_from_the_first_token_and_across_pages(best, head_dim, gqa_ratio):
    _from_the_first_token_and_across_pages(Pool(best, head_dim, gqa_ratio, 6))


def test_in_a_window_and_through_a_shared_cache(best):
    pool = LayerPool(best, 32, 2, 6, is_shared=True, window=40, sinks=SINKS)
    _from_the_first_token_and_across_pages(pool)


@pytest.mark.parametrize(
    ("sizes", "partial_bytes"),
    [
        ({"min_tasks": 0, "few_tasks": 0}, 1 << 22),  # whole
        ({"min_tasks": 999, "few_tasks": 0}, 1 << 22),  # by runs
        ({"min_tasks": 999, "few_tasks": 999}, 1 << 22),  # by blocks
        ({"min_tasks": 999, "few_tasks": 0}, 45_000),  # Only one sequence gets partial sums.
    ],
)
@pytest.mark.parametrize("options", [{}, pytest.param(LONG, marks=pytest.mark.thorough)])
def test_long_sequences_whole_and_split(best, monkeypatch, options, sizes, partial_bytes):
    pool = LayerPool(best, 32, 2, 24, **options)
    first = pool.sequence(1120)
    pool.step(chunks=[(first, 1015)])
    tune(monkeypatch, **sizes)
    monkeypatch.setattr(paged, "_PARTIAL_BYTES", partial_bytes)
    cache.clear_all()
    second = pool.sequence(1000, prefix_of=first)
    _check(pool, (first, 16), (pool.sequence(2), 2), (second, 9))  # into the third run
    pool.step(chunks=[(first, 72)])
    _check(pool, (first, 16), (PADDING, 0), (second, 1))  # The window leaves the first run.
