"""The `.weight` of a quantized layer, for a parent that reads it instead of calling the layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class FloatWeight(torch.Tensor):  # type: ignore[misc]
    """Most readers want only the dtype or the shape. So the floats are made when an op takes it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    make: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls: Any, make: Callable[[], torch.Tensor], shape: Sequence[int], dtype: Any, device: Any
    ) -> Any:
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.make = make
        return weight

    def _floats(self) -> torch.Tensor:
        return self.make().to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default:
            return cls(args[0].make, args[0].shape, args[0].dtype, args[0].device)
        targets = tree_leaves((args[0], (kwargs or {}).get("out")))
        if op._schema.is_mutable and any(isinstance(each, cls) for each in targets):
            raise RuntimeError(
                "the weight of a converted layer cannot be changed, since it holds only codes; "
                "change the float model, and convert it afterwards"
            )
        args, kwargs = tree_map_only(cls, cls._floats, (args, kwargs or {}))
        return op(*args, **kwargs)
