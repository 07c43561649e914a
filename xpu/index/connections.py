"""Opening an index's SQLite file so that nothing is left beside it.

Version 2 has a rollback journal and needs no care. Version 1 was in WAL mode, in which even a
reader makes the files `-wal` and `-shm`, and cannot remove them if the index is read-only.
"""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

BUSY_SECONDS = 0.1  # SQLite's own wait does not hear Ctrl-C, so it is short and is repeated.


class FileState(NamedTuple):
    """While this stays equal, nothing has written to the file or changed its rights."""

    size: int
    mtime_ns: int
    ctime_ns: int
    has_wal: bool


class Connection(NamedTuple):
    sqlite: sqlite3.Connection
    takes_locks: bool  # If not, it only reads, and a read counts only if the FileState held.


def file_state(path: Path, status: os.stat_result) -> FileState:
    has_wal = os.path.exists(f"{path}-wal")
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns, has_wal)


def create(path: Path) -> None:
    """An empty file, unless there is one. Python's `close` would drop this process's locks."""
    _open(path, "mode=rwc").close()


def for_writing(path: Path) -> Connection:
    # Release 0.1.0 left these with the rights that the index had when it was searched.
    for ending in ("-wal", "-shm"):
        with suppress(OSError):
            shutil.copymode(path, f"{path}{ending}")
    return Connection(_open(path, "mode=rw"), takes_locks=True)


def for_reading(path: Path) -> Connection:
    if os.path.exists(f"{path}-wal"):
        if not os.path.exists(f"{path}-shm") and not os.access(path.parent, os.W_OK):
            # The log's table of contents cannot go into a file, so it is kept in memory.
            sqlite = _open(path, "mode=ro&vfs=unix-none")
            sqlite.execute("PRAGMA locking_mode = EXCLUSIVE")
            return Connection(sqlite, takes_locks=False)
    elif not os.path.exists(f"{path}-journal") and _is_version_1(path):
        return Connection(_open(path, "mode=ro&immutable=1"), takes_locks=False)
    return Connection(_open(path, "mode=rw"), takes_locks=True)


def _is_version_1(path: Path) -> bool:
    """A commit elsewhere can look like damage here. The locking connection judges such a file."""
    with closing(_open(path, "mode=ro&immutable=1")) as sqlite, suppress(sqlite3.DatabaseError):
        return bool(sqlite.execute("PRAGMA user_version").fetchone() == (1,))
    return False


def _open(path: Path, options: str) -> sqlite3.Connection:
    """With `mode=rw`, SQLite opens a read-only file for reading, and never makes a new one."""
    uri = f"{path.as_uri()}?{options}"
    return sqlite3.connect(
        uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
