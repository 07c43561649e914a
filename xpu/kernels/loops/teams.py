"""How a GPU's threads share a row that they pass over. See kernels_src/loops/gpu_passes.h."""

from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two, round_up
from xpu.reference import rotation
from xpu.runtime import dispatch
from xpu.runtime.program import Builder

_WARP = 32
_LARGEST_TEAM = 512  # Its threads may have 128 registers.
_LARGEST_CLUSTER = 8
_OVERHEAD = 8  # what a thread costs besides its elements, counted in those
_FEW_ROWS = 64  # Up to here, all that counts is how long one row takes.


class Rows(NamedTuple):
    number: int
    length: int
    width: int  # of a chunk
    held: int  # floats that fit a thread's registers
    rotates: bool
    sums: bool  # whether the shares have to be subtrees of a sum
    is_alone: bool  # whether no other input needs registers


class Team(NamedTuple):
    size: int
    chunks: int  # for each member
    band: int = 1
    cluster: int = 1  # groups that have a team each


def choose(builder: Builder, rows: Rows) -> Team:
    count, block = cdiv(rows.length, rows.width), rotation.BLOCK // rows.width
    largest = min(_LARGEST_TEAM, builder.info.max_group)
    # Fewer than four neighbours would use only part of each sector that they fetch.
    smallest = block if rows.rotates else min(next_power_of_two(count), max(block // 2, 4), _WARP)
    if not dispatch.has_lanes(builder.device.backend):  # PoCL is slow to compile several chunks.
        return Team(min(max(next_power_of_two(count), smallest), largest), 1)

    band, most = min(block, _WARP), rows.held // rows.width
    clusters = _LARGEST_CLUSTER if "cluster" in builder.device.features else 1
    if 2 * _WARP < count <= 2 * 256 * clusters and rows.number <= _FEW_ROWS:
        size = min(next_power_of_two(cdiv(count, 2)), 256, largest)
        cluster, chunks = cdiv(count, 2 * size), 2 if count <= 1024 else 4
        if cluster <= clusters:
            # A cluster pays only while most multiprocessors would be idle. One group in its place
            # has up to 1024 threads, with half the usual registers.
            fits = cluster > 1 and 2 * chunks <= most
            if fits and 2 * rows.number * cluster > builder.info.units:
                return Team(round_up(cdiv(count, chunks), _WARP), chunks, band)
            return Team(size, 2, band, cluster)

    teams = [_fitted(count, chunks, smallest, band) for chunks in range(1, most + 1)]
    usable = [
        team
        for team in teams
        if team.size <= largest
        and (not rows.sums or team.band == team.size or _is_power_of_two(team.chunks))
    ]
    if usable:
        return min(usable, key=lambda team: team.size * (team.chunks * rows.width + _OVERHEAD))
    chunks = 2 * most if rows.is_alone else most
    size = max(next_power_of_two(cdiv(count, chunks * clusters)), 128)
    if size > largest or clusters == 1:
        # Each chunk of each operand takes registers for its address.
        return Team(largest, most if rows.is_alone else min(most, 4), band)
    return Team(size, chunks, band, cdiv(count, size * chunks))


def _fitted(count: int, chunks: int, smallest: int, band: int) -> Team:
    """A power of two lanes, or whole warps. In a single band, any number of chunks are subtrees."""
    needed = max(cdiv(count, chunks), smallest)
    size = next_power_of_two(needed) if needed <= _WARP else round_up(needed, _WARP)
    is_one_band = size <= band or (size <= _WARP and not _is_power_of_two(chunks))
    return Team(size, chunks, size if is_one_band else band)


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
