"""One step's inputs: as the model gets them on the device, and as the host packs them.

Everything that a step reads or writes besides the weights and the cache is in one array of int32:

    results    what the last step sampled. The next step may take its input tokens from there.
    sections   arrays whose sizes follow from the step's shape (see `Sections`)
    the rest   block tables and the sampler's extras, which the sections point into

Only `token_sources` counts from the array's start. All other indices count from the sections.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.core.integers import round_up
from xpu.engine.config import EngineConfig, short_seqlen
from xpu.engine.sampler import (
    MAX_TOP_LOGPROBS,
    SAMPLING_ROW,
    SAMPLING_ROW_WORDS,
    bias_words,
    hash_terms,
    sampling_row,
)
from xpu.engine.scheduler import Step
from xpu.engine.sequence import NO_SLOT, Sequence
from xpu.interop.array import Array

_PADDING_POSITION = -1
_ALIGNMENT = 4  # words. Kernels read fastest from a multiple of 16 bytes.


class Batch(NamedTuple):
    """The tokens of all sequences, end to end. The first `num_decodes` have one token each."""

    positions: Array  # (tokens,)
    cu_seqlens: Array  # (sequences + 1,): where each one's tokens start
    block_tables: Array  # flat: page i of sequence s is block_tables[table_starts[s] + i]
    table_starts: tuple[Array, ...]  # (sequences,) for each of the windows
    windows: tuple[int | None, ...]
    state_sources: Array  # (sequences,): the slot of the state to start from. -1 gives zeros.
    state_slots: Array  # (sequences,): the slot for the last state, maybe the same. -1 is padding.
    num_decodes: int
    max_seqlen: int
    max_chunk: int | None = None  # the most tokens that one sequence has here, if that is known

    def table_starts_of(self, window: int | None) -> Array:
        """For a layer whose AttentionCache has this window."""
        return self.table_starts[self.windows.index(window)]


class StepShape(NamedTuple):
    """Sizes with their padding. Each shape has one program."""

    num_decodes: int
    num_prefills: int
    num_tokens: int
    top_logprobs: int
    is_short: bool = False  # whether it has only decodes, of at most `short_seqlen` tokens
    has_drafts: bool = False

    @property
    def num_seqs(self) -> int:
        return self.num_decodes + self.num_prefills

    @property
    def num_rows(self) -> int:
        """Of logits, and of results."""
        return self.num_tokens if self.has_drafts else self.num_seqs

    @property
    def result_width(self) -> int:
        return 2 + 2 * self.top_logprobs


class Sections(NamedTuple):
    """Where each is, counted from the end of the results."""

    sampling_rows: slice
    token_ids: slice  # those that the host knows
    token_sources: slice  # for each token, the index of its id: in `token_ids` or in the results
    positions: slice
    cu_seqlens: slice
    logit_indices: slice  # each sequence's last token
    state_sources: slice
    state_slots: slice
    table_starts: tuple[slice, ...]  # for each window
    num_words: int  # of them all


@functools.cache
def sections_of(shape: StepShape, num_windows: int) -> Sections:
    end = 0

    def section(size: int) -> slice:
        nonlocal end
        start, end = end, end + round_up(size, _ALIGNMENT)
        return slice(start, start + size)

    return Sections(
        sampling_rows=section(shape.num_rows * SAMPLING_ROW_WORDS),
        token_ids=section(shape.num_tokens),
        token_sources=section(shape.num_tokens),
        positions=section(shape.num_tokens),
        cu_seqlens=section(shape.num_seqs + 1),
        logit_indices=section(shape.num_seqs),
        state_sources=section(shape.num_seqs),
        state_slots=section(shape.num_seqs),
        table_starts=tuple(section(shape.num_seqs) for _ in range(num_windows)),
        num_words=end,
    )


def max_result_words(config: EngineConfig) -> int:
    max_seqs = config.padded_decodes(config.max_num_seqs, beside_prefill=True)
    max_seqs += config.padded_prefills(config.max_num_prefills)
    max_rows = max(max_seqs, config.padded_tokens(config.max_draft_tokens))
    return round_up(max_rows * (2 + 2 * MAX_TOP_LOGPROBS), _ALIGNMENT)


def shape_of(step: Step, config: EngineConfig) -> StepShape:
    wants_top = any(sequence.params.top_logprobs for sequence in step.sequences())
    top_logprobs = MAX_TOP_LOGPROBS if wants_top else 0
    num_decodes = config.padded_decodes(len(step.decodes), beside_prefill=bool(step.prefills))
    if not step.prefills:
        longest = max(sequence.num_computed for sequence in step.decodes) + 1
        is_short = longest <= short_seqlen(num_decodes)
        return StepShape(num_decodes, 0, num_decodes, top_logprobs, is_short)
    num_tokens = num_decodes + sum(chunk.end - chunk.start for chunk in step.prefills)
    if step.has_drafts:
        num_seqs = config.padded_draft_seqs(len(step.prefills))
        num_rows = config.padded_draft_tokens(num_tokens)
        return StepShape(0, num_seqs, num_rows, top_logprobs, has_drafts=True)
    num_prefills = config.padded_prefills(len(step.prefills))
    return StepShape(num_decodes, num_prefills, config.padded_tokens(num_tokens), top_logprobs)


def sampled_rows(step: Step, shape: StepShape) -> dict[Sequence, int]:
    """The sequences that get a token from this step, each with its first row of the results."""
    if step.has_drafts:
        starts = itertools.accumulate((each.end - each.start for each in step.prefills), initial=0)
        return dict(zip(step.sequences(), starts, strict=False))
    rows = dict(zip(step.decodes, itertools.count(), strict=False))
    for row, chunk in enumerate(step.prefills, shape.num_decodes):
        if chunk.samples:
            rows[chunk.sequence] = row
    return rows


class Packer:
    """Writes what follows the results in a step's array, from the index `offset` on."""

    def __init__(self, shape: StepShape, num_windows: int, offset: int) -> None:
        self._shape = shape
        self._offset = offset
        self._sections = sections_of(shape, num_windows)
        self._words = np.zeros(self._sections.num_words, np.int32)
        self._rest: list[bytes] = []
        self._end = len(self._words)

    def finish(self) -> NDArray[np.int32]:
        return np.frombuffer(b"".join([self._words.tobytes(), *self._rest]), np.int32)

    def add_tokens(self, step: Step, last_result_width: int) -> None:
        words, sections, shape = self._words, self._sections, self._shape
        token_ids = words[sections.token_ids]
        sources = words[sections.token_sources]
        positions = words[sections.positions]
        first_id = self._offset + sections.token_ids.start
        sources[:] = np.arange(first_id, first_id + shape.num_tokens)
        positions.fill(_PADDING_POSITION)

        for row, sequence in enumerate(step.decodes):
            positions[row] = sequence.num_computed
            if sequence.pending_row is None:
                token_ids[row] = sequence.token_ids[-1]
            else:
                sources[row] = sequence.pending_row * last_result_width

        ends = list(range(1, shape.num_decodes + 1))
        end = shape.num_decodes
        for chunk in step.prefills:
            start, end = end, end + chunk.end - chunk.start
            drafted = end - len(chunk.draft)
            if chunk.assumed:
                token_ids[start] = chunk.assumed[-1]
            else:
                token_ids[start:drafted] = chunk.sequence.token_ids[chunk.start : chunk.end]
            if chunk.draft:
                token_ids[drafted:end] = chunk.draft
            positions[start:end] = np.arange(chunk.start, chunk.end)
            ends.append(end)
        ends += [end] * (shape.num_seqs - len(ends))
        words[sections.cu_seqlens][1:] = ends
        words[sections.logit_indices] = words[sections.cu_seqlens][1:] - 1

    def add_block_tables(self, step: Step) -> None:
        for index, section in enumerate(self._sections.table_starts):
            starts = self._words[section]
            for row, sequence in self._rows(step):
                starts[row] = self._append(sequence.block_tables[index].tobytes())

    def add_states(self, step: Step) -> None:
        sources = self._words[self._sections.state_sources]
        slots = self._words[self._sections.state_slots]
        sources[:] = slots[:] = NO_SLOT
        for row, sequence in self._rows(step):
            sources[row], slots[row] = sequence.state_source, sequence.state_slot

    def add_sampling(self, rows: dict[Sequence, int]) -> None:
        """Plain greedy sequences need no more than the zeros that pad the others."""
        sequences = [
            sequence for sequence in rows if sequence.mask or not sequence.params.is_plain_greedy
        ]
        if not sequences:
            return
        for sequence in sequences:
            if not sequence.sampling_row:
                row = sampling_row(sequence.params, sequence.prompt_length)
                sequence.sampling_row = row.tobytes()
                sequence.bias_words = bias_words(sequence.params).tobytes()
        _hash_all_but_last([sequence for sequence in sequences if sequence.params.temperature])
        packed = b"".join(sequence.sampling_row for sequence in sequences)
        params = np.frombuffer(packed, SAMPLING_ROW).copy()
        params["position"] = [sequence.num_tokens for sequence in sequences]
        params["prefix_hash"] = np.array([each.token_hash for each in sequences], np.uint64)
        params["extras_start"] = [self._append(_extras(sequence)) for sequence in sequences]
        for index, sequence in enumerate(sequences):
            if sequence.mask:
                params["mask_start"][index] = self._append(sequence.mask)
        all_params = self._words[self._sections.sampling_rows].view(SAMPLING_ROW)
        all_params[[rows[sequence] for sequence in sequences]] = params

    def add_draft_sampling(self, step: Step, rows: dict[Sequence, int]) -> None:
        """After `add_sampling`. The row after a drafted token samples as if that were the text."""
        all_params = self._words[self._sections.sampling_rows].view(SAMPLING_ROW)
        for sequence, start, end, draft, masks, assumed in step.prefills:
            guesses = assumed + draft
            if not guesses or (sequence.params.is_plain_greedy and not masks):
                continue
            params = all_params[rows[sequence] :][: end - start]
            params[1:] = params[0]
            params["position"] = np.arange(start, end) + 1
            before_last = np.array([sequence.token_ids[-1], *guesses[:-1]], np.int32)
            if sequence.params.temperature:
                positions = np.arange(end - 1 - len(guesses), end - 1)
                hashes = hash_terms(positions, before_last).cumsum()[start - end :]
                params["prefix_hash"][-len(hashes) :] += hashes
            if sequence.params.has_penalties:
                params["extras_start"] = self._append(_extras(sequence) + before_last.tobytes())
            if masks:
                params["mask_start"][1:] = [self._append(mask) for mask in masks]

    def _rows(self, step: Step) -> Iterator[tuple[int, Sequence]]:
        prefilling = (chunk.sequence for chunk in step.prefills)
        return itertools.chain(
            enumerate(step.decodes), enumerate(prefilling, self._shape.num_decodes)
        )

    def _append(self, words: bytes) -> int:
        """It returns the index of the first."""
        start = self._end
        self._rest.append(words)
        self._end += len(words) // 4
        return start


def _extras(sequence: Sequence) -> bytes:
    if not sequence.params.has_penalties:
        return sequence.bias_words
    return sequence.bias_words + sequence.token_ids[: sequence.num_tokens - 1].tobytes()


def _hash_all_but_last(sequences: list[Sequence]) -> None:
    """The device adds the last token's term to the hash, since the host may not know that token."""
    one_behind = []
    for sequence in sequences:
        count = sequence.num_tokens - 1
        if sequence.num_hashed == count - 1:
            one_behind.append(sequence)
        elif sequence.num_hashed != count:
            new_ids = sequence.token_ids[sequence.num_hashed : count]
            terms = hash_terms(np.arange(sequence.num_hashed, count), new_ids)
            sequence.token_hash = (sequence.token_hash + int(terms.sum())) % 2**64
            sequence.num_hashed = count
    positions = [sequence.num_hashed for sequence in one_behind]
    token_ids = [sequence.token_ids[sequence.num_hashed] for sequence in one_behind]
    for sequence, term in zip(one_behind, hash_terms(positions, token_ids).tolist(), strict=True):
        sequence.token_hash = (sequence.token_hash + term) % 2**64
        sequence.num_hashed += 1
