"""Runs an encoder on any number of sequences, and pools each one's tokens into a row."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.core.errors import Error
from xpu.core.integers import next_power_of_two, size_class
from xpu.interop.array import Array, copy, empty
from xpu.interop.transfer import to_host_later, upload_in_order
from xpu.loading.sentence_modules import Pipeline
from xpu.models.encoder_layers import PackedBatch
from xpu.models.layers import Layer
from xpu.models.progress import Advance, progress
from xpu.models.registry import EmbedderConfig, Encoder
from xpu.ops.jit import jit
from xpu.ops.maps import astype, divide, sqrt
from xpu.ops.segments import segment_sum
from xpu.ops.take import take
from xpu.ops.transfer import asarray
from xpu.runtime.device import Device
from xpu.text.encoder_tokenizer import Tokens

# The tokens in a batch. A CPU wants its activations in its caches, and a GPU wants to be filled.
CPU_BATCH_TOKENS = 1 << 11
GPU_BATCH_TOKENS = 1 << 15
TEXTS_AT_ONCE = 1 << 11  # So many are tokenized together.
_MIN_SEQLEN = 64  # Batches of shorter sequences share a program.


class _Layout(NamedTuple):
    """Where a batch's inputs lie in the one array that goes to the device."""

    input_ids: slice
    position_ids: slice
    type_ids: slice  # a single 0, unless the texts are pairs
    pool_starts: slice  # the first token that is pooled, for each sequence
    pool_counts: slice
    cu_seqlens: slice

    @classmethod
    def of(cls, num_tokens: int, num_sequences: int, has_types: bool) -> "_Layout":
        starts = 2 * num_tokens + (num_tokens if has_types else 1)
        counts = starts + num_sequences
        cu_seqlens = counts + num_sequences
        return cls(
            input_ids=slice(0, num_tokens),
            position_ids=slice(num_tokens, 2 * num_tokens),
            type_ids=slice(2 * num_tokens, starts),
            pool_starts=slice(starts, counts),
            pool_counts=slice(counts, cu_seqlens),
            cu_seqlens=slice(cu_seqlens, cu_seqlens + num_sequences + 1),
        )


class _StartedBatch(NamedTuple):
    lengths: NDArray[np.int32]
    wait: Callable[[], NDArray[np.float32]]  # It gives the rows, with those of the padding.


class PooledEncoder:
    """An encoder, a pooling, and a `head` that takes the pooled rows in float32.

    Sequences are packed end to end into batches, whose shapes come from a few size classes.
    """

    def __init__(
        self,
        config: EmbedderConfig,
        encoder: Encoder,
        pooling: str,
        head: Layer,
        device: Device,
    ) -> None:
        self._config = config
        self._pooling = pooling
        self.max_batch_tokens = CPU_BATCH_TOKENS if device.shares_host_memory else GPU_BATCH_TOKENS
        # A lookup turns a count of tokens into a float, and keeps a count of 0 from dividing.
        divisors = asarray(
            np.arange(config.max_seqlen + 1, dtype=np.float32).clip(1), device=device
        )

        def forward(
            inputs: Array, num_tokens: int, num_sequences: int, max_seqlen: int, has_types: bool
        ) -> Array:
            packed = copy(inputs)  # When the inputs move, only this node of the graph changes.
            layout = _Layout.of(num_tokens, num_sequences, has_types)
            batch = PackedBatch(
                input_ids=packed[layout.input_ids],
                position_ids=packed[layout.position_ids],
                type_ids=packed[layout.type_ids],
                cu_seqlens=packed[layout.cu_seqlens],
                max_seqlen=max_seqlen,
            )
            starts = packed[layout.pool_starts]
            if pooling in ("cls", "lasttoken"):
                return head(astype(encoder(batch, starts), "float32"))
            sums = segment_sum(encoder(batch), starts, batch.cu_seqlens[1:])
            counts = take(divisors, packed[layout.pool_counts])[:, None]
            return head(divide(sums, counts if pooling == "mean" else sqrt(counts)))

        self._forward = jit(forward)
        self._head = head
        self._device = device

    def encode(
        self,
        texts: Sequence[str],
        tokenize: Callable[[Sequence[str]], Tokens],
        dim: int,
        prompt_length: int = 0,
        advance: Advance | None = None,
    ) -> NDArray[np.float32]:
        """A row of `dim` values for each text. Memory beyond the result stays bounded."""
        result = np.empty((len(texts), dim), np.float32)
        done = 0
        with progress(len(texts), advance) as report:
            for start in range(0, len(texts), TEXTS_AT_ONCE):
                tokens = tokenize(texts[start : start + TEXTS_AT_ONCE])
                for rows in self.batches(tokens, prompt_length):
                    _require_finite(rows, done)
                    if len(rows) == len(texts):
                        report(len(rows))
                        return np.ascontiguousarray(rows)
                    result[done : done + len(rows)] = rows
                    done += len(rows)
                    report(len(rows))
        return result

    def batches(self, tokens: Tokens, prompt_length: int = 0) -> Iterator[NDArray[np.float32]]:
        """Each batch's rows. Pooling leaves out each sequence's first `prompt_length` tokens.

        A batch starts before the one ahead of it is awaited, so that a GPU always has work.
        """
        ahead = None
        for batch, position_ids in self._cut(tokens):
            started = self._start_batch(batch, position_ids, prompt_length)
            if ahead is not None:
                yield self._rows_of(ahead)
            ahead = started
        if ahead is not None:
            yield self._rows_of(ahead)

    def _cut(self, tokens: Tokens) -> Iterator[tuple[Tokens, NDArray[np.int32]]]:
        """Each batch, with its position ids."""
        cu_seqlens = np.zeros(len(tokens.lengths) + 1, np.int32)
        tokens.lengths.cumsum(out=cu_seqlens[1:])
        position_ids = self._config.position_ids(tokens, cu_seqlens[:-1])
        first = 0
        while first < len(tokens.lengths):
            start = cu_seqlens[first]
            fitting = int(cu_seqlens.searchsorted(start + self.max_batch_tokens, "right")) - 1
            last = max(fitting, first + 1)
            end = cu_seqlens[last]
            type_ids = None if tokens.type_ids is None else tokens.type_ids[start:end]
            batch = Tokens(tokens.ids[start:end], tokens.lengths[first:last], type_ids)
            yield batch, position_ids[start:end]
            first = last

    def _start_batch(
        self, tokens: Tokens, position_ids: NDArray[np.int32], prompt_length: int
    ) -> _StartedBatch:
        """Empty sequences, and tokens that belong to none, pad the batch to its size class."""
        input_ids, lengths = tokens.ids, tokens.lengths
        num_tokens = size_class(max(len(input_ids), 1))
        num_sequences = next_power_of_two(len(lengths))
        max_seqlen = max(next_power_of_two(int(lengths.max())), _MIN_SEQLEN)
        max_seqlen = min(max_seqlen, self._config.max_seqlen, num_tokens)

        has_types = tokens.type_ids is not None
        layout = _Layout.of(num_tokens, num_sequences, has_types)
        packed = np.zeros(layout.cu_seqlens.stop, np.int32)
        packed[layout.input_ids][: len(input_ids)] = input_ids
        packed[layout.position_ids][: len(input_ids)] = position_ids
        if tokens.type_ids is not None:
            packed[layout.type_ids][: len(input_ids)] = tokens.type_ids
        counts, ends = packed[layout.pool_counts], packed[layout.cu_seqlens][1:]
        counts[: len(lengths)] = self._pool_counts(lengths, prompt_length)
        ends[: len(lengths)] = lengths.cumsum()
        ends[len(lengths) :] = len(input_ids)
        packed[layout.pool_starts] = ends - counts

        inputs = empty(packed.shape, "int32", self._device)
        upload_in_order(packed, inputs, 0)
        rows = self._forward(inputs, num_tokens, num_sequences, max_seqlen, has_types)
        return _StartedBatch(lengths, to_host_later(rows))

    def _rows_of(self, batch: _StartedBatch) -> NDArray[np.float32]:
        lengths = batch.lengths
        rows = batch.wait()[: len(lengths)]
        if lengths.all():
            return rows
        return np.where(lengths[:, None] > 0, rows, self._empty_row())

    def _empty_row(self) -> NDArray[np.float32]:
        """Where a tokenizer adds no special token, a text may have no token. It pools to zeros."""
        zeros = np.zeros((1, self._config.hidden_size), np.float32)
        return to_host_later(self._head(asarray(zeros, device=self._device)))()

    def _pool_counts(self, lengths: NDArray[np.int32], prompt_length: int) -> NDArray[np.int32]:
        """How many tokens at the end of each sequence are pooled. `cls` takes the first of them."""
        if self._pooling == "lasttoken":
            return np.ones_like(lengths)
        counts = np.maximum(lengths - prompt_length, 0)
        if self._pooling == "cls":
            return np.where(counts > 0, counts, lengths)
        return counts


def max_tokens(config: EmbedderConfig, pipeline: Pipeline) -> int:
    """Only max_seq_length takes a model with rope past its max_position_embeddings."""
    if pipeline.max_seq_length is None:
        return min(config.max_seqlen, config.max_position_embeddings)
    return config.max_seqlen


def _require_finite(rows: NDArray[np.float32], first_text: int) -> None:
    is_finite = np.isfinite(rows)
    if not is_finite.all():
        raise Error(
            f"texts[{first_text + is_finite.all(1).argmin()}] gives NaN or infinity: the model has "
            "such a weight, lacks a row for a token, or passes float16's range; use another "
            "checkpoint"
        )
