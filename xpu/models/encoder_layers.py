"""The blocks that encoders share. Sequences lie end to end, with a row for each token.

In the encoders with rope, the residual stream passes float16's range, so it is float32 or bfloat16.
The other activations follow it. A bias may give all keys an offset that leaves bfloat16 too few
bits for their differences, so a projection that has one gives float32.
"""

import math
from typing import NamedTuple

from xpu.interop.array import Array
from xpu.models.encoder_config import RotaryConfig
from xpu.models.layers import Embedding, Layer, Linear, gelu_tanh
from xpu.models.rope import Rope
from xpu.models.tensor_loader import TensorLoader
from xpu.ops.attention import packed_attention
from xpu.ops.linear import linear
from xpu.ops.maps import add, astype, gelu, multiply, silu
from xpu.ops.sum import sum
from xpu.ops.take import take
from xpu.tracing.subprogram import subprogram

# The activations that config.json may name, and which of `ACTIVATIONS` each one is.
ACTIVATION_NAMES = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
ACTIVATIONS: dict[str, Layer] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
}


class PackedBatch(NamedTuple):
    input_ids: Array
    position_ids: Array
    type_ids: Array  # which text of a pair each token is from, or one 0 for all
    cu_seqlens: Array
    max_seqlen: int


class SelfAttention(NamedTuple):
    """Attention with rope, up to its output projection."""

    qkv_proj: Linear
    inv_freq: Array  # (head_dim / 2,)
    num_kv_heads: int
    scale: float | None = None
    window: int | None = None  # the greatest distance between a query and a key that it sees
    causal: bool = False
    qk_norm: Layer | None = None  # with a row of gains for each head of q and k

    def __call__(self, x: Array, batch: PackedBatch) -> Array:
        num_tokens, head_dim = x.shape[0], 2 * self.inv_freq.shape[0]
        dtype = x.dtype if self.qkv_proj.bias is None else "float32"
        qkv = linear(x, *self.qkv_proj, dtype=dtype).reshape(num_tokens, -1, head_dim)
        qk, v = qkv[:, : -self.num_kv_heads], qkv[:, -self.num_kv_heads :]
        if self.qk_norm is not None:
            qk = self.qk_norm(qk)
        q, k = qk[:, : -self.num_kv_heads], qk[:, -self.num_kv_heads :]
        attn_output = packed_attention(
            q,
            k,
            v,
            batch.cu_seqlens,
            batch.max_seqlen,
            causal=self.causal,
            scale=self.scale,
            window=self.window,
            frequencies=self.inv_freq,
        )
        return attn_output.reshape(num_tokens, -1)


class GatedMLP(NamedTuple):
    """Its wide rows are bfloat16, which has float32's range, and more bits than their codes."""

    gate_up_proj: Linear
    down_proj: Linear
    act_fn: Layer

    def __call__(self, x: Array) -> Array:
        gate_up = linear(x, *self.gate_up_proj, dtype="bfloat16").reshape(x.shape[0], 2, -1)
        gate, up = gate_up[:, 0], gate_up[:, 1]
        return linear(multiply(self.act_fn(gate), up), *self.down_proj, dtype=x.dtype)


class PreNormLayer(NamedTuple):
    attn_norm: Layer | None
    self_attn: SelfAttention
    o_proj: Linear
    mlp_norm: Layer
    mlp: GatedMLP

    @subprogram  # The weights are arguments, so all layers of one kind share one plan.
    def __call__(self, x: Array, batch: PackedBatch, output_indices: Array | None) -> Array:
        attn_output = self.self_attn(x if self.attn_norm is None else self.attn_norm(x), batch)
        if output_indices is not None:  # From here on, no token affects another.
            x, attn_output = take(x, output_indices), take(attn_output, output_indices)
        x = add(x, linear(attn_output, *self.o_proj, dtype=x.dtype))
        return add(x, self.mlp(self.mlp_norm(x)))


class PreNormEncoder(NamedTuple):
    embed_tokens: Embedding
    embedding_norm: Layer | None
    layers: list[PreNormLayer]
    final_norm: Layer
    dtype: str = "float32"  # of the residual stream

    def __call__(self, batch: PackedBatch, output_indices: Array | None = None) -> Array:
        """The hidden state of each token, or only of those at `output_indices`."""
        x = self.embed_tokens(batch.input_ids)
        if x.dtype != self.dtype:
            x = astype(x, self.dtype)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        for layer in self.layers[:-1]:
            x = layer(x, batch, None)
        return self.final_norm(self.layers[-1](x, batch, output_indices))


class Classifier(NamedTuple):
    """A head with one label. Its last layer is a single row, which stays in float32."""

    layers: list[Layer]
    out_weight: Array
    out_bias: Array

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer(x)
        return add(sum(multiply(x, self.out_weight)), self.out_bias)[:, None]


def load_self_attention(
    loader: TensorLoader,
    config: RotaryConfig,
    qkv_proj: Linear,
    rope: Rope,
    window: int | None = None,
) -> SelfAttention:
    inv_freq = loader.to_device(rope.inv_freq(config.head_dim))
    # The rope's factor is on both queries and keys, and so twice on their scores.
    scale = rope.attention_factor * rope.attention_factor / math.sqrt(config.head_dim)
    return SelfAttention(qkv_proj, inv_freq, config.num_heads, scale, window)


def load_classifier(loader: TensorLoader, layers: list[Layer], name: str, size: int) -> Classifier:
    """`name` is that of the last layer, which follows `layers`."""
    out_weight = loader.parameter(f"{name}.weight", (1, size))
    return Classifier(layers, out_weight, loader.parameter(f"{name}.bias", (1,)))
