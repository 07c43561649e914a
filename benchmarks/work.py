"""A piece of work: who does it, how it is checked, and what xpu has to reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, cast

import numpy as np
import torch

import xpu
from xpu.verification.comparison import difference

Run = Callable[[], object]
AnyArray: TypeAlias = torch.Tensor | np.ndarray

CPU = "cpu:0"
COPY = "copy"  # a copy of as many bytes, which every work with a size is timed beside
_SAMPLED_BYTES = 1 << 23
_FOR_ALL_ROWS = "weight", "bias", "frequencies"


@dataclass(frozen=True)
class Work:
    ours: Run
    check: Callable[..., None]  # raises unless our result has the right bits
    moved: int | None  # bytes that must be read and written; None where only the time counts
    peers: Mapping[str, Run] = field(default_factory=dict)
    targets: Mapping[str, float] = field(default_factory=dict)  # our speed over a peer's, or 0
    tolerance: float | None = 1  # of a peer's values from ours; None if it does another job
    operations: int | None = None  # multiplications and additions, where those set the pace
    repeats: int = 1  # how often one run does the work
    yardsticks: Mapping[str, Run] = field(default_factory=dict)  # timed as peers, but not checked
    allowance: float = 0  # seconds that are added to a peer's time
    max_seconds: float | None = None  # a target for our own time


def _each_part(change: Callable[[object], object], q: xpu.Quantized) -> xpu.Quantized:
    return xpu.Quantized(change(q.values), change(q.scale), change(q.zero_point), q.block_size)


def on_host(tensor: AnyArray) -> np.ndarray:
    return np.asarray(xpu.asarray(tensor, device="numpy"))


def codes_on_host(q: xpu.Quantized) -> xpu.Quantized:
    return _each_part(_value_on_host, q)


def _value_on_host(value: object) -> object:
    """Torch's tensors as NumPy's arrays. Any other value stays as it is."""
    if isinstance(value, xpu.Quantized):
        return codes_on_host(value)
    return on_host(value) if isinstance(value, torch.Tensor) else value


def assert_bits(got: object, expected: object) -> None:
    fault = difference(_value_on_host(got), expected, {})
    if fault:
        raise AssertionError(fault)


def arrays_in(*values: object) -> list[AnyArray]:
    """The arrays that have axes, also from inside a Quantized or a tuple."""
    parts: list[object] = []
    for value in values:
        if isinstance(value, xpu.Quantized):
            parts += value.values, value.scale, value.zero_point
        elif isinstance(value, tuple):
            parts += value
        else:
            parts.append(value)
    return [cast(AnyArray, part) for part in parts if getattr(part, "shape", ())]


def call(
    op: str,
    arguments: Mapping[str, object],
    *,
    device: str | None = None,
    independent_axis: int = 0,
    reads: int = 1,
    peers: Mapping[str, Run] | None = None,
    targets: Mapping[str, float] | None = None,
    tolerance: float | None = 1,
) -> Work:
    """One call of an op. It reads its inputs `reads` times.

    It is checked against the reference on the first, the last and random slices of an axis along
    which results do not depend on each other.
    """
    function, inputs = getattr(xpu, op), arrays_in(*arguments.values())
    extent = inputs[0].shape[independent_axis]
    count = min(max(_SAMPLED_BYTES * extent // inputs[0].nbytes, 1), extent)
    chosen = np.array([0, *np.random.default_rng(0).integers(extent, size=count), extent - 1])

    def sampled(value: object) -> object:
        if isinstance(value, xpu.Quantized):
            return _each_part(sampled, value)
        for array in arrays_in(value):
            if array.shape[independent_axis] == extent:
                return on_host(array[(slice(None),) * independent_axis + (chosen,)])
        return _value_on_host(value)

    def check(result: object) -> None:
        samples = {
            name: _value_on_host(value) if name in _FOR_ALL_ROWS else sampled(value)
            for name, value in arguments.items()
        }
        fault = difference(sampled(result), getattr(xpu.reference, op)(**samples), samples)
        if fault:
            raise AssertionError(f"{op}: {fault}")

    def ours() -> object:
        return function(**arguments, device=device)

    moved = reads * sum(a.nbytes for a in inputs) + sum(a.nbytes for a in arrays_in(ours()))
    return Work(ours, check, moved, peers or {}, targets or {}, tolerance)
