"""An int8 linear layer for PyTorch, for inference."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch

import xpu

__all__ = ["Linear", "convert"]

_log = logging.getLogger(__name__)

# Their forward passes read a child's `.weight` instead of calling it.
_READERS_OF_WEIGHTS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def _linear(
    x: torch.Tensor, qweight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    y = xpu.linear(x, xpu.Quantized._trusted(qweight, scale), bias)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _refuse_backward(gradient: torch.Tensor, features: int) -> torch.Tensor:
    raise RuntimeError(
        "xpu.nn.Linear is for inference and has no backward pass; "
        "train the float model, and convert it afterwards"
    )


# torch.compile traces the backward pass even if nobody runs it. So the refusal is an op too.
_linear_op = torch.library.custom_op("xpu::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, qweight, *_: x.new_empty(*x.shape[:-1], qweight.shape[0]))
_backward_op = torch.library.custom_op("xpu::no_backward", _refuse_backward, mutates_args=())
_backward_op.register_fake(lambda y, features: y.new_empty(*y.shape[:-1], features))
_linear_op.register_autograd(
    lambda ctx, gradient: (_backward_op(gradient, ctx.features), None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "features", inputs[1].shape[1]),
)


class Linear(torch.nn.Module):  # type: ignore[misc]
    """`xpu.linear` as a module. It holds `qweight` (int8), `scale` (float32) and `bias`.

    Make one with `from_float`. The constructor gives zeros, for `load_state_dict` to fill.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        parts = {
            "qweight": torch.zeros(out_features, in_features, dtype=torch.int8, device=device),
            "scale": torch.ones(out_features, 1, dtype=torch.float32, device=device),
            "bias": torch.zeros(out_features, dtype=dtype, device=device) if bias else None,
        }
        for name, tensor in parts.items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_float(cls, layer: torch.nn.Linear) -> Linear:
        """A new layer with the weight quantized by rows. `layer` is left as it is."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(
                f"layer must be a torch.nn.Linear, not {type(layer).__name__}; "
                "for a whole model, use xpu.nn.convert"
            )
        weight, bias = layer.weight.detach(), layer.bias
        made = cls(layer.in_features, layer.out_features, bias is not None, "meta", weight.dtype)
        if not weight.is_meta:
            quantized = xpu.quantize_dynamic(weight.contiguous())
            made.qweight, made.scale = quantized.values, quantized.scale
            made.bias = None if bias is None else bias.detach().clone()
        made.train(layer.training)
        return made

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        is_traced = torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled())
        return (_linear_op if is_traced else _linear)(x, self.qweight, self.scale, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """`.to()`, `.half()` and their kin move the codes and scales, but never cast them."""
        kept = self.qweight, self.scale

        def without_cast(tensor: torch.Tensor) -> torch.Tensor:
            if (
                any(tensor is each for each in kept)
                and (sample := fn(tensor[:0])).dtype != tensor.dtype
            ):
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(without_cast, recurse)


def convert(model: torch.nn.Module, skip: Collection[str] = ("lm_head",)) -> torch.nn.Module:
    """Replace each `torch.nn.Linear` of a model with an int8 `Linear`, in place.

    `skip` names layers, or modules that hold them, by their dotted path or any stretch of it.
    Subclasses, tied weights and layers whose parent reads `.weight` stay too. Each layer that stays
    is logged to "xpu.nn" at the level INFO.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(
            f"model must be a torch.nn.Module that holds layers, not {type(model).__name__}; "
            "for a single layer, use xpu.nn.Linear.from_float"
        )
    skip = [skip] if isinstance(skip, str) else list(skip)
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    replacements = []
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            reasons = {
                "skip names it": any(f".{each}." in f".{path}." for each in skip),
                "its parent reads its weight": isinstance(parent, _READERS_OF_WEIGHTS),
                f"it is a {type(layer).__name__}": type(layer) is not torch.nn.Linear,
                "its weight is tied": uses[id(layer.weight)] > 1,
            }
            if reason := next((text for text, holds in reasons.items() if holds), None):
                _log.info("%s stays in floats, because %s", path, reason)
            else:
                replacements.append((parent, name, Linear.from_float(layer)))
    for parent, name, layer in replacements:  # Only now, so that an error leaves the model whole.
        setattr(parent, name, layer)
    return model
