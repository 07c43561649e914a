"""What the cache holds of each sequence, and the prefix cache.

A full page never changes, so sequences that start alike share it. It is found by a SHA-256 of its
tokens and all those before them. When its last user has gone, it stays until its memory is needed.
"""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.engine.config import EngineConfig
from xpu.engine.kv_cache import PAGE_SIZE, KVCache
from xpu.engine.layout import CacheLayout, PageCounts, pages_for
from xpu.engine.limits import PageLimits
from xpu.engine.page_pool import PagePool
from xpu.engine.retention import FullAttention, RecurrentState, Retention, SlidingWindow
from xpu.engine.sequence import Sequence

_MIN_PAGES = 16
_MIN_STATE_SLOTS = 4


class Prefix(NamedTuple):
    """What is cached of a sequence's first tokens."""

    num_pages: int  # after which every layer can go on
    num_shared: int  # that an earlier text had too. They may lack a window or a state.


class BlockManager:
    def __init__(
        self,
        config: EngineConfig,
        layout: CacheLayout,
        caches: list[KVCache],
        limits: list[PageLimits],
    ) -> None:
        """`caches` and `limits` have an entry for each of the layout's groups."""
        self.pools: list[PagePool] = []
        self._groups = layout.groups
        self._lookahead_tokens = config.lookahead_tokens
        self._retentions: list[Retention] = []
        self._full: FullAttention | None = None  # If the model has such layers, they come first.
        self._states: RecurrentState | None = None
        self._checkpointed: list[SlidingWindow | RecurrentState] = []
        interval = pages_for(config.checkpoint_interval)
        for index, group in enumerate(layout.groups):
            min_pages = _MIN_STATE_SLOTS if group.is_recurrent else _MIN_PAGES
            pool = PagePool(caches[index], limits[index], min_pages)
            self.pools.append(pool)
            if group.is_recurrent:
                self._states = RecurrentState(pool, interval)
                self._checkpointed.append(self._states)
            elif group.window is not None:
                self._checkpointed.append(SlidingWindow(pool, index, group, interval))
            else:
                self._full = FullAttention(pool, index)
                self._retentions.append(self._full)
        self._retentions += self._checkpointed

        self._started: set[Sequence] = set()
        self._scores_by_hash: dict[bytes, NDArray[np.int32]] = {}  # of a cached page's tokens
        scores_by_hash = self._scores_by_hash
        self.pools[0].on_evict = lambda page_hash: scores_by_hash.pop(page_hash, None)

    @property
    def has_states(self) -> bool:
        return self._states is not None

    def page_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of its full pages, as far as their tokens are known."""
        hashes = sequence.page_hashes
        for index in range(len(hashes), len(sequence.token_ids) // PAGE_SIZE):
            tokens = sequence.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            previous = hashes[-1] if hashes else hashlib.sha256(sequence.cache_salt).digest()
            hashes.append(hashlib.sha256(previous + tokens.tobytes()).digest())
        return hashes

    def cached_prefix(self, sequence: Sequence, max_pages: int) -> Prefix:
        hashes = self.page_hashes(sequence)[:max_pages]
        num_shared = num_pages = self._full.num_cached(hashes) if self._full else len(hashes)
        # The last groups keep the least, and so say no soonest.
        while not all(each.can_resume(hashes, num_pages) for each in reversed(self._checkpointed)):
            num_pages -= 1
        return Prefix(num_pages, num_shared)

    def spare_pages(self, running: Collection[Sequence]) -> PageCounts:
        """What is left, once these have the pages that they will need soon."""
        lengths = list(map(self._length_soon, running))
        return [
            pool.num_available - sum(map(retention.future_pages, running, lengths))
            for pool, retention in zip(self.pools, self._retentions, strict=True)
        ]

    def spare_after(self, spare: PageCounts, sequence: Sequence, prefix: Prefix) -> PageCounts:
        """What is left of that, if this one starts too."""
        length = self._length_soon(sequence)
        pairs = zip(spare, self._groups, strict=True)
        left = [count - group.pages_for(length) for count, group in pairs]
        if self._full:
            left[0] += self._full.num_in_use(sequence.page_hashes[: prefix.num_pages])
        return left

    def share(self, sequence: Sequence, prefix: Prefix) -> None:
        """Start a sequence after its cached prefix."""
        self._started.add(sequence)
        for retention in self._retentions:
            retention.share(sequence, prefix.num_pages)
        sequence.num_registered = prefix.num_pages
        sequence.num_computed = prefix.num_pages * PAGE_SIZE
        # Another sample of this prompt goes on from its last page, and so does a chat's next turn
        # if the template rewrites the answer. Where two texts have parted, a third is likely to.
        prompt_pages = (sequence.prompt_length - 1) // PAGE_SIZE
        sequence.checkpoints = prefix.num_pages, prefix.num_shared, prompt_pages

    def allocate(self, sequence: Sequence, is_alone: bool) -> bool:
        """Give it what it needs to begin a page. If there is too little, it returns False."""
        self._register(sequence)  # The last token of the page before may have been pending.
        return all(retention.allocate(sequence, is_alone) for retention in self._retentions)

    def extend(self, sequence: Sequence, end: int) -> int:
        """Prepare a chunk up to `end`. It returns where the chunk has to end."""
        for retention in reversed(self._retentions):
            end = retention.extend(sequence, end)
        return end

    def keep_state(self, sequence: Sequence) -> bool:
        """Have its next step leave any state as it is. Without a spare slot, it returns False."""
        return self._states is None or self._states.keep(sequence)

    def advance(self, sequence: Sequence) -> None:
        """A step that brings it to `num_computed` was launched."""
        self._register(sequence)
        for retention in self._retentions:
            retention.advance(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence not in self._started:
            return
        self._started.remove(sequence)
        self._register(sequence)
        for retention in self._retentions:
            retention.release(sequence)
        sequence.block_tables.clear()
        sequence.num_computed = sequence.num_registered = 0

    def store_scores(self, sequence: Sequence) -> None:
        """Keep the logprobs of a scored text with its pages, for texts that start alike."""
        scores = sequence.scores
        if scores is None or scores.first != 1:
            return
        num_scored = sequence.wanted_logits.start + 1
        num_pages = min(num_scored // PAGE_SIZE, sequence.num_registered)
        for index in range(scores.num_stored_pages, num_pages):
            page_hash = sequence.page_hashes[index]
            known = self._scores_by_hash.get(page_hash)
            is_new = known is None or known.shape[1] < scores.rows.shape[1]
            if is_new and page_hash in self.pools[0].page_by_hash:
                rows = scores.rows[max(index * PAGE_SIZE - 1, 0) : (index + 1) * PAGE_SIZE - 1]
                self._scores_by_hash[page_hash] = rows.copy()
        scores.num_stored_pages = num_pages

    def restore_scores(self, sequence: Sequence) -> bytes | None:
        """Give it the stored logprobs that it wants next.

        It returns the hash of the full page whose logprobs it then still wants first, if any.
        """
        scores = sequence.scores
        if scores is None or scores.first != 1:
            return None
        first_page = (sequence.wanted_logits.start + 1) // PAGE_SIZE
        for index, page_hash in enumerate(self.page_hashes(sequence)[first_page:], first_page):
            end = (index + 1) * PAGE_SIZE
            if end > sequence.wanted_logits.stop + 1:
                break
            rows = self._scores_by_hash.get(page_hash)
            if rows is None or rows.shape[1] < scores.rows.shape[1]:
                return page_hash
            num_wanted = end - (sequence.wanted_logits.start + 1)
            sequence.add_scores(rows[len(rows) - num_wanted :])
        return None

    def set_limits(self, limits: list[PageLimits]) -> None:
        for pool, pool_limits in zip(self.pools, limits, strict=True):
            pool.set_limits(pool_limits)

    def reserve_any(self) -> bool:
        """Have every array exist. Without the memory, it returns False."""
        return all(pool.num_pages or pool.reserve(1) for pool in self.pools)

    def reserve_all(self) -> None:
        """Grow the cache to its limit now."""
        for pool in self.pools:
            pool.reserve(pool.num_available)

    def forget_prefixes(self) -> None:
        self._scores_by_hash.clear()
        for pool in self.pools:
            pool.forget_hashes()

    def clear(self) -> None:
        """Forget every prefix. If no page is in use, the memory goes too."""
        self.forget_prefixes()
        if not self._started:
            for pool in self.pools:
                pool.free_memory()

    def _length_soon(self, sequence: Sequence) -> int:
        return min(sequence.max_length, sequence.num_tokens + self._lookahead_tokens)

    def _register(self, sequence: Sequence) -> None:
        """Offer its newly filled pages to later sequences."""
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // PAGE_SIZE
        if num_full <= sequence.num_registered:
            return
        self.page_hashes(sequence)
        for retention in self._retentions:
            retention.register(sequence, range(sequence.num_registered, num_full))
        sequence.num_registered = num_full
