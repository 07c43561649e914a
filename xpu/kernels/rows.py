"""Softmax, norms and the rotation. One kernel does the last two, and int8 codes of their result."""

from typing import NamedTuple

from xpu.core.view import View, constant
from xpu.kernels.loops.layout import Body
from xpu.kernels.loops.passes import row_passes
from xpu.kernels.placement import UNUSED, by_value
from xpu.reference import rotation
from xpu.runtime import dispatch
from xpu.runtime.program import Builder

_SIGNS = f"{rotation.SIGNS:#x}ul"
_NO_BIAS = constant(0x80000000, "float32")  # -0.0, which changes no sum
_HEAD_DIM = 2 * rotation.BLOCK  # of the heads that a gate can norm
_UNROTATE = Body(
    "unrotate.c", ("x", "y"), {"SIGNS": _SIGNS}, dependent=True, sums_rows=False, padded="y"
)


class Norm(NamedTuple):
    """The weight and the bias broadcast to x."""

    subtracts_mean: bool  # layer_norm does, and rms_norm does not
    weight: View
    bias: View | None
    eps: View  # a float32 constant
    result: View | None = None  # where the normed rows go, if they are wanted for themselves
    source: "AddNormed | None" = None  # It makes x, in the same kernel.


class Gate(NamedTuple):
    """`activation(x)`, times any `other`. All have one shape and dtype."""

    activation: str
    other: View | None = None
    head_norm: Norm | None = None  # for each head of `other`, with a gain for each column


class Softmax(NamedTuple):
    """y = softmax(x), or log_softmax(x), along the last axis."""

    y: View
    x: View
    logarithm: bool

    def plan(self, builder: Builder) -> None:
        defines = {"LOGARITHM": int(self.logarithm)}
        body = Body("softmax.c", ("y", "x"), defines, dependent=True, rereads=self.logarithm)
        row_passes(builder, body, [self.y, self.x])


class Normalizers(NamedTuple):
    """Each has one element for each row of a matrix."""

    pairs: View  # of the two float32s that log_softmax subtracts
    argmax: View  # the first column that has the row's maximum


def log_normalizers(builder: Builder, x: View) -> Normalizers:
    pairs, argmax = (builder.temporary((x.shape[0], 1), dtype) for dtype in ("uint64", "uint32"))
    body = Body(
        "softmax.c",
        ("y", "x", "argmax"),
        {"LOGARITHM": 1, "NORMALIZER_ONLY": 1},
        written=("y", "argmax"),
        dependent=True,
        rereads=True,
    )
    row_passes(builder, body, [pairs.broadcast_to(x.shape), x, argmax.broadcast_to(x.shape)])
    return Normalizers(pairs, argmax)


class Normalize(NamedTuple):
    """norm.result = the norm of x, along the last axis."""

    x: View
    norm: Norm

    def plan(self, builder: Builder) -> None:
        transform(builder, self.x, self.norm)


class AddNormed(NamedTuple):
    """y = residual + rms_norm(branch), for float32 arrays of one shape."""

    y: View
    residual: View
    branch: View
    weight: View
    eps: View

    def plan(self, builder: Builder) -> None:
        transform(builder, self.y, self)


def with_head_norm(builder: Builder, gate: Gate, heads: Normalize) -> Gate | None:
    """The gate that also norms the heads which become its `other`, if this device has one."""
    x, norm, other = heads.x, heads.norm, gate.other
    assert other is not None
    length = other.shape[-1]
    if not (
        dispatch.has_lanes(builder.device.backend)
        and not norm.subtracts_mean
        and x.dtype == "float32"
        and length >= 8 * _HEAD_DIM  # A shorter row leaves a thread less than a head's two chunks.
        and x.shape == (*other.shape[:-1], length // _HEAD_DIM, _HEAD_DIM)
        and norm.weight.shape == x.shape[-2:]
        and x.is_contiguous
        and norm.weight.is_contiguous
    ):
        return None
    gains = norm.weight.relaid((length,), (norm.weight.itemsize,))
    rows = x.relaid(other.shape, other.strides)
    return gate._replace(other=rows, head_norm=norm._replace(weight=gains, result=None))


def rotate(builder: Builder, y: View, x: View) -> None:
    """y = rotation.rotate(x), rounded to the dtype of y."""
    transform(builder, x, None, rotates=True, result=y)


def unrotate(builder: Builder, x: View, y: View) -> None:
    """x = rotation.hadamard(y) * (rotation.signs / 8), cut and rounded to fit x."""
    row_passes(builder, _UNROTATE, [x, y])


def transform(
    builder: Builder,
    x: View,
    first: Norm | Gate | AddNormed | None,
    rotates: bool = False,
    result: View | None = None,
    scale: View | None = None,
) -> None:
    """A norm or a gate, then the rotation, into `result`: floats, or with a `scale`, int8 codes."""
    defines: dict[str, int | str] = {"NORMS": 0, "SUBTRACTS_MEAN": 0, "ROTATES": int(rotates)}
    normed, weight, bias, eps = None, UNUSED, _NO_BIAS, UNUSED
    source = first if isinstance(first, AddNormed) else None
    is_short_gelu = isinstance(first, Gate) and first.activation == "gelu" and x.itemsize == 2
    if isinstance(first, Norm):
        source = first.source
        defines.update(NORMS=1, SUBTRACTS_MEAN=int(first.subtracts_mean))
        normed, weight, bias, eps = first.result, first.weight, first.bias or _NO_BIAS, first.eps
    elif isinstance(first, Gate):
        multiplies = int(first.other is not None)
        function = f"gelu_{x.dtype}" if is_short_gelu else f"{first.activation}_f32"
        defines.update(ACTIVATION=function, MULTIPLIES=multiplies)
        weight = first.other or UNUSED
        if first.head_norm:
            defines["NORMS_HEADS"] = _HEAD_DIM
            bias, eps = first.head_norm.weight, first.head_norm.eps
    if rotates:
        defines["SIGNS"] = _SIGNS

    not_wanted = UNUSED.broadcast_to(x.shape)
    operands = {
        "normed": normed or not_wanted,
        "x": x,
        "out": result or not_wanted,
        "scale": scale.broadcast_to(x.shape) if scale else not_wanted,
        "weight": by_value(builder, weight).broadcast_to(x.shape),
        "bias": by_value(builder, bias).broadcast_to(x.shape),
        "eps": by_value(builder, eps).broadcast_to(x.shape),
    }
    written: tuple[str, ...] = ("normed", "out", "scale")
    if source:
        defines["ADDS_NORM"] = 1
        written += ("x",)
        operands["residual"] = source.residual
        operands["branch"] = source.branch
        operands["branch_weight"] = by_value(builder, source.weight).broadcast_to(x.shape)
        operands["branch_eps"] = by_value(builder, source.eps).broadcast_to(x.shape)
    body = Body(
        "transform_rows.c",
        tuple(operands),
        defines,
        written=written,
        dependent=True,
        sums_rows=isinstance(first, Norm) or "NORMS_HEADS" in defines or not rotates,
        heavy=is_short_gelu,
        light=not (source or isinstance(first, Gate)),
        padded="out" if rotates else None,
    )
    row_passes(builder, body, list(operands.values()))
