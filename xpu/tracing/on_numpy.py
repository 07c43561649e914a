"""The device `numpy`, on which each op is one command that calls its reference."""

from dataclasses import replace
from typing import Any

import numpy as np

from xpu.core.errors import OutOfMemory
from xpu.core.quantized import Quantized
from xpu.core.symbols import fixed
from xpu.core.view import Buffer, View
from xpu.core.weight import WeightBase
from xpu.runtime.program import Builder
from xpu.tracing.trace import Node, Traced, leaves, mapped


def lower(builder: Builder, node: Node) -> None:
    views: list[View] = []

    def kept(value: Any) -> Any:
        """A view without its symbols, at the offset of its place in `views`."""
        view = value._view if isinstance(value, Traced) else value
        if not isinstance(view, View):
            return (
                mapped(kept, value) if isinstance(value, Quantized | WeightBase) else fixed(value)
            )
        views.append(view)
        shape, strides = (tuple(map(fixed, each)) for each in (view.shape, view.strides))
        return View(Buffer(0), len(views) - 1, shape, strides, view.dtype, view.swapped)

    results = leaves(mapped(kept, node.result))
    written, reference, args = range(len(views)), node.op.reference, [*map(kept, node.args)]
    kwargs = {k: kept(v) for k, v in node.kwargs.items() if k not in ("out", "device")}
    assert reference is not None

    def evaluate(addresses: list[int]) -> None:
        def located(view: View) -> View:
            return replace(view, buffer=Buffer(addresses[view.offset]), offset=0)

        def real(value: Any) -> Any:
            if isinstance(value, Quantized | WeightBase):
                return mapped(real, value)
            return located(value).numpy() if isinstance(value, View) else value

        try:
            values = reference(*map(real, args), **{k: real(v) for k, v in kwargs.items()})
        except MemoryError as refusal:
            raise OutOfMemory.after(refusal) from refusal
        for target, value in zip(results, leaves(values), strict=True):
            if isinstance(target, View):
                located(target).assign(np.asarray(value))

    builder.evaluate(evaluate, views, written)
