"""safetensors files of any size. The library checks a file, but it would copy each tensor whole."""

import errno
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from xpu.core import dtypes
from xpu.core.types import NumpyArray
from xpu.core.view import Shape
from xpu.files import drafts, reading
from xpu.files.reading import ALIGNMENT, InputFile, Scratch

_TAG_OF_DTYPE = {
    "int8": "I8",
    "uint8": "U8",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
_DTYPE_OF_TAG = {tag: dtype for dtype, tag in _TAG_OF_DTYPE.items()}
_LENGTH_BYTES = 8  # A file starts with the length of its header.


class Tensor(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.SIZES[self.dtype]


class _HeaderEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


class Header:
    """What a file holds, and where."""

    def __init__(self, file: InputFile) -> None:
        import safetensors

        self.path = file.path
        try:
            safetensors.safe_open(file.path, "numpy")
        except safetensors.SafetensorError as error:
            file.require_unchanged()
            raise reading.unreadable(file.path, "safetensors", error) from None
        except MemoryError:
            raise reading.too_large_to_map(file.path) from None
        except OSError as error:
            if f"(os error {errno.ENOMEM})" in str(error):  # as safetensors 0.6 reports it
                raise reading.too_large_to_map(file.path) from None
            raise
        length = int.from_bytes(file.read(0, _LENGTH_BYTES).tobytes(), "little")
        header = json.loads(file.read(_LENGTH_BYTES, length).tobytes())
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.names: list[str] = sorted(header)
        self._entries: dict[str, _HeaderEntry] = header
        self._data_start = _LENGTH_BYTES + length

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def damaged(self, cause: object) -> ValueError:
        return ValueError(f"{self.path} is damaged ({cause}); write or download it again")

    def describe(self, name: str) -> Tensor:
        if name not in self:
            raise self.damaged(f"it lacks {name}")
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPE_OF_TAG:
            raise ValueError(
                f"{self.path} holds {name!r} as {entry['dtype']}; "
                f"save it as {dtypes.listed(list(_TAG_OF_DTYPE))}"
            )
        return Tensor(_DTYPE_OF_TAG[entry["dtype"]], tuple(entry["shape"]))

    def view(self, name: str, contents: NDArray[np.uint8]) -> NumpyArray:
        """A tensor within the contents of the whole file."""
        dtype = dtypes.to_numpy(self.describe(name).dtype)
        return self._view_as(dtype, self._entries[name], contents)

    def _view_as(
        self, dtype: np.dtype[np.generic], entry: _HeaderEntry, contents: NDArray[np.uint8]
    ) -> NumpyArray:
        start, end = entry["data_offsets"]
        data = contents[self._data_start + start : self._data_start + end]
        return data.view(dtype).reshape(entry["shape"])


class Reader(Header):
    """The tensors of a checkpoint's file, as memory maps. They may be in FP8, unlike arrays."""

    def __init__(self, path: Path) -> None:
        with InputFile(path) as file:
            super().__init__(file)
            self._data = file.mapped()

    def mapped(self, name: str) -> NumpyArray:
        entry = self._entries[name]
        if entry["dtype"] == "F8_E4M3":
            import ml_dtypes

            return self._view_as(np.dtype(ml_dtypes.float8_e4m3fn), entry, self._data)
        return self.view(name, self._data)


class TensorFile(Header):
    """The tensors of an open file, which are read into memory and never mapped."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self._file = file

    def require(self, name: str, wanted: Tensor) -> None:
        stored = self.describe(name)
        if stored != wanted:
            raise self.damaged(
                f"{name} is {stored.dtype} {stored.shape}, and not {wanted.dtype} {wanted.shape}"
            )

    def read(self, name: str, scratch: Scratch | None = None) -> NumpyArray:
        tensor = self.describe(name)
        contents = (scratch or Scratch()).take(tensor.nbytes)
        self.read_into(name, contents)
        return contents.view(dtypes.to_numpy(tensor.dtype)).reshape(tensor.shape)

    def read_into(self, name: str, target: NumpyArray) -> None:
        """`target` is contiguous, and has the tensor's size."""
        start, end = self._entries[name]["data_offsets"]
        assert target.nbytes == end - start
        self._file.read_in_parallel(target.reshape(-1).view(np.uint8), self._data_start + start)


def write(path: Path, arrays: Mapping[str, NumpyArray], metadata: Mapping[str, str]) -> None:
    layout = {name: Tensor(values.dtype.name, values.shape) for name, values in arrays.items()}
    with writing(path, layout, metadata) as append:
        for name, values in arrays.items():
            append(name, values)


@contextmanager
def writing(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, NumpyArray], None]]:
    """Gives a function that appends elements to a tensor. The file appears whole, or not at all."""

    def file_order(name: str) -> tuple[bool, int]:
        """The format allows no gaps. In this order every tensor is aligned all the same."""
        return tensors[name].nbytes % ALIGNMENT > 0, -dtypes.SIZES[tensors[name].dtype]

    entries: dict[str, _HeaderEntry] = {}
    end = 0
    for name in sorted(tensors, key=file_order):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        entries[name] = _HeaderEntry(
            dtype=_TAG_OF_DTYPE[tensor.dtype], shape=list(tensor.shape), data_offsets=[start, end]
        )
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)
    data_start = _LENGTH_BYTES + len(header)
    offsets = {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}

    def append(name: str, elements: NumpyArray) -> None:
        native = np.ascontiguousarray(elements, dtypes.to_numpy(tensors[name].dtype))
        file.seek(offsets[name])
        offsets[name] += file.write(native.reshape(-1).view(np.uint8).data)

    with drafts.replacing(path) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        yield append
