"""What one of xpu's kernels is, and how it is called.

A kernel takes some pointers and one struct. That struct is a NamedTuple here, from which both its
declaration in C and its packing are derived.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args, get_origin, get_type_hints

from xpu.backends.base import POINTER, Signature
from xpu.runtime import sources

Defines: TypeAlias = Mapping[str, int | str]

# The types of fields. An array is `Annotated[Sequence[T], length]`, and its length may be a define.
u32: TypeAlias = Annotated[int, "uint32_t", "I"]
i64: TypeAlias = Annotated[int, "int64_t", "q"]


@dataclass(frozen=True)
class KernelSpec:
    file: str  # in kernels_src, compiled after prelude.h
    defines: Defines
    pointers: int
    params: type[tuple[Any, ...]]
    block: int
    shared: int = 0
    tensor_maps: int = 0
    dependent: bool = False  # whether it calls wait_for_previous_grid
    isa: str = ""  # on the CPU

    def __hash__(self) -> int:
        return hash((self.file, self.block, *sorted(self.defines.items())))

    @property
    def name(self) -> str:
        return "xpu_kernel_" + Path(self.file).stem

    @property
    def source(self) -> str:
        each = " ".join(f"X({k}, __VA_ARGS__)" for k in range(self.pointers))
        own: Defines = {"NAME": self.name, "GROUP": self.block, "OPERANDS": self.pointers}
        head = sources.assemble("prelude.h", {**self.defines, **own, "EACH_OPERAND(X, ...)": each})
        return head + _layout(self)[0] + sources.assemble(self.file, {}) + "XPU_IMPL_EXPORT(NAME)\n"

    @property
    def packing(self) -> struct.Struct:
        """Takes the values of `flattened`."""
        return _layout(self)[1]

    @property
    def signature(self) -> Signature:
        sizes = (*[POINTER] * self.pointers, self.packing.size)
        return Signature(sizes, True, self.tensor_maps, self.shared, self.dependent)


def flattened(value: Any) -> Iterator[int]:
    for field in value:
        if isinstance(field, tuple | list):
            yield from flattened(field)
        else:
            yield field


@functools.cache
def _layout(spec: KernelSpec) -> tuple[str, struct.Struct]:
    lengths, typedefs = {**spec.defines, "OPERANDS": spec.pointers}, {}

    def declare(kind: Any) -> tuple[str, str]:
        """A type's name in C, and its format."""
        if get_origin(kind) is Annotated:
            return get_args(kind)[1:]
        members, formats = "", ""
        for field, hint in get_type_hints(kind, include_extras=True).items():
            count, suffix = 1, ""
            if get_origin(hint) is Annotated and (elements := get_args(get_args(hint)[0])):
                length = get_args(hint)[1]
                hint, count = elements[0], int(lengths.get(length, length))
                suffix = f"[{count}]"
            name, codes = declare(hint)
            members, formats = f"{members} {name} {field}{suffix};", formats + codes * count
        typedefs[kind] = f"typedef struct {{{members} }} {kind.__name__};\n"
        alignment = "0q" if "q" in formats else ""
        return kind.__name__, alignment + formats + alignment

    packing = struct.Struct(declare(spec.params)[1])
    return "".join(typedefs.values()), packing
