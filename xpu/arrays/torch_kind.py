"""torch tensors, on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from xpu import dtypes
from xpu.arrays.kind import StreamKind
from xpu.arrays.view import Memory, Shape, View, dense_strides

# A ROCm build calls its devices "cuda" too.
_GPU_BACKEND = "hip" if torch.version.hip else "cuda"


class TorchKind(StreamKind):
    prefers_cpu = True

    def read(self, name: str, array: Any) -> View:
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; make it dense first")
        if not (array.is_cpu or array.is_cuda):
            raise TypeError(f"{name} is on torch's device {array.device}; move it with .cpu()")
        dtype = dtypes.of_array(name, str(array.dtype).removeprefix("torch."))
        stored = array.resolve_neg()  # torch may note a negation and leave the memory as it was
        pointer = stored.data_ptr()
        if not pointer and stored.numel():
            raise TypeError(f"{name} is a {type(array).__name__} with no memory; pass a plain one")
        writable = stored is array and not (array.requires_grad and torch.is_grad_enabled())
        memory = Memory(pointer, stored, kind=self, array=array, writable=writable)
        if array.is_cuda:
            memory.handle, memory.home = pointer, f"{_GPU_BACKEND}:{array.get_device()}"
        strides = tuple(stride * dtypes.SIZES[dtype] for stride in stored.stride())
        return View(memory, 0, tuple(array.shape), strides, dtype)

    def reinterpret(self, array: Any, view: View) -> Any | None:
        try:
            return array.view(getattr(torch, view.dtype))
        except RuntimeError:  # torch also wants the storage offset and unit axes' strides aligned
            return None

    def written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def signature(self, array: Any) -> Hashable:
        if (
            not (array.is_cuda or array.is_cpu)
            or array.layout is not torch.strided
            or array.is_nested
        ):
            return None
        tracked = array.requires_grad and torch.is_grad_enabled()
        return array.dtype, array.shape, array.stride(), array.get_device(), array.is_neg(), tracked

    pointer = staticmethod(torch.Tensor.data_ptr)

    def maker(self, model: Any, shape: Shape, dtype: str, order: Shape) -> Callable[[], Any]:
        strides = dense_strides(shape, 1, order)
        element = getattr(torch, dtype)
        if model.is_cuda and torch.cuda.device_count() == 1:
            # torch.compile's allocator takes half the time, but knows only the current device.
            return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, element)
        return partial(torch.empty_strided, shape, strides, dtype=element, device=model.device)

    def stream_getter(self, model: Any) -> Callable[[], int]:
        # The accessor that torch.compile's own launchers use; the public one builds an object.
        return partial(torch._C._cuda_getCurrentRawStream, model.get_device())


KIND = TorchKind()
