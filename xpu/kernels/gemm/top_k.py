"""The best k columns of a gemm for each row, without keeping the scores.

The gemm's kernel keeps only the best sort key in each run of neighbouring columns. The k best runs
are sure to hold the k best columns: a column of any other run has k columns ahead of it. So those
runs are scored again, and the best of their columns are the answer. No step depends on the order of
the scores, so no input is slow.

A corpus is taken in blocks, and the results so far are candidates in each.

A mask that all queries share is a term of the columns, so a run's key is that of its best kept
column. With a mask for each query there are no runs, and the selection alone reads it.
"""

from typing import NamedTuple

from xpu.core.integers import cdiv
from xpu.core.symbols import decide
from xpu.core.view import View
from xpu.kernels.gemm.blocks import planner
from xpu.kernels.gemm.problem import BATCH, B, Epilogue, Gather, Gemm, K, M, N
from xpu.kernels.placement import uploaded
from xpu.runtime.program import Builder
from xpu.runtime.spec import KernelSpec, i64, u32

_ROOMS = (64, 512, 2048)  # keys that a group sorts
_MOST_QUERIES = 1 << 13


class Selection(NamedTuple):
    first_row: i64  # of the corpus, for the fresh scores
    held: u32  # results so far
    fresh: u32
    kept: u32
    pitch: u32  # from one query's results to the next one's
    run_bits: u32  # If not 0, fresh scores come from listed runs of 2 ** run_bits rows.
    columns: u32 = 0  # with a mask: its extent,
    mask_pitch: i64 = 0  # and its strides
    mask_step: i64 = 0


def _most_candidates(k: int) -> int:
    """For one query, in one step."""
    return (1 << 16) + 96 * k


def block_sizes(builder: Builder, gemm: Gemm, k: int, mask: View | None) -> tuple[int, int]:
    """The most columns, and the most queries, for one `merge`."""
    longest, (_, queries, columns, depth) = max(planner(builder).RUNS), gemm.shape
    is_across = planner(builder).reads_in_place(B, gemm.lines(B)) and _lies_across(gemm)
    scores = builder.max_macs // depth
    run = 1 if is_across or _differs_by_query(mask) else longest
    block = min(_most_candidates(k) * run, scores // min(queries, 256))
    candidates = min(columns, max(_most_candidates(k), k * longest))
    batch = min(builder.block_bytes // (4 * candidates), scores // min(block, columns))
    return block, decide(_power_of_two_below, min(batch, _MOST_QUERIES))


def _power_of_two_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _lies_across(gemm: Gemm) -> bool:
    """Scoring again reads along K."""
    return gemm.views[B].strides[K] != 1 and gemm.shape[K] > 1


def _differs_by_query(mask: View | None) -> bool:
    return mask is not None and mask.shape[0] > 1 and mask.strides[0] != 0


def merge(
    builder: Builder, gemm: Gemm, mask: View | None, first_row: int, scores: View, indices: View
) -> None:
    """Bring results on the device up to date with a block of the corpus. The gemm is placed."""
    (_, queries, columns, depth), family, k = gemm.shape, planner(builder), scores.shape[1]
    has_runs = not (_lies_across(gemm) or _differs_by_query(mask))
    run = decide(_run_length, family.RUNS, columns, depth, k) if has_runs else 1
    mask = mask and uploaded(builder, mask.retyped("uint8"))
    held, lists = min(first_row, k), None
    if run == 1:
        fresh = builder.temporary((1, queries, columns), scores.dtype)
        family.launch(builder, gemm.into(fresh))
    else:
        keys = builder.temporary((1, queries, cdiv(columns, run)), "uint32")
        family.launch(builder, (gemm.masked(mask) if mask else gemm).into(keys)._replace(run=run))
        lists = builder.temporary((queries, listed := min(k, keys.shape[2])), "uint32")
        _select(
            builder, [None, None, lists, keys], Selection(0, 0, keys.shape[2], listed, listed, 0)
        )

        fresh = builder.temporary((queries, 1, listed * run), scores.dtype)
        by_query = [view.permuted((M, BATCH, N, K)) for view in gemm.views]
        family.launch(builder, gemm._replace(views=by_query, gather=Gather(lists, run)).into(fresh))
    kept = min(held + columns, k)
    masking = (columns, *mask.strides) if mask else ()
    selection = Selection(first_row, held, fresh.shape[2], kept, k, run.bit_length() - 1, *masking)
    least_wins = gemm.epilogue in (Epilogue.DISTANCE, Epilogue.WHOLE_DISTANCE)
    _select(
        builder, [scores, indices, lists, fresh, *([mask] if mask else [])], selection, least_wins
    )


def _run_length(lengths: tuple[int, ...], columns: int, depth: int, k: int) -> int:
    """Short runs leave many keys to select from, and long ones many columns to score again."""
    if columns <= min(4 * k * lengths[0], _most_candidates(k)):
        return 1
    allowed = [run for run in lengths if columns <= run * _most_candidates(k)]
    return min(allowed, key=lambda run: 32 * columns / run + k * run * depth)


def _select(
    builder: Builder, operands: list[View | None], selection: Selection, least_wins: bool = False
) -> None:
    """Without scores, the candidates are runs, and the result is their list."""
    scores, _, _, fresh, *masks = operands
    assert fresh is not None
    defines = {
        "RUNS": int(scores is None),
        "FLOAT_SCORES": int(scores is not None and scores.dtype == "float32"),
        "DISTANCES": int(least_wins),
        "FILTERED": len(masks),
        "ROOM": next((room for room in _ROOMS if room >= 2 * selection.pitch), _ROOMS[-1]),
    }
    file, group = planner(builder).top_k_kernel(builder, selection.fresh)
    kernel = KernelSpec(file, defines, len(operands), Selection, group)
    queries = fresh.shape[0] * fresh.shape[1]
    builder.launch(kernel, queries, operands, selection, (0, 1) if scores else (2,))
