"""hiprtc at arm's length. It aborts on input that it does not expect, such as a GPU newer than
itself, so it runs in a child process, which is kept from one compile to the next."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

_WORKER = Path(__file__).with_name("worker.py")


class Crash(Exception):
    """The child ended without an answer. The message says how."""


class _Child:
    def __init__(self, library: Path) -> None:
        # A compiler that crashes leaves its files behind, so it gets a folder of its own.
        folder = tempfile.TemporaryDirectory(prefix="xpu-hiprtc-", ignore_cleanup_errors=True)
        self._output = Path(folder.name, "output")
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", _WORKER, library],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**os.environ, "TMPDIR": folder.name},
                start_new_session=True,  # out of the way of Ctrl-C; it ends when its input does
            )
        self.stop = weakref.finalize(self, _stop, self.process, folder, os.getpid())

    def ask(self, request: object) -> tuple[bytes, str]:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None
        assert replies is not None
        try:
            pickle.dump(request, requests)
            requests.flush()
            code, log = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise Crash(self._last_words()) from None
        return code, log

    def _last_words(self) -> str:
        status = self.process.wait()
        ending = f"signal {-status}" if status < 0 else f"exit status {status}"
        lines = self._output.read_text(errors="replace").strip().splitlines()
        return ": ".join([ending, *lines[-1:]])


def _stop(
    process: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str], owner: int
) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        folder.cleanup()


class Worker:
    def __init__(self, library: Path) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def compile(
        self, source: str, flags: Sequence[str], headers: Mapping[str, str]
    ) -> tuple[bytes, str]:
        """The code object, which is empty after an error, and the log. May raise Crash."""
        with self._lock:
            if self._child is None or self._child.process.poll() is not None:
                try:
                    self._child = _Child(self._library)
                except OSError as error:
                    raise Crash(f"its process cannot be started: {error}") from error
            try:
                return self._child.ask((source, flags, headers))
            except BaseException:  # After an interrupt, its next answer would be to this request.
                self._child.stop()
                raise


def worker(library: Path) -> Worker:
    """The one worker for a library. A forked process does not share its parent's."""
    return _worker(library, os.getpid())


@functools.cache
def _worker(library: Path, process: int) -> Worker:
    return Worker(library)
