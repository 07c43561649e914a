"""Gated DeltaNet: linear attention, which keeps a state of one size in place of keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xpu.core.types import NumpyArray
from xpu.engine.batch import Batch
from xpu.engine.kv_cache import RecurrentCache
from xpu.interop.array import Array
from xpu.loading.settings import Settings
from xpu.models.layers import Linear, RMSNorm
from xpu.models.tensor_loader import TensorLoader
from xpu.ops.maps import multiply, silu
from xpu.ops.recurrent import causal_conv, gated_delta_rule
from xpu.signatures.recurrent import KERNEL_SIZES, KEY_DIMS, STRIP


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    @classmethod
    def read(cls, settings: Settings) -> "DeltaNetConfig":
        config = cls(
            num_key_heads=settings.count("linear_num_key_heads"),
            num_heads=settings.count("linear_num_value_heads"),
            key_dim=settings.count("linear_key_head_dim"),
            value_dim=settings.count("linear_value_head_dim"),
            kernel_size=settings.count("linear_conv_kernel_dim"),
        )
        if config.num_heads % config.num_key_heads:
            raise settings.refusal("linear_num_key_heads", "a divisor of linear_num_value_heads")
        if config.key_dim not in KEY_DIMS:
            raise settings.refusal("linear_key_head_dim", "keys of 32, 64 or 128 elements")
        if config.value_dim % STRIP:
            raise settings.refusal("linear_value_head_dim", f"a multiple of {STRIP}")
        if config.kernel_size not in KERNEL_SIZES:
            raise settings.refusal("linear_conv_kernel_dim", "a kernel of 2 to 8 tokens")
        return config

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def num_conv_floats(self) -> int:
        return (self.kernel_size - 1) * self.qkv_size

    @property
    def cache(self) -> RecurrentCache:
        """A state has the convolution's last inputs, and then each head's matrix."""
        return RecurrentCache(self.num_conv_floats + self.key_dim * self.value_size)


class GatedDeltaNet(NamedTuple):
    in_proj: Linear  # It gives q, k, v, z, a and b.
    in_proj_ab: Linear  # a and b in 8 bits, for when in_proj has 4
    conv_weight: Array  # (kernel_size, qkv_size)
    a_log: Array
    dt_bias: Array
    norm: RMSNorm  # with a row of gains for each head, so that it fuses with the gate
    out_proj: Linear
    config: DeltaNetConfig

    def __call__(self, x: Array, batch: Batch, states: Array) -> Array:
        config, num_tokens = self.config, x.shape[0]
        projected, z_end = self.in_proj(x), config.qkv_size + config.value_size
        qkv, z = projected[:, : config.qkv_size], projected[:, config.qkv_size : z_end]
        has_8_bits = self.in_proj.weight.layout.bits == 8
        ab = projected[:, z_end:] if has_8_bits else self.in_proj_ab(x)
        a, b = ab[:, : config.num_heads], ab[:, config.num_heads :]
        conv_states = states[:, : config.num_conv_floats]
        matrices = states[:, config.num_conv_floats :]
        tables = batch.cu_seqlens, batch.state_sources, batch.state_slots

        # Each step begins with the upload of its batch, so both ops may read early.
        qkv, _ = causal_conv(qkv, self.conv_weight, conv_states, *tables, reads_early=True)
        qk = qkv[:, : 2 * config.key_size].reshape(num_tokens, 2, -1, config.key_dim)
        v = qkv[:, 2 * config.key_size :].reshape(num_tokens, -1, config.value_dim)
        q, k = qk[:, 0], qk[:, 1]
        y, _ = gated_delta_rule(
            q, k, v, a, b, self.a_log, self.dt_bias, matrices, *tables, reads_early=True
        )
        return self.out_proj(multiply(silu(z), self.norm(y).reshape(num_tokens, -1)))


def load_delta_net(
    loader: TensorLoader, config: DeltaNetConfig, name: str, hidden_size: int, eps: float
) -> GatedDeltaNet:
    """The small projection of the gates has 8 bits in any model: errors in a decay compound.

    Both widths have the same Weights, since calibration turns the one into the other.
    """

    def read_ab() -> NumpyArray:
        shape = (config.num_heads, hidden_size)
        return np.concatenate([loader.tensor(f"{name}.in_proj_{x}.weight", shape) for x in "ab"])

    sizes = {f"{name}.in_proj_qkv": config.qkv_size, f"{name}.in_proj_z": config.value_size}
    sizes |= {f"{name}.in_proj_{x}": config.num_heads for x in "ab"}
    ab_shape = (2 * config.num_heads, hidden_size)
    taps = loader.tensor(f"{name}.conv1d.weight", (config.qkv_size, 1, config.kernel_size))
    gains = loader.tensor(f"{name}.norm.weight", (config.value_dim,))
    return GatedDeltaNet(
        in_proj=loader.merged_linear(hidden_size, sizes, bias=False),
        in_proj_ab=Linear(loader.weight(f"{name}.in_proj_a+in_proj_b", ab_shape, read_ab, bits=8)),
        conv_weight=loader.to_device(np.ascontiguousarray(taps[:, 0].T)),
        a_log=loader.parameter(f"{name}.A_log", (config.num_heads,)),
        dt_bias=loader.parameter(f"{name}.dt_bias", (config.num_heads,)),
        norm=RMSNorm(loader.to_device(np.tile(gains, (config.num_heads, 1))), eps),
        out_proj=loader.linear(f"{name}.out_proj", config.value_size, hidden_size, bias=False),
        config=config,
    )
