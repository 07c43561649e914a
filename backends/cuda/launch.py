"""Launching on CUDA. Two calls go through ctypes, because the bindings would convert their
arguments for longer than the driver takes."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from cuda.bindings import driver

from xpu.backends.base import Launch, Signature, TensorMap
from xpu.backends.cuda.status import checked, described
from xpu.backends.streams import TENSOR_MAP_BYTES, Handle, PackedFunction
from xpu.core.errors import DeviceError, LaunchError

# CUlaunchConfig: grid, block, shared memory, stream, attributes and their count.
_CONFIG = "7IPPI4x"
_MAP_ALIGNMENT = 64
_KEPT_MAPS = 1024  # for each kernel
_MAP_SIZES = struct.Struct("3Q2Q3I3I")  # extents, strides, box, and steps
_MAP_MODES = (
    int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
    int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
    int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
    int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
)
_BYTES = int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8)


def _entry_point(name: bytes) -> Callable[..., int]:
    """The driver's function as CUDA 12.0 declares it."""
    legacy = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    status, address, _ = driver.cuGetProcAddress(name, 12000, legacy)
    checked((status,))
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


class _Encoder:
    """cuTensorMapEncodeTiled, with its arguments made once."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MAP_ALIGNMENT + TENSOR_MAP_BYTES)
        skip = -ctypes.addressof(buffer) % _MAP_ALIGNMENT
        self._map = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(buffer, skip)
        self._sizes, self._address = ctypes.create_string_buffer(_MAP_SIZES.size), ctypes.c_void_p()
        arrays = (ctypes.byref(self._sizes, offset) for offset in (0, 24, 40, 52))
        arguments = self._map, _BYTES, 3, self._address, *arrays, *_MAP_MODES
        self._encode = functools.partial(_entry_point(b"cuTensorMapEncodeTiled"), *arguments)

    def encode(self, address: int, tensor_map: TensorMap) -> bytes:
        _, shape, strides, box = tensor_map
        _MAP_SIZES.pack_into(self._sizes, 0, *shape, *strides, *box, 1, 1, 1)
        self._address.value = address
        if status := self._encode():
            raise DeviceError(described(driver.CUresult(status)))
        return self._map.raw


class CudaFunction(PackedFunction):
    def __init__(self, handle: Handle, signature: Signature) -> None:
        super().__init__(handle, signature, _CONFIG)
        if signature.smem_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(handle, limit, signature.smem_bytes))
        if signature.tensor_maps:
            self._encode = functools.lru_cache(_KEPT_MAPS)(_Encoder().encode)
        self._early, names = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
        self._early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._early.value.programmaticStreamSerializationAllowed = 1
        self._attributes = self._early.getPtr(), int(signature.dependent)
        arguments = map(ctypes.c_void_p, (self.head, int(handle), self.table, None))
        self._launch = functools.partial(_entry_point(b"cuLaunchKernelEx"), *arguments)

    def pack(self, launch: Launch, pointers: Sequence[int], stream: int = 0) -> None:
        maps = (self._encode(pointers[m.pointer], m) for m in launch.tensor_maps)
        config = *launch.grid, *launch.block, self.signature.smem_bytes, stream, *self._attributes
        self._pack(*config, *pointers, launch.values + b"".join(maps))

    def launch(self, launch: Launch, pointers: Sequence[int], stream: int) -> None:
        with self.lock:
            self.pack(launch, pointers, stream)
            status = self._launch()
        if status:
            self._refuse(status)

    def unrolled(
        self, this: str, launch: str, pointers: Sequence[str], maps: Sequence[TensorMap]
    ) -> list[str]:
        config = "x, y, z, u, v, w", self.signature.smem_bytes, "stream", *self._attributes
        encoded = (f"{this}._encode({pointers[m.pointer]}, maps[{k}])" for k, m in enumerate(maps))
        arguments = ", ".join([*map(str, config), *pointers, " + ".join(["values", *encoded])])
        return [
            f"_, (x, y, z), (u, v, w), _, values, maps, _, _ = {launch}",
            f"with {this}.lock: {this}._pack({arguments}); status = {this}._launch()",
            f"if status: {this}._refuse(status)",
        ]

    def _refuse(self, status: int) -> None:
        raise LaunchError(described(driver.CUresult(status)))

    def node_params(self, launch: Launch) -> driver.CUDA_KERNEL_NODE_PARAMS:
        params = driver.CUDA_KERNEL_NODE_PARAMS()
        params.func, params.kernelParams = self.handle, self.table
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = launch.block
        params.sharedMemBytes = self.signature.smem_bytes
        return params
