"""One step on the device: an upload, and one program from the embeddings to the sampled tokens."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from xpu.core.integers import next_power_of_two
from xpu.engine import batch
from xpu.engine.batch import Batch, Packer, StepShape
from xpu.engine.config import MAX_DRAFT_LENGTH, EngineConfig, short_seqlen
from xpu.engine.kv_cache import KVCache
from xpu.engine.layout import CacheLayout
from xpu.engine.sampler import SAMPLING_ROW_WORDS
from xpu.engine.scheduler import Step
from xpu.engine.sequence import Sequence
from xpu.interop.array import Array, copy, empty
from xpu.interop.transfer import to_host_later, upload_in_order
from xpu.ops.jit import jit
from xpu.ops.sampling import sample
from xpu.ops.take import take
from xpu.runtime.device import Device

_MIN_INPUT_WORDS = 1 << 18
# From so many tokens without logits, a SelectingDecoder saves more than its planning costs.
_MIN_SKIPPED_TOKENS = 1000
MAX_LOGIT_ROWS = 256  # that exist at once for a reader, or for scores


class Decoder(Protocol):
    def __call__(self, input_ids: Array, batch: Batch, kv_cache: list[Array]) -> Array:
        """The hidden state of each token. Their keys and values go into each layer's cache."""

    def compute_logits(self, hidden_states: Array) -> Array: ...


@runtime_checkable
class SelectingDecoder(Protocol):
    """A Decoder that has less to do when only some hidden states are needed."""

    def hidden_states_of(
        self, rows: Array, input_ids: Array, batch: Batch, kv_cache: list[Array]
    ) -> Array: ...


class Launched(NamedTuple):
    """A step that the device may still be running."""

    rows: dict[Sequence, int]  # of the results, for each sequence that gets a token
    wait: Callable[[], NDArray[np.int32]]  # for the results, as `sample` lays them out
    hidden_states: Array | None  # of the prefills' tokens, if some of their logits are wanted


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        layout: CacheLayout,
        caches: list[KVCache],
        config: EngineConfig,
        device: Device,
    ) -> None:
        self._layout = layout
        self._caches = caches
        self._config = config
        self._device = device
        self._num_result_words = batch.max_result_words(config)
        self._memory = empty((self._num_result_words + _MIN_INPUT_WORDS,), "int32", device)
        self._last_result_width = 0
        self.num_planned = 0  # programs. The time of a step that plans one says nothing.
        self.num_tokens = 0  # in all steps, with their padding
        self.set_model(model)

    def set_model(self, model: Decoder) -> None:
        """Its steps are planned anew."""
        self.model = model
        self._planned: set[tuple[StepShape, tuple[int, ...]]] = set()  # with the caches' sizes
        layout = self._layout
        self._forward = jit(
            functools.partial(
                _forward, model, layout.windows, layout.context_length, self._num_result_words
            )
        )

    def launch(self, step: Step) -> Launched:
        shape = batch.shape_of(step, self._config)
        rows = batch.sampled_rows(step, shape)
        packer = Packer(shape, len(self._layout.windows), self._num_result_words)
        packer.add_tokens(step, self._last_result_width)
        packer.add_block_tables(step)
        if self._layout.has_states:
            packer.add_states(step)
        packer.add_sampling(rows)
        if step.has_drafts:
            packer.add_draft_sampling(step, rows)
        self._upload(packer.finish())

        returns_hidden = any(chunk.sequence.wanted_logits for chunk in step.prefills)
        all_hidden = self._run(shape, returns_hidden)
        self._last_result_width = shape.result_width
        self.num_tokens += shape.num_tokens
        wait = to_host_later(_results_in(self._memory, shape))
        return Launched(rows, wait, None if all_hidden is None else all_hidden[shape.num_decodes :])

    def warm_up(self, shape: StepShape) -> None:
        """Run a step that is all padding. No token may be pending, and the cache needs a page."""
        step = Step([], [])
        packer = Packer(shape, len(self._layout.windows), self._num_result_words)
        packer.add_tokens(step, self._last_result_width)
        packer.add_states(step)
        self._upload(packer.finish())
        self._run(shape, returns_hidden=False)
        to_host_later(self._memory[:1])()

    def logits_of(self, hidden_states: Array, rows: NDArray[np.intp]) -> Iterator[Array]:
        """Of these rows of the hidden states, in blocks."""
        for start in range(0, len(rows), MAX_LOGIT_ROWS):
            block = rows[start : start + MAX_LOGIT_ROWS]
            yield self.model.compute_logits(take(hidden_states, block))

    def _run(self, shape: StepShape, returns_hidden: bool) -> Array | None:
        key = shape, tuple(cache.num_pages for cache in self._caches)
        is_new = key not in self._planned
        if is_new:
            self._planned.add(key)
            self.num_planned += 1
        if not (is_new and gc.isenabled()):
            layers = {index: x for cache in self._caches for index, x in cache.layers.items()}
            kv_cache = [layers[index] for index in range(len(layers))]
            return self._forward(self._memory, kv_cache, shape, returns_hidden)
        # Planning makes thousands of objects that last just long enough to count as old. They would
        # soon set off a full collection, which stalls every stream for 200 ms once torch is loaded.
        gc.disable()
        try:
            return self._run(shape, returns_hidden)
        finally:
            gc.enable()

    def _upload(self, words: NDArray[np.int32]) -> None:
        start = self._num_result_words
        if start + len(words) > len(self._memory):
            larger = empty((start + 4 * next_power_of_two(len(words)),), "int32", self._device)
            copy(self._memory[:start], out=larger[:start])
            self._memory = larger
        upload_in_order(words, self._memory, start)


def _results_in(memory: Array, shape: StepShape) -> Array:
    return memory[: shape.num_rows * shape.result_width].reshape(shape.num_rows, shape.result_width)


def _forward(
    model: Decoder,
    windows: tuple[int | None, ...],
    max_seqlen: int,
    num_result_words: int,
    memory: Array,
    kv_cache: list[Array],
    shape: StepShape,
    returns_hidden: bool,
) -> Array | None:
    """The program of a step. batch.py has the layout of `memory`."""
    inputs = memory[num_result_words:]
    sections = batch.sections_of(shape, len(windows))
    if shape.is_short:
        max_seqlen = min(max_seqlen, short_seqlen(shape.num_decodes))
    input_ids = take(memory, inputs[sections.token_sources])
    tokens = Batch(
        positions=inputs[sections.positions],
        cu_seqlens=inputs[sections.cu_seqlens],
        block_tables=inputs,
        table_starts=tuple(inputs[section] for section in sections.table_starts),
        windows=windows,
        state_sources=inputs[sections.state_sources],
        state_slots=inputs[sections.state_slots],
        num_decodes=shape.num_decodes,
        max_seqlen=max_seqlen,
        max_chunk=MAX_DRAFT_LENGTH + 1 if shape.has_drafts else None,
    )

    rows = inputs[sections.logit_indices]
    skips_many = not returns_hidden and shape.num_tokens - shape.num_rows >= _MIN_SKIPPED_TOKENS
    if skips_many and isinstance(model, SelectingDecoder):
        hidden_states = None
        last_states = model.hidden_states_of(rows, input_ids, tokens, kv_cache)
        last_ids = take(input_ids, rows)
    else:
        hidden_states = model(input_ids, tokens, kv_cache)
        last_states, last_ids = hidden_states, input_ids
        if shape.num_prefills and not shape.has_drafts:
            last_states, last_ids = take(hidden_states, rows), take(input_ids, rows)
    params = inputs[sections.sampling_rows].reshape(shape.num_rows, SAMPLING_ROW_WORDS)
    logits = model.compute_logits(last_states)
    results = _results_in(memory, shape)
    sample(logits, params, last_ids, inputs, top_logprobs=shape.top_logprobs, out=results)
    return hidden_states if returns_hidden else None
