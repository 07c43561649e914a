"""Results as bits: their digest, and where two of them first differ."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpu.core.quantized import Quantized
from xpu.core.view import Shape


def _parts(result: Any) -> dict[str, NDArray[Any]]:
    if isinstance(result, tuple):
        return {"indices": np.asarray(result[1]), "scores": np.asarray(result[0])}
    if not isinstance(result, Quantized):
        return {"result": np.asarray(result)}
    parts = {"scale": result.scale, "zero_point": result.zero_point, "values": result.values}
    return {name: np.asarray(part) for name, part in parts.items() if part is not None}


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def _form(result: Any) -> str:
    return ", ".join(f"{name} {a.dtype.name}{list(a.shape)}" for name, a in _parts(result).items())


def digest(result: Any) -> bytes:
    """A hash of dtypes, shapes and values that depends on neither layout nor byte order."""
    hashed = hashlib.sha256(_form(result).encode())
    for array in _parts(result).values():
        hashed.update(np.ascontiguousarray(_bits(array), f"<u{array.itemsize}").data)
    return hashed.digest()


def difference(got: Any, expected: Any, arguments: Mapping[str, Any]) -> str | None:
    """The first element that differs and the input behind it, or None if no bit does."""
    if _form(got) != _form(expected):
        return f"got {_form(got)}, expected {_form(expected)}"
    for (name, ours), theirs in zip(_parts(got).items(), _parts(expected).values(), strict=True):
        if (wrong := _bits(ours) != _bits(theirs)).any():
            index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            inputs = (
                f"{key}={_shown(_behind(value, index, wrong.shape, arguments.get('block_size')))}"
                for key, value in arguments.items()
            )
            return (
                f"{name}{list(index)} is {_shown(ours[index])}, expected {_shown(theirs[index])}, "
                f"for {', '.join(inputs)}"
            )
    return None


def _behind(value: Any, index: Shape, shape: Shape, block_size: int | None) -> Any:
    """The elements of an argument that the result at `index` comes from."""
    if isinstance(value, Quantized):
        value = value.values
    if not isinstance(value, np.ndarray) or value.ndim < len(shape):
        return value
    chosen = []
    for i, results, inputs in zip(index, shape, value.shape, strict=False):
        fewer, more = sorted((results, inputs))
        ratio = block_size if block_size and 1 < fewer < more else more // max(fewer, 1)
        first = i * ratio if inputs >= results else i // ratio
        chosen.append(slice(first, first + (ratio if inputs >= results else 1)))
    return value[tuple(chosen)].squeeze()


def _shown(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic):
        return repr(value)
    if value.ndim:
        return np.array2string(np.ravel(value), max_line_width=200, threshold=8, floatmode="unique")
    return f"{value!s} ({int(_bits(np.asarray(value))):#0{2 + 2 * value.itemsize}x})"
