"""The table from which a packed attention applies rope. See kernels_src/attention/cos_sin.h."""

from dataclasses import replace
from typing import NamedTuple

from xpu.core.integers import round_up
from xpu.core.view import View
from xpu.kernels.attention.problem import Attention, RopeOperands
from xpu.kernels.placement import staged
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder
from xpu.runtime.spec import KernelSpec, i64


class Params(NamedTuple):
    frequency_stride: i64


def with_rope(builder: Builder, problem: Attention, frequencies: View) -> Attention:
    shape = round_up(problem.max_seqlen, 8), round_up(problem.head_dim, 32)
    cos_sin = builder.temporary(shape, "float32")
    group = 1 if builder.variant.family is Family.CPU else min(32, builder.info.max_group)
    defines = {"HEAD_DIM": problem.head_dim, "PAGED": 0}
    names = ("cos_sin", "frequencies")
    kernel = KernelSpec("attention/cos_sin.c", defines, names, Params, group, dependent=True)
    with staged(builder, [frequencies], []) as (reachable,):
        operands = {"cos_sin": cos_sin, "frequencies": reachable}
        params = Params(reachable.strides[0])
        builder.launch(kernel, problem.max_seqlen, operands, params, written=["cos_sin"])
    return replace(problem, views=RopeOperands(**problem.views.by_name(), cos_sin=cos_sin))
