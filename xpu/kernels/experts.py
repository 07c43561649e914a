"""What surrounds the products of a mixture of experts. The kernels are in kernels_src/experts."""

from collections.abc import Mapping
from typing import NamedTuple

from xpu.core.integers import cdiv
from xpu.core.iteration import cuts
from xpu.core.view import View
from xpu.kernels.loops.elementwise import elementwise
from xpu.kernels.loops.layout import Body
from xpu.kernels.placement import UNUSED, staged
from xpu.runtime import dispatch
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines, KernelSpec, u32
from xpu.signatures.experts import ROUTER_SUMS, RouteArguments, SortArguments

_CHUNK = 16  # bytes that a GPU's thread copies at once
_TASK_BYTES = 64 << 10  # Less is not worth waking a CPU's core for.
_FMAS_PER_ELEMENT = 16  # A loop spends as long on an element as the router does on so many.
_FEW_TOKENS = 16  # Up to here, all that counts on a GPU is the latency of one logit.
_MANY_PAIRS = 16384  # On an H200, 512 threads sort twice so many in 12 us, and 256 in 17.
_CLAMPED_SWIGLU = Body(
    "experts/clamped_swiglu.c", ("y", "gate", "up", "alpha", "limit"), dependent=True, heavy=True
)


class Sizes(NamedTuple):
    """The head of each kernel says what they count."""

    items: u32
    length: u32 = 0
    limit: u32 = 0


class _LogitTile(NamedTuple):
    """A team finds `tokens` by `experts` logits. A group has `down` by `across` teams."""

    tokens: int
    experts: int
    down: int
    across: int
    ahead: int = 1  # steps whose loads a GPU's thread starts at once


class Route(NamedTuple):
    expert_ids: View
    weights: View
    arguments: RouteArguments

    def plan(self, builder: Builder) -> None:
        x, weight, bias, expert_scales, top_k, renormalize = self.arguments
        num_experts = weight.shape[0]
        defines = {
            "EXPERTS": num_experts,
            "TOP_K": top_k,
            "RENORMALIZE": int(renormalize),
            "HAS_BIAS": int(bias is not None),
            "HAS_SCALES": int(expert_scales is not None),
        }
        group = _group_for(builder, num_experts)
        for start, count in _token_cuts(builder, x.shape[0], cdiv(weight.size, _FMAS_PER_ELEMENT)):
            logits = _router_logits(builder, x.narrowed(0, start, count), weight)
            results = {
                "expert_ids": self.expert_ids.narrowed(0, start, count),
                "weights": self.weights.narrowed(0, start, count),
            }
            inputs = {"logits": logits, "bias": bias or UNUSED, "scales": expert_scales or UNUSED}
            _launch(builder, "choose.c", defines, results, inputs, Sizes(count), count, group)


class SortPairs(NamedTuple):
    tokens: View
    rows: View
    blocks: View
    arguments: SortArguments

    def plan(self, builder: Builder) -> None:
        expert_ids, num_experts, block_rows = self.arguments
        top_k = expert_ids.shape[1]
        is_in_chunks = top_k % 4 == 0 and expert_ids.narrowed(1, 0, 1).is_aligned(_CHUNK)
        defines = {"EXPERTS": num_experts, "TOP_K": top_k, "WIDTH": 4 if is_in_chunks else 1}
        results = {"tokens": self.tokens, "rows": self.rows, "blocks": self.blocks}
        sizes = Sizes(expert_ids.size, block_rows, self.blocks.shape[0])
        groups = 1 if _is_cpu(builder) else num_experts
        group = _group_for(builder, expert_ids.size // 8)
        if not _is_cpu(builder) and expert_ids.size > _MANY_PAIRS and builder.info.max_group >= 512:
            group = 512
        inputs = {"expert_ids": expert_ids}
        _launch(builder, "sort.c", defines, results, inputs, sizes, groups, group)


class WeightedSum(NamedTuple):
    sums: View
    y: View
    rows: View
    weights: View
    residual: View | None = None  # It is dense, and is added to the sums.

    def plan(self, builder: Builder) -> None:
        num_tokens, top_k = self.rows.shape
        length = self.y.shape[1]
        residual = self.residual
        matrices = [self.y, residual] if residual else [self.y]
        is_aligned = all(view.narrowed(1, 0, 1).is_aligned(_CHUNK) for view in matrices)
        defines = {"TOP_K": top_k, "ALIGNED": int(is_aligned), "ADDS": int(residual is not None)}
        group = _group_for(builder, self.sums.size // 1024)
        for start, count in _token_cuts(builder, num_tokens, top_k * length):
            groups = count if _is_cpu(builder) else cdiv(count * length // 4, group)
            results = {"sums": self.sums.narrowed(0, start, count)}
            inputs = {
                "y": self.y,
                "rows": self.rows.narrowed(0, start, count),
                "weights": self.weights.narrowed(0, start, count),
                "residual": residual.narrowed(0, start, count) if residual else UNUSED,
            }
            sizes = Sizes(count, length, self.y.shape[0])
            _launch(builder, "weighted_sum.c", defines, results, inputs, sizes, groups, group)


class ClampedSwiGLU(NamedTuple):
    y: View
    gate: View
    up: View
    alpha: View
    limit: View

    def plan(self, builder: Builder) -> None:
        elementwise(builder, _CLAMPED_SWIGLU, *self)


def gathered(builder: Builder, codes: View, scale: View, tokens: View) -> tuple[View, View]:
    """`codes[tokens]` and `scale[tokens]`. Both are dense, and a row of codes is whole chunks."""
    num_rows = tokens.size
    num_tokens, depth = codes.shape
    row_codes = builder.temporary((num_rows, depth), codes.dtype)
    row_scales = builder.temporary((num_rows, 1), scale.dtype)
    group = _group_for(builder, row_codes.size // 4096)
    groups = cdiv(row_codes.size, _TASK_BYTES if _is_cpu(builder) else group * _CHUNK)
    results = {"row_codes": row_codes, "row_scales": row_scales}
    inputs = {"codes": codes, "scales": scale, "tokens": tokens}
    sizes = Sizes(num_rows, depth // _CHUNK, num_tokens)
    _launch(builder, "gather.c", {}, results, inputs, sizes, groups, group)
    return row_codes, row_scales


def _router_logits(builder: Builder, x: View, weight: View) -> View:
    num_tokens, length = x.shape
    num_experts = weight.shape[0]
    logits = builder.temporary((num_tokens, num_experts), "float32")
    tile = _logit_tile(builder, num_tokens)
    defines = {
        "TEAM_TOKENS": tile.tokens,
        "TEAM_EXPERTS": tile.experts,
        "DOWN": tile.down,
        "ACROSS": tile.across,
        "AHEAD": tile.ahead,
    }
    groups_down = cdiv(num_tokens, tile.tokens * tile.down)
    groups = groups_down * cdiv(num_experts, tile.experts * tile.across)
    group = 1 if _is_cpu(builder) else ROUTER_SUMS * tile.down * tile.across
    sizes = Sizes(num_tokens, length, num_experts)
    inputs = {"x": x, "weight": weight}
    _launch(builder, "logits.c", defines, {"logits": logits}, inputs, sizes, groups, group)
    return logits


def _logit_tile(builder: Builder, num_tokens: int) -> _LogitTile:
    if _is_cpu(builder):
        if num_tokens == 1:
            return _LogitTile(1, 4, down=1, across=4)
        return _LogitTile(4, 2, down=4, across=8)
    if num_tokens <= _FEW_TOKENS or builder.default_group < 128:
        tile = _LogitTile(1, 1, down=1, across=2, ahead=64)
    elif num_tokens < 4 * builder.info.units:
        tile = _LogitTile(4, 4, down=2, across=2, ahead=16)
    else:
        tile = _LogitTile(8, 8, down=1, across=2, ahead=4)
    # Those loads fill 128 registers, which an OpenCL device may not have.
    has_lanes = dispatch.has_lanes(builder.device.backend)
    return tile if has_lanes else tile._replace(ahead=tile.ahead // 4)


def _token_cuts(builder: Builder, num_tokens: int, elements: int) -> list[tuple[int, int]]:
    """Runs of tokens that one launch takes, if each costs as much as so many elements."""
    return cuts(num_tokens, max(builder.max_elements // elements, 1))


def _is_cpu(builder: Builder) -> bool:
    return builder.variant.family is Family.CPU


def _group_for(builder: Builder, useful_threads: int) -> int:
    if _is_cpu(builder):
        return 1
    return 64 if useful_threads <= 64 else builder.default_group


def _launch(
    builder: Builder,
    file: str,
    defines: Defines,
    results: Mapping[str, View],
    inputs: Mapping[str, View],
    sizes: Sizes,
    groups: int,
    group: int,
) -> None:
    names = (*results, *inputs)
    kernel = KernelSpec(f"experts/{file}", defines, names, Sizes, group, dependent=True)
    with staged(builder, [*results.values(), *inputs.values()], range(len(results))) as views:
        operands = dict(zip(names, views, strict=True))
        builder.launch(kernel, groups, operands, sizes, written=list(results))
