"""How a GPU's threads share a row that they pass over. See kernels_src/loops/gpu_passes.h."""

from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two, round_up
from xpu.reference import rotation
from xpu.runtime import dispatch
from xpu.runtime.program import Builder

_WARP = 32
_MAX_TEAM = 512  # Its threads may have 128 registers.
_MAX_CLUSTER = 8
_THREAD_OVERHEAD = 8  # A thread costs as much as this many elements, besides those that it has.
FEW_ROWS = 64  # Up to here, all that counts is the latency of one row.


class Rows(NamedTuple):
    num_rows: int
    length: int
    width: int  # of a chunk
    max_floats: int  # that fit a thread's registers
    rotates: bool
    sums: bool  # whether the threads' shares have to be subtrees of a sum
    has_one_input: bool  # If so, no other input needs registers.

    @property
    def chunks(self) -> int:
        """In a row."""
        return cdiv(self.length, self.width)

    @property
    def max_chunks(self) -> int:
        """For a thread."""
        return self.max_floats // self.width


class Team(NamedTuple):
    size: int
    chunks: int  # for each member
    band: int = 1
    cluster: int = 1  # groups that have a team each


def choose(builder: Builder, rows: Rows) -> Team:
    block_chunks = rotation.BLOCK // rows.width
    max_size = min(_MAX_TEAM, builder.info.max_group)
    if rows.rotates:
        min_size = block_chunks
    else:
        # Fewer than four neighbours would use only part of each sector that they fetch.
        min_size = min(next_power_of_two(rows.chunks), max(block_chunks // 2, 4), _WARP)
    if not dispatch.has_lanes(builder.device.backend):
        # PoCL is slow to compile several chunks for a thread.
        return Team(min(max(next_power_of_two(rows.chunks), min_size), max_size), chunks=1)

    band = min(block_chunks, _WARP)
    max_cluster = _MAX_CLUSTER if "cluster" in builder.device.features else 1
    return (
        _for_latency(rows, band, max_size, max_cluster, builder.info.units)
        or _for_throughput(rows, band, min_size, max_size)
        or _for_long_rows(rows, band, max_size, max_cluster)
    )


def _for_latency(rows: Rows, band: int, max_size: int, max_cluster: int, units: int) -> Team | None:
    """A few rows are spread over as many threads as can have two chunks each."""
    if not (2 * _WARP < rows.chunks <= 2 * 256 * max_cluster and rows.num_rows <= FEW_ROWS):
        return None
    size = min(next_power_of_two(cdiv(rows.chunks, 2)), 256, max_size)
    cluster = cdiv(rows.chunks, 2 * size)
    if cluster > max_cluster:
        return None
    # A cluster pays only while most multiprocessors would be idle. One group in its place has up
    # to 1024 threads, with half the usual registers.
    chunks = 2 if rows.chunks <= 1024 else 4
    if cluster > 1 and 2 * chunks <= rows.max_chunks and 2 * rows.num_rows * cluster > units:
        return Team(round_up(cdiv(rows.chunks, chunks), _WARP), chunks, band)
    return Team(size, 2, band, cluster)


def _for_throughput(rows: Rows, band: int, min_size: int, max_size: int) -> Team | None:
    """Of the teams that hold a row within one group, the one that wastes the least work."""
    teams = [_fitted(rows, chunks, min_size, band) for chunks in range(1, rows.max_chunks + 1)]
    usable = [
        team
        for team in teams
        if team.size <= max_size
        and (not rows.sums or team.band == team.size or _is_power_of_two(team.chunks))
    ]

    def cost(team: Team) -> int:
        return team.size * (team.chunks * rows.width + _THREAD_OVERHEAD)

    return min(usable, key=cost, default=None)


def _for_long_rows(rows: Rows, band: int, max_size: int, max_cluster: int) -> Team:
    """A cluster holds the row if it can. Otherwise it is taken tile by tile."""
    chunks = 2 * rows.max_chunks if rows.has_one_input else rows.max_chunks
    size = max(next_power_of_two(cdiv(rows.chunks, chunks * max_cluster)), 128)
    if size <= max_size and max_cluster > 1:
        return Team(size, chunks, band, cdiv(rows.chunks, size * chunks))
    # Each chunk of each operand takes registers for its address.
    chunks = rows.max_chunks if rows.has_one_input else min(rows.max_chunks, 4)
    return Team(max_size, chunks, band, max_cluster if rows.num_rows <= FEW_ROWS else 1)


def _fitted(rows: Rows, chunks: int, min_size: int, band: int) -> Team:
    """A power of two lanes, or whole warps. In a single band, any number of chunks are subtrees."""
    needed = max(cdiv(rows.chunks, chunks), min_size)
    size = next_power_of_two(needed) if needed <= _WARP else round_up(needed, _WARP)
    is_one_band = size <= band or (size <= _WARP and not _is_power_of_two(chunks))
    return Team(size, chunks, size if is_one_band else band)


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
