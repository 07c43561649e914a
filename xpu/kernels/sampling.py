"""The planner of the kernels in kernels_src/ops/sample/."""

from typing import NamedTuple

from xpu.core.integers import round_up
from xpu.core.iteration import cuts
from xpu.core.view import View
from xpu.kernels.loops.elementwise import copy
from xpu.kernels.placement import is_reachable, staged, uploaded
from xpu.kernels.rows import log_normalizers
from xpu.runtime import dispatch
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines, KernelSpec, u32
from xpu.signatures.sampling import MAX_TOP_LOGPROBS, SAMPLING_ROW

# A row starts at any word of memory, so a field of 64 bits is two words in C, the low one first.
_C_FIELDS = {"uint32": "uint32_t {};", "float32": "float {};", "uint64": "uint32_t {}[2];"}
_THREADS_PER_UNIT = 1024  # They fill the registers of a GPU's multiprocessor.
_GROUPS_PER_CORE = 4  # A CPU's cores even out rows of different cost by taking the next group.


class SampleShape(NamedTuple):
    rows: u32
    vocab_size: u32
    top_logprobs: u32
    extras_length: u32
    workspace_length: u32  # of one group's share of each workspace array


class _Tiling(NamedTuple):
    group: int  # threads that share a row
    tile: int  # logits that a thread loads at once
    max_groups: int  # enough to fill the device


class Sample(NamedTuple):
    """A token from each row of logits, with its logprob and the top logprobs."""

    results: View
    logits: View
    params: View
    last_tokens: View
    extras: View
    top_logprobs: int

    def plan(self, builder: Builder) -> None:
        rows, vocab_size = self.logits.shape
        if not rows:
            return
        max_logits = builder.max_elements
        if not (self.logits.is_contiguous and is_reachable(builder, self.logits)):
            max_logits = min(max_logits, builder.block_bytes // 8)  # They may be copied twice.
        extras = _contiguous(builder, uploaded(builder, self.extras))
        by_row = (self.results, self.logits, self.params, self.last_tokens)
        for first, count in cuts(rows, max(max_logits // vocab_size, 1)):
            parts = [view.narrowed(0, first, count) for view in by_row]
            with staged(builder, parts, {0}) as (results, logits, params, last_tokens):
                part = Sample(
                    results,
                    _contiguous(builder, logits),
                    _contiguous(builder, params),
                    _contiguous(builder, last_tokens),
                    extras,
                    self.top_logprobs,
                )
                _launch(builder, part)


def _launch(builder: Builder, sample: Sample) -> None:
    """All operands are contiguous, and where kernels reach them."""
    rows, vocab_size = sample.logits.shape
    tiling = _tiling(builder)
    workspace_length = round_up(vocab_size, tiling.group * tiling.tile)
    groups_that_fit = max(builder.block_bytes // (8 * workspace_length), 1)
    groups = min(rows, tiling.max_groups, groups_that_fit)
    shape = SampleShape(rows, vocab_size, sample.top_logprobs, sample.extras.size, workspace_length)
    defines: Defines = {
        "TILE": tiling.tile,
        "MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS,
        "SAMPLING_ROW_FIELDS": _row_fields(),
    }

    def launch(file: str, groups: int, operands: dict[str, View], written: list[str]) -> None:
        names = tuple(operands)
        kernel = KernelSpec(file, defines, names, SampleShape, tiling.group, dependent=True)
        builder.launch(kernel, groups, operands, shape, written=written)

    normalizers = log_normalizers(builder, sample.logits)
    shared = {
        "results": sample.results,
        "logits": sample.logits,
        "normalizers": normalizers.pairs,
        "params": sample.params,
    }
    workspace = {
        "adjusted_logits": builder.temporary((groups, workspace_length), "float32"),
        "occurrences": builder.temporary((groups, workspace_length), "uint32"),
    }
    operands = {
        **shared,
        "argmax": normalizers.argmax,
        "last_tokens": sample.last_tokens,
        "extras": sample.extras,
        **workspace,
    }
    launch("ops/sample/sample.c", groups, operands, ["results", *workspace])
    if sample.top_logprobs:
        launch("ops/sample/top_logprobs.c", rows, shared, ["results"])


def _tiling(builder: Builder) -> _Tiling:
    info = builder.info
    if info.is_cpu:
        return _Tiling(group=1, tile=64, max_groups=info.units * _GROUPS_PER_CORE)
    if "wave64" in builder.device.features:
        group, tile = 512, 8  # With more of either, GCN has too few registers.
    elif dispatch.has_lanes(builder.device.backend):
        group, tile = 1024, 16
    else:
        group, tile = 256, 8
    while group > info.max_group:
        group //= 2
    return _Tiling(group, tile, max_groups=info.units * _THREADS_PER_UNIT // group)


def _row_fields() -> str:
    """The members of the C struct that has the layout of SAMPLING_ROW."""
    names = SAMPLING_ROW.names or ()
    return " ".join(_C_FIELDS[SAMPLING_ROW[name].name].format(name) for name in names)


def _contiguous(builder: Builder, view: View) -> View:
    if view.is_contiguous and view.constant is None:
        return view
    dense = builder.temporary(view.shape, view.dtype)
    copy(builder, dense, view)
    return dense
