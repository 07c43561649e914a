"""Codes together with what they mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpu.core import arguments, arrays, dtypes
from xpu.core.quant_params import read_params
from xpu.core.view import Shape


@dataclass(frozen=True, eq=False)
class Quantized:
    """8-bit `values` that stand for `(values - zero_point) * scale`.

    A `scale` or `zero_point` of more than one element has the rank of `values` and broadcasts to
    it. With `block_size`, it has one entry for each block of the last axis.
    """

    __module__ = "xpu"  # Pickles name the class as users do.

    values: Any
    scale: Any
    zero_point: Any = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        values = arguments.typed("values", arrays.stand_in(self.values), dtypes.CODES)
        scale, zero_point = arrays.stand_in(self.scale), arrays.stand_in(self.zero_point)
        params = read_params(
            "values", values.shape, values.dtype, scale, zero_point, None, self.block_size
        )
        object.__setattr__(self, "block_size", params.block_size)
        if isinstance(scale, list | tuple):
            object.__setattr__(self, "scale", dtypes.to_float32(scale))
        if isinstance(zero_point, list | tuple):
            object.__setattr__(self, "zero_point", np.array(zero_point, values.dtype))

    @classmethod
    def _trusted(
        cls, values: Any, scale: Any, zero_point: Any = None, block_size: int | None = None
    ) -> Quantized:
        """From parts that xpu made, without checking them again."""
        made = object.__new__(cls)
        fields = made.__dict__
        fields["values"], fields["scale"] = values, scale
        fields["zero_point"], fields["block_size"] = zero_point, block_size
        return made

    @property
    def shape(self) -> Shape:
        if hasattr(self.values, "shape"):
            return tuple(self.values.shape)
        return arrays.read("values", self.values).shape

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d Quantized has no length")
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> Quantized:
        """One row or a slice of rows, with their scales. The arrays are views where they can be."""
        count = len(self)
        if self.block_size is not None and len(self.shape) == 1:
            raise ValueError("a 1-D Quantized with blocks has no rows; dequantize it, then slice")
        if not isinstance(rows, slice):
            rows = arguments.integer("a row index that is not a slice", rows)
            if not -count <= rows < count:
                raise IndexError(f"row {rows} is out of range for {count} rows")

        def select(entries: Any) -> Any:
            shape: Shape = getattr(entries, "shape", ())
            if len(shape) != len(self.shape):
                return entries
            if shape[0] == count:
                return _rows_of(entries, rows)
            return entries if isinstance(rows, slice) else _rows_of(entries, 0)

        values = _rows_of(self.values, rows)
        return Quantized(values, select(self.scale), select(self.zero_point), self.block_size)


def _rows_of(array: Any, rows: int | slice) -> Any:
    # The ellipsis keeps a single element an array: as a NumPy scalar, a NaN scale is refused.
    return array[rows, ...] if isinstance(array, np.ndarray) else array[rows]
