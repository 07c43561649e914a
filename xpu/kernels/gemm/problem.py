"""A gemm to compute: out[m, n] = epilogue(sum over k of a[m, k] * b[n, k]).

For `linear`, a is the quantized activations, b is the weight, and the epilogue applies their scales
and the bias. Both a and b have K as their last axis. A *line* is one row of either: the K codes
behind one row, or one column, of the result. A *term* is a number that the epilogue takes for each
line, such as its scale. kernels_src/gemm/gemm.h is the C side of this file.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol

import numpy as np

from xpu.core.integers import cdiv, round_up
from xpu.core.iteration import Operands
from xpu.core.view import Buffer, Shape, View, host_view
from xpu.core.weight import PADDING
from xpu.kernels.placement import UNUSED, by_value
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines

# The operands in `Gemm.views`. Only a gemm with a fused add or multiply has OTHER.
OUT, A, B, A_FIRST, A_SECOND, B_FIRST, B_SECOND, OTHER = range(8)
# The axes of each of them, once the batch axes have been merged into one.
BATCH, M, N, K = range(4)

GEMV_ROWS = 8  # Up to this M, reading b is all the cost.
MIN_STREAMED_CODES = 4 << 20  # of a Weight that goes past L2. A model with smaller ones may fit it.

# The ops that can be fused into the epilogue.
ACTIVATIONS = ("tanh", "sigmoid", "silu", "gelu", "gelu_tanh")
OPERATORS = {"add": "+", "multiply": "*"}


class Epilogue(StrEnum):
    """How an int32 sum and the terms of its row and column become a result. See gemm.h."""

    SUMS = "SUMS"  # matmul
    SHIFTED = "SHIFTED"  # matmul with zero points
    SCALED = "SCALED"  # linear, and search by dot product or cosine
    BIASED = "BIASED"  # linear with a bias
    WHOLE_DISTANCE = "WHOLE_DISTANCE"  # search by L2 distance, in integers
    DISTANCE = "DISTANCE"  # the same in floats


class FusedEpilogue(NamedTuple):
    """The float ops after a linear that its kernel applies too. See kernels_src/gemm/fused.h."""

    dtype: str  # The linear's result and its activation are rounded to this.
    activation: str | None = None
    operator: str | None = None
    other: View | None = None  # the operator's second operand; a Gemm has its part of it as OTHER

    @property
    def defines(self) -> Defines:
        defines = {"ROUNDING": self.dtype.upper()}
        if self.activation:
            defines["ACTIVATION"] = f"{self.activation}_f32"
        if self.operator:
            defines["OPERATOR"] = OPERATORS[self.operator]
        return defines


class Side(NamedTuple):
    """a or b, with its terms. For `linear`, the first is the scale and the second the bias."""

    codes: View  # (..., lines, K)
    first: View | None = None  # (..., lines, 1)
    second: View | None = None


class Packed(NamedTuple):
    """A Weight's codes in a layout other than rows. It can be cut every PADDING lines."""

    layout: Literal["PANELS", "NIBBLES"]
    lines: View

    def narrowed(self, start: int, extent: int) -> Packed:
        return self._replace(lines=self.lines.narrowed(0, start, round_up(extent, PADDING)))


class Gather(NamedTuple):
    """For each batch, a list of the runs of neighbouring columns to visit."""

    lists: View
    run_length: int


class Grouping(NamedTuple):
    """The batches are experts, which share a and the result. Each has only its blocks of rows."""

    blocks: View  # as sort_pairs gives them
    block_rows: int
    first_expert: int  # the one that is batch 0


class Gemm(NamedTuple):
    """Every view is broadcast to (batches..., M, N, K), so one cut applies to all of them alike."""

    epilogue: Epilogue
    views: Operands
    unpadded_k: int  # the K that the caller gave, before any padding or splitting

    # For linear:
    fused: FusedEpilogue | None = None
    packed: Packed | None = None  # It takes the place of the view B, which then has only a shape.
    weight_buffer: Buffer | None = None  # No launch writes it, so a kernel may read it early.
    grouping: Grouping | None = None  # for grouped_linear

    # For search, which top_k.py explains:
    run: int = 1  # Of so many neighbouring columns, only the best sort key is stored.
    gather: Gather | None = None
    column_norms: bool = False  # whether the kernel finds b's terms from its codes and its scale
    filtered: bool = False  # whether B_SECOND is a mask of the columns

    @property
    def shape(self) -> Shape:
        return self.views[A].shape

    @property
    def tiled_shape(self) -> Shape:
        """What tiles have to cover. With a grouping, each block counts as a batch."""
        if self.grouping:
            return self.grouping.blocks.shape[0], self.grouping.block_rows, *self.shape[N:]
        return self.shape

    @property
    def visited_columns(self) -> int:
        if self.gather:
            return self.gather.lists.shape[-1] * self.gather.run_length
        return self.shape[N]

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        batches, m, _, _ = self.tiled_shape
        return batches * cdiv(m, tile_m) * cdiv(self.visited_columns, tile_n)

    def lines(self, operand: int) -> View:
        """A as (batches, M, K), or B as (batches, N, K)."""
        return self.views[operand].permuted((BATCH, M if operand == A else N, K))

    def narrowed(self, axis: int, start: int, extent: int) -> Gemm:
        views = [view.narrowed(axis, start, extent) for view in self.views]
        packed = self.packed
        if packed and axis == N:
            packed = packed.narrowed(start, extent)
        return self._replace(views=views, packed=packed)

    def transposed(self) -> Gemm:
        """The same gemm with a and b swapped. It must have one batch axis."""
        order = OUT, B, A, B_FIRST, B_SECOND, A_FIRST, A_SECOND
        views = [self.views[operand] for operand in order] + self.views[OTHER:]
        return self._replace(views=[view.permuted((BATCH, N, M, K)) for view in views])

    def has_aligned_rows(self, operand: int = OUT) -> bool:
        """Whether each row of OUT, or of OTHER, consists of whole, aligned chunks of 16 bytes."""
        view = self.views[operand]
        return (
            self.run == 1
            and view.strides[N] == view.itemsize
            and view.shape[N] * view.itemsize % 16 == 0
            and view.narrowed(N, 0, 1).is_aligned(16)
        )

    def masked(self, mask: View) -> Gemm:
        """The gemm with only the columns that an (M, N) mask keeps. Its rows must be all alike."""
        views = list(self.views)
        views[B_SECOND] = mask.narrowed(0, 0, 1).with_axis(2).broadcast_to(self.shape)
        return self._replace(views=views, filtered=True)

    def into(self, out: View) -> Gemm:
        """The gemm with another result, of the axes (batch, M, N). With runs, N is shorter."""
        return self._replace(views=[out.with_axis(K), *self.views[A:]])


class Planner(Protocol):
    """What each family of kernels provides: hopper.py, tiled.py and cpu.py."""

    RUNS: tuple[int, ...]  # the lengths of runs that it can reduce

    def reads_in_place(self, operand: int, lines: View) -> bool:
        """Whether its kernels can read these (batches, count, K) as A or B without a copy."""

    def repacked(self, builder: Builder, operands: Sequence[View]) -> Sequence[View]:
        """Copies that they can read. Zeros may pad K."""

    def launch(self, builder: Builder, gemm: Gemm) -> None:
        """Choose a kernel and its tile, and launch it."""

    def top_k_kernel(self, builder: Builder, candidates: int) -> tuple[str, int]:
        """The file of search's selection kernel, and the size of its groups."""


def gemm_of(
    builder: Builder, epilogue: Epilogue, out: View, a: Side, b: Side, other: View | None = None
) -> Gemm:
    """The gemm that finds `out[..., m, n]` from line m of `a` and line n of `b`."""
    k = a.codes.shape[-1]

    def codes(view: View) -> View:
        # With an empty K every sum is 0, as it is for one pair of zeros.
        return view if k else host_view("zero", np.zeros((1, 1), view.dtype))

    def term(view: View | None) -> View:
        view = by_value(builder, view) if view else UNUSED
        return view.broadcast_to((1,) * (2 - view.ndim) + view.shape)

    def along_m(view: View) -> View:
        return view.with_axis(view.ndim - 1)  # (..., M, 1, K)

    def along_n(view: View) -> View:
        return view.with_axis(view.ndim - 2)  # (..., 1, N, K)

    views = [
        out.with_axis(out.ndim),
        along_m(codes(a.codes)),
        along_n(codes(b.codes)),
        along_m(term(a.first)),
        along_m(term(a.second)),
        along_n(term(b.first)),
        along_n(term(b.second)),
    ]
    if other:
        views.append(other.with_axis(other.ndim))
    shape = (*out.shape, max(k, 1))
    return Gemm(epilogue, [view.broadcast_to(shape) for view in views], k)
