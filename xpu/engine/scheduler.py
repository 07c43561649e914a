"""Which tokens of which sequences the next step runs.

Every running sequence that has finished its prefill decodes one token. Chunks of prefill fill the
rest of the step, oldest first. When pages run out, the newest sequence gives its own up and waits
at the head of the queue, so the oldest one always goes on.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xpu.core.errors import OutOfMemory
from xpu.core.integers import cdiv
from xpu.engine.block_manager import BlockManager, Prefix
from xpu.engine.config import EngineConfig
from xpu.engine.kv_cache import PAGE_SIZE
from xpu.engine.sequence import Sequence

# Attending to about so many keys takes as long as the rest of a token's work. Tokens count for more
# in the budget as the context grows, so that a long prompt does not stall the others.
_KEYS_PER_TOKEN = 8192
_MAX_DEFERRED = 256  # waiting sequences that one step passes over


class Draft(NamedTuple):
    token_ids: tuple[int, ...] = ()
    masks: tuple[bytes, ...] = ()  # of the sequence's constraint, after each of them


class Chunk(NamedTuple):
    """The positions from `start` to before `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()  # the tokens at its last positions, if they are guesses
    draft_masks: tuple[bytes, ...] = ()
    # Guesses that are not checked yet, from the end of the text up to the one at `start`.
    assumed: tuple[int, ...] = ()

    @property
    def samples(self) -> bool:
        """Whether a new token follows. Ask before the step is launched."""
        return self.end - len(self.draft) == self.sequence.num_tokens < self.sequence.max_length

    @property
    def is_one_decode(self) -> bool:
        """Whether it is only the last token of a prompt, of which nothing more is wanted."""
        return self.end - self.start == 1 and self.samples and not self.sequence.wanted_logits


class Step(NamedTuple):
    decodes: list[Sequence]
    prefills: list[Chunk]
    # A step with drafts has a chunk for each sequence that decodes, and samples after every token.
    has_drafts: bool = False

    def sequences(self) -> list[Sequence]:
        return self.decodes + [chunk.sequence for chunk in self.prefills]


@dataclass
class Counters:
    """Totals so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


class Scheduler:
    def __init__(self, config: EngineConfig, blocks: BlockManager) -> None:
        self.blocks = blocks
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.counters = Counters()
        # It hears of each sequence that ends or is preempted.
        self.on_release: Callable[[Sequence], None] = lambda sequence: None
        self._config = config

    def add(self, sequence: Sequence) -> None:
        if sequence.is_whole:
            sequence.close()
        else:
            self.waiting[sequence] = None

    def finish(self, sequence: Sequence, error: BaseException | None = None) -> None:
        """A step that still has it may go on: the device runs steps in order."""
        if sequence.is_done:
            return
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.blocks.release(sequence)
        self.on_release(sequence)
        sequence.close(error)

    def schedule(self) -> Step:
        step = Step([], [])
        prefilling: list[Sequence] = []
        for sequence in list(self.running):
            if sequence not in self.running:  # An older one has preempted it.
                break
            num_tokens = sequence.num_tokens
            if sequence.num_computed < num_tokens - 1 or sequence.wanted_logits:
                chosen = prefilling
            elif num_tokens == sequence.max_length or sequence.awaits_mask:
                continue
            else:
                chosen = step.decodes
            if sequence.num_computed % PAGE_SIZE or self._allocate_or_preempt(sequence):
                chosen.append(sequence)

        max_tokens = self._config.max_batch_tokens
        num_decodes = self._config.padded_decodes(len(step.decodes), beside_prefill=True)
        budget = max(max_tokens - num_decodes, cdiv(max_tokens, 4))
        for sequence in prefilling:
            budget = self._add_chunk(step, sequence, budget)
        if self.waiting and budget:
            self._admit(step, budget)
        if step.prefills and all(chunk.is_one_decode for chunk in step.prefills):
            return Step(step.sequences(), [])  # A step without prefills has faster kernels.
        return step

    def with_drafts(self, step: Step, drafts: dict[Sequence, Draft]) -> Step:
        """A step of decodes, or one that checks these drafts in its place."""
        drafts = {each: draft for each, draft in drafts.items() if self.blocks.keep_state(each)}
        if not drafts:
            return step
        chunks = []
        for sequence in step.decodes:
            token_ids, masks = drafts.get(sequence, Draft())
            end = sequence.num_tokens + len(token_ids)
            chunks.append(Chunk(sequence, sequence.num_computed, end, token_ids, masks))
        return Step([], chunks, has_drafts=True)

    def can_run_ahead(self, step: Step) -> bool:
        """Whether the step after this one would have the same sequences."""
        return not self.waiting and len(self.running) == len(step.prefills)

    def ahead_of_text(self, chunks: list[Chunk]) -> Step | None:
        """A step of these, if there are pages for them. Nobody is preempted for a guess."""
        if chunks and all(
            self.blocks.extend(each.sequence, each.end) == each.end for each in chunks
        ):
            return Step([], chunks, has_drafts=True)
        return None

    def still_valid(self, step: Step) -> Step:
        """Of a step that ran ahead: the chunks that go on from where their sequences are now."""
        chunks = [
            chunk
            for chunk in step.prefills
            if chunk.sequence in self.running
            and chunk.sequence.num_computed == chunk.start
            and chunk.sequence.token_ids[chunk.start] == chunk.assumed[-1]
        ]
        return step._replace(prefills=chunks)

    def confirm(self, chunk: Chunk, num_accepted: int) -> None:
        """Note that a step has agreed with the first tokens of a chunk's draft."""
        num_rejected = len(chunk.draft) - num_accepted
        if num_rejected and self.blocks.has_states:
            return  # It still has its state from before the chunk, and goes on from there.
        chunk.sequence.num_computed = chunk.end - num_rejected
        self.blocks.advance(chunk.sequence)

    def advance(self, step: Step) -> None:
        """Note that a step without drafts was launched."""
        for sequence in step.decodes:
            sequence.num_computed += 1
            if sequence.num_computed % PAGE_SIZE <= 1:  # It has filled a page, or begun one.
                self.blocks.advance(sequence)
        for chunk in step.prefills:
            chunk.sequence.num_computed = chunk.end
            self.blocks.advance(chunk.sequence)

    def preempt_newest(self) -> Sequence:
        sequence, _ = self.running.popitem()
        self.blocks.release(sequence)
        self.on_release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.counters.preemptions += 1
        return sequence

    def _allocate_or_preempt(self, sequence: Sequence) -> bool:
        """Get what it needs to begin a page. It may be preempted itself."""
        while not self.blocks.allocate(sequence, is_alone=len(self.running) == 1):
            if len(self.running) == 1:
                self.finish(sequence, _out_of_memory(sequence))
                return False
            if self.preempt_newest() is sequence:
                return False
        return True

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        """It returns what is left of the budget."""
        if not budget or len(step.prefills) == self._config.max_num_prefills:
            return 0
        start = sequence.num_computed
        cost = 1 + round(start / _KEYS_PER_TOKEN)
        last = sequence.num_tokens - 1 if sequence.awaits_mask else sequence.num_tokens
        affordable = min(last, start + max(budget // cost, 1))
        end = self.blocks.extend(sequence, affordable)
        if end > start:
            step.prefills.append(Chunk(sequence, start, end))
        if end == affordable < last:
            return 0
        return max(budget - (end - start) * cost, 0)

    def _admit(self, step: Step, budget: int) -> None:
        """Start waiting sequences in order, while the step and the cache have room for them."""
        blocks = self.blocks
        spare_pages = blocks.spare_pages(self.running)
        being_filled = {
            page_hash
            for chunk in step.prefills
            for page_hash in blocks.page_hashes(chunk.sequence)[chunk.start // PAGE_SIZE :]
        }
        deferred: list[Sequence] = []
        while self.waiting and budget and len(deferred) < _MAX_DEFERRED:
            sequence = next(iter(self.waiting))
            if sequence.pending_row is not None or not self._has_slot(step):
                break
            unscored_page = blocks.restore_scores(sequence)
            if sequence.is_whole:
                self.finish(sequence)
                continue
            max_cached = _first_needed_position(sequence) // PAGE_SIZE
            prefix = blocks.cached_prefix(sequence, max_cached)
            missing_pages = sequence.page_hashes[prefix.num_pages : max_cached]
            if unscored_page in being_filled or not being_filled.isdisjoint(missing_pages):
                # After this step, it finds the pages that another sequence is filling.
                deferred.append(self.waiting.popitem(last=False)[0])
                continue
            left = blocks.spare_after(spare_pages, sequence, prefix)
            # So many like this one must fit.
            count = min(self._config.min_admitted(len(self.running)), len(self.waiting))
            pairs = zip(spare_pages, left, strict=True)
            has_room = all(count * (spare - after) <= spare for spare, after in pairs)
            if (self.running and not has_room) or not self._start(sequence, prefix):
                break
            spare_pages = left
            being_filled.update(sequence.page_hashes[prefix.num_pages :])
            budget = self._add_chunk(step, sequence, budget)
        for sequence in reversed(deferred):
            self.waiting[sequence] = None
            self.waiting.move_to_end(sequence, last=False)

    def _has_slot(self, step: Step) -> bool:
        config = self._config
        return (
            len(self.running) < config.max_num_seqs and len(step.prefills) < config.max_num_prefills
        )

    def _start(self, sequence: Sequence, prefix: Prefix) -> bool:
        self.blocks.share(sequence, prefix)
        if not self.blocks.allocate(sequence, is_alone=not self.running):
            self.blocks.release(sequence)
            if not self.running:
                self.finish(sequence, _out_of_memory(sequence))
            return False
        del self.waiting[sequence]
        self.running[sequence] = None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.num_computed, sequence.prompt_length)
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
        return True


def _first_needed_position(sequence: Sequence) -> int:
    """The first token that has to run, whatever is cached, because its logits are needed."""
    if sequence.wanted_logits:
        return sequence.wanted_logits.start
    return sequence.num_tokens - 1


def _out_of_memory(sequence: Sequence) -> OutOfMemory:
    return OutOfMemory(
        f"out of memory for the KV cache of {sequence.num_tokens} tokens; free some of the "
        "device's memory, shorten the prompt, or lower max_tokens"
    )
