"""Kernel sources as single texts, so that the text alone identifies what is compiled."""

import re
from collections.abc import Mapping
from pathlib import Path

from xpu import kernels_src

ROOT = Path(kernels_src.__file__).resolve().parent

_INCLUDE = re.compile(r'[ \t]*#[ \t]*include[ \t]*"([^"]+)"')


def assemble(file: str, defines: Mapping[str, int | str]) -> str:
    """One of xpu's kernel files, after its defines and with its includes written out."""
    preamble = "".join(f"#define {name} {value}\n" for name, value in sorted(defines.items()))
    return preamble + _expanded(file)


def _expanded(file: str) -> str:
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((ROOT / file).read_text("utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += [_expanded(include[1]), f'#line {number + 1} "{file}"']
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"
