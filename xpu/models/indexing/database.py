"""A connection to an SQLite file: its transactions, and its errors in plain words."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

PATIENCE = 600.0  # seconds to wait for another writer

_SLICE = 0.1  # SQLite's own wait does not hear Ctrl-C.
_DISK = "free some space, or check the disk, and try again"
_RIGHTS = "check that you may write it and its folder"
_FAULTS: dict[int, tuple[type[Exception], str]] = {
    sqlite3.SQLITE_BUSY: (TimeoutError, "wait for the process that writes it"),
    sqlite3.SQLITE_FULL: (OSError, _DISK),
    sqlite3.SQLITE_IOERR: (OSError, _DISK),
    sqlite3.SQLITE_READONLY: (PermissionError, _RIGHTS),
    sqlite3.SQLITE_CANTOPEN: (PermissionError, _RIGHTS),
    sqlite3.SQLITE_NOTADB: (ValueError, "it is no index, so name one that is, or a new file"),
    sqlite3.SQLITE_TOOBIG: (ValueError, "keep each text under 1 GB"),
}
_DAMAGE = ValueError, "it is damaged, so copy or make it again"


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Database:
    """Threads take turns. A reader elsewhere sees the last commit, and waits for no writer."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, self._is_open = path, threading.RLock(), True
        real = path.resolve()
        # Even a reader keeps files beside a database in WAL mode, unless nothing can change it.
        is_fixed = not os.access(real.parent, os.W_OK) and not os.path.exists(f"{real}-wal")
        uri = real.as_uri() + "?immutable=1" * (is_fixed and real.exists())
        with self._explained():
            self._connection = sqlite3.connect(
                uri, _SLICE, isolation_level=None, check_same_thread=False, uri=True
            )
        self.execute, self.executemany = self._connection.execute, self._connection.executemany

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            self._connection.close()

    def reading(self) -> AbstractContextManager[None]:
        """Its statements all see one state. That is fixed by the first read, not by BEGIN."""
        return self._transaction("BEGIN", "PRAGMA schema_version")

    def writing(self) -> AbstractContextManager[None]:
        """All of its statements happen, or none."""
        return self._transaction(
            "PRAGMA journal_mode = WAL",
            # Each commit goes on into the file itself, so that copying it alone loses nothing.
            "PRAGMA wal_autocheckpoint = 1",
            "PRAGMA journal_size_limit = 4194304",
            "BEGIN IMMEDIATE",
        )

    @contextmanager
    def _transaction(self, *opening: str) -> Iterator[None]:
        with self._lock, self._explained():
            if not self._is_open:
                raise ValueError(f"the index {self.path} is closed; open it again")
            with self._connection:
                for statement in opening:
                    self._wait_for(statement)
                yield

    def _wait_for(self, statement: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self.execute(statement).fetchall()
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(_SLICE / 10)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            kind, fix = _FAULTS.get(_code(error), _DAMAGE)
            raise kind(f"{self.path}: {error}, and nothing was changed; {fix}") from error
