"""The blocks that decoders share, and their loaders. Together, they are Llama.

Activations are float32, with a row for each token. Weights have 8 or 4 bits, and the cache 8.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from xpu.core.types import NumpyArray
from xpu.engine.batch import Batch
from xpu.interop.array import Array
from xpu.models.decoder_config import AttentionConfig, Config
from xpu.models.layers import CausalAttention, Layer, Linear, RMSNorm
from xpu.models.tensor_loader import TensorLoader
from xpu.ops.maps import add, astype, multiply, silu
from xpu.ops.take import take
from xpu.tracing.subprogram import subprogram

ConfigT = TypeVar("ConfigT", bound=Config)


class CachedLayer(Protocol):
    """A layer that keeps what it needs of earlier tokens in a cache."""

    def __call__(self, x: Array, batch: Batch, kv_cache: Array, /) -> Array: ...


@runtime_checkable
class TwoPartLayer(Protocol):
    """A CachedLayer whose second part takes each token by itself."""

    def attend(self, x: Array, batch: Batch, kv_cache: Array) -> Array: ...
    def feed_forward(self, x: Array) -> Array: ...


class Attention(NamedTuple):
    qkv_proj: Layer
    qk_norm: RMSNorm | None  # q_norm and k_norm as one, with a row of gains for each head
    attn: CausalAttention
    o_proj: Linear
    num_kv_heads: int

    def __call__(self, x: Array, batch: Batch, kv_cache: Array) -> Array:
        q, k, v = self.project(x)
        return self.o_proj(self.attn(q, k, v, batch, kv_cache))

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        """The queries, keys and values, each as (tokens, its heads, head_dim)."""
        qkv = self.qkv_proj(x).reshape(x.shape[0], -1, self.attn.head_dim)
        qk, v = qkv[:, : -self.num_kv_heads], qkv[:, -self.num_kv_heads :]
        if self.qk_norm is not None:
            qk = self.qk_norm(qk)
        return qk[:, : -self.num_kv_heads], qk[:, -self.num_kv_heads :], v


class MLP(NamedTuple):
    gate_up_proj: Linear
    down_proj: Linear
    act_fn: Layer = silu

    def __call__(self, x: Array) -> Array:
        gate_up = self.gate_up_proj(x).reshape(x.shape[0], 2, -1)
        gate, up = gate_up[:, 0], gate_up[:, 1]
        return self.down_proj(multiply(self.act_fn(gate), up))


class DecoderLayer(NamedTuple):
    input_layernorm: RMSNorm
    self_attn: CachedLayer
    post_attention_layernorm: RMSNorm
    mlp: Layer

    @subprogram  # The weights are arguments, so all layers of one kind share one plan.
    def __call__(self, x: Array, batch: Batch, kv_cache: Array) -> Array:
        return self.feed_forward(self.attend(x, batch, kv_cache))

    def attend(self, x: Array, batch: Batch, kv_cache: Array) -> Array:
        return add(x, self.self_attn(self.input_layernorm(x), batch, kv_cache))

    def feed_forward(self, x: Array) -> Array:
        return add(x, self.mlp(self.post_attention_layernorm(x)))


class Model(NamedTuple):
    embed_tokens: Layer
    layers: list[CachedLayer]
    norm: RMSNorm
    lm_head: Layer

    def __call__(self, input_ids: Array, batch: Batch, kv_cache: list[Array]) -> Array:
        """The hidden state of each token. Their keys and values are appended to the cache."""
        x = astype(self.embed_tokens(input_ids), "float32")
        for layer, layer_cache in zip(self.layers, kv_cache, strict=True):
            x = layer(x, batch, layer_cache)
        return x

    def hidden_states_of(
        self, rows: Array, input_ids: Array, batch: Batch, kv_cache: list[Array]
    ) -> Array:
        """Only of these tokens. The others skip the last layer's MLP, which nothing would read."""
        *layers, last = self.layers
        if not isinstance(last, TwoPartLayer):
            return take(self(input_ids, batch, kv_cache), rows)
        x = self._replace(layers=layers)(input_ids, batch, kv_cache[:-1])
        return last.feed_forward(take(last.attend(x, batch, kv_cache[-1]), rows))

    def compute_logits(self, hidden_states: Array) -> Array:
        return self.lm_head(self.norm(hidden_states))


def load_model(
    loader: TensorLoader,
    config: ConfigT,
    load_layer: Callable[[TensorLoader, ConfigT, int], CachedLayer],
) -> Model:
    embed_tokens, lm_head = loader.embedding_and_lm_head(
        config.vocab_size, config.hidden_size, tie_word_embeddings=config.tie_word_embeddings
    )
    layers = [load_layer(loader, config, index) for index in range(config.num_layers)]
    return Model(embed_tokens, layers, load_norm(loader, config, "norm"), lm_head)


def load_layer(
    loader: TensorLoader,
    config: Config,
    index: int,
    self_attn: CachedLayer | None = None,
    mlp: Layer | None = None,
) -> DecoderLayer:
    """A family passes the parts that it loads otherwise than Llama."""
    name = f"layers.{index}"
    return DecoderLayer(
        input_layernorm=load_norm(loader, config, f"{name}.input_layernorm"),
        self_attn=self_attn or load_attention(loader, config, index),
        post_attention_layernorm=load_norm(loader, config, f"{name}.post_attention_layernorm"),
        mlp=mlp or load_mlp(loader, config, f"{name}.mlp"),
    )


def load_attention(loader: TensorLoader, config: Config, index: int) -> Attention:
    name, heads = f"layers.{index}.self_attn", config.attention(index)
    assert heads.rope.partial_rotary_factor in (0, 1), "a partial rope needs its rows permuted"
    qkv_sizes = {f"{name}.q_proj": heads.q_size}
    qkv_sizes |= {f"{name}.k_proj": heads.kv_size, f"{name}.v_proj": heads.kv_size}
    return Attention(
        qkv_proj=loader.merged_linear(config.hidden_size, qkv_sizes, bias=config.qkv_bias),
        qk_norm=load_qk_norm(loader, config, name, heads) if config.qk_norm else None,
        attn=load_causal_attention(loader, heads),
        o_proj=load_o_proj(loader, config, name, heads),
        num_kv_heads=heads.num_kv_heads,
    )


def load_causal_attention(loader: TensorLoader, heads: AttentionConfig) -> CausalAttention:
    inv_freq = loader.to_device(heads.rope.inv_freq(heads.head_dim))
    return CausalAttention(inv_freq, heads.scale_with_rope, heads.window)


def load_o_proj(loader: TensorLoader, config: Config, name: str, heads: AttentionConfig) -> Linear:
    return loader.linear(f"{name}.o_proj", heads.q_size, config.hidden_size, bias=config.o_bias)


def load_qk_norm(
    loader: TensorLoader, config: Config, name: str, heads: AttentionConfig
) -> RMSNorm:
    def gains_of(norm: str) -> NumpyArray:
        gains = read_gains(loader, config, f"{name}.{norm}", heads.head_dim)
        return heads.rope.permute(gains, heads.head_dim)

    rows = [gains_of("q_norm")] * heads.num_heads + [gains_of("k_norm")] * heads.num_kv_heads
    return RMSNorm(loader.to_device(np.stack(rows)), config.rms_norm_eps)


def load_mlp(
    loader: TensorLoader,
    config: Config,
    name: str,
    intermediate_size: int | None = None,
    act_fn: Layer = silu,
) -> MLP:
    hidden_size, size = config.hidden_size, intermediate_size or config.intermediate_size
    gate_up_sizes = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
    return MLP(
        loader.merged_linear(hidden_size, gate_up_sizes, bias=config.mlp_bias),
        loader.linear(f"{name}.down_proj", size, hidden_size, bias=config.mlp_bias),
        act_fn,
    )


def load_norm(loader: TensorLoader, config: Config, name: str, size: int | None = None) -> RMSNorm:
    gains = read_gains(loader, config, name, size or config.hidden_size)
    return RMSNorm(loader.to_device(gains), config.rms_norm_eps)


def read_gains(loader: TensorLoader, config: Config, name: str, size: int) -> NDArray[np.float32]:
    gains = loader.tensor(f"{name}.weight", (size,)).astype(np.float32)
    if config.norm_offset:
        gains += np.float32(config.norm_offset)
    return gains
