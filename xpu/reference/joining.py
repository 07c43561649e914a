"""The rows of several Quantized as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpu.core import arguments, arrays, dtypes
from xpu.core.quant_params import read_params
from xpu.core.quantized import Quantized
from xpu.core.view import Shape, View


class Field(NamedTuple):
    """The values, the scales or the zero points of all parts, with an entry for each row."""

    name: str
    views: list[View]
    shape: Shape
    dtype: str


def listed(parts: Any) -> list[Quantized]:
    if not isinstance(parts, list | tuple):
        raise TypeError(f"parts must be a list of Quantized, not {type(parts).__name__}")
    if not parts:
        raise ValueError("parts is empty, so the result has no shape; pass one Quantized or more")
    for k, part in enumerate(parts):
        if not isinstance(part, Quantized):
            raise TypeError(
                f"parts[{k}] must be a Quantized, not {type(part).__name__}; quantize it with "
                "xpu.quantize_dynamic, or join plain arrays with their own library"
            )
    return list(parts)


def fields(parts: Sequence[Quantized]) -> list[Field]:
    """Without the zero points, if every part is symmetric."""
    codes, params, size = list[View](), [], parts[0].block_size
    for k, part in enumerate(parts):
        name, entries = f"parts[{k}]", map(arrays.stand_in, (part.scale, part.zero_point))
        codes.append(view := arrays.read(f"{name}.values", arrays.stand_in(part.values)))
        if view.ndim < 1 + (size is not None):
            raise ValueError(f"{name} has shape {view.shape}, and no rows; give it another axis")
        for what, first, own in (
            ("dtype", codes[0].dtype, view.dtype),
            ("rows of shape", codes[0].shape[1:], view.shape[1:]),
            ("block_size", size, part.block_size),
        ):
            if own != first:
                raise ValueError(
                    f"{name} has {what} {own}, but parts[0] has {first}; quantize them alike"
                )
        params.append(read_params(name, view.shape, view.dtype, *entries, None, size))  # type: ignore[call-arg]

    def field(name: str, views: list[View]) -> Field:
        rest = arguments.broadcast({f"parts[{k}]": v.shape[1:] for k, v in enumerate(views)})
        views = [v.broadcast_to((c.shape[0], *rest)) for v, c in zip(views, codes, strict=True)]
        dtype = views[0].dtype if len({v.dtype for v in views}) == 1 else "float32"
        return Field(name, views, (sum(v.shape[0] for v in views), *rest), dtype)

    found = [field("values", codes), field("scale", [each.scale for each in params])]
    if any(each.shifted for each in params):
        found.append(field("zero_point", [each.zero_point for each in params]))
    return found


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """NumPy hands Dask arrays on to Dask, so they stay lazy."""
    parts, joined = listed(parts), {}
    for name, views, _, dtype in fields(parts):
        pieces: list[Any] = []
        for part, view in zip(parts, views, strict=True):
            if arrays.is_dask(given := getattr(part, name)):
                pieces.append(np.broadcast_to(given, view.shape).astype(dtypes.to_numpy(dtype)))
            else:
                piece = arguments.on_host(name, view)
                pieces.append(piece if view.dtype == dtype else dtypes.to_float32(piece))
        joined[name] = np.concatenate(pieces)
    return Quantized(**joined, block_size=parts[0].block_size)
