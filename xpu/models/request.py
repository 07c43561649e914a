"""A prompt that a Generator is working on, and what comes of it."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

from xpu import _pickles
from xpu.core.errors import Error
from xpu.engine.engine import Engine
from xpu.engine.sequence import Sequence
from xpu.models.identity import Identity
from xpu.models.options import RequestOptions
from xpu.models.receipt import PendingReceipt, Receipt
from xpu.text.detokenizer import Detokenizer


class Token(NamedTuple):
    """One token of an output, as a Request yields it."""

    id: int
    text: str  # what has become final with it. The texts of all tokens join to the Completion's.
    logprob: float
    top_logprobs: dict[int, float] | None  # by token id, best first

    def __reduce__(self) -> tuple[object, ...]:
        return _pickles.construct, ("xpu.models", "Token", *self)


class Score(NamedTuple):
    """How likely each token of a text is after those before it. The first token has None."""

    logprobs: list[float | None]
    top_logprobs: list[dict[int, float] | None] | None  # None, unless they were asked for

    def __reduce__(self) -> tuple[object, ...]:
        return _pickles.construct, ("xpu.models", "Score", *self)


class _CompletionFields(NamedTuple):
    text: str  # without an end token or a stop string
    token_ids: list[int]  # with them
    logprobs: list[float]  # of each token, from the plain logits
    finish_reason: str  # "stop", "length" or "cancelled"


class Completion(_CompletionFields):
    """A finished output. It unpacks and compares as `text, token_ids, logprobs, finish_reason`."""

    top_logprobs: list[dict[int, float]] | None = None
    """For each token, the likeliest ids and their logprobs, best first, if they were asked for."""
    prompt_token_ids: list[int] | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens the prefix cache held."""
    _pending_receipt: PendingReceipt | None = None

    @functools.cached_property
    def receipt(self) -> Receipt | None:
        """A dict for JSON, with which `Generator.verify` checks it. None if it was cancelled."""
        return self._pending_receipt.finish() if self._pending_receipt else None

    def __reduce__(self) -> tuple[object, ...]:
        attributes = vars(self) | {"receipt": self.receipt}
        attributes.pop("_pending_receipt", None)
        return _pickles.construct, ("xpu.models", "Completion", *self), attributes


class Request:
    """From `Generator.submit`. Iterate over it for its tokens, with `for` or `async for`.

    Any thread may use it. It is cancelled when it is dropped.
    """

    def __init__(
        self,
        engine: Engine,
        sequence: Sequence,
        new_detokenizer: Callable[[], Detokenizer],
        options: RequestOptions,
    ) -> None:
        self._engine = engine
        self._sequence = sequence
        self._new_detokenizer = new_detokenizer
        self._options = options
        self._num_resumed = len(sequence.token_ids) - sequence.prompt_length
        self._process = os.getpid()

    def cancel(self) -> None:
        """Stop it and free its pages. It keeps the tokens that it has."""
        self._engine.cancel(self._sequence)

    def __del__(self) -> None:
        if hasattr(self, "_process"):  # Ctrl-C may have cut `__init__` short.
            self.cancel()

    def result(self) -> Completion:
        """Wait until it ends. If it failed, this raises its error."""
        sequence = self._sequence
        self._require_own_process()
        sequence.wait()
        token_ids = self._output_ids(0, len(sequence.logprobs))
        detokenizer = self._new_detokenizer()
        if token_ids and token_ids[-1] in sequence.end_token_ids:
            text = detokenizer.extend(token_ids[:-1]) + detokenizer.finish(token_ids[-1])
        else:
            text = detokenizer.extend(token_ids) + detokenizer.finish()
        finish_reason = "stop" if detokenizer.has_stopped else str(sequence.finish_reason)
        completion = Completion(text, token_ids, list(sequence.logprobs), finish_reason)
        if sequence.params.top_logprobs:
            completion.top_logprobs = [dict(top) for top in sequence.top_logprobs]
        completion.prompt_token_ids = sequence.token_ids[: sequence.prompt_length].tolist()
        completion.cached_tokens = self.cached_tokens()
        if sequence.finish_reason != "cancelled":
            identity = sequence.model_tag  # of the weights that it ran on
            assert isinstance(identity, Identity)
            identity.fingerprint.start()  # Until it is hashed, it keeps the weights in memory.
            completion._pending_receipt = PendingReceipt(
                identity,
                self._options._replace(grammar=None),  # That would keep the tokenizer in memory.
                sequence.token_ids,
                sequence.logprobs,
                text,
                finish_reason,
                sequence.max_length,
            )
        return completion

    def cached_tokens(self) -> int:
        """xpu's own. That of its Completion, once it has a token."""
        return self._sequence.cached_tokens or 0

    def prompt_score(self) -> Score:
        """xpu's own. For a request that scores its prompt: once it has a token, or has ended."""
        sequence = self._sequence
        if sequence.error:
            raise sequence.error
        scores, length = sequence.scores, sequence.prompt_length
        assert scores is not None
        assert scores.first == 1
        if sequence.wanted_logits and sequence.wanted_logits.start + 1 < length:
            raise Error(
                "the prompt has not been scored; wait for the request, and do not cancel it"
            )
        top_logprobs = None
        if scores.top_logprobs:
            top_logprobs = [None, *map(scores.top_at, range(1, length))]
        return Score([None, *scores.logprobs(1, length)], top_logprobs)

    def __iter__(self) -> Iterator[Token]:
        """Its new tokens from the first on, as they come. Those that it resumed are left out."""
        wakeups: SimpleQueue[None] = SimpleQueue()
        for tokens in self._batches(functools.partial(wakeups.put, None)):
            if tokens:
                yield from tokens
            else:
                wakeups.get()

    async def __aiter__(self) -> AsyncIterator[Token]:
        async for tokens in self.batches():
            for token in tokens:
                yield token

    async def batches(self) -> AsyncIterator[list[Token]]:
        """xpu's own. As `async for`, with all the tokens that have come in one list."""
        from xpu.models.wakeups import Wakeup  # asyncio is slow to import.

        wakeup = Wakeup()
        for tokens in self._batches(wakeup.set):
            if tokens:
                yield tokens
            else:
                await wakeup.wait()

    async def wait(self) -> None:
        """xpu's own. After it, `result` does not block."""
        from xpu.models.wakeups import Wakeup

        self._require_own_process()
        wakeup = Wakeup()
        self._sequence.on_done.append(wakeup.set)
        if not self._sequence.is_done:
            await wakeup.wait()

    def _batches(self, wake: Callable[[], None]) -> Iterator[list[Token]]:
        """An empty one means that the next token has not come, and that `wake` will be called."""
        sequence = self._sequence
        detokenizer = self._new_detokenizer()
        count = 0
        while True:
            is_done = sequence.is_done
            start, count = count, len(sequence.logprobs)
            tokens = [self._token(index, detokenizer) for index in range(start, count)]
            del tokens[: max(self._num_resumed - start, 0)]
            if tokens:
                yield tokens
            elif is_done:
                break
            else:
                self._require_own_process()
                sequence.on_token.append(wake)
                if count == len(sequence.logprobs) and not sequence.is_done:
                    yield []
        if sequence.error:
            raise sequence.error

    def _token(self, index: int, detokenizer: Detokenizer) -> Token:
        sequence = self._sequence
        token_id = sequence.token_ids[sequence.prompt_length + index]
        if token_id in sequence.end_token_ids:
            text = detokenizer.finish(token_id)
        elif index == sequence.last_index:
            text = detokenizer.add(token_id) + detokenizer.finish()
        else:
            text = detokenizer.add(token_id)
        top_logprobs = dict(sequence.top_logprobs[index]) if sequence.top_logprobs else None
        return Token(token_id, text, sequence.logprobs[index], top_logprobs)

    def _output_ids(self, start: int, end: int) -> list[int]:
        first = self._sequence.prompt_length
        return self._sequence.token_ids[first + start : first + end].tolist()

    def _require_own_process(self) -> None:
        if os.getpid() != self._process and not self._sequence.is_done:
            raise Error("this request was submitted before a fork; submit it again in the child")
