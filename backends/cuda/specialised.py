"""Launches with Hopper's extras: large shared memory, tensor maps and an early start."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from xpu.backends.base import Boxes, Relaunch, Shape3
from xpu.backends.cuda.status import checked
from xpu.backends.parameters import Parameters
from xpu.backends.streams import StreamQueue

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class Specialised(NamedTuple):
    function: Any
    shared: int


class _TensorMap:
    """It holds an address, so a repeated launch has to tell it when its array is another one."""

    def __init__(self, boxes: Boxes, arguments: Sequence[Any]) -> None:
        self._pointer, self._offset = arguments[boxes.argument], boxes.offset
        self._slot = sum(isinstance(each, int) for each in arguments[: boxes.argument])
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                3,
                self._pointer + self._offset,
                [driver.cuuint64_t(extent) for extent in boxes.shape],
                [driver.cuuint64_t(stride) for stride in boxes.strides],
                [driver.cuuint32_t(extent) for extent in boxes.box],
                [driver.cuuint32_t(1)] * 3,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        skip = -ctypes.addressof(room) % _MAP_ALIGNMENT
        self.bytes = (ctypes.c_char * _MAP_BYTES).from_buffer(room, skip)
        ctypes.memmove(self.bytes, encoded.getPtr(), _MAP_BYTES)
        self._map = driver.CUtensorMap(ctypes.addressof(self.bytes))

    def follow(self, pointers: Sequence[int]) -> None:
        if (pointer := pointers[self._slot]) != self._pointer:
            checked(driver.cuTensorMapReplaceAddress(self._map, pointer + self._offset))
            self._pointer = pointer


def _configuration(shared: int, grid: Shape3, block: Shape3) -> Any:
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    result = driver.CUlaunchConfig()
    result.gridDimX, result.gridDimY, result.gridDimZ = grid
    result.blockDimX, result.blockDimY, result.blockDimZ = block
    result.sharedMemBytes, result.attrs, result.numAttrs = shared, [early], 1
    return result


class CudaQueue(StreamQueue):
    def launch(
        self, function: Any, grid: Shape3, block: Shape3, arguments: Sequence[Any]
    ) -> Relaunch:
        if not isinstance(function, Specialised):
            return super().launch(function, grid, block, arguments)
        maps = {
            k: _TensorMap(each, arguments)
            for k, each in enumerate(arguments)
            if isinstance(each, Boxes)
        }
        parameters = Parameters(
            [maps[k].bytes if k in maps else a for k, a in enumerate(arguments)]
        )
        configuration = _configuration(function.shared, grid, block)

        def relaunch(stream: int, pointers: Sequence[int]) -> None:
            with parameters.lock:
                parameters.point_at(pointers)
                for each in maps.values():
                    each.follow(pointers)
                configuration.hStream = stream
                status = driver.cuLaunchKernelEx(
                    configuration, function.function, parameters.address, 0
                )
            checked(status)

        relaunch(self._stream, parameters.pointers)
        return relaunch
