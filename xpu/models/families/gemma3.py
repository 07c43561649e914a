"""Gemma 3: norms before and after each block, a GELU gate, and five sliding layers to a full one.

The two types of layer have ropes of their own. Its activations outgrow float16.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from xpu.engine.batch import Batch
from xpu.interop.array import Array
from xpu.loading.fingerprint import Fingerprint
from xpu.loading.settings import Settings
from xpu.models import decoder, decoder_config
from xpu.models.decoder_config import AttentionConfig, read_sizes
from xpu.models.layers import Layer, RMSNorm, gelu_tanh
from xpu.models.rope import Rope
from xpu.models.rope_scaling import LongRopeScaling
from xpu.models.sliding_window import FULL, SLIDING, read_layer_types, read_windows
from xpu.models.tensor_loader import TensorLoader
from xpu.ops.maps import add, astype, divide, multiply, tanh
from xpu.tracing.subprogram import subprogram

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(decoder_config.Config):
    """What Gemma 4 has too."""

    layer_types: tuple[str, ...]
    local_rope: Rope  # of the sliding layers
    attention_scale: float
    final_logit_softcapping: float | None

    def attention(self, index: int) -> AttentionConfig:
        rope = self.local_rope if self.layer_types[index] == SLIDING else self.rope
        return super().attention(index)._replace(rope=rope, scale=self.attention_scale)

    def add_to(self, fingerprint: Fingerprint) -> None:
        super().add_to(fingerprint)
        self.local_rope.add_to(fingerprint, "local_rope")
        gemma = {
            "norm_offset": self.norm_offset,
            "layer_types": self.layer_types,
            "local_rope": [self.local_rope.theta, *self.local_rope.released_scaling()],
            "attention_scale": self.attention_scale,
            "final_logit_softcapping": self.final_logit_softcapping,
        }
        fingerprint.add_setting("gemma", gemma, released=None)

    def load_embedding_and_lm_head(self, loader: TensorLoader) -> tuple[Layer, Layer]:
        embedding, lm_head = loader.embedding_and_lm_head(
            self.vocab_size, self.hidden_size, tie_word_embeddings=self.tie_word_embeddings
        )
        embed_tokens = ScaledEmbedding(embedding, math.sqrt(self.hidden_size))
        if self.final_logit_softcapping is None:
            return embed_tokens, lm_head
        softcap = loader.to_device(np.array([self.final_logit_softcapping], np.float32))
        return embed_tokens, SoftCappedHead(lm_head, softcap)


@dataclass(frozen=True, kw_only=True)
class Config(GemmaConfig):
    norm_offset: ClassVar[float] = 1

    def load_model(self, loader: TensorLoader) -> decoder.Model:
        embed_tokens, lm_head = self.load_embedding_and_lm_head(loader)
        layers: list[decoder.CachedLayer] = [
            _load_layer(loader, self, index) for index in range(self.num_layers)
        ]
        return decoder.Model(embed_tokens, layers, decoder.load_norm(loader, self, "norm"), lm_head)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(DEFAULTS)
    settings.require("hidden_activation", "gelu_pytorch_tanh")
    settings.require("use_bidirectional_attention", False)
    period = settings.count("sliding_window_pattern", 6)
    layer_types = read_layer_types(settings, lambda index: (index + 1) % period != 0)
    ropes = Settings(f"the ropes of {settings.where}", settings.get("rope_parameters", dict, {}))
    plain = {"rope_type": "default"}
    full: dict[str, object] = {"rope_theta": settings.positive_number("rope_theta", 1000000)}
    local = {"rope_theta": settings.positive_number("rope_local_base_freq", 10000)}
    full |= ropes.get(FULL, dict, plain) | settings.get("rope_scaling", dict, {})
    attention_bias = settings.flag("attention_bias")
    return Config(
        **read_sizes(settings),
        layer_types=tuple(layer_types),
        windows=read_windows(settings, layer_types),
        rope=read_rope(settings, full),
        local_rope=read_rope(settings, local | ropes.get(SLIDING, dict, plain)),
        attention_scale=1 / math.sqrt(settings.positive_number("query_pre_attn_scalar", 256)),
        final_logit_softcapping=read_final_softcap(settings),
        qkv_bias=attention_bias,
        o_bias=attention_bias,
        qk_norm=True,
    )


def read_rope(settings: Settings, parameters: Mapping[str, object]) -> Rope:
    rope = Rope.read(settings, parameters=parameters)
    if isinstance(rope.scaling, LongRopeScaling):
        raise settings.refusal("rope_parameters", "another rope_type than longrope")
    return rope


def read_final_softcap(settings: Settings) -> float | None:
    key = "final_logit_softcapping"
    return None if settings.get(key, object, None) is None else settings.positive_number(key)


class ScaledEmbedding(NamedTuple):
    embedding: Layer
    scale: float

    def __call__(self, ids: Array) -> Array:
        return multiply(astype(self.embedding(ids), "float32"), self.scale)


class SoftCappedHead(NamedTuple):
    """`softcap * tanh(logits / softcap)`. It divides the inputs, which are far fewer."""

    lm_head: Layer
    softcap: Array  # (1,)

    def __call__(self, x: Array) -> Array:
        return multiply(tanh(self.lm_head(divide(x, self.softcap))), self.softcap)


class Norms(NamedTuple):
    """A layer's norms. The checkpoint has each field's name, with "_layernorm" after it."""

    input: RMSNorm
    post_attention: RMSNorm
    pre_feedforward: RMSNorm
    post_feedforward: RMSNorm


class DecoderLayer(NamedTuple):
    norms: Norms
    self_attn: decoder.Attention
    mlp: decoder.MLP

    @subprogram
    def __call__(self, x: Array, batch: Batch, kv_cache: Array) -> Array:
        return self.feed_forward(self.attend(x, batch, kv_cache))

    def attend(self, x: Array, batch: Batch, kv_cache: Array) -> Array:
        attn_output = self.self_attn(self.norms.input(x), batch, kv_cache)
        return add(x, self.norms.post_attention(attn_output))

    def feed_forward(self, x: Array) -> Array:
        mlp_output = self.mlp(self.norms.pre_feedforward(x))
        return add(x, self.norms.post_feedforward(mlp_output))


def load_norms(loader: TensorLoader, config: GemmaConfig, name: str) -> Norms:
    names = [f"{name}.{place}_layernorm" for place in Norms._fields]
    return Norms(*(decoder.load_norm(loader, config, each) for each in names))


def _load_layer(loader: TensorLoader, config: Config, index: int) -> DecoderLayer:
    return DecoderLayer(
        load_norms(loader, config, f"layers.{index}"),
        decoder.load_attention(loader, config, index),
        decoder.load_mlp(loader, config, f"layers.{index}.mlp", act_fn=gelu_tanh),
    )
