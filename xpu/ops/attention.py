"""attention: softmax(q k^T * scale + bias) v, with both products in 8 bits."""

from xpu import reference
from xpu.core.types import ArrayLike, ArrayT, Operand, Out
from xpu.ops.define import DeviceLike, as_array, emit, op, result
from xpu.reference import attending
from xpu.signatures.attention import check_attention, check_packed_attention


@op(reference.attention, dynamic=("q", "k", "v", "starts", "lengths", "bias"))
def attention(
    q: Operand[ArrayT],
    k: Operand[ArrayT],
    v: Operand[ArrayT],
    *,
    causal: bool = False,
    starts: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    out: Out[ArrayT] = None,
    device: DeviceLike = None,
) -> ArrayT:
    """Attention over arrays of shape `(batch, heads, tokens, dim)`, with both products in 8 bits.

    A row of the result depends on its query and on the keys that it attends to, and on nothing
    else. `q` may have a multiple of the heads of `k` and `v`. A sequence's real keys are from its
    start on, and as many as its length. With `causal`, the queries are the last positions of the
    key axis. `bias` broadcasts to `(batch, heads, queries, keys)`, and -inf there excludes a key.
    `scale` is by default `1 / sqrt(dim)`. A row with no keys gives zeros.
    """
    from xpu.kernels.attention import plans  # slow to import

    args = check_attention(q, k, v, causal, starts, lengths, bias, scale)
    outer_axes = [axis for axis in args.q.axis_order() if axis != 3]
    y = result(args.q.shape, args.dtype, (*outer_axes, 3), out=out)
    emit(plans.DenseAttention(y, args))
    return as_array(y)


@op(attending.packed_attention, dynamic=("q", "k", "v", "cu_seqlens"), variant_of="attention")
def packed_attention(
    q: Operand[ArrayT],
    k: Operand[ArrayT],
    v: Operand[ArrayT],
    cu_seqlens: ArrayLike,
    max_seqlen: int,
    *,
    causal: bool = False,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    window: int | None = None,
    frequencies: ArrayLike | None = None,
    device: DeviceLike = None,
) -> ArrayT:
    """The bits of `attention` for sequences that lie end to end. This op is private.

    The arrays have the shape `(tokens, heads, head_dim)`, and `q` may have a multiple of the heads
    of `k` and `v`. Sequence i is from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and no longer than
    `max_seqlen`. `bias` is `(num_heads, max_seqlen, max_seqlen)`, for each sequence alike. With a
    `window`, a token sees only the keys that are at most so far away, on either side. With
    `frequencies`, `q` and `k` first go through `rope` in float32, and positions count from each
    sequence's start. A token of no sequence may get any result.
    """
    from xpu.kernels.attention import plans  # slow to import

    args = check_packed_attention(
        q, k, v, cu_seqlens, max_seqlen, causal, bias, scale, window, frequencies
    )
    y = result(args.q.shape, args.dtype)
    emit(plans.PackedAttention(y, args))
    return as_array(y)
