"""The defines, operands and parameters that every gemm kernel takes."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from xpu.backends.base import StreamedWeight, TensorMap
from xpu.core.view import View
from xpu.kernels.gemm.problem import OTHER, A, B, Epilogue, Gemm, K
from xpu.kernels.loops.layout import signs_of, type_name
from xpu.kernels.placement import UNUSED
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines, KernelSpec, i64, u32

_VIEW_NAMES = ("out", "a", "b", "a_first", "a_second", "b_first", "b_second", "other")
_TYPE_DEFINES = tuple(f"{name.upper()}_TYPE" for name in _VIEW_NAMES)


class Strides(NamedTuple):
    batch: i64
    m: i64
    n: i64
    k: i64


class GroupingParams(NamedTuple):
    packed_bytes: i64  # of each expert, if b is packed
    first_expert: u32
    blocks: u32
    block_rows: u32


class Params(NamedTuple):
    strides: Annotated[Sequence[Strides], "VIEWS"]  # of each view, in bytes
    constants: Annotated[Sequence[u32], OTHER]  # the value of each term that has no memory
    batches: u32
    m: u32
    n: u32
    k: u32
    unpadded_k: u32
    listed_runs: u32  # with a gather, the runs in each batch's list
    run_length: u32  # with a gather, the columns in each run
    row_tasks: u32  # on a CPU, the tasks that M is cut into
    panels: u32  # on a CPU, the panels of 64 columns in each task
    grouping: Annotated[Sequence[GroupingParams], "GROUPED"]


def launch_kernel(
    builder: Builder,
    file: str,
    gemm: Gemm,
    defines: Defines,
    *,
    groups: int,
    block: int,
    smem_bytes: int = 0,
    tensor_maps: tuple[TensorMap, ...] = (),
    dependent: bool = False,
    weight: StreamedWeight | None = None,
    workspace: View | None = None,
    row_tasks: int = 0,
    panels: int = 0,
) -> None:
    """Launch a file of kernels_src/gemm on a gemm that has one batch axis and is on the device."""
    views, gather = gemm.views, gemm.gather
    operands: dict[str, View | None] = dict(zip(_VIEW_NAMES, views, strict=False))
    written = ["out"]
    if gemm.packed:
        operands["b"] = gemm.packed.lines
    if gather:
        operands["run_lists"] = gather.lists
    else:
        operands["workspace"] = workspace
        written.append("workspace")

    batches, m, n, k = gemm.shape
    grouping = []
    if gemm.grouping:
        blocks, block_rows, first_expert = gemm.grouping
        operands["row_blocks"] = blocks
        packed_bytes = n * gemm.packed.lines.strides[0] if gemm.packed else 0
        grouping.append(GroupingParams(packed_bytes, first_expert, blocks.shape[0], block_rows))
    if weight:
        operands["next_start"] = operands["next_end"] = None
    params = Params(
        strides=[Strides(*view.strides) for view in views],
        constants=[0 if view.constant is None else view.constant for view in views[:OTHER]],
        batches=batches,
        m=m,
        n=n,
        k=k,
        unpadded_k=gemm.unpadded_k % (1 << 32),
        listed_runs=gather.lists.shape[-1] if gather else 0,
        run_length=gather.run_length if gather else 0,
        row_tasks=row_tasks,
        panels=panels,
        grouping=grouping,
    )
    kernel = KernelSpec(
        f"gemm/{file}",
        {**defines, **_defines(gemm)},
        tuple(operands),
        Params,
        block,
        smem_bytes=smem_bytes,
        tensor_maps=len(tensor_maps),
        dependent=dependent,
    )
    builder.launch(
        kernel, groups, operands, params, written=written, tensor_maps=tensor_maps, weight=weight
    )


def _defines(gemm: Gemm) -> Defines:
    """kernels_src/gemm/gemm.h explains them."""
    views = gemm.views
    has_small_sums = gemm.epilogue is Epilogue.SUMS and gemm.shape[K] * 255**2 < 1 << 29
    defines: dict[str, int | str] = {
        **signs_of(views[A], views[B]),
        "VIEWS": len(views),
        "EPILOGUE": gemm.epilogue,
        "PACKED": gemm.packed.layout if gemm.packed else 0,
        "RUN": gemm.run,
        "COLUMN_NORMS": int(gemm.column_norms),
        "FILTERED": int(gemm.filtered),
        "SMALL_SUMS": int(gemm.filtered and has_small_sums),
        "GATHERED": int(gemm.gather is not None),
        "GROUPED": int(gemm.grouping is not None),
    }
    for operand, view in enumerate(views):
        if operand not in (A, B):
            defines[_TYPE_DEFINES[operand]] = _type_of(view)
    if gemm.fused:
        defines.update(gemm.fused.defines)
    return defines


def _type_of(view: View) -> str:
    if view.constant is None:
        return type_name(view)
    return "UNUSED" if view.dtype == UNUSED.dtype else "CONSTANT"  # No real term is a uint32.
