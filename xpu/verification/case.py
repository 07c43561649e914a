"""One fixed call."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    label: str
    arguments: dict[str, Any]
    resident: tuple[str, ...] = ()  # arguments that go to the device first, as xpu.Arrays
    op: str = ""  # where it is not the name of the case's group
