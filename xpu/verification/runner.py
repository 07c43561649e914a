"""Running cases on devices, and keeping the score."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import xpu
from xpu.backends import host
from xpu.core.dtypes import CODES
from xpu.runtime.device import Device
from xpu.verification.case import Case
from xpu.verification.cases import CASES, ROWS
from xpu.verification.comparison import difference, digest
from xpu.verification.weight_cases import made_on

ALL_FLOATS = "all floats"
FLOAT_BATCH = 1 << 22
FLOAT_BATCHES = (1 << 32) // FLOAT_BATCH
_MAX_THREADS = 16


class Result(NamedTuple):
    """Of one case on one variant."""

    digest: bytes
    fault: str | None = None


class Outcome:
    """How one variant on one device has done on the cases of one op."""

    def __init__(self, op: str, variant: str, device: Device) -> None:
        self.op, self.variant, self.device = op, variant, device
        self.fault: str | None = None  # the first one
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def add(self, result: Result) -> None:
        self._hash.update(result.digest)
        self.fault = self.fault or result.fault


def _outcomes(label: str, op: str, devices: Iterable[Device]) -> list[Outcome]:
    return [
        Outcome(label, name, variant)
        for device in devices
        for name, variant in device.variants(op).items()
    ]


def run(op: str, case: Case, device: Device) -> object:
    arguments = made_on(device, case.arguments)
    for name in case.resident:
        arguments[name] = xpu.asarray(np.asarray(arguments[name]), device=device)
    if case.private:
        return case.private.on_device(**arguments, device=device)
    return getattr(xpu, case.op or op)(**arguments, device=device)


def reference_result(op: str, case: Case) -> object:
    if op == "asarray":  # It has no arithmetic: what goes to a device must come back.
        return case.arguments["x"]
    if case.private:
        return case.private.reference(**made_on("numpy", case.arguments))
    return getattr(xpu.reference, case.op or op)(**made_on("numpy", case.arguments))


def attempt(op: str, outcomes: Sequence[Outcome], case: Case) -> list[Result]:
    expected = reference_result(op, case)
    passed = Result(digest(expected))

    def on(device: Device) -> Result:
        try:
            got = run(op, case, device)
            fault = difference(got, expected, case.arguments)
        except xpu.Error as error:
            return Result(b"", f"{case.label}: {error}")
        return passed if fault is None else Result(digest(got), f"{case.label}: {fault}")

    return [on(outcome.device) for outcome in outcomes]


def _score(
    outcomes: list[Outcome], trials: Iterable[list[Result]], advance: Callable[[], None]
) -> list[Outcome]:
    for results in trials:
        for outcome, result in zip(outcomes, results, strict=True):
            outcome.add(result)
        advance()
    return outcomes


def check(op: str, devices: Iterable[Device], advance: Callable[[], None]) -> list[Outcome]:
    """Run an op's fixed cases, and call `advance` after each."""
    outcomes = _outcomes(op, ROWS[op], devices)
    with _threads() as threads:  # A first run is spent in compilers.
        return _score(outcomes, threads.map(partial(attempt, op, outcomes), CASES[op]()), advance)


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    threads = ThreadPoolExecutor(min(host.usable_cores(), _MAX_THREADS))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def check_floats(
    batches: Iterable[int], devices: Iterable[Device], advance: Callable[[], None]
) -> list[Outcome]:
    """Convert every float32 of these batches to both 8-bit types. `advance` follows each."""
    outcomes = _outcomes(ALL_FLOATS, "quantize", devices)

    def trial(job: tuple[int, str]) -> list[Result]:
        batch, dtype = job
        bits = np.arange(FLOAT_BATCH, dtype=np.uint32)
        bits += batch * FLOAT_BATCH
        case = Case(f"to {dtype}", {"x": bits.view(np.float32), "dtype": dtype})
        return attempt("quantize", outcomes, case)

    jobs = [(batch, dtype) for batch in batches for dtype in CODES]
    with _threads() as threads:  # The reference takes the time, and NumPy lets threads share it.
        return _score(outcomes, threads.map(trial, jobs), advance)
