"""The planners of the kernels in kernels_src/recurrent/."""

from typing import NamedTuple

from xpu.core.integers import cdiv
from xpu.core.view import View
from xpu.kernels.loops.elementwise import copy
from xpu.kernels.placement import is_reachable, staged, uploaded
from xpu.reference.recurrent import RUNS
from xpu.runtime import dispatch
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder
from xpu.runtime.spec import KernelSpec, i64, u32
from xpu.signatures.recurrent import KERNEL_SIZES, MAX_TOKENS, STRIP, ConvArgs, DeltaArgs, Sequences

_VECTOR_BYTES = 16  # A GPU's thread moves so many at once.
_CONV_TILE = KERNEL_SIZES[-1]  # tokens, so that only a sequence's first tile reads its state
_MAX_LONG = 3  # sequences of a batch that the delta rule takes in a launch of their own
_SHORT_LENGTH = 32  # Up to so many tokens, a sequence is not worth that launch.


class BatchShape(NamedTuple):
    state_stride: i64  # Every stride is in floats.
    num_tokens: u32
    num_seqs: u32
    num_slots: u32
    reads_early: u32


class ConvParams(NamedTuple):
    batch: BatchShape
    x_stride: i64
    weight_stride: i64
    channels: u32


class DeltaParams(NamedTuple):
    batch: BatchShape
    q_stride: i64
    k_stride: i64
    v_stride: i64
    a_stride: i64
    b_stride: i64
    num_heads: u32
    heads_per_key: u32
    strips: u32  # of one head
    short_length: u32  # No sequence up to it counts as long.


class _Grid(NamedTuple):
    file: str
    defines: dict[str, int]
    groups: int
    group: int
    smem_bytes: int = 0


class CausalConv(NamedTuple):
    y: View
    args: ConvArgs
    reads_early: bool

    def plan(self, builder: Builder) -> None:
        args = self.args
        num_tokens, channels = args.x.shape
        if not (self.y.size and args.sequences.state_slots.size):
            return
        x = _rows(builder, args.x, _VECTOR_BYTES)
        weight = _rows(builder, args.weight, _VECTOR_BYTES)
        sequences = _placed(builder, args.sequences)
        is_early = self.reads_early and weight is args.weight and sequences == args.sequences
        batch = _batch_shape(sequences, num_tokens, is_early)
        params = ConvParams(batch, _stride(x), _stride(weight), channels)

        if builder.variant.family is Family.CPU:
            group, width, span = 1, STRIP, 1024
        else:
            group, width, span = 64, 4, 256
        defines = {"TAPS": weight.shape[0], "TILE": _CONV_TILE, "WIDTH": width, "SPAN": span}
        groups = (num_tokens // _CONV_TILE + batch.num_seqs) * cdiv(channels, span)
        inputs = {"x": x, "weight": weight, **sequences._asdict()}
        _launch(builder, [_Grid("conv.c", defines, groups, group)], self.y, inputs, params)


class GatedDeltaRule(NamedTuple):
    y: View
    args: DeltaArgs
    reads_early: bool

    def plan(self, builder: Builder) -> None:
        args = self.args
        num_tokens, num_heads, value_dim = args.v.shape
        _, num_key_heads, key_dim = args.k.shape
        if not (self.y.size and args.sequences.state_slots.size):
            return
        q, k, v = (_rows(builder, view, _VECTOR_BYTES) for view in (args.q, args.k, args.v))
        a, b = _rows(builder, args.a), _rows(builder, args.b)
        sequences = _placed(builder, args.sequences)
        a_log, dt_bias = _vector(builder, args.a_log), _vector(builder, args.dt_bias)
        are_in_place = (sequences, a_log, dt_bias) == (args.sequences, args.a_log, args.dt_bias)
        is_early = self.reads_early and are_in_place
        has_lanes = dispatch.has_lanes(builder.device.backend)
        may_have_long = has_lanes and num_tokens > _SHORT_LENGTH + sequences.state_slots.size
        params = DeltaParams(
            batch=_batch_shape(sequences, num_tokens, is_early),
            q_stride=_stride(q),
            k_stride=_stride(k),
            v_stride=_stride(v),
            a_stride=_stride(a),
            b_stride=_stride(b),
            num_heads=num_heads,
            heads_per_key=num_heads // num_key_heads,
            strips=value_dim // STRIP,
            short_length=_SHORT_LENGTH if may_have_long else MAX_TOKENS,
        )

        inputs = {"q": q, "k": k, "v": v, "a": a, "b": b, **sequences._asdict()}
        inputs |= {"a_log": a_log, "dt_bias": dt_bias}
        grids = _delta_grids(builder, key_dim, params, may_have_long)
        _launch(builder, grids, self.y, inputs, params)


def _delta_grids(
    builder: Builder, key_dim: int, params: DeltaParams, may_have_long: bool
) -> list[_Grid]:
    defines = {"KEY_DIM": key_dim, "STRIP": STRIP, "RUNS": RUNS}
    strips = params.num_heads * params.strips
    groups = params.batch.num_seqs * strips
    if builder.variant.family is Family.CPU:
        return [_Grid("delta_cpu.c", defines, groups, 1)]
    defines["MAX_LONG"] = _MAX_LONG
    # With chunks of 4, a decode's group fits beside the product before, and reads its state early.
    chunk = 8 if params.batch.num_tokens > params.batch.num_seqs else 4
    grids = [_Grid("delta_gpu.c", defines | {"LONG": 0, "CHUNK": chunk}, groups, 64)]
    if may_have_long:
        # Hopper puts two groups on some multiprocessors while others idle, which doubles the time.
        # Shared memory that goes unused leaves room for only one.
        spacer = builder.info.smem_bytes // 2 if "cluster" in builder.device.features else 0
        long = defines | {"LONG": 1, "CHUNK": 16}
        grids.append(_Grid("delta_gpu.c", long, _MAX_LONG * strips, 256, spacer))
    return grids


def _launch(
    builder: Builder,
    grids: list[_Grid],
    y: View,
    inputs: dict[str, View],
    params: ConvParams | DeltaParams,
) -> None:
    names = ("y", *inputs)
    with staged(builder, [y], [0]) as (placed,):
        for file, defines, groups, group, smem_bytes in grids:
            path, kind = f"recurrent/{file}", type(params)
            spec = KernelSpec(
                path, defines, names, kind, group, smem_bytes=smem_bytes, dependent=True
            )
            builder.launch(spec, groups, {"y": placed, **inputs}, params, written=["y", "states"])


def _batch_shape(sequences: Sequences, num_tokens: int, reads_early: bool) -> BatchShape:
    states, num_seqs = sequences.states, sequences.state_slots.size
    return BatchShape(_stride(states), num_tokens, num_seqs, states.shape[0], int(reads_early))


def _placed(builder: Builder, sequences: Sequences) -> Sequences:
    states, *tables = sequences
    if not is_reachable(builder, states):
        raise ValueError(
            f"states is not in the memory of {builder.device}; make it with xpu.asarray there"
        )
    if not _has_dense_rows(states, _VECTOR_BYTES):
        raise ValueError(
            f"states has rows that are not contiguous and aligned to {_VECTOR_BYTES} bytes; "
            "make it with xpu.asarray"
        )
    return Sequences(states, *(_vector(builder, table) for table in tables))


def _stride(view: View) -> int:
    return view.strides[0] // view.itemsize


def _has_dense_rows(view: View, alignment: int) -> bool:
    return view.narrowed(0, 0, 1).is_contiguous and view.permuted([0]).is_aligned(alignment)


def _rows(builder: Builder, view: View, alignment: int = 4) -> View:
    """An input whose rows, along its first axis, are each dense. Most often it is the same view."""
    view = uploaded(builder, view)
    return view if _has_dense_rows(view, alignment) else _dense_copy(builder, view)


def _vector(builder: Builder, view: View) -> View:
    view = uploaded(builder, view)
    return view if view.is_contiguous else _dense_copy(builder, view)


def _dense_copy(builder: Builder, view: View) -> View:
    dense = builder.temporary(view.shape, view.dtype)
    copy(builder, dense, view)
    return dense
