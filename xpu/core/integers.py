"""Rounding of sizes."""

from xpu.core.symbols import decide


def cdiv(extent: int, piece: int) -> int:
    return (extent + (piece - 1)) // piece


def round_up(extent: int, multiple: int) -> int:
    return cdiv(extent, multiple) * multiple


def next_power_of_two(number: int) -> int:
    """The smallest one that is at least `number`."""
    return decide(_next_power_of_two, number)


def _next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
