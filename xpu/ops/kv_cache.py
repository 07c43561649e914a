"""Keys and values that stay on a device in 8 bits. These ops are private.

A cache is an array of bytes, in a layout that only the device which filled it can read.
"""

from typing import Any

import numpy as np

from xpu.interop.array import Array
from xpu.kernels.attention import plans
from xpu.ops.take import take
from xpu.ops.transfer import asarray
from xpu.reference import attention_signatures, kv_cache
from xpu.runtime.device import Device
from xpu.tracing.call import op
from xpu.tracing.trace import lower, result


def new_cache(
    batch: int, heads: int, tokens: int, dim: int, device: Device | str | None = None
) -> Array:
    """With room for so many tokens in each sequence."""
    size = attention_signatures.cache_bytes(max(tokens, 1), dim)
    head = asarray(np.zeros((1, size), np.uint8), device=device)
    return take(head, np.zeros((batch, heads), np.int32))  # type: ignore[no-any-return]


@op(kv_cache.append_to_cache, rows=("k", "v"), name="attention")
def append_to_cache(cache: Any, k: Any, v: Any, positions: Any, lengths: Any = None) -> Any:
    """Write each sequence's tokens, or the first `lengths` of them, from its position on.

    What the sequence held from there on is gone. Tokens that find no room are dropped.
    """
    held, keys = attention_signatures.append_to_cache(cache, k, v, positions, lengths)
    held = result(held.shape, "uint8", out=cache, in_place=("cache",))
    lower(plans.append_to_cache, held, keys)
    return held


@op(kv_cache.attend_to_cache, rows=("q",), name="attention")
def attend_to_cache(q: Any, cache: Any, lengths: Any, *, scale: float | None = None) -> Any:
    """The bits of a causal `attention`, whose queries are the last of each sequence's tokens."""
    q, cache, lengths, factor = attention_signatures.attend_to_cache(q, cache, lengths, scale)
    y = result(q.shape, "float32" if q.dtype == "float64" else q.dtype, (0, 2, 1, 3))
    lower(plans.attend_to_cache, y, q, cache, lengths, factor)
    return y
