"""Compiled kernels on disk, shared between processes.

An entry is named by the hash of the compiler's identity and the whole source, and holds a checksum
and the binary. It appears by rename, so a reader sees all of it or nothing. A damaged entry is
compiled again, and a folder that cannot be written costs only time.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from xpu.backends.base import Compiler

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    import platformdirs

    moved = os.environ.get("XPU_CACHE_DIR")
    return Path(moved).expanduser() if moved else platformdirs.user_cache_path("xpu")


def compiled(compiler: Compiler, source: str) -> bytes:
    return stored(f"{compiler.identity}\0{source}", lambda: compiler.compile(source))


def stored(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which the key must determine."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        binary = entry[_CHECKSUM_SIZE:]
        if entry[:_CHECKSUM_SIZE] == hashlib.sha256(binary).digest():
            return binary
    binary = make()
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(binary).digest() + binary)
    return binary


def _write(path: Path, entry: bytes) -> None:
    import tempfile  # It is slow to import, and only a compile needs it.

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(entry)
        draft.replace(path)
