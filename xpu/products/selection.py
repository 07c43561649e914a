"""The best k columns of a product for each row, without keeping the scores.

The product's kernel keeps only the best rank in each run of neighbouring columns. The k best runs
are sure to hold the k best columns: a column of any other run has k columns ahead of it. So those
runs are scored again, and the best of their columns are the answer. No step depends on the order of
the scores, so no input is slow.

A corpus is taken in blocks, and the results so far are candidates in each.
"""

import math
import struct

from xpu.arrays.view import View
from xpu.products import kernels
from xpu.products.placement import Placer
from xpu.products.product import COLUMNS, DEPTH, ROWS, B, Gather, Product, pieces_in

SCRATCH_BYTES = 256 << 20  # for the candidates of one batch of queries

_ROOMS = (64, 512, 2048)  # keys that a group sorts


def most_candidates(k: int) -> int:
    """For one query, in one step."""
    return (1 << 16) + 96 * k


def merge(placer: Placer, product: Product, first_row: int, scores: View, indices: View) -> None:
    """Bring results on the device up to date with a block of the corpus. The product is placed."""
    _, queries, columns, _ = product.shape
    k, run = scores.shape[1], _run_length(placer, product, scores.shape[1])
    held, lists = min(first_row, k), None
    if run == 1:
        fresh = placer.room("candidates", (1, queries, columns), scores.dtype)
        kernels.run(placer, product.into(fresh))
    else:
        ranks = placer.room("candidates", (1, queries, pieces_in(columns, run)), "uint32")
        kernels.run(placer, product.into(ranks)._replace(run=run))
        lists = placer.room("lists", (queries, min(k, ranks.shape[2])), "uint32")
        _select(placer, product, ranks, lists, None, (0, 0, 0, 0), lists.shape[1], 0)

        fresh = placer.room("rescored", (queries, 1, lists.shape[1] * run), scores.dtype)
        by_query = [view.permuted((ROWS, 0, COLUMNS, DEPTH)) for view in product.views]
        gather = Gather(lists.memory, lists.shape[1], run)
        kernels.run(placer, product._replace(views=by_query, gather=gather).into(fresh))
    start = scores.offset, indices.offset, first_row, held
    kept = min(held + columns, k)
    _select(placer, product, fresh, lists, (scores, indices), start, kept, run * (run > 1))


def _run_length(placer: Placer, product: Product, k: int) -> int:
    """Short runs leave many ranks to select from, and long ones many columns to score again."""
    _, _, columns, depth = product.shape
    lengths = kernels.run_lengths(placer.call)
    allowed = [run for run in lengths if columns <= run * most_candidates(k)]
    if product.views[B].strides[DEPTH] != 1 and depth > 1:
        return 1  # Scoring again reads along the depth.
    if columns <= min(4 * k * lengths[0], most_candidates(k)):
        return 1
    return min(allowed, key=lambda run: 32 * columns / run + k * run * depth)


def most_columns(placer: Placer, product: Product, k: int) -> int:
    in_runs = not placer.call.on_simd or product.views[B].strides[DEPTH] == 1
    return most_candidates(k) * (max(kernels.run_lengths(placer.call)) if in_runs else 1)


def most_queries(placer: Placer, columns: int, k: int) -> int:
    candidates = min(columns, most_candidates(k) + k * max(kernels.run_lengths(placer.call)))
    return 1 << max(int(math.log2(SCRATCH_BYTES / (4 * candidates))), 8)


def _select(
    placer: Placer,
    product: Product,
    fresh: View,
    lists: View | None,
    results: tuple[View, View] | None,
    start: tuple[int, int, int, int],
    kept: int,
    run: int,
) -> None:
    call, count = placer.call, fresh.shape[2]
    k = results[0].shape[1] if results else kept
    group = 1 if call.on_simd else min(call.facts.max_group, 1024 if count > 4096 else 256)
    defines = {
        "RUNS": int(results is None),
        "FLOAT_SCORES": int(results is not None and results[0].dtype == "float32"),
        "DISTANCES": int(results is not None and product.form.endswith("DISTANCE")),
        "ROOM": next((room for room in _ROOMS if room >= 2 * k), _ROOMS[-1]),
        "GROUP": group,
    }
    selection = struct.pack("3q6I", *start, count, kept, k, run, 0)
    views = (*(results or (None, None)), lists, fresh)
    arguments = [*(view.memory if view else None for view in views), selection]
    grid = (fresh.size // count, 1, 1)
    call.launch("ops/select.c", "select_best", defines, grid, (group, 1, 1), arguments)
