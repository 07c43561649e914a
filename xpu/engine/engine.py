"""The thread that drives the device, and how other threads reach it.

They only put messages into a SimpleQueue, and wait on one. Those are written in C, so neither
Ctrl-C nor a finalizer that strikes in the middle can leave a lock held.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeAlias

from xpu.core.errors import Error, OutOfMemory
from xpu.engine.block_manager import BlockManager
from xpu.engine.config import EngineConfig
from xpu.engine.core import EngineCore, ModelUpdate
from xpu.engine.draft_model import DraftDecoder, DraftModel
from xpu.engine.kv_cache import CacheShape, KVCache
from xpu.engine.layout import CacheLayout
from xpu.engine.limits import PageLimits, divided_limits
from xpu.engine.model_runner import Decoder, ModelRunner
from xpu.engine.scheduler import Counters, Scheduler
from xpu.engine.sequence import Sequence
from xpu.runtime import discovery
from xpu.runtime.device import Device

_SECONDS_TO_STOP = 10

# An idle engine waits for the rest of a burst of requests. Taken as they come, they would make
# steps of odd shapes, each of which has to be planned. The first wait is short, since a lone
# request pays for it. Threads that start together are at times over a millisecond apart.
_FIRST_GAP_SECONDS, _BURST_GAP_SECONDS = 0.0005, 0.002
_MAX_BURST_SECONDS = 0.02

_Message: TypeAlias = Callable[[EngineCore], object] | None  # None stops the thread.


class Stats(NamedTuple):
    """What an engine is doing, and its totals so far."""

    running: int
    waiting: int
    used_pages: int  # of the layers that keep the most tokens
    total_pages: int  # that the cache may grow to
    prompt_tokens: int
    cached_tokens: int  # of those
    output_tokens: int
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


class Engine:
    """Any number of threads may share one. Its own thread ends when it is dropped."""

    def __init__(
        self,
        model: Decoder,
        shape: CacheShape,
        context_length: int,
        device: Device,
        cache_bytes: int | None = None,
        config: EngineConfig | None = None,
        tag: object = None,
        drafts: bool = True,
        draft: DraftDecoder | None = None,
    ) -> None:
        """Each sequence gets the `tag` of the model that it runs on."""
        self._model, self._tag = model, tag
        self._device = device
        self._layout = CacheLayout(shape.caches, context_length)
        self._draft = draft
        self._layouts = [self._layout, *([draft.layout] if draft else [])]
        self._all_limits = divided_limits(self._layouts, device, cache_bytes)
        self.config = config or EngineConfig.for_device(device)
        if not drafts:
            self.config = replace(self.config, max_draft_tokens=0)
        self._workers: dict[int, _Worker] = {}  # by process: a forked child starts its own

    @property
    def cache_bytes(self) -> int:
        """With the cache of any draft model."""
        return sum(
            layout.bytes_of([each.shared for each in limits])
            for layout, limits in zip(self._layouts, self._all_limits, strict=True)
        )

    @property
    def _limits(self) -> list[PageLimits]:
        return self._all_limits[0]

    @property
    def max_tokens(self) -> int:
        """The longest text that fits in `cache_bytes`, and in the context."""
        return self._layout.max_tokens([limits.shared for limits in self._limits])

    @property
    def max_num_seqs(self) -> int:
        """How many short texts can run at once."""
        return min(self.config.max_num_seqs, *(limits.shared for limits in self._limits))

    def set_cache_bytes(self, cache_bytes: int) -> None:
        """On a GPU, the memory is taken at once."""
        self._all_limits = all_limits = divided_limits(self._layouts, self._device, cache_bytes)

        def resize(core: EngineCore) -> None:
            core.clear_cache()
            for blocks, limits in zip(core.block_managers, all_limits, strict=True):
                blocks.set_limits(limits)
                if not self._device.shares_host_memory:
                    blocks.reserve_all()

        self.between_steps(resize)

    def stats(self) -> Stats:
        """It does not wait for the step that is running."""
        core = self._worker().core
        scheduler = core.scheduler
        num_held = sum(isinstance(entry, Sequence) for entry in list(core.held))
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + num_held,
            used_pages=scheduler.blocks.pools[0].num_used,
            total_pages=self._limits[0].shared,
            **vars(scheduler.counters),
        )

    def reset_counters(self) -> None:
        self.between_steps(lambda core: setattr(core.scheduler, "counters", Counters()))

    def check_length(self, name: str, num_tokens: int) -> None:
        """Refuse a text that the cache could not hold even if it ran alone."""
        max_tokens = self._layout.max_tokens([limits.alone for limits in self._limits])
        if num_tokens > max_tokens:
            raise OutOfMemory(
                f"{name} may reach {num_tokens} tokens, but the cache holds at most "
                f"{max_tokens} on {self._device.id}; shorten it, lower "
                "max_tokens, or raise cache_bytes"
            )

    def submit(self, sequences: list[Sequence], *, caller_waits: bool = False) -> None:
        """They arrive together. A caller that waits submits no more until they have ended."""

        def add(core: EngineCore) -> None:
            for sequence in sequences:
                core.add(sequence)

        worker, caller = self._worker(), threading.get_ident()
        worker.expects_burst = not (caller_waits and caller == worker.last_caller)
        worker.last_caller = caller
        worker.inbox.put(add)

    def cancel(self, sequence: Sequence) -> None:
        """It takes effect before the next step. A finalizer may call it."""
        worker = self._workers.get(os.getpid())
        if worker and not sequence.is_done:
            worker.inbox.put(lambda core: core.cancel(sequence))

    def clear_cache(self) -> None:
        self.between_steps(EngineCore.clear_cache)

    def replace_model(self, swap: Callable[[], Decoder], tag: object = None) -> None:
        """Change the weights, once the sequences that were submitted before have ended.

        Later ones wait. The engine's thread forgets every prefix and calls `swap`, whose error is
        raised here. It may overwrite the model's arrays and return it, which keeps its programs.
        """

        def swap_and_keep() -> Decoder:
            self._model, self._tag = swap(), tag  # for a forked child
            return self._model

        update = ModelUpdate(swap_and_keep, tag)
        self._worker().inbox.put(lambda core: core.add_update(update))
        error = update.outcome.get()
        if error:
            raise error

    def between_steps(self, work: Callable[[EngineCore], object]) -> None:
        """Have the engine's thread do this, and wait until it has."""
        done: SimpleQueue[None] = SimpleQueue()

        def work_and_reply(core: EngineCore) -> None:
            try:
                work(core)
            finally:
                done.put(None)

        self._worker().inbox.put(work_and_reply)
        done.get()

    def _worker(self) -> _Worker:
        process = os.getpid()
        if process not in self._workers:
            if not self._device.is_reference:
                discovery.require_own_driver(self._device.backend)
            device, config = self._device, self.config
            draft_model = None
            if self._draft:
                draft_model = new_draft_model(self._draft, device, config, self._all_limits[1])
            core = new_core(self._model, self._layout, device, config, self._limits, draft_model)
            core.model_tag = self._tag
            worker = _Worker(core)
            weakref.finalize(self, worker.stop)
            worker.start()
            if self._workers.setdefault(process, worker) is not worker:  # Two threads have raced.
                worker.stop()
        if self._workers[process].is_stopping:
            raise Error("Python is exiting, and the model has stopped; call it before that")
        return self._workers[process]


class _Worker(threading.Thread):
    def __init__(self, core: EngineCore) -> None:
        super().__init__(name="xpu-engine", daemon=True)
        self.inbox: SimpleQueue[_Message] = SimpleQueue()
        self.is_stopping = False
        # No burst is expected from a thread that makes one call after another, all by itself.
        self.expects_burst = True
        self.last_caller: int | None = None
        self.core = core

    def run(self) -> None:
        while True:
            try:
                if not self._take_turn():
                    break
            except (
                BaseException
            ) as error:  # The device has failed, so nothing in the cache is safe.
                self.core.abandon(error)
        self.core.close(Error("the model was dropped, or Python is exiting"))
        del self.core

    def stop(self) -> None:
        """It waits, so that no step is still using memory that Python frees as it exits."""
        self.is_stopping = True
        self.inbox.put(None)
        if self.is_alive() and threading.current_thread() is not self:
            self.join(_SECONDS_TO_STOP)

    def _take_turn(self) -> bool:
        """Read the messages, and run one step."""
        for message in self._messages():
            if message is None:
                return False
            message(self.core)
            del message  # It may hold a request's tokens.
        if self.core.has_work:
            self.core.step()
        return True

    def _messages(self) -> Iterator[_Message]:
        """Those that come before the next step. Without work, it sleeps until there is some."""
        if not self.core.has_work:
            while not self.core.has_work:
                yield self.inbox.get()
            if self.expects_burst:
                yield from self._rest_of_burst()
        while not self.inbox.empty():
            yield self.inbox.get()

    def _rest_of_burst(self) -> Iterator[_Message]:
        deadline = time.monotonic() + _MAX_BURST_SECONDS
        with contextlib.suppress(Empty):
            yield self.inbox.get(timeout=_FIRST_GAP_SECONDS)
            while time.monotonic() < deadline:
                yield self.inbox.get(timeout=_BURST_GAP_SECONDS)


def new_core(
    model: Decoder,
    layout: CacheLayout,
    device: Device,
    config: EngineConfig,
    limits: list[PageLimits],
    draft_model: DraftModel | None = None,
) -> EngineCore:
    caches = [KVCache(group.caches, device) for group in layout.groups]
    scheduler = Scheduler(config, BlockManager(config, layout, caches, limits))
    runner = ModelRunner(model, layout, caches, config, device)
    return EngineCore(scheduler, runner, config, draft_model)


def new_draft_model(
    draft: DraftDecoder, device: Device, config: EngineConfig, limits: list[PageLimits]
) -> DraftModel:
    caches = [KVCache(group.caches, device) for group in draft.layout.groups]
    blocks = BlockManager(config, draft.layout, caches, limits)
    return DraftModel(draft, blocks, ModelRunner(draft.model, draft.layout, caches, config, device))
