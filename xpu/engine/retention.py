"""Which pages a group of layers keeps of a sequence: all, those in a window, or one state.

A window or a state is worth caching only at a checkpoint: the end of a page from which a later
sequence is likely to go on. What lies between checkpoints goes stale as the sequence passes it.
"""

import array
from typing import Protocol

from xpu.core.integers import round_up
from xpu.engine.kv_cache import PAGE_SIZE
from xpu.engine.layout import Group, pages_for
from xpu.engine.page_pool import PagePool
from xpu.engine.sequence import NO_SLOT, Sequence

_GONE = 0  # in a block table, for a page that has left the window. No result depends on it.
_MIN_WINDOWS_PER_INTERVAL = 16  # so that checkpoints keep a small part of a long text


class Retention(Protocol):
    def share(self, sequence: Sequence, num_pages: int) -> None:
        """Start a sequence after so many cached pages."""

    def future_pages(self, sequence: Sequence, length: int) -> int:
        """How many more than now a sequence that has started holds at that length."""

    def allocate(self, sequence: Sequence, is_alone: bool) -> bool:
        """Give it what it needs to begin a page. If there is too little, it returns False."""

    def extend(self, sequence: Sequence, end: int) -> int:
        """Prepare a chunk up to `end`. It returns where the chunk has to end."""

    def advance(self, sequence: Sequence) -> None:
        """A step was launched. Let go of what no later one needs."""

    def register(self, sequence: Sequence, pages: range) -> None:
        """Offer these newly filled pages to later sequences."""

    def release(self, sequence: Sequence) -> None: ...


class FullAttention:
    """A sequence has pages for all its tokens, from its start on."""

    def __init__(self, pool: PagePool, table_index: int) -> None:
        self._pool = pool
        self._index = table_index

    def num_cached(self, hashes: list[bytes]) -> int:
        """From the first on."""
        cached = self._pool.page_by_hash
        return next((k for k, each in enumerate(hashes) if each not in cached), len(hashes))

    def num_in_use(self, hashes: list[bytes]) -> int:
        pool = self._pool
        return sum(pool.num_users(pool.page_by_hash[each]) > 0 for each in hashes)

    def share(self, sequence: Sequence, num_pages: int) -> None:
        pool = self._pool
        pages = [pool.acquire(pool.page_by_hash[each]) for each in sequence.page_hashes[:num_pages]]
        sequence.block_tables.append(array.array("i", pages))

    def future_pages(self, sequence: Sequence, length: int) -> int:
        return pages_for(length) - len(sequence.block_tables[self._index])

    def allocate(self, sequence: Sequence, is_alone: bool) -> bool:
        table = sequence.block_tables[self._index]
        count = pages_for(sequence.num_tokens) - len(table)
        if self._pool.reserve(count, pages_for(sequence.max_length) if is_alone else 0) < count:
            return False
        table.extend(self._pool.take() for _ in range(count))
        return True

    def extend(self, sequence: Sequence, end: int) -> int:
        """Only a chunk that runs ahead of its text may need a page."""
        table = sequence.block_tables[self._index]
        if end > len(table) * PAGE_SIZE and self._pool.reserve(1):
            table.append(self._pool.take())
        return min(end, len(table) * PAGE_SIZE)

    def advance(self, sequence: Sequence) -> None:
        pass

    def register(self, sequence: Sequence, pages: range) -> None:
        table = sequence.block_tables[self._index]
        for index in pages:
            table[index] = self._pool.offer(table[index], sequence.page_hashes[index])

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.block_tables[self._index]):  # A text's end is evicted first.
            self._pool.release(page)


class SlidingWindow:
    """A sequence gets pages a step at a time, and gives back those that have left the window."""

    def __init__(self, pool: PagePool, table_index: int, group: Group, interval: int) -> None:
        assert group.max_pages is not None
        self._pool = pool
        self._index = table_index
        self._group = group
        self._num_seen = group.max_pages - 1  # full pages that the first token of a page sees
        # A multiple of the interval, so that states are kept there too.
        self._interval = round_up(_MIN_WINDOWS_PER_INTERVAL * self._num_seen, interval)
        self._first_pages: dict[Sequence, int] = {}  # the first entry of its table that it holds

    def can_resume(self, hashes: list[bytes], num_pages: int) -> bool:
        """Whether the window of the token after so many pages is cached."""
        seen = hashes[max(num_pages - self._num_seen, 0) : num_pages]
        return all(each in self._pool.page_by_hash for each in seen)

    def share(self, sequence: Sequence, num_pages: int) -> None:
        pool = self._pool
        first = self._first_pages[sequence] = max(num_pages - self._num_seen, 0)
        seen = sequence.page_hashes[first:num_pages]
        pages = [pool.acquire(pool.page_by_hash[each]) for each in seen]
        sequence.block_tables.append(array.array("i", [_GONE] * first + pages))

    def future_pages(self, sequence: Sequence, length: int) -> int:
        num_held = len(sequence.block_tables[self._index]) - self._first_pages[sequence]
        return self._group.pages_for(length) - num_held

    def allocate(self, sequence: Sequence, is_alone: bool) -> bool:
        end = sequence.num_computed + 1
        max_pages_alone = self._group.pages_for(sequence.max_length) if is_alone else 0
        return self.extend(sequence, end, max_pages_alone) == end

    def extend(self, sequence: Sequence, end: int, max_pages_alone: int = 0) -> int:
        table = sequence.block_tables[self._index]
        count = self._pool.reserve(pages_for(end) - len(table), max_pages_alone)
        table.extend(self._pool.take() for _ in range(count))
        return min(end, len(table) * PAGE_SIZE)

    def advance(self, sequence: Sequence) -> None:
        table = sequence.block_tables[self._index]
        first = max(sequence.num_computed // PAGE_SIZE - self._num_seen, 0)
        for index in range(self._first_pages[sequence], first):
            page, table[index] = table[index], _GONE
            self._pool.release(page)
            if next_checkpoint(sequence, index, self._interval) > index + self._num_seen:
                self._pool.mark_stale(page)
        self._first_pages[sequence] = first

    def register(self, sequence: Sequence, pages: range) -> None:
        table = sequence.block_tables[self._index]
        for index in pages:
            table[index] = self._pool.offer(table[index], sequence.page_hashes[index])

    def release(self, sequence: Sequence) -> None:
        first = self._first_pages.pop(sequence)
        for page in reversed(sequence.block_tables[self._index][first:]):
            self._pool.release(page)


class RecurrentState:
    """A sequence updates its state in place, until a step ends where a page does.

    That state is cached under the page's hash. The next step reads it and writes another slot, so
    no state is ever copied.
    """

    def __init__(self, pool: PagePool, interval: int) -> None:
        self._pool = pool
        self._interval = interval
        self._latest: dict[Sequence, bytes] = {}  # cached only in case the text ends soon

    def can_resume(self, hashes: list[bytes], num_pages: int) -> bool:
        """Whether the state after so many pages is cached."""
        return num_pages == 0 or hashes[num_pages - 1] in self._pool.page_by_hash

    def share(self, sequence: Sequence, num_pages: int) -> None:
        if num_pages:
            slot = self._pool.page_by_hash[sequence.page_hashes[num_pages - 1]]
            sequence.state_source = sequence.state_slot = self._pool.acquire(slot)

    def future_pages(self, sequence: Sequence, length: int) -> int:
        return 1 - len(_slots_of(sequence))

    def allocate(self, sequence: Sequence, is_alone: bool) -> bool:
        pool, slot = self._pool, sequence.state_slot
        is_own = slot != NO_SLOT and pool.num_users(slot) == 1
        if is_own and not pool.is_cached(slot):
            return True
        if pool.reserve(1, max_pages_alone=int(is_alone)):
            sequence.state_slot = pool.take()
            return True
        if is_own:  # Every slot is in use, so the cached state has to go.
            pool.uncache(slot)
        return is_own

    def keep(self, sequence: Sequence) -> bool:
        """Have its next step write to another slot than it reads."""
        if sequence.state_slot == sequence.state_source and self._pool.reserve(1):
            sequence.state_slot = self._pool.take()
        return sequence.state_slot != sequence.state_source

    def extend(self, sequence: Sequence, end: int) -> int:
        checkpoint = next_checkpoint(sequence, sequence.num_computed // PAGE_SIZE, self._interval)
        return min(end, checkpoint * PAGE_SIZE)

    def advance(self, sequence: Sequence) -> None:
        if sequence.state_source not in (NO_SLOT, sequence.state_slot):
            self._pool.release(sequence.state_source)
        sequence.state_source = sequence.state_slot

    def register(self, sequence: Sequence, pages: range) -> None:
        if sequence.num_computed != pages.stop * PAGE_SIZE:
            return
        self.advance(sequence)
        pool, page_hash = self._pool, sequence.page_hashes[pages[-1]]
        previous = self._latest.pop(sequence, b"")
        if previous in pool.page_by_hash:
            pool.mark_stale(pool.page_by_hash[previous])
        is_checkpoint = next_checkpoint(sequence, pages[-1], self._interval) == pages.stop
        if not is_checkpoint and page_hash not in pool.page_by_hash:
            self._latest[sequence] = page_hash
        sequence.state_source = sequence.state_slot = pool.offer(sequence.state_slot, page_hash)

    def release(self, sequence: Sequence) -> None:
        for slot in _slots_of(sequence):
            self._pool.release(slot)
        sequence.state_source = sequence.state_slot = NO_SLOT
        self._latest.pop(sequence, None)


def next_checkpoint(sequence: Sequence, num_pages: int, interval: int) -> int:
    """The first one after so many pages. All three count pages."""
    later = [checkpoint for checkpoint in sequence.checkpoints if checkpoint > num_pages]
    return min([round_up(num_pages + 1, interval), *later])


def _slots_of(sequence: Sequence) -> set[int]:
    return {sequence.state_source, sequence.state_slot} - {NO_SLOT}
