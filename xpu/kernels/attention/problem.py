"""An attention to compute, and the arguments of its kernels. See kernels_src/attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, NamedTuple, Protocol

from xpu.core.dtypes import float_word
from xpu.core.integers import cdiv
from xpu.core.iteration import cuts
from xpu.core.view import View
from xpu.kernels.loops.layout import type_name
from xpu.reference import rotation
from xpu.reference.attending import RUN, log2_softcap
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines, KernelSpec, i64, u32
from xpu.signatures.attention import BLOCK, block_bytes

BLOCKS_PER_RUN = RUN // BLOCK

# The first operands. Kernels get the strides and the type of each.
_STRIDED = ("out", "q", "k", "v", "blocks", "starts", "lengths", "bias")


class Strides(NamedTuple):
    batch: i64
    head: i64
    token: i64
    key: i64


class Paging(NamedTuple):
    """The parameters that only the kernels of a paged attention read."""

    first_seq: u32 = 0  # The launch has the sequences from this one up to `end_seq`.
    end_seq: u32 = 0
    num_decodes: u32 = 0
    table_size: u32 = 0  # entries in block_tables
    max_tasks: u32 = 0  # the capacity of the schedule's list for attending, and for merging
    max_pack_tasks: u32 = 0
    max_partials: u32 = 0  # for each KV head
    min_tasks: u32 = 0  # as in Tile
    few_tasks: u32 = 0
    reads_early: u32 = 0  # as in paged_attention


class Params(NamedTuple):
    strides: Annotated[Sequence[Strides], len(_STRIDED)]  # in bytes
    batch_size: u32
    num_kv_heads: u32
    num_queries: u32
    num_keys: u32
    num_tokens: u32  # in k, of all sequences if they are packed
    num_blocks: u32  # that each KV head has; in a paged cache, its pages
    scale: u32
    causal: u32
    band: u32  # KV heads whose tasks take turns
    num_parts: u32  # for each KV head: those of a split, or the blocks to quantize
    first_task: u32  # The launch has `num_tasks` tasks, from this one on.
    num_tasks: u32
    paging: Paging


@dataclass(frozen=True)
class Operands:
    """The strided ones have the axes batch, head, token or block, and one more."""

    out: View | None = None
    q: View | None = None
    k: View | None = None
    v: View | None = None
    blocks: View | None = None  # quantized keys and values: a temporary, or the KV cache
    starts: View | None = None
    lengths: View | None = None
    bias: View | None = None
    partials: View | None = None
    workspace: View | None = None

    def by_name(self) -> dict[str, View | None]:
        return {operand.name: getattr(self, operand.name) for operand in fields(self)}


@dataclass(frozen=True)
class RopeOperands(Operands):
    cos_sin: View | None = None  # rope's, for each position or, if paged, each new token


@dataclass(frozen=True)
class PagedOperands(RopeOperands):
    frequencies: View | None = None
    positions: View | None = None
    cu_seqlens: View | None = None
    block_tables: View | None = None
    table_starts: View | None = None
    schedule: View | None = None
    sinks: View | None = None

    def by_name(self) -> dict[str, View | None]:
        """Only a kernel that has sinks takes a pointer to them."""
        views = super().by_name()
        if self.sinks is None:
            del views["sinks"]
        return views


@dataclass(frozen=True)
class Attention:
    views: Operands
    head_dim: int
    scale: int = 0  # float32 bits
    causal: bool = False
    max_seqlen: int = 0  # If not 0, sequences lie end to end along the views' tokens.
    split: int = 0  # blocks that a task takes, if not all
    decodes: int = 0  # For the kernel that decodes: the most new tokens that a sequence has.
    paging: Paging = field(default_factory=Paging)
    window: int | None = None  # keys up to its own that a query sees
    lookahead: int | None = None  # keys after its own that a packed query sees
    softcap: float | None = None

    @property
    def is_paged(self) -> bool:
        return isinstance(self.views, PagedOperands)

    @property
    def _keys(self) -> View:
        """Where a cache is only read, its pages give the batch and the heads."""
        keys = self.views.k or self.views.blocks
        assert keys is not None
        return keys

    @property
    def num_tokens(self) -> int:
        """In k, or that are new in a cache which is only read."""
        tokens = self.views.k or self.views.q
        assert tokens is not None
        return tokens.shape[2]

    @property
    def batch_size(self) -> int:
        return self._keys.shape[0]

    @property
    def num_kv_heads(self) -> int:
        return self._keys.shape[1]

    @property
    def num_keys(self) -> int:
        """The most that one sequence can have."""
        return self.max_seqlen or self._keys.shape[2]

    @property
    def keys_seen(self) -> int:
        """The most that one query can see."""
        if self.window is None:
            return self.num_keys
        return min(self.num_keys, self.window + (self.lookahead or 0))

    def runs_to_split(self, num_queries: int) -> int:
        """The most that consecutive queries see. It is 1 if a window is too short to split."""
        if self.window is None:
            return self.num_runs
        if self.keys_seen <= RUN:
            return 1
        return min(self.num_runs, cdiv(self.keys_seen + num_queries - 2, RUN) + 1)

    @property
    def gqa_ratio(self) -> int:
        """Query heads for each KV head."""
        return int(self.views.q.shape[1] // self.num_kv_heads) if self.views.q else 1

    @property
    def num_queries(self) -> int:
        if not self.views.q:
            return 0
        return self.max_seqlen or self.views.q.shape[2]

    @property
    def num_rows(self) -> int:
        """Of one KV head: each query of each of its query heads."""
        return self.num_queries * self.gqa_ratio

    @property
    def num_runs(self) -> int:
        return cdiv(self.num_keys, RUN)

    @property
    def num_parts(self) -> int:
        return cdiv(self.num_keys, BLOCK * self.split) if self.split else 1

    @property
    def partial_layout(self) -> dict[str, int]:
        """Where, in float32 words, a split task leaves what it has summed for one row.

        The weighted values come first. After a run, its weight and its level follow. After a single
        block, the query's scale and the highest score do, and then the 16 sums of weights. With
        sinks, either has the row's shift too.
        """
        head_dim = self.head_dim
        has_single_blocks = self.split == 1 or self.decodes
        return {
            "PARTIAL_WEIGHT": head_dim,
            "PARTIAL_LEVEL": head_dim + 1,
            "PARTIAL_QUERY_SCALE": head_dim,
            "PARTIAL_MAX_SCORE": head_dim + 1,
            "PARTIAL_SHIFT": head_dim + 2,
            "PARTIAL_COLUMNS": head_dim + 4,  # Kernels store 16 bytes at a time.
            "PARTIAL_WORDS": head_dim + (20 if has_single_blocks else 4),
        }

    @property
    def partial_words(self) -> int:
        return self.partial_layout["PARTIAL_WORDS"]

    def with_views(self, **views: View | None) -> "Attention":
        return replace(self, views=replace(self.views, **views))

    def for_packing(self) -> "Attention":
        """Without what only scores depend on, so that one kernel packs for every kind of layer."""
        return replace(self, window=None, lookahead=None, softcap=None)


class Tile(NamedTuple):
    """How a family of devices takes an attention's tasks."""

    rows: int
    can_fuse: bool  # whether a task can quantize keys for itself
    min_tasks: int  # that keep the device busy. Fewer are split, a run to each.
    takes_head: bool = False  # whether a task goes through all of a head's tiles, and so fuses
    few_tasks: int = 0  # If a task for each run makes no more than these, each takes one block.
    can_decode: bool = False  # whether a task can apply rope to a single token, and append it


class Planner(Protocol):
    """The module of one family of devices."""

    ALIGNMENT: int  # of tokens
    MERGE_GROUP: int

    def tile(self, builder: Builder, problem: Attention) -> Tile: ...

    def paged_tile(self, builder: Builder, problem: Attention, single_tokens: bool) -> Tile: ...

    def pack(self, builder: Builder, problem: Attention, num_tasks: int, num_parts: int) -> None:
        """Quantize `num_parts` blocks of each KV head, or those in the schedule: one a task."""

    def attend(self, builder: Builder, problem: Attention, tile: Tile, num_tasks: int) -> None: ...


def _scoring_defines(problem: Attention) -> Defines:
    """See kernels_src/attention/attention.h."""
    softcap = softcap_inverse = 0
    if problem.softcap is not None:
        cap = log2_softcap(problem.softcap)
        softcap, softcap_inverse = float_word(cap), float_word(1 / cap)
    return {
        "HAS_ROPE": int(isinstance(problem.views, RopeOperands)),
        "WINDOW": problem.window or 0,
        "LOOKAHEAD": -1 if problem.lookahead is None else problem.lookahead,
        "SOFTCAP": softcap,
        "SOFTCAP_INVERSE": softcap_inverse,
        "HAS_SINKS": int("sinks" in problem.views.by_name()),
        "READ_ONLY": int(problem.views.k is None),
    }


def launch(
    builder: Builder,
    file: str,
    problem: Attention,
    defines: Defines,
    groups: int,
    block: int,
    *,
    written: Sequence[str],
    num_parts: int = 1,
    first_task: int = 0,
    num_tasks: int = 0,
    band: int = 1,
    smem_bytes: int = 0,
) -> None:
    views, operands = problem.views, problem.views.by_name()
    strides, types = [], {}
    for name in _STRIDED:
        view = operands[name]
        strides.append(Strides(*view.strides) if view else Strides(0, 0, 0, 0))
        types[f"{name.upper()}_TYPE"] = type_name(view) if view else "UNUSED"
    defines = {
        "TILE_ROWS": 1,
        **defines,
        **types,
        **problem.partial_layout,
        **_scoring_defines(problem),
        "HEAD_DIM": problem.head_dim,
        "GQA_RATIO": problem.gqa_ratio,
        "BLOCK_BYTES": block_bytes(problem.head_dim),
        "PAGED": int(problem.is_paged),
        "PACKED": int(problem.max_seqlen > 0 and not problem.is_paged),
        "FUSED": int(views.blocks is None),
        "DECODES": problem.decodes,
        "SPLIT": problem.split,
        "ROTATION_SIGNS": rotation.SIGNS & 0xFFFF,
    }
    params = Params(
        strides=strides,
        batch_size=problem.batch_size,
        num_kv_heads=problem.num_kv_heads,
        num_queries=problem.num_queries,
        num_keys=problem.num_keys,
        num_tokens=problem.num_tokens,
        num_blocks=views.blocks.shape[2] if views.blocks else 0,
        scale=problem.scale,
        causal=int(problem.causal),
        band=band,
        num_parts=num_parts,
        first_task=first_task,
        num_tasks=num_tasks,
        paging=problem.paging,
    )
    kernel = KernelSpec(
        f"attention/{file}",
        defines,
        tuple(operands),
        Params,
        block,
        smem_bytes=smem_bytes,
        dependent=True,
    )
    builder.launch(kernel, groups, operands, params, written=written)


PACK_WRITES = ("blocks",)
ATTEND_WRITES = ("out", "partials", "workspace")


def launch_pack(
    builder: Builder,
    file: str,
    problem: Attention,
    defines: Defines,
    block: int,
    num_tasks: int,
    num_parts: int,
) -> None:
    """On a GPU. A group takes one task, or in a paged cache, its share of the schedule's."""
    if problem.is_paged:
        launches = [(0, num_tasks)]
    else:
        launches = cuts(num_tasks, builder.max_elements // (2 * BLOCK * problem.head_dim))
    for first, count in launches:
        launch(
            builder,
            file,
            problem,
            defines,
            count,
            block,
            written=PACK_WRITES,
            num_parts=num_parts,
            first_task=first,
            num_tasks=count,
        )


def max_tasks_per_launch(builder: Builder, problem: Attention, rows: int) -> int:
    """The float steps make a product take several times as long as in a gemm."""
    keys = BLOCK * problem.split or problem.keys_seen
    if problem.is_paged:
        keys = min(keys, BLOCK * problem.paging.table_size)
    macs = 8 * rows * keys * (problem.head_dim + 32)
    # One wave of groups takes hardly longer than one group, and max_seqlen may be far too high.
    wave = builder.info.units * (8 if problem.is_paged else 1)
    return max(builder.max_macs // macs, wave)
