"""ModernBERT: a pre-norm encoder with rope and a gated MLP, whose layers mostly attend locally."""

from dataclasses import dataclass
from typing import ClassVar

from xpu.loading.fingerprint import Fingerprint
from xpu.loading.settings import Settings
from xpu.models import encoder_config
from xpu.models.encoder_layers import (
    ACTIVATION_NAMES,
    ACTIVATIONS,
    Classifier,
    GatedMLP,
    PreNormEncoder,
    PreNormLayer,
    load_classifier,
    load_self_attention,
)
from xpu.models.layers import Embedding, LayerNorm
from xpu.models.rope import Rope
from xpu.models.sliding_window import FULL, SLIDING, read_layer_types
from xpu.models.tensor_loader import TensorLoader

DTYPE = "bfloat16"  # of the activations
DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "global_rope_theta": 160000,
    "local_rope_theta": 10000,
}
_THETA_KEYS = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}


@dataclass(frozen=True, kw_only=True)
class Config(encoder_config.RotaryConfig):
    base_model_prefix: ClassVar[str] = "model."

    layer_types: tuple[str, ...]
    ropes: dict[str, Rope]  # for each type of layer
    window: int  # the greatest distance that a local layer sees
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    classifier_bias: bool
    classifier_activation: str
    classifier_pooling: str

    def add_to(self, fingerprint: Fingerprint) -> None:
        super().add_to(fingerprint)
        for layer_type, rope in self.ropes.items():
            encoder_config.add_rope(fingerprint, f"{layer_type} rope", rope)
        fingerprint.add_setting("local layers", [self.layer_types, self.window], released=None)
        classifier = [self.classifier_pooling, self.classifier_activation]
        fingerprint.add_setting("classifier", classifier, released=None)

    def load_model(self, loader: TensorLoader) -> PreNormEncoder:
        shape = (self.vocab_size, self.hidden_size)
        return PreNormEncoder(
            Embedding(loader.parameter("embeddings.tok_embeddings.weight", shape, DTYPE)),
            embedding_norm=self._load_norm(loader, "embeddings.norm"),
            layers=[self._load_layer(loader, index) for index in range(self.num_layers)],
            final_norm=self._load_norm(loader, "final_norm"),
            dtype=DTYPE,
        )

    def load_classifier(self, loader: TensorLoader) -> Classifier:
        size = self.hidden_size
        dense = loader.linear("head.dense", size, size, bias=self.classifier_bias)
        act_fn = ACTIVATIONS[self.classifier_activation]
        norm = self._load_norm(loader, "head.norm")
        return load_classifier(loader, [dense, act_fn, norm], "classifier", size)

    def _load_layer(self, loader: TensorLoader, index: int) -> PreNormLayer:
        name, layer_type = f"layers.{index}", self.layer_types[index]
        size, mlp_size = self.hidden_size, self.intermediate_size
        qkv_proj = loader.linear(f"{name}.attn.Wqkv", size, 3 * size, bias=self.attention_bias)
        window = self.window if layer_type == SLIDING else None
        return PreNormLayer(
            # The first layer's input has just been through the embeddings' norm.
            attn_norm=self._load_norm(loader, f"{name}.attn_norm") if index else None,
            self_attn=load_self_attention(loader, self, qkv_proj, self.ropes[layer_type], window),
            o_proj=loader.linear(f"{name}.attn.Wo", size, size, bias=self.attention_bias),
            mlp_norm=self._load_norm(loader, f"{name}.mlp_norm"),
            mlp=GatedMLP(
                loader.linear(f"{name}.mlp.Wi", size, 2 * mlp_size, bias=self.mlp_bias),
                loader.linear(f"{name}.mlp.Wo", mlp_size, size, bias=self.mlp_bias),
                ACTIVATIONS[self.activation],
            ),
        )

    def _load_norm(self, loader: TensorLoader, name: str) -> LayerNorm:
        if self.norm_bias:
            return loader.layer_norm(name, self.hidden_size, self.norm_eps)
        weight = loader.parameter(f"{name}.weight", (self.hidden_size,))
        return LayerNorm(weight, None, self.norm_eps)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(DEFAULTS)
    period = settings.count("global_attn_every_n_layers", 3)
    parameters = {kind: _rope_parameters(settings, kind) for kind in (FULL, SLIDING)}
    max_seqlen = min(encoder_config.read_rope_limit(settings, each) for each in parameters.values())

    def activation(key: str) -> str:
        return ACTIVATION_NAMES[settings.choice(key, ACTIVATION_NAMES, "gelu")]

    return Config(
        **encoder_config.read_rotary_sizes(settings),
        max_seqlen=max_seqlen,
        norm_eps=settings.number("norm_eps", 1e-5),
        activation=activation("hidden_activation"),
        layer_types=tuple(read_layer_types(settings, lambda index: index % period > 0)),
        ropes={kind: Rope.read(settings, parameters=each) for kind, each in parameters.items()},
        window=settings.count("sliding_window", settings.count("local_attention", 128) // 2),
        norm_bias=settings.flag("norm_bias"),
        attention_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
        classifier_bias=settings.flag("classifier_bias"),
        classifier_activation=activation("classifier_activation"),
        classifier_pooling=settings.choice("classifier_pooling", ["cls", "mean"], "cls"),
    )


def _rope_parameters(settings: Settings, layer_type: str) -> dict[str, object]:
    """transformers 4 writes a key for each theta, and 5 a dict for each type of layer."""
    by_type = Settings(f"the rope of {settings.where}", settings.get("rope_parameters", dict, {}))
    parameters: dict[str, object] = by_type.get(layer_type, dict, {"rope_type": "default"})
    parameters = parameters | settings.get("rope_scaling", dict, {})
    if "rope_theta" not in parameters:
        parameters["rope_theta"] = settings.positive_number(_THETA_KEYS[layer_type])
    return parameters
