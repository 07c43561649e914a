"""The neighbours of a linear in a trace, joined with it where that changes no bit.

Before the product, its rows are quantized once for all the linears that take them, by the kernel of
the norm, activation or gate that makes them. After it, any other activation and an add or a
multiply go into its epilogue. A grouped linear has only the first of these.

Two kinds of add join the kernel before them too: that of an rms_norm's result, which may then join
the next norm, and that of the experts' weighted sum.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from xpu.core.overlap import overlaps
from xpu.core.view import Buffer, View, dense_view
from xpu.core.weight import Stored
from xpu.kernels import linear
from xpu.kernels.experts import WeightedSum
from xpu.kernels.gemm.problem import ACTIVATIONS, OPERATORS, FusedEpilogue
from xpu.kernels.grouped_linear import GroupedLinear
from xpu.kernels.linear import GatedLinear, Linear
from xpu.kernels.maps import Binary, Unary
from xpu.kernels.operation import Operation
from xpu.kernels.quantize import quantized_rows
from xpu.kernels.rows import AddNormed, Gate, Norm, Normalize, with_head_norm
from xpu.runtime.program import Builder
from xpu.signatures.gemm import Rows
from xpu.tracing.trace import Node, views_in

_Product = Linear | GroupedLinear


class SharedCodes:
    """Rows that are quantized once: `x`, or what a norm or a gate makes of it."""

    def __init__(self, x: View, rotates: bool) -> None:
        self.x = x
        self.rotates = rotates
        self.prologue: Norm | Gate | None = None
        self._rows: Rows | None = None

    def plan(self, builder: Builder) -> None:
        self._rows = quantized_rows(builder, Rows(self.x), self.rotates, self.prologue)

    def shaped_like(self, x: View) -> Rows:
        def reshaped(view: View) -> View:
            return dense_view(view.buffer, (*x.shape[:-1], view.shape[-1]), view.dtype)

        assert self._rows is not None
        assert self._rows.scale is not None
        return Rows(reshaped(self._rows.values), reshaped(self._rows.scale))


class Step:
    """A node, as fusion changes it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.operation: Operation | None = node.operation  # None once another step does its work
        self.dispatch_row = node.op.dispatch_row
        self.reads = views_in([node.args, node.kwargs])
        self.writes = views_in(node.returned)
        if node.op.reference is None:  # A user's Kernel may write any of its arguments.
            self.writes = self.writes + self.reads
        self.makes_codes: SharedCodes | None = None  # before its operation
        self.takes_codes: SharedCodes | None = None  # in place of a linear's x
        self.fused_into: Step | None = None
        self.commands = range(0)  # its own, among those of the program

    def plan(self, builder: Builder) -> None:
        first_command = len(builder)
        builder.begin(self.dispatch_row)
        if self.makes_codes:
            self.makes_codes.plan(builder)
        operation = self.operation
        if self.takes_codes and isinstance(operation, _Product | GatedLinear):
            operation = operation._replace(x=self.takes_codes.shaped_like(operation.x.values))
        if operation is not None:
            operation.plan(builder)
        self.commands = range(first_command, len(builder))

    def fuse_into(self, other: Step) -> None:
        self.operation = None
        self.fused_into = other


def fuse(builder: Builder, steps: Sequence[Step], temporaries: Collection[Buffer]) -> None:
    """Change the steps in place. Only `temporaries` may go unwritten."""
    linears = [index for index, step in enumerate(steps) if isinstance(step.operation, _Product)]
    if len(steps) < 2 or not linears:
        return
    fuser = _Fuser(steps, temporaries)
    fuser.share_codes(builder, linears)
    for index in linears:
        fuser.fuse_activation_before(index)
    for index in linears:
        fuser.fuse_epilogue(index)
    for index in linears:
        fuser.fuse_gate_before(index)
        fuser.fuse_head_norm_before(builder, index)
        fuser.move_gate_to_epilogue(builder, index)
    for index in range(1, len(steps)):
        fuser.fuse_add(index)
        fuser.fuse_add_before_norm(index)


class _LastUse(NamedTuple):
    codes: SharedCodes
    step: int


class _Fuser:
    """Steps are named by their index."""

    def __init__(self, steps: Sequence[Step], temporaries: Collection[Buffer]) -> None:
        self._steps = steps
        self._temporaries = temporaries
        self._uses: dict[Buffer, list[int]] = defaultdict(list)  # a step for each mention
        for index, step in enumerate(steps):
            only_written = [view for view in step.writes if view not in step.reads]
            for view in only_written + step.reads:
                self._uses[view.buffer].append(index)

    def share_codes(self, builder: Builder, linears: Sequence[int]) -> None:
        """Quantize each linear's rows once, in the kernel of the norm that makes them if any."""
        last_uses: dict[Hashable, _LastUse] = {}
        for index in linears:
            step = self._steps[index]
            assert isinstance(step.operation, _Product)
            if not _quantizes_at_once(builder, step.operation):
                continue
            x = step.operation.x.values
            rotates = linear.is_rotated(step.operation.weight)
            last = last_uses.get((_elements(x), rotates))
            if last and self._unwritten([x], last.step - 1, index):
                codes = last.codes
            else:
                codes = self._new_codes(x, rotates, index)
            last_uses[_elements(x), rotates] = _LastUse(codes, index)
            step.takes_codes = codes
            if x in step.reads:  # It is not, if it was a list.
                step.reads.remove(x)
            if codes.prologue:
                self._uses[x.buffer].remove(index)
        self._drop_unread_norms()

    def _new_codes(self, x: View, rotates: bool, index: int) -> SharedCodes:
        codes = SharedCodes(x, rotates)
        norm = self._norm_that_makes(x, index)
        if norm is None:
            self._steps[index].makes_codes = codes
        else:
            assert isinstance(norm.operation, Normalize)
            codes.x = norm.operation.x
            codes.prologue = norm.operation.norm
            norm.operation = None
            norm.makes_codes = codes
        return codes

    def _norm_that_makes(self, x: View, reader: int) -> Step | None:
        """The step that is a norm, and whose whole result has these rows in this order."""
        for index in self._uses.get(x.buffer, ()):
            step = self._steps[index]
            is_earlier_norm = index < reader and isinstance(step.operation, Normalize)
            if is_earlier_norm and self._unwritten([x], index, reader):
                y = step.writes[0]
                is_reshaped = x.is_contiguous and y.is_contiguous and _rows(x) == _rows(y)
                if is_reshaped or _elements(x) == _elements(y):
                    return step
        return None

    def _drop_unread_norms(self) -> None:
        """A norm writes no floats if only its codes are read."""
        for index, step in enumerate(self._steps):
            codes = step.makes_codes
            if codes and isinstance(codes.prologue, Norm):
                buffer = step.writes[0].buffer
                if buffer in self._temporaries and self._uses[buffer] == [index]:
                    codes.prologue = codes.prologue._replace(result=None)

    def fuse_activation_before(self, index: int) -> None:
        """Quantize `activation(x)` in one kernel. In an epilogue it holds up the matrix units."""
        codes = self._steps[index].makes_codes
        if codes is None:
            return
        writer = self._sole_writer(codes.x, index)
        activation = self._activation_at(writer)
        if writer is None or activation is None:
            return
        if _are_alike(activation.x, codes.x) and self._unwritten([activation.x], writer, index):
            codes.x = activation.x
            codes.prologue = Gate(activation.function)
            self._steps[writer].fuse_into(self._steps[index])

    def fuse_epilogue(self, index: int) -> None:
        """Take on the ops that follow. The product moves to the place of the last of them."""
        step = self._steps[index]
        product = step.operation
        if not isinstance(product, Linear):
            return
        epilogue = FusedEpilogue(product.y.dtype)
        while epilogue.other is None:
            reader = self._sole_reader(product.y.buffer, index)
            if reader is None:
                return
            follower = self._steps[reader]
            if not isinstance(follower.operation, Unary | Binary):
                return
            longer = _extended(epilogue, product.y, follower.operation)
            writes_an_input = any(overlaps(a, b) for a in follower.writes for b in step.reads)
            if longer is None or writes_an_input or not self._unwritten(step.reads, index, reader):
                return
            epilogue = longer
            product = product._replace(y=follower.operation.y, fused=epilogue)
            follower.operation = product
            follower.dispatch_row = step.dispatch_row
            follower.reads = step.reads
            follower.takes_codes = step.takes_codes
            step.fuse_into(follower)
            step.reads, step.writes, step.takes_codes = [], [], None
            step, index = follower, reader

    def fuse_gate_before(self, index: int) -> None:
        """Quantize `activation(a) * b` in one kernel, unless an epilogue has taken those on."""
        codes = self._steps[index].makes_codes
        if codes is None:
            return
        multiplier = self._sole_writer(codes.x, index)
        if multiplier is None:
            return
        product = self._steps[multiplier].operation
        if not (isinstance(product, Binary) and product.function == "multiply"):
            return
        for activated, other in (product.a, product.b), (product.b, product.a):
            activator = self._sole_writer(activated, multiplier)
            activation = self._activation_at(activator)
            if activator is None or activation is None:
                continue
            if (
                _are_alike(activation.x, activated, other, codes.x)
                and self._unwritten([activation.x], activator, index)
                and self._unwritten([other], multiplier, index)
            ):
                codes.x = activation.x
                codes.prologue = Gate(activation.function, other)
                self._steps[activator].fuse_into(self._steps[index])
                self._steps[multiplier].fuse_into(self._steps[index])
                return

    def fuse_head_norm_before(self, builder: Builder, index: int) -> None:
        """A gate takes on the norm of the heads that it multiplies."""
        codes = self._steps[index].makes_codes
        gate = codes.prologue if codes else None
        if not (codes and isinstance(gate, Gate) and gate.other):
            return
        other = gate.other
        writer = self._uses[other.buffer][0] if self._uses[other.buffer] else index
        step = self._steps[writer]
        if not isinstance(step.operation, Normalize):
            return
        (normed,) = step.writes
        is_whole = other.offset == normed.offset and other.size == normed.size
        if (
            self._sole_reader(other.buffer, writer) is not None
            and normed.buffer is other.buffer
            and is_whole
            and other.is_contiguous
            and normed.is_contiguous
            and self._unwritten(step.reads, writer, index)
        ):
            longer = with_head_norm(builder, gate, step.operation)
            if longer:
                codes.prologue = longer
                step.fuse_into(self._steps[index])

    def move_gate_to_epilogue(self, builder: Builder, index: int) -> None:
        """A gate of the two halves of a linear's result goes into it, which then writes half."""
        codes = self._steps[index].makes_codes
        gate = codes.prologue if codes else None
        if not (codes and isinstance(gate, Gate) and gate.other and not gate.head_norm):
            return
        buffer = codes.x.buffer
        uses = self._uses[buffer]  # by the linear, the activation and the multiply
        if buffer not in self._temporaries or len(uses) != 3:
            return
        step = self._steps[uses[0]]
        product = step.operation
        if not (isinstance(product, Linear) and step.takes_codes and product.y.buffer is buffer):
            return
        if not (product.y.is_contiguous and linear.can_gate(builder, product)):
            return
        n = product.y.shape[1] // 2
        halves = [_elements(product.y.narrowed(1, start, n)) for start in (0, n)]
        if [_elements(codes.x), _elements(gate.other)] == halves:
            assert isinstance(product.weight, Stored)
            codes.x, codes.prologue = builder.temporary(codes.x.shape, "float32"), None
            step.operation = GatedLinear(codes.x, product.x, product.weight, gate.activation)

    def fuse_add(self, index: int) -> None:
        """An add takes on the step just before it, if that only makes one of its terms."""
        before, step = self._steps[index - 1 : index + 1]
        add, maker = step.operation, before.operation
        if not (isinstance(add, Binary) and isinstance(maker, Normalize | WeightedSum)):
            return
        (term,) = before.writes
        residual = add.b if add.a.buffer is term.buffer else add.a
        if not (
            add.function == "add"
            and add.y.dtype == "float32"
            and _are_alike(add.y, add.a, add.b)
            and _elements(term) in (_elements(add.a), _elements(add.b))
            and self._sole_reader(term.buffer, index - 1) == index
            and residual.buffer is not term.buffer
            and not any(overlaps(add.y, view) for view in (residual, *before.reads))
        ):
            return
        if isinstance(maker, WeightedSum):
            if maker.residual or not (add.y.is_contiguous and residual.is_contiguous):
                return
            step.operation = maker._replace(sums=add.y, residual=residual)
        else:
            norm = maker.norm
            if norm.subtracts_mean or not _are_alike(maker.x, add.y):
                return
            step.operation = AddNormed(add.y, residual, maker.x, norm.weight, norm.eps)
        step.dispatch_row = before.dispatch_row
        step.reads = [residual, *before.reads]
        before.fuse_into(step)

    def fuse_add_before_norm(self, index: int) -> None:
        """A norm that quantizes takes on the AddNormed just before it, which makes its rows."""
        before, step = self._steps[index - 1 : index + 1]
        source, codes = before.operation, step.makes_codes
        if not (isinstance(source, AddNormed) and codes and isinstance(codes.prologue, Norm)):
            return
        norm = codes.prologue
        inputs = [*before.reads, norm.weight, norm.eps, norm.bias or norm.eps]
        writes_an_input = any(overlaps(a, b) for a in (source.y, *step.writes) for b in inputs)
        is_in_place = any(overlaps(source.y, view) for view in step.writes)
        if _elements(codes.x) == _elements(source.y) and not (writes_an_input or is_in_place):
            codes.prologue = norm._replace(source=source)
            before.fuse_into(step)

    def _unwritten(self, views: Sequence[View], after: int, before: int) -> bool:
        """Whether no step between the two writes to them."""
        writes = (view for step in self._steps[after + 1 : before] for view in step.writes)
        return not any(overlaps(written, view) for written in writes for view in views)

    def _activation_at(self, index: int | None) -> Unary | None:
        operation = None if index is None else self._steps[index].operation
        if isinstance(operation, Unary) and operation.function in ACTIVATIONS:
            return operation
        return None

    def _sole_writer(self, view: View, reader: int) -> int | None:
        """The elementwise step that makes just this temporary, for the reader alone."""
        if view.buffer not in self._temporaries:
            return None
        writer, *readers = self._uses[view.buffer]
        operation = self._steps[writer].operation
        if readers != [reader] or not isinstance(operation, Unary | Binary):
            return None
        return writer if _elements(operation.y) == _elements(view) else None

    def _sole_reader(self, buffer: Buffer, writer: int) -> int | None:
        uses = self._uses[buffer]
        if buffer in self._temporaries and len(uses) == 2 and uses[0] == writer:
            return uses[1]
        return None


def _quantizes_at_once(builder: Builder, product: _Product) -> bool:
    """Whether its x is floats, whose codes fit one temporary."""
    x = product.x.values
    if product.x.scale or not (x.size and product.y.size):
        return False
    return math.prod(x.shape[:-1]) <= linear.max_rows(builder, x)


def _extended(epilogue: FusedEpilogue, y: View, follower: Unary | Binary) -> FusedEpilogue | None:
    """The epilogue that gives y and then applies the follower, if there is one."""
    inputs = [follower.x] if isinstance(follower, Unary) else [follower.a, follower.b]
    others = [view for view in inputs if _elements(view) != _elements(y)]
    if len(others) == len(inputs) or follower.y.shape != y.shape:
        return None
    if follower.function in ACTIVATIONS and not epilogue.activation:
        return epilogue._replace(activation=follower.function)
    if follower.function in OPERATORS and others[0].constant is None:
        return epilogue._replace(operator=follower.function, other=others[0].broadcast_to(y.shape))
    return None


def _are_alike(*views: View) -> bool:
    return len({(view.shape, view.dtype, view.constant) for view in views}) == 1


def _elements(view: View) -> Hashable:
    """Equal for two views of the same elements in the same order."""
    return view.buffer, view.offset, view.shape, view.strides, view.dtype


def _rows(view: View) -> Hashable:
    """Equal for two contiguous views of the same rows."""
    return view.buffer, view.offset, view.size, view.shape[-1], view.dtype
