"""The host's memory and CPU time, as far as a container lets this process use them.

Linux limits both through control groups (cgroups), of version 1 or 2. Groups nest, and the limit
of every enclosing group applies. Each function takes `root`, under which /proc and /sys are read.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _MemoryLimit(NamedTuple):
    limit: int
    used: int  # This leaves out cached files, which the kernel drops when memory is needed.


def total_memory(root: Path = _ROOT) -> int:
    """The bytes that this process may use: the host's RAM, or its container's limit if lower."""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit(root))


def memory_limit(root: Path = _ROOT) -> int:
    """The lowest limit of any enclosing group, or `sys.maxsize` if there is none."""
    return min((group.limit for group in _memory_limits(root)), default=sys.maxsize)


def free_memory(root: Path = _ROOT) -> int:
    """The bytes that can be taken now, without swapping and within every limit.

    Only Linux reports what is in use. Elsewhere this is `sys.maxsize`, so cap it with a total.
    """
    available_kib = _table(root / "proc/meminfo").get("MemAvailable:")
    if available_kib is None:
        return free_in_container(root)
    return min(available_kib << 10, free_in_container(root))


def free_in_container(root: Path = _ROOT) -> int:
    """The bytes that are left below the nearest limit, or `sys.maxsize` if there is none."""
    left = (max(group.limit - group.used, 0) for group in _memory_limits(root))
    return min(left, default=sys.maxsize)


def usable_cores(root: Path = _ROOT) -> int:
    """The cores that this process may run on, or its container's quota if that is lower."""
    allowed = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    return min([allowed, *map(math.ceil, cpu_quotas(root))])


def cpu_quotas(root: Path = _ROOT) -> Iterator[float]:
    """The quota of each enclosing group that has one, in cores."""
    for folder in _group_folders(root, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        numbers = _numbers(folder / "cpu.max") or version_1
        if len(numbers) == 2:  # Without a quota there is only a period.
            quota, period = numbers
            yield quota / period


def _memory_limits(root: Path) -> Iterator[_MemoryLimit]:
    for folder in _group_folders(root, "memory"):
        stat = _table(folder / "memory.stat")
        # Version 2 throttles a group above memory.high, and kills in it above memory.max.
        limits = _numbers(folder / "memory.max") + _numbers(folder / "memory.high")
        usage = _numbers(folder / "memory.current")
        cached = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        if not limits:
            limits = _numbers(folder / "memory.limit_in_bytes")
            usage = _numbers(folder / "memory.usage_in_bytes")
            cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        # Version 1 also tells of enclosing groups that a container cannot see.
        if "hierarchical_memory_limit" in stat:
            limits.append(stat["hierarchical_memory_limit"])
        if limits:
            yield _MemoryLimit(min(limits), max(sum(usage) - cached, 0))


def _group_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's group, and those of the visible groups that enclose it."""
    paths = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)

    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        mounted_group, mount_point = map(_unescaped, mount.split(" ")[3:5])
        group = PurePosixPath()
        if paths[kind].is_relative_to(mounted_group) and ".." not in paths[kind].parts:
            group = paths[kind].relative_to(mounted_group)
        for level in (group, *group.parents):
            yield root / mount_point.lstrip("/") / level


def _unescaped(path: str) -> str:
    """The table of mounts writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    """A file's numbers. "max" and -1 stand for no limit, and are left out."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _table(file: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(file).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def names_from_environment(name: str) -> frozenset[str]:
    """The words that a variable lists, with commas or spaces between them, in lower case."""
    return frozenset(os.environ.get(name, "").lower().replace(",", " ").split())


def count_from_environment(name: str, max_count: int) -> int | None:
    """The number that a variable is set to, if it is set."""
    asked = os.environ.get(name, "").strip()
    if not asked:
        return None
    if not (asked.isascii() and asked.isdigit() and 1 <= int(asked[:9]) <= max_count):
        raise ValueError(f"{name} is {asked!r}; set it to a number from 1 to {max_count}")
    return int(asked)
