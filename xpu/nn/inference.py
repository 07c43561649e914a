"""How a function of xpu's ops runs inside torch: directly, or as one node of a graph.

xpu reads and writes memory behind torch's back. A tracer would take the result for a constant, and
autograd would lose the gradient. So each function is also an operator in `torch.ops.xpu`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.function import FunctionCtx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

TensorFunction = Callable[..., torch.Tensor]


class Layer(torch.nn.Module):
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile xpu's layers; use torch.export or torch.jit.trace"
        )


def is_tracing(x: object) -> bool:
    """Whether torch is making a graph, by compile, export, fx or jit.trace."""
    if torch.compiler.is_compiling() or isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():
        return True
    return is_in_torch_dispatch_mode() and get_proxy_mode() is not None


def keep_eager_rounding() -> None:
    """Have torch.compile round torch's own ops, such as those of RoPE, as eager calls do.

    Inductor would skip casts and fuse products into sums. The next layer would then round some
    values to other codes. The setting holds only for the graph that is being compiled.
    """
    if torch.compiler.is_dynamo_compiling():
        _emulate_precision_casts()


@torch.compiler.assume_constant_result  # So dynamo calls it while tracing, and records nothing.
def _emulate_precision_casts() -> bool:
    from unittest import mock

    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppKernel

    graph = InstructionTranslator.current_tx().output
    backend = graph.compiler_fn
    if backend is None or hasattr(backend, "keeps_eager_rounding"):
        return True

    @functools.wraps(backend)
    def patched_backend(*args: object, **kwargs: object) -> object:
        # In torch 2.11, this cache skips a CPU's roundings to 16 bits despite the setting.
        no_cache = mock.patch.object(CppKernel, "cache_dtype_convert", create=True)
        with config.patch(emulate_precision_casts=True), no_cache:
            return backend(*args, **kwargs)

    vars(patched_backend)["keeps_eager_rounding"] = True
    graph.compiler_fn = patched_backend
    return True


def refuse_transforms(x: torch.Tensor) -> None:
    if torch._C._are_functorch_transforms_active() or unpack_dual(x).tangent is not None:
        raise RuntimeError(
            "xpu.nn is for inference, and runs under neither torch.func nor forward-mode autograd; "
            "take derivatives of the float model, and in place of vmap pass the whole batch"
        )


def _refuse_backward(*_: object) -> NoReturn:
    raise RuntimeError(
        "xpu.nn is for inference and has no backward pass; "
        "train the float model, and convert it afterwards"
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, function: TensorFunction, *arguments: object) -> torch.Tensor:
        return function(*arguments)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> NoReturn:
        _refuse_backward()


@torch.compiler.disable
def run_eagerly(function: TensorFunction, x: torch.Tensor, *others: object) -> torch.Tensor:
    """`function(x, *others)` in the dtype of `x`, without the cost of torch's dispatcher."""
    refuse_transforms(x)
    needs_grad = torch.is_grad_enabled() and any(
        isinstance(argument, torch.Tensor) and argument.requires_grad for argument in (x, *others)
    )
    y = _NoBackward.apply(function, x, *others) if needs_grad else function(x, *others)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def define_operator(
    schema: str, function: TensorFunction, fake: TensorFunction, tags: Sequence[torch.Tag] = ()
) -> TensorFunction:
    """Add `function` to `torch.ops.xpu`. Its result is contiguous, in the first argument's dtype.

    `fake` gives an empty result for tensors that have no memory. Saved programs hold the schema's
    names, so a released schema never changes.
    """

    def kernel(x: torch.Tensor, *others: object) -> torch.Tensor:
        return function(x, *others).to(x.dtype).contiguous()

    name, parenthesis, signature = schema.partition("(")
    qualified_name = f"xpu::{name}"
    tags = (torch.Tag.pt2_compliant_tag, *tags)
    torch.library.define(qualified_name, parenthesis + signature, tags=tags)
    torch.library.impl(qualified_name, "default", torch.compiler.disable(kernel))
    torch.library.register_fake(qualified_name, fake)
    torch.library.register_autograd(qualified_name, _backward, setup_context=_save_shapes)
    operator: TensorFunction = getattr(torch.ops.xpu, name).default
    return operator


def _save_shapes(ctx: FunctionCtx, inputs: Sequence[object], output: torch.Tensor) -> None:
    ctx.shapes = [x.shape if isinstance(x, torch.Tensor) else None for x in inputs]


def _backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """torch.compile traces this even if nobody runs it. So the refusal is an operator too."""
    return tuple(
        _no_backward(gradient, shape) if needs_grad else None
        for shape, needs_grad in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    )


_no_backward = define_operator(
    "no_backward(Tensor gradient, SymInt[] shape) -> Tensor",
    _refuse_backward,
    fake=lambda gradient, shape: gradient.new_empty(shape),
)
