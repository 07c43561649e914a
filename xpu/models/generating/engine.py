"""Sequences of token ids through a decoder. A finished one gives its place to the next."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.core.errors import Error, OutOfMemory
from xpu.core.integers import next_power_of_two, round_up
from xpu.interop.array import copy
from xpu.models.batches import size_class
from xpu.models.llama import Decoder
from xpu.models.llama_loader import Config
from xpu.ops.jit import jit
from xpu.ops.kv_cache import new_cache
from xpu.ops.rows import log_softmax
from xpu.ops.sampling import sample
from xpu.ops.transfer import asarray
from xpu.reference.attention_signatures import cache_bytes
from xpu.reference.sampling import Rule
from xpu.runtime.device import Device

# Tokens of a prompt that are read at once, on a CPU and on a GPU.
CPU_CHUNK, GPU_CHUNK = 512, 4096
MOST_SEQUENCES = 64
_LEAST_ROOM = 512  # tokens. Up to here, one program serves every length.


@dataclass(eq=False)
class Request:
    prompt: list[int]
    most: int  # tokens to write. Lowering it ends the request.
    rule: Rule
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def is_done(self) -> bool:
        return len(self.tokens) >= self.most


class Slots(NamedTuple):
    """A place for each running sequence. The arrays stay, so a step finds nothing moved."""

    cache: Any
    rows: NDArray[np.uint32]  # its last token, that one's position, and the Rule for the next
    picks: NDArray[np.int32]

    @classmethod
    def of(cls, cache: Any) -> "Slots":
        count, width = cache.shape[1], 2 + len(Rule._fields)
        return cls(cache, np.empty((count, width), np.uint32), np.empty((count, 2), np.int32))


class Engine:
    """Each call has a cache of its own, so threads may share it."""

    def __init__(self, config: Config, decoder: Decoder, device: Device) -> None:
        self._config, self._decoder, self._device = config, decoder, device
        self.chunk = CPU_CHUNK if device._shares_host_memory else GPU_CHUNK
        self.most_sequences = MOST_SEQUENCES

        def pick(states: Any, rules: Any) -> Any:
            logits = decoder.logits(states)
            return sample(logits, log_softmax(logits), rules)

        def step(cache: Any, rows: Any, picks: Any) -> None:
            rows, cache = copy(rows), cache[:, : rows.shape[0]]  # Else each op uploads its part.
            copy(pick(decoder.states(rows[:, 0], cache, rows[:, 1:2]), rows[:, 2:]), out=picks)

        self._pick, self._step = jit(pick), jit(step)

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        cache = self._cache(1, len(ids), len(ids))
        found, first = np.empty((len(ids), self._config.vocabulary), np.float32), 0
        for states in self._read(ids, cache):
            found[first : (first := first + states.shape[0])] = self._decoder.logits(states)
        return found

    def run(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Gives a request each time that it has gained a token."""
        waiting = deque(each for each in requests if not each.is_done)
        if not waiting:
            return iter(())
        longest = max(len(each.prompt) for each in waiting)
        cache = self._cache(len(waiting), longest, max(len(r.prompt) + r.most for r in waiting))
        return self._run(waiting, cache)

    def _run(self, waiting: deque[Request], cache: Any) -> Iterator[Request]:
        running: dict[int, Request] = {}
        slots = Slots.of(cache)
        while waiting or running:
            for slot in range(cache.shape[1]):
                while waiting and slot not in running:
                    yield (request := self._start(waiting.popleft(), cache[:, slot : slot + 1]))
                    if not request.is_done:
                        running[slot] = request
            if running:
                picks = self._decode(running, slots)
                for slot, request in running.items():
                    yield _extended(request, picks[slot])
                running = {slot: each for slot, each in running.items() if not each.is_done}

    def _start(self, request: Request, cache: Any) -> Request:
        (states,) = deque(self._read(request.prompt, cache), 1)
        rule = request.rule._replace(position=request.length)
        picks = self._pick(states[-1:], self._uploaded([rule]))
        return _extended(request, np.asarray(picks)[0])

    def _decode(self, running: dict[int, Request], slots: Slots) -> NDArray[np.int32]:
        """A free place reads the token 0 as its first, and nobody takes the result."""
        count = next_power_of_two(max(running) + 1)
        words, picks = slots.rows[:count], slots.picks[:count]
        words.fill(0)
        words[[*running]] = [(r.tokens[-1], r.length - 1, *r.rule) for r in running.values()]
        words[:, 2 + Rule._fields.index("position")] = words[:, 1] + 1
        self._step(slots.cache, words.view(np.int32), picks)
        return picks

    def _read(self, ids: Sequence[int], cache: Any) -> Iterator[Any]:
        """The states of each chunk. Zeros fill the last one up, and later tokens replace them."""
        for first in range(0, len(ids), self.chunk):
            chunk = ids[first : first + self.chunk]
            count = size_class(len(chunk))
            there = self._uploaded(
                [*chunk, *[0] * (count - len(chunk)), *range(first, first + count)]
            )
            yield self._decoder.states(there[:count], cache, there[None, count:])[: len(chunk)]

    def _uploaded(self, words: Any) -> Any:
        return asarray(np.array(words, np.uint32).view(np.int32), device=self._device)

    def _cache(self, sequences: int, prompt: int, tokens: int) -> Any:
        """Sizes come from a few classes. Several sequences take at most a quarter of the memory."""
        config, rest = self._config, prompt % self.chunk
        filled = prompt - rest + size_class(rest)
        room = size_class(round_up(max(filled, tokens), _LEAST_ROOM))
        each = config.layers * config.shared * cache_bytes(room, config.dim)
        slots = min(next_power_of_two(sequences), self.most_sequences)
        if self._device._context:
            info = self._device._driven.driver.info
            if each > (most := min(info.max_allocation, info.memory)):
                raise OutOfMemory(
                    f"the cache for {tokens} tokens takes {each >> 20} MiB, but {self._device.id} "
                    f"gives at most {most >> 20}; shorten the prompt, or lower max_tokens"
                )
            while slots > 1 and slots * each > min(most, info.memory // 4):
                slots //= 2
        cache = new_cache(config.layers * slots, config.shared, room, config.dim, self._device)
        return cache.reshape(config.layers, slots, config.shared, -1)


def _extended(request: Request, pick: NDArray[np.int32]) -> Request:
    if pick[0] < 0:
        raise Error(
            f"the logits for position {request.length} hold NaN or infinity: the model has such a "
            "weight, or its activations overflow; use another checkpoint"
        )
    request.tokens.append(int(pick[0]))
    request.logprobs.append(float(pick.view(np.float32)[1]))
    return request
