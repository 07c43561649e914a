"""The paged KV cache. Here a page of one head is a record for each slot, and then the anchor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpu.core.arguments import on_host
from xpu.core.dtypes import Values
from xpu.core.types import ArrayLike, Scalar
from xpu.reference.attending import QuantizedKV, Scoring, Visible, attend, quantize_kv
from xpu.reference.floats import rounded
from xpu.reference.rotary import rope
from xpu.signatures.attention import (
    BLOCK,
    PagedArgs,
    block_bytes,
    check_paged_attention,
    first_needed_page,
)


class _Sequence(NamedTuple):
    tokens: slice  # its new ones, in q, k and v
    begin: int  # the position of the first of them
    pages: Values  # of each of its positions, the new ones included


def _record(head_dim: int) -> np.dtype[np.void]:
    """A token's fields of QuantizedKV."""
    codes = [(name, "i1", (head_dim,)) for name in ("keys", "values")]
    terms = [(name, "f4", ()) for name in ("key_scale", "value_log", "value_inverse")]
    return np.dtype([*codes, *terms])


def _sequences(args: PagedArgs) -> Iterator[_Sequence]:
    """Those that have tokens and are no padding. Indices are cut to their arrays."""
    positions = on_host("positions", args.positions)
    cu_seqlens = on_host("cu_seqlens", args.cu_seqlens).clip(args.num_decodes, len(positions))
    block_tables = on_host("block_tables", args.block_tables).astype(np.uint32)
    for seq, table_start in enumerate(on_host("table_starts", args.table_starts)):
        start, stop = cu_seqlens[seq : seq + 2].tolist()
        if seq < args.num_decodes:
            start, stop = seq, seq + 1
        if start >= stop:
            continue
        begin = int(positions[start])
        end = begin + stop - start
        if begin < 0 or end > args.max_seqlen:
            continue
        # Earlier entries may be gone. The first needed one stands in for them, and is masked there.
        blocks = (np.arange(end) // BLOCK).clip(first_needed_page(begin, args.window))
        entries = table_start.astype(np.uint32) + blocks.astype(np.uint32)
        pages = block_tables[np.minimum(entries, len(block_tables) - 1)]
        yield _Sequence(slice(start, stop), begin, np.minimum(pages, args.kv_cache.shape[0] - 1))


def _append(records: Values, anchors: Values, sequence: _Sequence, k: Values, v: Values) -> None:
    _, begin, pages = sequence
    new_pages, new_slots = pages[begin:], np.arange(begin, len(pages)) % BLOCK
    anchor = anchors[:, pages[begin - 1]] if begin else k[:, 0]
    anchor = anchor[:, None].copy()
    anchors[:, new_pages[new_slots == 0]] = anchor
    for name, field in quantize_kv(k, v, anchor)._asdict().items():
        records[name][:, new_pages, new_slots] = field


def paged_attention(
    q: ArrayLike,
    k: ArrayLike | None,
    v: ArrayLike | None,
    kv_cache: ArrayLike,
    positions: ArrayLike,
    cu_seqlens: ArrayLike,
    block_tables: ArrayLike,
    table_starts: ArrayLike,
    frequencies: ArrayLike,
    *,
    num_decodes: int,
    max_seqlen: int,
    scale: Scalar | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    reads_early: bool = False,
    max_chunk: int | None = None,
) -> tuple[Values, Values]:
    args = check_paged_attention(
        q,
        k,
        v,
        kv_cache,
        positions,
        cu_seqlens,
        block_tables,
        table_starts,
        frequencies,
        num_decodes,
        max_seqlen,
        scale=scale,
        window=window,
        softcap=softcap,
        sinks=sinks,
    )
    head_dim = args.q.shape[2]
    pool = on_host("kv_cache", args.kv_cache).copy()
    records = pool[..., : block_bytes(head_dim)].view(_record(head_dim)).swapaxes(0, 1)
    anchors = pool[..., block_bytes(head_dim) :].view(np.float32).swapaxes(0, 1)
    sink_logits = on_host("sinks", args.sinks) if args.sinks else None
    scoring = Scoring(args.scale.numpy(), softcap=args.softcap, sinks=sink_logits)

    # From here on the heads come first.
    if args.k and args.v:
        keys = rope(on_host("k", args.k).swapaxes(0, 1)[None], positions, frequencies)[0]
        values = on_host("v", args.v).swapaxes(0, 1)
        for sequence in _sequences(args):
            _append(
                records, anchors, sequence, keys[:, sequence.tokens], values[:, sequence.tokens]
            )

    queries = rope(on_host("q", args.q).swapaxes(0, 1)[None], positions, frequencies)[0]
    y = np.zeros(queries.shape, np.float32)
    for tokens, begin, pages in _sequences(args):
        slots = np.arange(len(pages)) % BLOCK
        kv = QuantizedKV(*(records[name][:, pages, slots] for name in QuantizedKV._fields))
        end = np.arange(begin, len(pages)) + 1
        visible = Visible((end - (args.window or len(pages))).clip(0), end)
        anchor = anchors[:, pages[begin], None]
        y[:, tokens] = attend(queries[:, tokens], kv, visible, scoring._replace(anchor=anchor))
    return rounded(np.ascontiguousarray(y.swapaxes(0, 1)), "float32"), pool
