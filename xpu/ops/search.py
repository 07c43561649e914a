"""search: the exact best k rows of a corpus for each query."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xpu import cluster
from xpu.arrays.view import View, host_view
from xpu.ops.dot_acc import dot_vectors
from xpu.products import operands, selection
from xpu.products.activations import quantized
from xpu.products.blocks import most_lines
from xpu.products.operands import Rows, Search
from xpu.products.placement import Placer
from xpu.products.product import B, Product, Side, product_of
from xpu.reference.searching import best_of
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.walks.elementwise import copy, elementwise
from xpu.walks.layout import UNUSED, ZERO, Body

_ONE = host_view("one", np.ones((), np.float32))


@replayable
def search(
    queries: Any, corpus: Any, k: int, *, metric: str = "dot", device: Device | str | None = None
) -> tuple[Any, Any]:
    """The scores and int64 indices of the best `min(k, N)` rows of `corpus` for each query.

    Results are best first, with ties to the lower index and NaN last. `metric` is "dot", "cosine"
    or "l2", the squared distance. `corpus` is `(N, D)`: 8-bit codes, which take 8-bit queries, or
    a symmetric `Quantized`, which takes floats or a `Quantized`. It may be a memory map of any
    size, or made of Dask arrays. `queries` is `(Q, D)` or `(D,)`.
    """
    if cluster.is_lazy(corpus):
        return cluster.search(queries, corpus, k, metric, device)
    job = operands.search(queries, corpus, k, metric)
    given = {**job.queries.named("queries"), **job.corpus.named("corpus")}
    with Call("search", device, given, floats=job.dtype == "float32") as call:
        results = call.empty(job.shape, job.dtype), call.empty(job.shape, "int64")
        scores, indices = (view if view.ndim > 1 else view.with_axis(0) for view in results)
        if call.on_numpy:
            for view, values in zip((scores, indices), best_of(job), strict=True):
                view.assign(values)
        elif scores.size:
            _search(Placer(call), job, scores, indices)
    return call.export(results[0]), call.export(results[1])


def _search(placer: Placer, job: Search, scores: View, indices: View) -> None:
    k = scores.shape[1]
    whole = _product(job, Side(job.corpus.values.narrowed(0, 0, 1)), Side(job.corpus.values))
    batch = min(selection.most_queries(placer, job.corpus.values.shape[0], k), 1 << 13)
    block = min(selection.most_columns(placer, whole, k), most_lines(placer, whole, B))
    best = [
        placer.room(("best", view.dtype), view.shape, view.dtype) if view.on_host else view
        for view in (scores, indices)
    ]
    # The corpus is the outer loop, so that one on the host crosses to the device only once.
    for first_row, rows in _slices(job.corpus, block):
        columns = _side(placer, job, "corpus", rows)
        for first, queries in _slices(job.queries, batch):
            asked = _side(placer, job, "queries", quantized(placer, queries))
            mine = (view.narrowed(0, first, queries.values.shape[0]) for view in best)
            with placer.placed(_product(job, asked, columns)) as product:
                selection.merge(placer, product, first_row, *mine)
    for result, found in zip((scores, indices), best, strict=True):
        if found is not result:
            copy(placer.call, result, found)


def _slices(rows: Rows, size: int) -> Iterator[tuple[int, Rows]]:
    count = rows.values.shape[0]
    for first in range(0, count, size):
        extent, scale = min(size, count - first), rows.scale
        if scale and scale.shape[0] > 1:
            scale = scale.narrowed(0, first, extent)
        yield first, Rows(rows.values.narrowed(0, first, extent), scale)


def _product(job: Search, queries: Side, corpus: Side) -> Product:
    forms = {"int32": ("SUMS", "WHOLE_DISTANCE"), "float32": ("SCALED", "DISTANCE")}
    nowhere = UNUSED.broadcast_to((1, queries.codes.shape[0], corpus.codes.shape[0]))
    return product_of(forms[job.dtype][job.metric == "l2"], nowhere, queries, corpus)


def _side(placer: Placer, job: Search, role: str, rows: Rows) -> Side:
    """Rows with the terms that the metric needs."""
    call, (codes, scale) = placer.call, rows
    if job.metric == "dot":
        return Side(codes, scale)
    if not call.reaches(codes):
        codes = placer.dense((role, "codes"), codes)  # They are read twice.
    squares = placer.room((role, "squares"), (codes.shape[0], 1), "int32")
    dot_vectors(call, squares.permuted([0]), codes, codes, ZERO)
    if job.dtype == "int32":
        return Side(codes, None, squares)
    is_cosine, terms = job.metric == "cosine", squares.retyped("float32")
    elementwise(
        call, Body("row_length.c", {"INVERSE": int(is_cosine)}), terms, squares, scale or _ONE
    )
    return Side(codes, terms) if is_cosine else Side(codes, scale, terms)
