"""One request's tokens, and how far it has come."""

from __future__ import annotations

import array
import functools
from collections import deque
from collections.abc import Callable, Collection
from queue import SimpleQueue
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpu.engine.sampler import SamplingParams
from xpu.engine.scores import Scores
from xpu.interop.array import Array

FinishReason: TypeAlias = Literal["stop", "length", "cancelled"]
TopLogprobs: TypeAlias = dict[int, float]
LogitsReader: TypeAlias = Callable[[int, Array], None]  # takes a position, and the rows from there

NO_SLOT = -1  # As a source, it gives a state of zeros.


class Constraint(Protocol):
    """Which tokens may come next in one output."""

    def advance(self, token_id: int) -> None: ...
    def mask(self) -> bytes:
        """A bit for each token id, as `sample` takes them."""

    def copy(self) -> Constraint:
        """One that goes on by itself from here."""


class Sequence:
    """Once it is submitted, only the engine's thread changes it. Any thread may read its output."""

    def __init__(
        self,
        prompt: NDArray[np.int32],
        params: SamplingParams,
        max_length: int,
        end_token_ids: Collection[int] = (),
        completes_stop: Callable[[int], bool] | None = None,
        constraint: Constraint | None = None,
        cache_salt: bytes = b"",
    ) -> None:
        """`completes_stop` hears each new token, and says whether the text ends with it.

        Sequences with different `cache_salt` share no page.
        """
        self.params = params
        self.prompt_length = len(prompt)
        self.max_length = max_length  # of the prompt and the output together
        self.end_token_ids = end_token_ids
        self.completes_stop = completes_stop
        self.constraint = constraint
        self.cache_salt = cache_salt

        # The output. A token has been delivered once it has a logprob.
        self.token_ids = array.array("i", prompt.tobytes())  # with the prompt's
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.last_index: int | None = None  # in the output; set before that token is delivered
        self.finish_reason: FinishReason | None = None
        if len(prompt) >= max_length:
            self.finish_reason = "length"
        self.error: BaseException | None = None
        self.is_done = False
        self.cached_tokens: int | None = None  # of the prompt, at its first admission
        self.model_tag: object = None  # of the weights that it runs on, once the engine knows

        # Waiting threads add a function here, which is called once.
        self.on_token: deque[Callable[[], None]] = deque()
        self.on_done: deque[Callable[[], None]] = deque()

        # Known tokens whose logits are still wanted, for a reader or for scores of the tokens
        # that follow them. They run even if their pages are cached.
        self.wanted_logits = range(0)
        self.logits_reader: LogitsReader | None = None
        self.scores: Scores | None = None

        # What the KV cache holds of it.
        self.num_computed = 0  # tokens whose keys and values are there, or are on their way
        self.block_tables: list[array.array[int]] = []  # its pages, for each window
        self.state_source = NO_SLOT  # has its recurrent state after `num_computed` tokens
        self.state_slot = NO_SLOT  # gets the state at the end of its next step
        self.page_hashes: list[bytes] = []  # of each full page's tokens, and all before them
        self.num_registered = 0  # pages that the prefix cache has been offered
        self.checkpoints: tuple[int, ...] = ()  # numbers of pages after which others may go on

        # What the sampler needs of it.
        self.pending_row: int | None = None  # of a token that so far only the device knows
        self.sampling_row = b""  # The first step that needs these two packs them.
        self.bias_words = b""
        self.mask: bytes | None = None  # of the constraint, for the next token, once it is known
        self.num_hashed = 0
        self.token_hash = 0  # of the first `num_hashed` tokens

    @property
    def num_tokens(self) -> int:
        """With a token that is pending."""
        return len(self.token_ids) + (self.pending_row is not None)

    @property
    def is_whole(self) -> bool:
        """Whether it has all its tokens, and all the logits that are wanted."""
        return self.finish_reason is not None and not self.wanted_logits

    @property
    def awaits_mask(self) -> bool:
        return self.constraint is not None and self.mask is None

    def resume(self, token_ids: list[int]) -> None:
        """Start the output with tokens that were made elsewhere. Call `want_scores` next."""
        for count, token_id in enumerate(token_ids):
            if self.finish_reason:
                raise ValueError(
                    f"resume has {len(token_ids)} tokens, but with these options the output ends "
                    f"after {count}; pass the prompt and the options that made them"
                )
            self.append(token_id)
            if self.constraint and not self.finish_reason:
                self.constraint.advance(token_id)

    def want_scores(self, *, of_prompt: bool) -> None:
        """Have the prefill find the logprobs of resumed tokens, and maybe of the prompt's."""
        first = 1 if of_prompt else self.prompt_length
        self.scores = Scores(first, len(self.token_ids), self.params.top_logprobs)
        self.wanted_logits = range(first - 1, len(self.token_ids) - 1)

    def add_scores(self, rows: NDArray[np.int32]) -> None:
        """Those that the next of the wanted logits give. Resumed tokens are delivered with them."""
        assert self.scores is not None
        start = self.wanted_logits.start + 1
        self.scores.fill(start, rows)
        self.wanted_logits = self.wanted_logits[len(rows) :]
        start, end = max(start, self.prompt_length), max(start + len(rows), self.prompt_length)
        for position, logprob in enumerate(self.scores.logprobs(start, end), start):
            self.deliver(logprob, self.scores.top_at(position))

    def append(self, token_id: int) -> None:
        """Add a token to the output, and see whether that ends it."""
        self.token_ids.append(token_id)
        if token_id in self.end_token_ids or (
            self.completes_stop and self.completes_stop(token_id)
        ):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"
        else:
            return
        self.last_index = len(self.token_ids) - self.prompt_length - 1

    def deliver(self, logprob: float, top_logprobs: TopLogprobs | None) -> None:
        """Show the next token of the output to its readers."""
        if top_logprobs is not None:
            self.top_logprobs.append(top_logprobs)
        self.logprobs.append(logprob)
        while self.on_token:
            self.on_token.popleft()()

    def wait(self) -> None:
        """In another thread: until it is done. If it has failed, this raises its error."""
        if not self.is_done:
            wakeups: SimpleQueue[None] = SimpleQueue()
            self.on_done.append(functools.partial(wakeups.put, None))
            if not self.is_done:  # It may have ended just before that.
                wakeups.get()
        if self.error:
            raise self.error

    def close(self, error: BaseException | None = None) -> None:
        """Nothing more will come. One that has not ended by itself counts as cancelled."""
        if len(self.token_ids) - self.prompt_length > len(self.logprobs):
            self.finish_reason = None  # It was resumed, and has not got that far again.
        self.finish_reason = self.finish_reason or "cancelled"
        self.error = error
        self.completes_stop = self.logits_reader = self.constraint = self.mask = None
        self.is_done = True
        for waiters in self.on_token, self.on_done:
            while waiters:
                waiters.popleft()()
