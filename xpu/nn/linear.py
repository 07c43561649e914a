"""An int8 linear layer, whose weight is two plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import xpu
from xpu.nn.float_weight import FloatWeight
from xpu.nn.inference import refuse_backward

_CONV1D = "transformers.pytorch_utils", "Conv1D"


def float_matrix(layer: torch.nn.Module) -> torch.Tensor | None:
    """The weight `(N, K)` of a float linear layer. transformers' Conv1D is one, transposed."""
    if isinstance(layer, torch.nn.Linear):
        return layer.weight.detach()
    is_conv1d = (type(layer).__module__, type(layer).__name__) == _CONV1D
    return layer.weight.detach().T if is_conv1d else None


def _linear(
    x: torch.Tensor, qweight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    y = xpu.linear(x, xpu.Quantized._trusted(qweight, scale), bias)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _refuse_backward(gradient: torch.Tensor, features: int) -> torch.Tensor:
    return refuse_backward()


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

    __module__ = "xpu.nn"  # Pickles name the class as users do.
    _dtype = torch.float32  # of the model around it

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
        self._dtype = dtype or torch.get_default_dtype()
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
        if (weight := float_matrix(layer)) is None:
            raise TypeError(
                f"layer must be a torch.nn.Linear, not {type(layer).__name__}; "
                "for a whole model, use xpu.nn.convert"
            )
        (n, k), bias = weight.shape, layer.bias
        made = cls(k, n, bias is not None, "meta", weight.dtype)
        if not weight.is_meta:
            quantized = xpu.quantize_dynamic(weight.contiguous())
            made.qweight, made.scale = quantized.values, quantized.scale
            made.bias = None if bias is None else bias.detach().clone()
        made.train(layer.training)
        return made

    @property
    def weight(self) -> torch.Tensor:
        """The floats that the codes stand for, to read."""
        codes, scale = self.qweight, self.scale
        if torch.compiler.is_compiling():
            return (codes * scale).to(self._dtype)
        return FloatWeight(lambda: codes * scale, codes.shape, self._dtype, codes.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        is_traced = torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled())
        return (_linear_op if is_traced else _linear)(x, self.qweight, self.scale, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """`.to()`, `.half()` and their kin move the codes and scales, but never cast them."""
        kept = self.qweight, self.scale
        self._dtype = fn(self.scale.new_empty(0, dtype=self._dtype)).dtype

        def without_cast(tensor: torch.Tensor) -> torch.Tensor:
            if (
                any(tensor is each for each in kept)
                and (sample := fn(tensor[:0])).dtype != tensor.dtype
            ):
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(without_cast, recurse)
