"""A draft model: its cache, its failures, when it runs, and Generator's `draft`."""

import json
import pickle
import random
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import xpu
from tests.engine.test_one_rule import check_schedule, lone_runner_of
from tests.engine.test_speculation import CONFIG, run
from tests.engine.test_windows_and_states import MODELS, chats
from tests.engine.toys import FULL, Toy
from tests.support import decoders, needs
from tests.support.checkpoints import put
from tests.support.decoders import CONTEXT, VOCABULARY, ids
from xpu.cli import app
from xpu.engine.acceptance import Acceptance
from xpu.engine.draft_model import DraftDecoder
from xpu.engine.engine import Engine
from xpu.engine.layout import CacheLayout
from xpu.engine.model_runner import ModelRunner
from xpu.engine.prompt_lookup import PromptLookup
from xpu.models import Generator

HOT = {"temperature": 30.0}  # The text then has no pattern to look up.


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr("xpu.engine.model_runner.jit", lambda function: function)


@pytest.fixture
def verdicts(monkeypatch):
    """Whether each guess of a draft model came true."""
    heard, record = [], Acceptance.record

    def listen(self, logprob, is_right):
        if self._parent:
            heard.append(is_right)
        record(self, logprob, is_right)

    monkeypatch.setattr(Acceptance, "record", listen)
    return heard


class Watched:
    """A toy that counts its steps and tokens, and whose logits may be spoiled."""

    def __init__(self, toy, spoil=lambda logits: logits):
        self.toy, self.caches, self.spoil = toy, toy.caches, spoil
        self.num_steps = self.num_tokens = 0

    def __call__(self, input_ids, batch, kv_cache):
        self.num_steps += 1
        self.num_tokens += int((np.asarray(batch.positions) >= 0).sum())
        return self.toy(input_ids, batch, kv_cache)

    def compute_logits(self, hidden_states):
        logits = self.spoil(np.asarray(self.toy.compute_logits(hidden_states)))
        return xpu.asarray(np.ascontiguousarray(logits), device=self.toy.device)


def engine_with(toy, draft, config=CONFIG, cache_bytes=None, context_length=CONTEXT):
    decoder = DraftDecoder(draft, CacheLayout(draft.caches, context_length), VOCABULARY)
    return Engine(toy, toy, CONTEXT, toy.device, cache_bytes, config, draft=decoder)


def plain_run(toy, sequence):
    return run(Engine(toy, toy, CONTEXT, toy.device, drafts=False), sequence)


def draft_pool(engine):
    pools = []
    engine.between_steps(lambda core: pools.extend(core.block_managers[1].pools))
    return pools[0]


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(
    ("name", "is_twin"), [*((name, True) for name in MODELS), ("all three", False)]
)
def test_every_request_gets_the_bits_of_a_lone_run(cpu, name, is_twin, verdicts, monkeypatch):
    """A twin of the target guesses wrong only if its cache or its sampling is wrong."""
    toy = Toy(MODELS[name], cpu)
    has_guess = PromptLookup.has_guess
    lone_run, counts = lone_runner_of(toy, toy, cpu), []
    for seed in range(40 if needs.THOROUGH else 3):
        # Toys repeat themselves, so most drafts would be looked up.
        monkeypatch.setattr(PromptLookup, "has_guess", has_guess if seed % 4 == 3 else False)
        draft = toy if is_twin else Toy(list(MODELS.values())[seed % len(MODELS)], cpu, weight=1)
        jobs = list(chats(random.Random(seed), 10, lone_run))[::-1]
        counts.append(check_schedule(seed, cpu, toy, toy, lone_run, jobs, (draft, draft)))
    assert sum(each.accepted_tokens for each in counts) > 0
    assert sum(verdicts) > 5
    assert all(verdicts) == is_twin


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("name", MODELS)
def test_a_draft_model_goes_on_rightly_after_a_wrong_guess(cpu, name, verdicts):
    """It is a twin that errs at a quarter of the positions."""

    def spoil(logits):
        is_spoiled = logits.max(1).view(np.int32) % 4 == 0
        return np.where(is_spoiled[:, None], np.roll(logits, 1, axis=1), logits)

    toy = Toy(MODELS[name], cpu)
    engine = engine_with(toy, Watched(toy, spoil))
    output = run(engine, decoders.sequence(ids(50), max_tokens=200, **HOT, top_k=20))
    assert output == plain_run(toy, decoders.sequence(ids(50), max_tokens=200, **HOT, top_k=20))
    assert 0.6 < np.mean(verdicts) < 0.95


@pytest.mark.usefixtures("untraced")
def test_its_cache_shares_prefixes_survives_preemption_and_is_cleared(cpu):
    toy = Toy((FULL,), cpu)
    draft = Watched(toy)
    engine = engine_with(toy, draft)
    prompts = [[*ids(640), token_id] for token_id in range(3)]
    together = [decoders.sequence(prompt, max_tokens=100, **HOT) for prompt in prompts]
    engine.submit(together)
    for sequence in together:
        sequence.wait()
    assert 640 < draft.num_tokens <= 640 + 3 * 100

    draft.num_tokens, preempted = 0, decoders.sequence(prompts[0], max_tokens=150, seed=1, **HOT)

    def preempt_midway(core):
        core.add(preempted)
        while len(preempted.logprobs) < 70:
            core.step()
        core.scheduler.preempt_newest()

    engine.between_steps(preempt_midway)
    preempted.wait()
    assert 130 < draft.num_tokens < 150 + 64
    assert draft_pool(engine).num_used == 0 < draft_pool(engine).num_pages
    engine.clear_cache()
    assert draft_pool(engine).num_pages == 0


def test_its_cache_counts_in_cache_bytes(cpu):
    toy, draft = Toy((FULL,) * 3, cpu), Toy((FULL,), cpu)
    engine = engine_with(toy, draft, cache_bytes=40 * FULL.bytes_per_page)
    assert (engine.cache_bytes, engine.max_tokens) == (40 * FULL.bytes_per_page, 640)
    engine.set_cache_bytes(8 * FULL.bytes_per_page)
    assert (draft_pool(engine).limits.shared, engine.max_tokens) == (2, 128)
    with pytest.raises(ValueError, match=f"{4 * FULL.bytes_per_page} in this model and its draft"):
        engine.set_cache_bytes(3 * FULL.bytes_per_page)


def refuse(logits):
    raise xpu.Error("the device refuses")


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("spoil", [lambda logits: logits * np.float32("nan"), refuse])
def test_a_draft_model_that_fails_only_stops_drafting(cpu, spoil):
    toy = Toy((FULL,), cpu)
    draft = Watched(toy, spoil)
    engine = engine_with(toy, draft)
    output = run(engine, decoders.sequence(ids(9), max_tokens=30, **HOT))
    assert output == plain_run(toy, decoders.sequence(ids(9), max_tokens=30, **HOT))
    assert (draft.num_steps, engine.stats().drafted_tokens) == (1, 0)


@pytest.mark.usefixtures("untraced")
def test_a_draft_model_stops_at_the_end_of_its_context(cpu):
    toy = Toy((FULL,), cpu)
    draft = Watched(toy)
    engine = engine_with(toy, draft, context_length=40)
    run(engine, decoders.sequence(ids(9), max_tokens=90, **HOT))
    assert 30 < draft.num_tokens <= 40
    assert engine.stats().output_tokens == 90


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("overlaps_steps", [False, True])
def test_a_useless_draft_model_seldom_runs_and_a_useful_one_comes_back(cpu, overlaps_steps):
    toy = Toy((FULL,), cpu)
    draft = Watched(toy, lambda logits: np.roll(logits, 1, axis=1))
    engine = engine_with(toy, draft, replace(CONFIG, overlaps_steps=overlaps_steps))
    run(engine, decoders.sequence(ids(9), max_tokens=1000, **HOT, top_k=9))
    num_drafted = engine.stats().drafted_tokens
    assert draft.num_steps * CONFIG.draft_model_cost + num_drafted * CONFIG.row_cost < 0.02 * 1000

    draft.spoil = lambda logits: logits
    run(engine, decoders.sequence(ids(9), max_tokens=300, **HOT))
    assert engine.stats().accepted_tokens > 150


@pytest.mark.usefixtures("untraced")
def test_trials_of_a_useless_draft_model_pay_for_the_time_that_they_really_take(cpu, monkeypatch):
    """Its prefills take far longer than the engine expects, as they do when they are planned."""
    toy = Toy((FULL,), cpu)
    draft = Watched(toy, lambda logits: np.roll(logits, 1, axis=1))
    launch, seconds = ModelRunner.launch, {"model": 0, "draft": 0}

    def timed_launch(runner, step):
        if runner.model is draft:
            runner.num_planned += bool(step.prefills)
            seconds["draft"] += 1 if step.prefills else 0.1
        else:
            seconds["model"] += 1
        return launch(runner, step)

    monkeypatch.setattr(ModelRunner, "launch", timed_launch)
    clock = SimpleNamespace(perf_counter=lambda: sum(seconds.values()))
    for module in "core", "speculation":
        monkeypatch.setattr(f"xpu.engine.{module}.time", clock)
    engine = engine_with(toy, draft, replace(CONFIG, measures_steps=True))
    for seed in range(8):
        run(engine, decoders.sequence(ids(9), max_tokens=128, **HOT, top_k=9, seed=seed))
        if seed == 1:  # By now it has learnt that the draft model does not pay.
            seconds.update(model=0, draft=0)
    assert 0 < seconds["draft"] < 0.015 * seconds["model"]


def test_texts_learn_from_each_others_guesses_until_they_have_their_own():
    shared = Acceptance()
    wrong, waiting, right = (Acceptance(shared) for _ in range(3))
    for _ in range(6):
        wrong.record(-3.0, is_right=False)
    assert wrong.rate < 0.1 < waiting.rate == shared.rate < 0.25
    assert waiting.rate_at(-3.0) < 0.15
    assert waiting.rate_at(0.0) == 0.9

    for _ in range(30):
        right.record(0.0, is_right=True)
    for _ in range(99):
        wrong.record(-3.0, is_right=False)
    assert wrong.rate < waiting.rate < 0.1 < 0.85 < right.rate


@pytest.mark.usefixtures("untraced")
def test_a_long_prompt_is_not_read_for_a_short_answer(cpu):
    toy = Toy((FULL,), cpu)
    draft = Watched(toy)
    run(engine_with(toy, draft), decoders.sequence(ids(1100), max_tokens=5, **HOT))
    assert draft.num_steps == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.write(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def eager(monkeypatch):
    """Drafts are made although the draft model is as slow as its target."""
    monkeypatch.setattr("xpu.engine.engine.EngineConfig.for_device", lambda device: CONFIG)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.3, "top_logprobs": 2},
        {"temperature": 1.0, "regex": "([a-f]{3} )+"},
        {"json_schema": {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 9}},
        {
            "temperature": 1.0,
            "logit_bias": dict.fromkeys(b"abcd", 50.0),
            "stop": ["abc", "dda", "cbb"],
        },
    ],
)
def test_a_generator_with_a_saved_draft_gives_the_same_receipt(cpu, folder, tmp_path, options):
    plain = Generator(folder, device=cpu, draft=False)
    plain.save(tmp_path / "saved")
    model = Generator(folder, device=cpu, draft=tmp_path / "saved")
    ours, theirs = (each.generate(["a", "bc"], max_tokens=40, **options) for each in (model, plain))
    assert ours == theirs
    assert [each.receipt for each in ours] == [each.receipt for each in theirs]
    assert model.fingerprint == plain.fingerprint
    stats = model.stats()
    assert stats.output_tokens == plain.stats().output_tokens
    assert stats.accepted_tokens > stats.output_tokens / 3


@pytest.mark.usefixtures("eager")
def test_a_draft_stays_through_a_pickle_warming_up_and_new_weights(cpu, folder):
    model = pickle.loads(pickle.dumps(Generator(folder, device=cpu, draft=folder)))
    plain = Generator(folder, device=cpu, draft=False)
    assert f"draft={str(folder)!r}" in repr(model)
    for each in model, plain:
        each.update_weights({"model.norm.weight": np.full(64, 1.5, np.float32)})
    options = {"max_tokens": 30, "temperature": 1.0, "ignore_eos": True}
    assert model.generate([ids(70)], **options) == plain.generate([ids(70)], **options)
    assert model.stats().drafted_tokens > 0


def test_warming_up_plans_the_steps_that_check_drafts(best, folder):
    model = Generator(folder, device=best, context_length=130, draft=folder)
    model.warm_up()
    planned = []
    engine = model._parts.engine
    engine.between_steps(lambda core: planned.extend(core._runner._planned))
    sizes = {shape.num_tokens for shape, _ in planned if shape.has_drafts}
    config = engine.config
    assert sizes == set(map(config.padded_draft_tokens, range(2, config.max_draft_tokens + 1)))
    plain = Generator(folder, device=best, draft=False)
    assert model.generate([[7] * 9], max_tokens=9) == plain.generate([[7] * 9], max_tokens=9)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_commands_take_a_draft(cpu, folder, command):
    def invoke(draft):
        arguments = [command, str(folder), f"--draft={draft}", "--max-tokens=9", "--device=cpu:0"]
        return CliRunner().invoke(app, arguments, input="Hi\n")

    drafted, plain = invoke(folder), invoke("off")
    assert (drafted.exit_code, plain.exit_code, drafted.stdout) == (0, 0, plain.stdout)
    assert "the draft model is './absent'" in str(invoke("./absent").exception)


def test_a_replica_loads_the_draft_that_the_server_names(cpu, folder, monkeypatch):
    needs.module("fastapi")
    from xpu.server.loading import load_backend
    from xpu.server.local import ModelNames
    from xpu.server.replicas.settings import pin_settings

    warmed = []
    monkeypatch.setattr(Generator, "warm_up", lambda model: warmed.append(repr(model)))
    monkeypatch.chdir(folder)
    pinned = [pin_settings(ModelNames(".", draft=each), 8, None, None) for each in (".", False)]
    monkeypatch.chdir(folder.parent)
    for settings in pinned:
        load_backend(settings.sources, device=cpu.id)
    assert [f"draft={str(folder)!r}" in warmed[0], "draft=False" in warmed[1]] == [True, True]


def test_a_draft_with_another_tokenizer_or_no_files_is_refused(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    put(other / "tokenizer.json", tokenizer)
    message = f"draft is {other}, which has another tokenizer: its token 97 is 'b'"
    with pytest.raises(ValueError, match=re.escape(message)):
        Generator(folder, device="numpy", draft=other)
    with pytest.raises(FileNotFoundError, match=r"the draft model is .* no such folder"):
        Generator(folder, device="numpy", draft=tmp_path / "missing")
