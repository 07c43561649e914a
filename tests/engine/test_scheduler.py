"""What the scheduler decides, without a device."""

import sys

import pytest

from tests.support.decoders import sequence
from xpu.engine.block_manager import BlockManager
from xpu.engine.config import EngineConfig
from xpu.engine.kv_cache import AttentionCache
from xpu.engine.layout import CacheLayout
from xpu.engine.limits import PageLimits
from xpu.engine.scheduler import Scheduler


class Pages:
    """In place of a KVCache."""

    def __init__(self, max_pages):
        self.num_pages, self.max_pages = 0, max_pages

    def grow(self, num_pages):
        self.num_pages = num_pages if num_pages <= self.max_pages else self.num_pages
        return num_pages <= self.max_pages

    def free(self):
        self.num_pages = 0


def scheduler_with(pages=1 << 14, *, alone=None, retained=None, memory=1 << 20, **config):
    limits = PageLimits(pages, alone or pages, pages if retained is None else retained)
    config = {"max_batch_tokens": 4096, "overlaps_steps": False, "pads_to_tiles": True} | config
    config, layout = (
        EngineConfig(max_draft_tokens=0, **config),
        CacheLayout((AttentionCache(1, 32),), 1 << 20),
    )
    return Scheduler(config, BlockManager(config, layout, [Pages(memory)], [limits]))


def add(scheduler, first_token, length, max_tokens):
    scheduler.add(added := sequence([first_token] * length, max_tokens=max_tokens))
    return added


def take_step(scheduler):
    step = scheduler.schedule()
    sampled = step.decodes + [chunk.sequence for chunk in step.prefills if chunk.samples]
    scheduler.advance(step)
    for each in sampled:
        each.append(1)
        each.deliver(0.0, None)
        if each.finish_reason:
            scheduler.finish(each)
    return step


def run(scheduler):
    steps = []
    while scheduler.running or scheduler.waiting:
        steps.append(take_step(scheduler))
        assert len(steps) < 5000
    return steps


def num_prefilled(steps):
    return sum(chunk.end - chunk.start for step in steps for chunk in step.prefills)


def test_1024_sequences_decode_together():
    scheduler = scheduler_with()
    for k in range(1100):
        add(scheduler, k, 8, 20)
    assert max(len(step.decodes) for step in run(scheduler)) == 1024


@pytest.mark.parametrize(
    ("pages", "requests", "running"), [(135, 200, 128), (135, 133, 133), (160, 200, 160)]
)
def test_a_few_more_sequences_do_not_begin_a_tile_while_others_wait(pages, requests, running):
    scheduler = scheduler_with(pages)
    for k in range(requests):
        add(scheduler, k, 8, 20)
    assert max(len(step.decodes) for step in run(scheduler)) == running


def test_a_long_prompt_is_read_in_shrinking_chunks_while_others_decode():
    scheduler = scheduler_with()
    short, _ = add(scheduler, 1, 8, 100), take_step(scheduler)
    add(scheduler, 2, 30_000, 1)
    steps = [step for step in run(scheduler) if step.prefills]
    assert all(step.decodes == [short] for step in steps)
    sizes = [num_prefilled([step]) for step in steps]
    assert (sum(sizes), sizes[0], max(sizes[-5:]) <= 1024) == (30_000, 4080, True)


def test_requests_that_arrive_together_read_their_common_prefix_once():
    scheduler = scheduler_with()
    samples = [add(scheduler, 1, 1000, 2) for _ in range(64)]
    other = add(scheduler, 2, 100, 2)
    steps = run(scheduler)
    assert [chunk.sequence for chunk in steps[0].prefills] == [samples[0], other]
    assert [each.cached_tokens for each in samples] == [0] + [960] * 63
    assert num_prefilled(steps) == 1100 + 63 * 40


def test_a_last_token_after_cached_pages_decodes_unless_the_step_has_a_prefill():
    scheduler = scheduler_with()
    add(scheduler, 1, 129, 1), run(scheduler)
    again = add(scheduler, 1, 129, 1)
    assert take_step(scheduler)[:2] == ([again], [])
    add(scheduler, 1, 129, 1), add(scheduler, 1, 130, 1)
    assert [chunk.end - chunk.start for chunk in take_step(scheduler).prefills] == [1, 2]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = scheduler_with(8)
    for first_token in 1, 2, 1, 3:
        add(scheduler, first_token, 3 * 64 + 1, 1)
        run(scheduler)
    kept = [scheduler.blocks.cached_prefix(sequence([k] * 192), 3) for k in (1, 2, 3)]
    assert [prefix.num_pages for prefix in kept] == [3, 1, 3]


def test_the_newest_is_preempted_and_they_end_in_order():
    scheduler = scheduler_with(4, lookahead_tokens=0)
    sequences, order = [add(scheduler, k, 60, 130) for k in range(6)], []
    for each in sequences:
        each.on_done.append(lambda each=each: order.append(each))
    run(scheduler)
    assert (order, scheduler.counters.preemptions > 0) == (sequences, True)
    assert {len(each.logprobs) for each in sequences} == {130}


def test_with_its_lookahead_none_is_preempted():
    scheduler = scheduler_with(64)
    for k in range(30):
        add(scheduler, k, 100, 300)
    assert (num_prefilled(run(scheduler)), scheduler.counters.preemptions) == (3000, 0)


def test_memory_follows_the_tokens_in_use():
    scheduler = scheduler_with(retained=0)
    for k in range(50):
        add(scheduler, k, 1000, 5)
        run(scheduler)
    assert scheduler.blocks.pools[0].num_pages == 16
    scheduler.blocks.clear()
    assert scheduler.blocks.pools[0].num_pages == 0


def test_only_a_text_that_runs_alone_takes_more_than_the_shared_limit():
    scheduler = scheduler_with(4, alone=100)
    sequences = [add(scheduler, 1, 10, 10), add(scheduler, 2, 600, 30), add(scheduler, 3, 10, 10)]
    run(scheduler)
    assert [each.finish_reason for each in sequences] == ["length"] * 3
    assert scheduler.blocks.pools[0].num_pages == 10


@pytest.mark.parametrize(("length", "max_tokens"), [(1000, 1), (300, 100)])
def test_one_that_the_device_has_no_memory_for_fails_alone(length, max_tokens):
    scheduler = scheduler_with(memory=5)
    sizes = (100, 100), (length, max_tokens), (100, 100)
    sequences = [add(scheduler, k, *size) for k, size in enumerate(sizes)]
    run(scheduler)
    assert [len(each.logprobs) for each in sequences[::2]] == [100, 100]
    assert "out of memory for the KV cache" in str(sequences[1].error)
    assert scheduler.blocks.pools[0].num_used == 0


def test_a_step_does_no_more_work_with_ten_times_as_many_waiting():
    def calls_in_steps(num_waiting):
        scheduler, calls = scheduler_with(max_num_seqs=4), []
        for k in range(num_waiting):
            add(scheduler, k, 70, 3)
        sys.setprofile(lambda *event: calls.append(None))
        try:
            for _ in range(9):
                take_step(scheduler)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_in_steps(500) <= calls_in_steps(50) * 1.05


def test_a_cache_that_grows_fourfold_has_few_sizes():
    scheduler, sizes = scheduler_with(300), set()
    scheduler.blocks.set_limits([PageLimits(300, 300, 300, growth=4)])
    for k in range(30):
        add(scheduler, k, 640, 1)
        run(scheduler)
        sizes.add(scheduler.blocks.pools[0].num_pages)
    assert sizes == {16, 64, 256, 300}
