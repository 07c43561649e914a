"""xpu's ops have no gradients. A backward pass that meets one says so."""

from collections.abc import Callable
from typing import Any

import torch


def refuse_backward() -> torch.Tensor:
    raise RuntimeError(
        "xpu.nn is for inference and has no backward pass; "
        "train the float model, and convert it afterwards"
    )


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return refuse_backward()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def infer(op: Callable[..., torch.Tensor], x: torch.Tensor, *others: Any) -> torch.Tensor:
    """`op(x, *others)`, in the dtype of `x`."""
    is_tracked = torch.is_grad_enabled() and any(
        isinstance(each, torch.Tensor) and each.requires_grad for each in (x, *others)
    )
    y = _NoBackward.apply(op, x, *others) if is_tracked else op(x, *others)
    return y if y.dtype == x.dtype else y.to(x.dtype)
