"""What attention accepts. An op and its reference both start here."""

from typing import NamedTuple

import numpy as np

from xpu.core import arguments, dtypes
from xpu.core.symbols import example, fixed
from xpu.core.view import Shape, View, constant, host_view

BLOCK = 64  # keys whose weights share a scale; also the tokens in a page of the KV cache
DIMS = range(32, 257, 16)  # the values that head_dim may have
PAGED_DIMS = range(32, 513, 16)  # and those that it may have over a paged KV cache
MAX_TOKENS = 1 << 24
MIN_SOFTCAP, MAX_SOFTCAP = 2.0**-10, 2.0**16

_AXES = "(batch, heads, tokens, dim)"


class AttentionArgs(NamedTuple):
    q: View  # (batch, num_heads, queries, head_dim)
    k: View  # (batch, num_kv_heads, keys, head_dim)
    v: View
    causal: bool
    starts: View | None
    lengths: View | None
    bias: View | None  # broadcast to (batch, num_heads, queries, keys)
    scale: View  # a constant
    dtype: str  # of the result


class PackedArgs(NamedTuple):
    q: View  # (tokens, num_heads, head_dim)
    k: View  # (tokens, num_kv_heads, head_dim)
    v: View
    cu_seqlens: View
    max_seqlen: int
    causal: bool
    bias: View | None  # broadcast to (num_heads, max_seqlen, max_seqlen)
    scale: View
    window: int | None  # the greatest distance between a query and a key that it sees
    frequencies: View | None  # rope's, (head_dim / 2,)
    dtype: str


class PagedArgs(NamedTuple):
    q: View  # (tokens, num_heads, head_dim)
    k: View | None  # (tokens, num_kv_heads, head_dim), or None if the cache is only read
    v: View | None
    kv_cache: View  # (num_pages, num_kv_heads, page_bytes)
    positions: View
    cu_seqlens: View
    block_tables: View
    table_starts: View
    frequencies: View
    num_decodes: int
    max_seqlen: int
    scale: View
    window: int | None  # keys that a token sees, with its own
    softcap: float | None
    sinks: View | None  # (num_heads,)


def block_bytes(head_dim: int) -> int:
    """The codes of a block of keys and values, and three float32 terms for each token."""
    return BLOCK * (2 * head_dim + 12)


def page_bytes(head_dim: int) -> int:
    """One page of one KV head: a block, and then the anchor (the sequence's first key) in float32.

    Every page has its own copy of the anchor, so a sequence can go on from any page.
    """
    return block_bytes(head_dim) + 4 * head_dim


def first_needed_page(position: int, window: int | None) -> int:
    """The first entry of a block table that a step reads, if its first new token is at `position`.

    The step needs the pages of that token's window. It also needs the page of the token before it,
    which has the anchor, but that is in any window of 2 or more.
    """
    if window is None:
        return 0
    return max(position + 1 - max(window, 2), 0) // BLOCK


def _tokens(name: str, value: object) -> View:
    view = arguments.typed(name, value, dtypes.FLOATS)
    if view.ndim != 4:
        raise ValueError(f"{name} has shape {view.shape}; give it the axes {_AXES}")
    if view.shape[3] not in DIMS:
        raise ValueError(
            f"{name} has heads of {view.shape[3]} elements, but they must have 32 to 256, in steps "
            "of 16; fill them up with zeros, and pass the scale"
        )
    if view.shape[2] > MAX_TOKENS:
        raise ValueError(f"{name} has {view.shape[2]} tokens; pass at most {MAX_TOKENS}")
    return view


def _for_each_sequence(name: str, value: object, batch: int) -> View | None:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        view = host_view(name, np.array([arguments.integer(name, n) for n in value], np.int64))
    else:
        view = arguments.typed(name, value, ("int32", "int64"))
    if view.shape != (batch,):
        raise ValueError(
            f"{name} has shape {view.shape}; give it one entry for each sequence, as in {(batch,)}"
        )
    return view


def _keys_and_values(k: object, v: object) -> tuple[View, View]:
    keys, values = _tokens("k", k), _tokens("v", v)
    if keys.shape != values.shape:
        raise ValueError(f"k has shape {keys.shape}, but v has {values.shape}; match them")
    return keys, values


def _queries(q: object, batch: int, num_kv_heads: int) -> View:
    queries = _tokens("q", q)
    if queries.shape[0] != batch:
        raise ValueError(f"q has {queries.shape[0]} sequences, but k has {batch}; match them")
    if queries.shape[1] and (not num_kv_heads or queries.shape[1] % num_kv_heads):
        raise ValueError(
            f"q has {queries.shape[1]} heads, which is no multiple of the {num_kv_heads} of k; "
            f"both must have the axes {_AXES}"
        )
    return queries


def _causal(value: object) -> bool:
    if not isinstance(example(value), bool | np.bool_):
        raise TypeError(f"causal must be True or False, not {type(example(value)).__name__}")
    return bool(value)


def _scale(value: object, head_dim: int) -> View:
    if value is None:
        return constant(dtypes.float_word(1 / np.sqrt(np.float32(head_dim))), "float32")
    if not arguments.is_scalar(value):
        raise TypeError(f"scale must be a number, not {type(value).__name__}")
    return arguments.floats("scale", value)


def _bias(value: object, shape: Shape) -> View | None:
    if value is None:
        return None
    bias = arguments.typed("bias", value, dtypes.FLOATS)
    pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.ndim > len(shape) or any(given != 1 and given != full for given, full in pairs):
        raise ValueError(
            f"bias has shape {bias.shape}; pass one that broadcasts to {shape}, "
            "whose last axes are the heads, the queries and the keys"
        )
    return bias.broadcast_to(shape)


def _result_dtype(q: View, k: View, v: View) -> str:
    return q.dtype if q.dtype == k.dtype == v.dtype != "float64" else "float32"


def _cu_seqlens(value: object) -> View:
    view = arguments.typed("cu_seqlens", value, ("int32",))
    if view.ndim != 1 or not view.size:
        raise ValueError(f"cu_seqlens has shape {view.shape}; give it the shape (sequences + 1,)")
    return view


def _max_seqlen(value: object) -> int:
    max_seqlen = arguments.integer("max_seqlen", value)
    if not 0 <= max_seqlen <= MAX_TOKENS:
        raise ValueError(f"max_seqlen is {max_seqlen}; it must be from 0 to {MAX_TOKENS}")
    return max_seqlen


def _window(value: object, smallest: int) -> int | None:
    if value is None:
        return None
    window = arguments.integer("window", value)
    if window < smallest:
        raise ValueError(f"window is {window}; pass at least {smallest}, or None for no window")
    return min(window, MAX_TOKENS)


def _softcap(value: object) -> float | None:
    if value is None:
        return None
    softcap = fixed(value)
    if isinstance(softcap, bool) or not isinstance(softcap, int | float | np.integer | np.floating):
        raise TypeError(f"softcap must be a number, not {type(softcap).__name__}")
    if not MIN_SOFTCAP <= softcap <= MAX_SOFTCAP:
        raise ValueError(f"softcap is {softcap}; pass one from 2^-10 to 2^16, or None for no cap")
    return float(softcap)


def _shaped(name: str, value: object, dtype: str, shape: Shape) -> View:
    view = arguments.typed(name, value, (dtype,))
    if view.shape != shape:
        raise ValueError(f"{name} has shape {view.shape}; to match the rest, give it {shape}")
    return view


def check_attention(
    q: object,
    k: object,
    v: object,
    causal: object,
    starts: object,
    lengths: object,
    bias: object,
    scale: object,
) -> AttentionArgs:
    keys, values = _keys_and_values(k, v)
    batch, num_kv_heads, num_keys, head_dim = keys.shape
    starts = _for_each_sequence("starts", starts, batch)
    lengths = _for_each_sequence("lengths", lengths, batch)
    queries = _queries(q, batch, num_kv_heads)
    if queries.shape[3] != head_dim:
        raise ValueError(
            f"q has heads of {queries.shape[3]} elements, but k of {head_dim}; match them"
        )
    return AttentionArgs(
        q=queries,
        k=keys,
        v=values,
        causal=_causal(causal),
        starts=starts,
        lengths=lengths,
        bias=_bias(bias, (*queries.shape[:3], num_keys)),
        scale=_scale(scale, head_dim),
        dtype=_result_dtype(queries, keys, values),
    )


def check_packed_attention(
    q: object,
    k: object,
    v: object,
    cu_seqlens: object,
    max_seqlen: object,
    causal: object,
    bias: object,
    scale: object,
    window: object,
    frequencies: object,
) -> PackedArgs:
    q = arguments.typed("q", q, dtypes.FLOATS)
    k = arguments.typed("k", k, dtypes.FLOATS)
    v = arguments.typed("v", v, dtypes.FLOATS)
    are_alike = q.ndim == k.ndim == 3 and q.shape[::2] == k.shape[::2] and k.shape == v.shape
    if not are_alike or q.shape[2] not in DIMS:
        raise ValueError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}; give them all the "
            "shape (tokens, heads, head_dim), with a head_dim of 32 to 256 in steps of 16"
        )
    num_tokens, num_heads, head_dim = q.shape
    if num_heads and (not k.shape[1] or num_heads % k.shape[1]):
        raise ValueError(f"q has {num_heads} heads; give it a multiple of the {k.shape[1]} of k")
    max_seqlen = _max_seqlen(max_seqlen)
    inv_freq = None
    if frequencies is not None:
        inv_freq = _shaped("frequencies", frequencies, "float32", (head_dim // 2,))
        if q.dtype != k.dtype:
            raise TypeError(f"q is {q.dtype}, but k is {k.dtype}; with frequencies, match them")
    return PackedArgs(
        q=q,
        k=k,
        v=v,
        cu_seqlens=_cu_seqlens(cu_seqlens),
        max_seqlen=min(max_seqlen, num_tokens),
        causal=_causal(causal),
        bias=_bias(bias, (num_heads, max_seqlen, max_seqlen)),
        scale=_scale(scale, head_dim),
        window=_window(window, 0),
        frequencies=inv_freq,
        dtype=_result_dtype(q, k, v),
    )


def _new_tokens(name: str, value: object, heads: str) -> View:
    view = arguments.typed(name, value, ("float32",))
    is_valid = view.ndim == 3 and view.shape[1] and view.shape[2] in PAGED_DIMS
    if not is_valid or view.shape[0] > MAX_TOKENS:
        raise ValueError(
            f"{name} has shape {view.shape}; give it the shape (tokens, {heads}, head_dim), with "
            f"at most {MAX_TOKENS} tokens and a head_dim of 32 to 512 in steps of 16"
        )
    return view


def _new_keys_and_values(k: object, v: object) -> tuple[View | None, View | None]:
    if k is None and v is None:
        return None, None
    if k is None or v is None:
        raise ValueError("only one of k and v is None; pass both, or neither to only read kv_cache")
    keys = _new_tokens("k", k, "num_kv_heads")
    return keys, _shaped("v", v, "float32", keys.shape)


def _kv_cache(value: object, k: View | None, head_dim: int) -> View:
    view = arguments.typed("kv_cache", value, ("uint8",))
    has_pages = view.shape[2:] == (page_bytes(head_dim),) and view.size
    if not has_pages or (k and view.shape[1] != k.shape[1]):
        num_kv_heads = k.shape[1] if k else "num_kv_heads"
        raise ValueError(
            f"kv_cache has shape {view.shape}; give it the shape "
            f"(num_pages, {num_kv_heads}, {page_bytes(head_dim)}), with at least one page"
        )
    return view


def check_paged_attention(
    q: object,
    k: object,
    v: object,
    kv_cache: object,
    positions: object,
    cu_seqlens: object,
    block_tables: object,
    table_starts: object,
    frequencies: object,
    num_decodes: object,
    max_seqlen: object,
    *,
    scale: object,
    window: object,
    softcap: object,
    sinks: object,
) -> PagedArgs:
    k, v = _new_keys_and_values(k, v)
    q = _new_tokens("q", q, "num_heads")
    num_tokens, num_heads, head_dim = q.shape
    if k and (q.shape[::2] != k.shape[::2] or num_heads % k.shape[1]):
        raise ValueError(
            f"q has shape {q.shape}; give it the shape ({k.shape[0]}, num_heads, {k.shape[2]}), "
            f"where num_heads is a multiple of the {k.shape[1]} heads of k"
        )
    kv_cache = _kv_cache(kv_cache, k, head_dim)
    if num_heads % kv_cache.shape[1]:
        raise ValueError(
            f"q has {num_heads} heads; give it a multiple of the {kv_cache.shape[1]} of kv_cache"
        )

    block_tables = arguments.typed("block_tables", block_tables, ("int32",))
    if block_tables.ndim != 1 or not 0 < block_tables.size < 1 << 31:
        raise ValueError(
            f"block_tables has shape {block_tables.shape}; give it one axis, "
            "with at least one entry and fewer than 2^31"
        )

    cu_seqlens = _cu_seqlens(cu_seqlens)
    num_seqs = cu_seqlens.size - 1
    num_decodes = arguments.integer("num_decodes", num_decodes)
    if not 0 <= num_decodes <= min(num_seqs, num_tokens):
        raise ValueError(
            f"num_decodes is {num_decodes}; with {num_seqs} sequences and {num_tokens} tokens, "
            f"it must be from 0 to {min(num_seqs, num_tokens)}"
        )
    return PagedArgs(
        q=q,
        k=k,
        v=v,
        kv_cache=kv_cache,
        positions=_shaped("positions", positions, "int32", (num_tokens,)),
        cu_seqlens=cu_seqlens,
        block_tables=block_tables,
        table_starts=_shaped("table_starts", table_starts, "int32", (num_seqs,)),
        frequencies=_shaped("frequencies", frequencies, "float32", (head_dim // 2,)),
        num_decodes=num_decodes,
        max_seqlen=_max_seqlen(max_seqlen),
        scale=_scale(scale, head_dim),
        window=_window(window, 1),
        softcap=_softcap(softcap),
        sinks=None if sinks is None else _shaped("sinks", sinks, "float32", (num_heads,)),
    )
