"""Vectors from .npy, .safetensors, .fvecs and .bvecs files, as memory maps."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpu.core import dtypes
from xpu.core.quantized import Quantized
from xpu.files import saved, tensors

Matrix = NDArray[Any] | Quantized

_VECTOR_FILES = {".fvecs": "f4", ".bvecs": "u1"}
_SAMPLED_ROWS = 1024


def read(path: Path, tensor: str | None, option: str) -> Matrix:
    """A row for each vector. `option` is how the command names a tensor."""
    ending = path.suffix.lower()
    if ending == ".safetensors":
        matrix = _safetensors(path, tensor, option)
    elif ending == ".npy":
        matrix = _npy(path)
    elif ending in _VECTOR_FILES:
        matrix = _vectors(path, _VECTOR_FILES[ending])
    else:
        path.stat()
        raise ValueError(f"{path} is no .npy, .safetensors, .fvecs or .bvecs file; save it as one")
    if len(matrix.shape) not in (1, 2):
        raise ValueError(f"{path} has shape {matrix.shape}; save one vector, or one in each row")
    if isinstance(matrix, Quantized):
        parts = (matrix.values, matrix.scale, matrix.zero_point)
        values, scale, zero_point = (p[None] if np.ndim(p) == 1 else p for p in parts)
        return Quantized(values, scale, zero_point, matrix.block_size)
    if matrix.dtype.name not in (*dtypes.FLOATS, *dtypes.CODES):
        raise ValueError(f"{path} holds {matrix.dtype.name}; save the vectors as floats or bytes")
    return np.atleast_2d(matrix)


def _safetensors(path: Path, tensor: str | None, option: str) -> Matrix:
    file = tensors.Reader(path)
    if saved.is_saved(file) and tensor not in file.names:
        return saved.quantized_in(file)
    if len(file.names) == 1:
        tensor = file.names[0]
    if tensor is None or tensor not in file.names:
        cause = f"holds {len(file.names)} tensors" if tensor is None else f"has no {tensor!r}"
        names = ", ".join(map(repr, file.names[:8])) + ", ..." * (len(file.names) > 8)
        raise ValueError(f"{path} {cause}; choose one with {option} NAME from: {names or 'none'}")
    return file.mapped(tensor)


def _npy(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except OSError:
        raise
    except Exception as error:  # The header is Python text, and its parser raises many kinds.
        if "Python objects" in str(error):
            raise ValueError(
                f"{path} holds a pickle of Python objects, which could run code; "
                "save an array of numbers, as from np.stack(vectors)"
            ) from None
        cause = "its header promises more than it holds" if "mmap length" in str(error) else error
        raise tensors.unreadable(path, ".npy", cause) from None
    is_bfloat16 = array.dtype.str[1:] == "V2" and not array.dtype.names  # as np.save records it
    return array.view(dtypes.to_numpy("bfloat16")) if is_bfloat16 else array


def _vectors(path: Path, element: str) -> NDArray[Any]:
    """Each row is an int32 length and then its elements."""
    size = path.stat().st_size
    if size < 4:
        raise tensors.unreadable(path, path.suffix, "it has no row")
    data = np.memmap(path, mode="r")
    length, order = min((int(data[:4].view(f"{order}u4")[0]), order) for order in "<>")
    row = 4 + length * np.dtype(element).itemsize
    if not length or size % row:
        cause = f"{size} bytes are no whole number of rows of {length} dimensions"
        raise tensors.unreadable(path, path.suffix, cause)
    rows = data.reshape(-1, row)
    # After a row of another length, the later ones are out of step. So a sample finds it.
    sample = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS), dtype=np.int64)
    if (rows[sample, :4] != data[:4]).any():
        raise ValueError(f"{path} has rows of different dimensions; save vectors of one length")
    return rows[:, 4:].view(order + element)


def blocks(matrix: Matrix, rows: int) -> Iterator[tuple[int, Any]]:
    """Each block of rows, with the index of its first. Pages that have been read are let go."""
    for first in range(0, len(matrix), rows):
        yield first, matrix[first : first + rows]
        mapping: Any = matrix.values if isinstance(matrix, Quantized) else matrix
        while isinstance(mapping, np.ndarray):
            mapping = mapping.base
        if len(matrix) > rows and isinstance(mapping, mmap.mmap):
            mapping.madvise(mmap.MADV_DONTNEED)
