"""The KV cache. Here a head's bytes are its first key, and then a record for each token."""

from typing import Any

import numpy as np

from xpu.core.arguments import on_host
from xpu.core.dtypes import Values
from xpu.reference import attention_signatures
from xpu.reference.attending import Tokens, attend, spans, tokens_of
from xpu.reference.floats import float32, rounded


def _parts(cache: Values, dim: int) -> tuple[Values, Values]:
    """Views of the anchors, and of the records."""
    kinds = [("i1", (dim,))] * 2 + [("f4", ())] * 3
    record = np.dtype([(name, *kind) for name, kind in zip(Tokens._fields, kinds, strict=True)])
    return cache[:, :, None, : 4 * dim].view(np.float32), cache[:, :, 4 * dim :].view(record)


def append_to_cache(cache: Any, k: Any, v: Any, positions: Any, lengths: Any = None) -> Values:
    held, keys = attention_signatures.append_to_cache(cache, k, v, positions, lengths)
    k, v, filled = on_host("k", keys.k), on_host("v", keys.v), on_host("cache", held).copy()
    anchors, records = _parts(filled, k.shape[3])
    for b, (position, length) in enumerate(spans(keys, records.shape[2])):
        if length := min(length, k.shape[2]):
            if position == 0:
                anchors[b] = float32(k[b, :, :1])
            tokens = tokens_of(k[b, :, :length], v[b, :, :length], anchors[b])
            for name, part in tokens._asdict().items():
                records[name][b, :, position : position + length] = part
    return filled


def attend_to_cache(q: Any, cache: Any, lengths: Any, *, scale: Any = None) -> Values:
    queries, held, counts, factor = attention_signatures.attend_to_cache(q, cache, lengths, scale)
    q, y = on_host("q", queries), np.zeros(queries.shape, np.float32)
    records, behind = _parts(on_host("cache", held), q.shape[3])[1], np.arange(q.shape[2])[::-1]
    for b, length in enumerate(
        on_host("lengths", counts).clip(0, records.shape[2]) if y.size else ()
    ):
        tokens = Tokens(*(records[name][b] for name in Tokens._fields))
        y[b] = attend(q[b], tokens, length - behind, None, factor.numpy())
    return rounded(y, "float32" if queries.dtype == "float64" else queries.dtype)
