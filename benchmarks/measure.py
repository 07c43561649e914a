"""Timing a piece of work and its peers in turns, so that all of them meet the same machine."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

import xpu
from benchmarks.work import COPY, Run, Work, arrays_in
from xpu.core import host_memory

ROUNDS = 9
_MIN_ROUNDS = 3
_SECONDS_FOR_ROUNDS = 20
_ROUND_SECONDS = 0.01
_CPU_ROUND_SECONDS = 0.06
_NAP_SECONDS, _MAX_NAPS = 0.02, 50


@dataclass(frozen=True)
class Measurement:
    name: str
    device: str
    moved: int | None
    operations: int | None
    seconds: Mapping[str, float]  # the median for "xpu" and for each peer
    targets: Mapping[str, float]
    scratch: int  # bytes that xpu held at its peak, besides the result
    allowance: float
    refusals: Mapping[str, str]  # why a peer cannot run on this machine
    max_seconds: float | None = None

    def ratio(self, peer: str) -> float:
        return (self.seconds[peer] + self.allowance) / self.seconds["xpu"]

    @property
    def met(self) -> bool:
        if self.max_seconds and self.seconds["xpu"] > self.max_seconds:
            return False
        return all(self.ratio(peer) >= target for peer, target in self.targets.items())


def gpu_seconds(run: Run, calls: int) -> float:
    """The mean over calls that follow each other: the device's time or the host's, if longer."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()  # A decoder's turn ends with its next step under way.
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / calls


def _await_idle_threads() -> None:
    """A pool spins after its job, OpenBLAS's for over 0.1 s, and would slow whoever comes next."""
    for _ in range(_MAX_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 4:
            return


def cpu_seconds(run: Run, calls: int) -> float:
    _await_idle_threads()
    run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _peak_bytes(run: Run, on_gpu: bool) -> tuple[object, int]:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return run(), torch.cuda.max_memory_allocated() - before
    host_memory.release()
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _check_peer(name: str, peer_result: object, result: object, tolerance: float) -> None:
    """A peer need not have our bits, but it has to do the same job."""
    if isinstance(peer_result, list | tuple):
        peer_result = peer_result[0]
    theirs = torch.as_tensor(peer_result)
    if theirs.is_quantized:
        theirs = theirs.int_repr()
    ours = torch.as_tensor(arrays_in(result)[0])
    error = (theirs.double() - ours.double()).abs().max().item()
    if not error <= tolerance:  # A NaN fails too.
        raise AssertionError(f"{name} is {error} away from xpu")


def _copier(moved: int, on_gpu: bool) -> Run:
    source = torch.randint(
        256, (moved // 2,), dtype=torch.uint8, device="cuda" if on_gpu else "cpu"
    )
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def measure(name: str, device: str, work: Work, on_gpu: bool) -> Measurement:
    """`on_gpu` says that the work is queued on torch's stream, and not waited for."""
    work.ours()
    result, peak = _peak_bytes(work.ours, on_gpu)
    work.check(result)
    scratch = max(peak - sum(array.nbytes for array in arrays_in(result)), 0)
    refusals = {}
    for peer, run in work.peers.items():
        try:
            theirs = run()
        except xpu.Error:  # Some peers are xpu itself.
            raise
        except RuntimeError as error:  # Not every GPU has _int_mm, or the memory for every peer.
            refusals[peer] = str(error).partition("\n")[0]
            continue
        if work.tolerance is not None:
            _check_peer(peer, theirs, result, work.tolerance)
        del theirs
    del result

    peers = {runner: run for runner, run in work.peers.items() if runner not in refusals}
    # Every target was set on NVIDIA's GPUs or on CPUs.
    has_targets = not (on_gpu and torch.version.hip)
    targets = {
        runner: target * has_targets
        for runner, target in work.targets.items()
        if runner not in refusals
    }
    runs = {"xpu": work.ours, **peers, **work.yardsticks}
    if work.moved:
        runs[COPY] = _copier(work.moved, on_gpu)
    clock: Callable[[Run, int], float] = gpu_seconds if on_gpu else cpu_seconds
    length = _ROUND_SECONDS if on_gpu else _CPU_ROUND_SECONDS
    calls = {runner: max(round(length / clock(run, 1)), 1) for runner, run in runs.items()}
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + _SECONDS_FOR_ROUNDS
    while len(rounds) < (ROUNDS if time.perf_counter() < deadline else _MIN_ROUNDS):
        rounds.append({runner: clock(run, calls[runner]) for runner, run in runs.items()})
    seconds = {
        runner: statistics.median(times[runner] for times in rounds) / work.repeats
        for runner in runs
    }
    sizes = work.moved, work.operations
    return Measurement(
        name, device, *sizes, seconds, targets, scratch, work.allowance, refusals, work.max_seconds
    )
