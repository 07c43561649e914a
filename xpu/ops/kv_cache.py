"""Keys and values that stay on a device in 8 bits. The op is private.

A cache is an array of bytes, in a layout that only the device which filled it can read.
"""

from xpu.core.types import ArrayLike, ArrayT, Operand
from xpu.kernels.attention import paged
from xpu.ops.define import as_array, emit, op, result
from xpu.reference import kv_cache as reference
from xpu.signatures.attention import check_paged_attention


@op(reference.paged_attention, variant_of="attention")
def paged_attention(
    q: Operand[ArrayT],
    k: Operand[ArrayT] | None,
    v: Operand[ArrayT] | None,
    kv_cache: ArrayLike,
    positions: ArrayLike,
    cu_seqlens: ArrayLike,
    block_tables: ArrayLike,
    table_starts: ArrayLike,
    frequencies: ArrayLike,
    *,
    num_decodes: int,
    max_seqlen: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    reads_early: bool = False,
    max_chunk: int | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Apply `rope` to new tokens, append them to a paged KV cache, and attend causally.

    It returns the result, with the bits of `attention` over each whole sequence, and the cache.
    `q` is float32 `(tokens, num_heads, head_dim)`, and `k` and `v` have `num_kv_heads`. `kv_cache`
    is uint8 `(num_pages, num_kv_heads, page_bytes(head_dim))`, and is written in place. It need not
    be initialized. Sequences may share full pages, but none may read what another writes in the
    same call. Appending to a page discards what its later slots held.

    Sequence s has the tokens from `cu_seqlens[s]` to `cu_seqlens[s + 1]`, at consecutive
    `positions`. Its page i is `block_tables[table_starts[s] + i]`. The first `num_decodes`
    sequences have one token each. A sequence is padding if its first position is negative, or if it
    would pass `max_seqlen`. Padding and tokens of no sequence write nothing, and get any result.

    A score is `scale * q @ k`, and then `softcap * tanh(score / softcap)`. A token sees the last
    `window` keys, its own among them. Pages before `first_needed_page`, and their entries in the
    table, are never read. `sinks` is float32 `(num_heads,)`: for each head, one more score in the
    softmax, which has no value. If `k` and `v` are None, the cache already has the tokens, and
    nothing is written to it.

    `reads_early` is a promise that the device's last upload came after every write to `kv_cache`,
    `positions`, the tables and `frequencies`. A GPU then reads those while it still computes q, k
    and v. Without `k` and `v` it is ignored, since an earlier call has just written the cache.

    `max_chunk` is a promise that no sequence has more tokens in this call. One that has more may
    count as padding.
    """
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
    pool = result(args.kv_cache.shape, "uint8", out=kv_cache, in_place=("kv_cache",))
    y = result(args.q.shape, "float32")
    emit(paged.PagedAttention(y, args._replace(kv_cache=pool), reads_early, max_chunk))
    return as_array(y), as_array(pool)
