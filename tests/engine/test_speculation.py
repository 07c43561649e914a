"""Drafts: what is drafted, when, and that no bit changes. The property tests have them too."""

import array
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.test_one_rule import CONSTRAINED, OPTIONS, Job, OddAfterEven, output_of
from tests.engine.toys import CYCLE, FULL, STATE, Toy, windowed
from tests.families.case import all_cases
from tests.support import decoders
from tests.support.decoders import CONTEXT, ids
from xpu.engine.batch import shape_of
from xpu.engine.config import EngineConfig
from xpu.engine.engine import Engine
from xpu.engine.masks import MaskFinder
from xpu.engine.model_runner import ModelRunner
from xpu.engine.prompt_lookup import PromptLookup
from xpu.engine.run_ahead import RunAhead
from xpu.engine.sampler import SamplingParams
from xpu.engine.sequence import Sequence
from xpu.engine.speculation import Drafter
from xpu.engine.step_costs import Load, StepCosts

CONFIG = EngineConfig(
    max_batch_tokens=512, overlaps_steps=False, pads_to_tiles=False, measures_steps=False
)


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr("xpu.engine.model_runner.jit", lambda function: function)


class Clock:
    """The engine's, which only its steps move. The device takes 1 for a step of one row."""

    def __init__(self, monkeypatch, config, row_cost, launch_cost=0):
        self.now = self.device_end = self.num_steps = 0
        launch = ModelRunner.launch

        def timed_launch(runner, step):
            self.now += launch_cost
            self.num_steps += 1
            cost = 1 + row_cost * (shape_of(step, config).num_tokens - 1)
            end = self.device_end = max(self.device_end, self.now) + cost
            launched = launch(runner, step)

            def wait():
                self.now = max(self.now, end)
                return launched.wait()

            return launched._replace(wait=wait)

        monkeypatch.setattr(ModelRunner, "launch", timed_launch)
        monkeypatch.setattr("xpu.engine.core.time", SimpleNamespace(perf_counter=lambda: self.now))


def run(engine, sequence):
    engine.submit([sequence])
    sequence.wait()
    return output_of(sequence), sequence.finish_reason


def test_a_draft_is_what_followed_the_last_tokens_most_recently():
    token_ids = array.array("i", [1, 2, 3, 4, 4, 1, 2, 3, 5, 6, 1, 2])
    lookup = PromptLookup(token_ids)
    assert not lookup.has_guess
    token_ids.append(3)
    lookup.catch_up()
    assert lookup.draft(7) == [5, 6, 1, 2, 3, 5, 6]


def lengths_drafted(prompt, output, num_seqs=1, costs=None):
    drafter = Drafter(CONFIG, MaskFinder(), None, has_states=False)
    drafter.costs = costs or drafter.costs
    sequences = [decoders.sequence(prompt, max_tokens=999) for _ in range(num_seqs)]
    drafter.propose(sequences)
    for sequence in sequences:
        sequence.token_ids.extend(output)
    return [len(draft.token_ids) for draft in drafter.propose(sequences).values()]


def test_drafts_grow_while_they_are_right_and_stop_when_they_are_wrong():
    text = list(range(70))
    misleading = [token for k in range(10, 40) for token in (0, 1, 2, k)]
    assert lengths_drafted(text, text[:3]) == [7]
    assert lengths_drafted(text, text[:30]) == [15]
    assert lengths_drafted(text, [*misleading, 0, 1, 2]) == []


def test_drafts_shrink_as_more_sequences_run():
    text = list(range(70))
    assert lengths_drafted(text, text[:3], num_seqs=16) == [1] * 16
    assert lengths_drafted(text, text[:30], num_seqs=8) == [3] * 8
    assert lengths_drafted(text, text[:30], num_seqs=17) == []


def test_drafts_follow_the_measured_costs_and_what_was_slow_is_tried_again_later():
    costs, text = StepCosts(CONFIG), list(range(70))
    load = Load(num_seqs=1, context_class=0, has_masks=False)
    for seconds in 9, 2, 2:
        costs.record_decodes(load, seconds)
    for num_rows in 8, 12, 16:
        costs.record("check", load, 20, num_rows)
    assert lengths_drafted(text, text[:30], costs=costs) == [15]  # One slow step does not count.
    for num_rows in 8, 12, 16:
        costs.record("check", load, 20, num_rows)
    assert costs.of("check", load, 8) == 10
    assert lengths_drafted(text, text[:30], costs=costs) == [5]
    for _ in range(4000):
        costs.count_step()
    assert lengths_drafted(text, text[:30], costs=costs) == [15]


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("overlaps_steps", [False, True])
@pytest.mark.parametrize(("row_cost", "min_speed"), [(0.01, 1.4), (0.3, 1.1), (1.0, 0.97)])
def test_drafts_save_time_or_lose_little_whatever_a_row_costs(
    cpu, monkeypatch, overlaps_steps, row_cost, min_speed
):
    toy = Toy((FULL,), cpu)
    config = replace(CONFIG, overlaps_steps=overlaps_steps, measures_steps=True)
    clock = Clock(monkeypatch, config, row_cost)
    run(Engine(toy, toy, CONTEXT, cpu, None, config), decoders.sequence([4], max_tokens=1100))
    assert 1100 / clock.now > min_speed


@pytest.mark.usefixtures("untraced")
def test_the_device_does_not_wait_for_the_host_while_drafts_are_right(cpu, monkeypatch):
    toy = Toy((windowed(20), FULL), cpu)
    config = replace(CONFIG, overlaps_steps=True, measures_steps=True)
    clock = Clock(monkeypatch, config, row_cost=0, launch_cost=0.5)
    sequence = decoders.sequence([7] * 9, max_tokens=1100, logit_bias={7: 100.0})
    run(Engine(toy, toy, CONTEXT, cpu, None, config), sequence)
    assert 1100 / 16 < clock.num_steps < clock.now < 1.1 * clock.num_steps < 110


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("overlaps_steps", [False, True])
@pytest.mark.parametrize("options", range(len(OPTIONS)))
def test_drafts_change_no_bit_under_any_option(cpu, options, overlaps_steps):
    toy = Toy((windowed(20), STATE, FULL), cpu)
    config = replace(CONFIG, overlaps_steps=overlaps_steps)
    drafting, plain = (
        Engine(toy, toy, CONTEXT, cpu, None, config, drafts=k) for k in (True, False)
    )
    job = Job(tuple(CYCLE * 5), options, seed=0, max_tokens=40)
    outputs = [run(engine, job.sequence()) for engine in (drafting, plain)]
    assert outputs[0] == outputs[1]
    assert drafting.stats().accepted_tokens > plain.stats().drafted_tokens == 0


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("options", range(len(OPTIONS)))
def test_steps_that_run_ahead_change_no_bit(cpu, monkeypatch, options):
    """Most of them are lost, and some begin a page."""
    monkeypatch.setattr(RunAhead, "pays", True)
    toy = Toy((windowed(20), FULL), cpu)
    config = replace(CONFIG, overlaps_steps=True, row_cost=0.1)
    drafting, plain = (
        Engine(toy, toy, CONTEXT, cpu, None, config, drafts=k) for k in (True, False)
    )
    jobs = [Job(tuple(CYCLE * count), options, seed=0, max_tokens=90) for count in (5, 6)]
    sequences = [job.sequence() for job in jobs]
    drafting.submit(sequences)
    for job, sequence in zip(jobs, sequences, strict=True):
        sequence.wait()
        expected = run(plain, job.sequence())
        assert (output_of(sequence), sequence.finish_reason) == expected
        assert run(drafting, job.sequence()) == expected
    assert drafting.stats().used_pages == 0


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("caches", [(FULL,), (STATE, FULL)])
def test_nothing_past_the_end_of_a_text_is_delivered_counted_or_cached(cpu, caches):
    toy, prompt = Toy(caches, cpu, weight=1), CYCLE * 6
    engine = Engine(toy, toy, CONTEXT, cpu, None, CONFIG)
    params = SamplingParams(max_tokens=20)
    (token_ids, _, _), reason = run(engine, Sequence(np.int32(prompt), params, 80, {CYCLE[1]}))
    stats = engine.stats()
    assert (token_ids, reason) == (CYCLE[:2], "stop")
    assert (stats.output_tokens, stats.drafted_tokens, stats.accepted_tokens) == (2, 3, 1)
    run(engine, later := decoders.sequence(CYCLE * 7, max_tokens=1))
    assert later.cached_tokens == 0


def test_a_draft_ends_before_a_token_that_its_grammar_refuses():
    prompt = [4, 5, 6, 7, 8, 10, 11, 12, 1, 4, 5]
    drafter, sequence = Drafter(CONFIG, MaskFinder(), None, False), decoders.sequence([*prompt, 6])
    sequence.constraint = OddAfterEven()
    odd, even = b"\xaa" * 36, b"\x55" * 36
    sequence.mask = odd
    assert drafter.propose([sequence]) == {sequence: ((7, 8), (even, odd))}
    assert sequence.constraint.last_token == 0


@pytest.mark.usefixtures("untraced")
def test_a_grammar_that_is_slow_to_look_ahead_only_loses_its_drafts(cpu):
    release, copies = threading.Event(), []

    class Stuck(OddAfterEven):
        def advance(self, token_id):
            release.wait(60)

    def stuck_copy():
        copies.append(Stuck())
        return copies[-1]

    toy, job = Toy((FULL,), cpu), Job(tuple(CYCLE * 7), CONSTRAINED, 0, 50)
    engine, slow = Engine(toy, toy, CONTEXT, cpu), job.sequence()
    slow.constraint.copy = stuck_copy
    output = run(engine, slow)
    release.set()
    assert (len(copies), engine.stats().drafted_tokens) == (1, 0)
    assert output == run(engine, job.sequence())


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_real_decoder_gives_the_same_bits_with_drafts(best, tmp_path, family):
    (case,) = (each for each in all_cases() if each.name == family)
    model, shape = decoders.load(case.write(tmp_path), best)
    config = replace(EngineConfig.for_device(best), measures_steps=False, draft_step_cost=0)
    engines = [Engine(model, shape, CONTEXT, best, None, config, drafts=k) for k in (True, False)]
    options = {"max_tokens": 24, "temperature": 10.0, "logit_bias": {7: 100.0, 8: 88.0}}
    prompt = ids(50) + [7] * 5
    drafted, plain = (run(engine, decoders.sequence(prompt, **options)) for engine in engines)
    stats = engines[0].stats()
    assert drafted == plain
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
