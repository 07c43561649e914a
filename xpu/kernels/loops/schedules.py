"""The one place where loops ask what kind of device they are planned for."""

from typing import Protocol

from xpu.core.iteration import Operands
from xpu.core.view import View
from xpu.kernels.loops import cpu, gpu
from xpu.kernels.loops.layout import Body
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder


class Schedule(Protocol):
    """Each loop as one launch, on operands that kernels reach."""

    def map_elements(self, builder: Builder, body: Body, operands: Operands) -> None: ...

    def map_tuples(
        self, builder: Builder, body: Body, operands: Operands, runs: list[View]
    ) -> None:
        """A result for each short last axis. It is fastest if each of `runs` has no gaps."""

    def map_columns(self, builder: Builder, body: Body, operands: Operands) -> None:
        """A thread takes all of a short last axis. Operands 0 to 3 are the large ones."""

    def fold_rows(self, builder: Builder, body: Body, operands: Operands) -> None: ...

    def fold_columns(self, builder: Builder, body: Body, operands: Operands) -> None: ...

    def columns_per_unit(self, source: View) -> int:
        """Enough to fill a core or a multiprocessor."""

    def longest_held_row(self, builder: Builder, source: View, is_adjacent: bool) -> int: ...

    def hold_rows(self, builder: Builder, body: Body, operands: Operands) -> None:
        """Rows that are read from memory once. Operands 0 and 1 have an element for each index."""

    def pass_rows(self, builder: Builder, body: Body, operands: Operands) -> None:
        """For passes.py."""

    def longest_sum(self, builder: Builder, operands: Operands) -> int:
        """For `sum_rows`: a power of two."""

    def sum_rows(self, builder: Builder, body: Body, operands: Operands) -> None: ...

    def each_row(self, builder: Builder, body: Body, operands: Operands) -> None:
        """One thread goes along each row."""

    def scan_rows(
        self, builder: Builder, body: Body, operands: Operands, lies_across: bool
    ) -> None: ...

    def has_float64(self, builder: Builder) -> bool: ...


def schedule(builder: Builder) -> Schedule:
    return cpu if builder.variant.family is Family.CPU else gpu
