"""The layers that families share.

A layer is a NamedTuple of its weights and settings, so that a jitted function can take it as an
argument. Activations have a row for each token.
"""

from typing import NamedTuple, Protocol

from xpu.engine.batch import Batch
from xpu.interop.array import Array
from xpu.ops.kv_cache import paged_attention
from xpu.ops.linear import linear
from xpu.ops.maps import gelu
from xpu.ops.rows import layer_norm, rms_norm
from xpu.ops.take import take
from xpu.ops.weight import Weight


class Layer(Protocol):
    """A layer or an op that takes one array."""

    def __call__(self, x: Array, /) -> Array: ...


def gelu_tanh(x: Array) -> Array:
    return gelu(x, approximate="tanh")


class Embedding(NamedTuple):
    weight: Array  # (num_embeddings, hidden_size)

    def __call__(self, ids: Array) -> Array:
        return take(self.weight, ids)


class Linear(NamedTuple):
    weight: Weight
    bias: Array | None = None

    def __call__(self, x: Array) -> Array:
        return linear(x, self.weight, self.bias)


class RMSNorm(NamedTuple):
    weight: Array
    eps: float

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.weight, self.eps)


class LayerNorm(NamedTuple):
    weight: Array
    bias: Array | None
    eps: float

    def __call__(self, x: Array) -> Array:
        return layer_norm(x, self.weight, self.bias, self.eps)


class CausalAttention(NamedTuple):
    """Applies rope to q and k, appends k and v to the cache, and attends to what it holds."""

    inv_freq: Array  # (head_dim / 2,)
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int | None = None  # keys that a token sees, with its own
    softcap: float | None = None  # A score becomes softcap * tanh(score / softcap).
    sinks: Array | None = None  # float32 (num_heads,): a score in each softmax that has no value

    @property
    def head_dim(self) -> int:
        return 2 * self.inv_freq.shape[0]

    def __call__(
        self, q: Array, k: Array | None, v: Array | None, batch: Batch, kv_cache: Array
    ) -> Array:
        """Each input is (tokens, its heads, head_dim). Gives (tokens, num_heads * head_dim).

        Without k and v it only reads `kv_cache`, to which an earlier layer has appended the tokens.
        """
        attn_output, _ = paged_attention(
            q,
            k,
            v,
            kv_cache,
            batch.positions,
            batch.cu_seqlens,
            batch.block_tables,
            batch.table_starts_of(self.window),
            self.inv_freq,
            num_decodes=batch.num_decodes,
            max_seqlen=batch.max_seqlen,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
            reads_early=True,  # Each step begins with the upload of its batch.
            max_chunk=batch.max_chunk,
        )
        return attn_output.reshape(q.shape[0], -1)
