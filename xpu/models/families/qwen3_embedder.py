"""Qwen3 as an embedder: the decoder over whole texts, with neither a KV cache nor a head."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from xpu.loading.fingerprint import Fingerprint
from xpu.loading.settings import Settings
from xpu.models import decoder, decoder_config, encoder_config
from xpu.models.encoder_layers import GatedMLP, PreNormEncoder, PreNormLayer, SelfAttention
from xpu.models.families import qwen3
from xpu.models.layers import Linear
from xpu.models.rope import read_rope_parameters
from xpu.models.tensor_loader import TensorLoader
from xpu.text.encoder_tokenizer import Tokens


@dataclass(frozen=True)
class Config:
    base_model_prefix: ClassVar[str] = "model."

    decoder: decoder_config.Config
    max_seqlen: int

    @property
    def hidden_size(self) -> int:
        return self.decoder.hidden_size

    @property
    def max_position_embeddings(self) -> int:
        return self.decoder.context_length

    def position_ids(self, tokens: Tokens, starts: NDArray[np.int32]) -> NDArray[np.int32]:
        return encoder_config.positions_from_zero(tokens, starts)

    def add_to(self, fingerprint: Fingerprint) -> None:
        self.decoder.add_to(fingerprint)

    def load_model(self, loader: TensorLoader) -> PreNormEncoder:
        config = self.decoder
        return PreNormEncoder(
            loader.embedding("embed_tokens", config.vocab_size, config.hidden_size),
            embedding_norm=None,
            layers=[_load_layer(loader, config, index) for index in range(config.num_layers)],
            final_norm=decoder.load_norm(loader, config, "norm"),
        )


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(qwen3.DEFAULTS)
    settings.require("use_sliding_window", False)
    max_seqlen = encoder_config.read_rope_limit(settings, read_rope_parameters(settings))
    return Config(qwen3.read_config(settings), max_seqlen)


def _load_layer(loader: TensorLoader, config: decoder_config.Config, index: int) -> PreNormLayer:
    name = f"layers.{index}"
    attention = decoder.load_attention(loader, config, index)
    assert isinstance(attention.qkv_proj, Linear)
    mlp = decoder.load_mlp(loader, config, f"{name}.mlp")
    return PreNormLayer(
        attn_norm=decoder.load_norm(loader, config, f"{name}.input_layernorm"),
        self_attn=SelfAttention(
            attention.qkv_proj,
            attention.attn.inv_freq,
            attention.num_kv_heads,
            attention.attn.scale,
            causal=True,
            qk_norm=attention.qk_norm,
        ),
        o_proj=attention.o_proj,
        mlp_norm=decoder.load_norm(loader, config, f"{name}.post_attention_layernorm"),
        mlp=GatedMLP(mlp.gate_up_proj, mlp.down_proj, mlp.act_fn),
    )
