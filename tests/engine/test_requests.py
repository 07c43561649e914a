"""Requests through Generator: submitting, resuming, cancelling, and the cache."""

import asyncio
import functools
import gc
import io
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import xpu
from tests.support import decoders
from tests.support.decoders import CONTEXT, END, START, ids
from xpu.cli import app, chat
from xpu.engine.kv_cache import PAGE_SIZE
from xpu.engine.model_runner import ModelRunner
from xpu.models import Generator
from xpu.models.wakeups import Wakeup
from xpu.signatures.attention import page_bytes

HOT = {"temperature": 3.0, "top_k": 99, "ignore_eos": True}
PAGE_BYTES = 4 * page_bytes(32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.write(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(cpu, folder):
    return Generator(folder, device=cpu)


def ask_engine(model, question):
    answers = []
    model._parts.engine.between_steps(lambda core: answers.append(question(core)))
    return answers[0]


def pages_in_use(model):
    return ask_engine(model, lambda core: core.scheduler.blocks.pools[0].num_used)


@pytest.fixture
def pause_after(model, monkeypatch):
    """The engine's thread halts at a request's nth token, until the second event is set."""
    reached, release = threading.Event(), threading.Event()

    def pause_after(count):
        deliver = decoders.Sequence.deliver

        def deliver_and_pause(sequence, *token):
            deliver(sequence, *token)
            if len(sequence.logprobs) == count:
                reached.set()
                release.wait(60)

        monkeypatch.setattr(decoders.Sequence, "deliver", deliver_and_pause)
        return reached, release

    yield pause_after
    release.set()


def test_tokens_join_to_the_result_in_any_way_of_reading_them(model):
    async def read(request):
        return [token async for token in request]

    options = {"max_tokens": 20, "top_logprobs": 3, "seed": 5, **HOT}
    tokens = list(request := model.submit("rain", **options))
    result = request.result()
    assert asyncio.run(read(model.submit("rain", **options))) == tokens == list(request)
    assert [token.id for token in tokens] == result.token_ids
    assert [token.logprob for token in tokens] == result.logprobs
    assert [token.top_logprobs for token in tokens] == result.top_logprobs
    assert "".join(token.text for token in tokens) == result.text
    assert (model.generate(["rain"], **options), result.prompt_token_ids) == (
        [result],
        [START, *b"rain"],
    )

    logprobs = xpu.log_softmax(model.logits(result.prompt_token_ids))[-1]
    best = np.argsort(-logprobs, kind="stable")[:3].tolist()
    assert list(result.top_logprobs[0].items()) == [(k, logprobs[k]) for k in best]


def test_a_completion_is_its_four_fields_and_pickles_with_the_rest(model):
    (result,) = model.generate(["rain"], max_tokens=2, top_logprobs=1)
    text, token_ids, logprobs, finish_reason = result
    copy = pickle.loads(pickle.dumps(result))
    assert copy == (text, token_ids, logprobs, finish_reason)
    assert type(copy) is type(result)
    for name in "top_logprobs", "prompt_token_ids", "cached_tokens", "receipt":
        assert getattr(copy, name) == getattr(result, name)


def test_threads_share_steps_and_get_what_they_would_alone(model, pause_after):
    def run(k):
        return model.generate([ids(5 + 31 * k)], seed=k, max_tokens=6, **HOT)[0]

    alone = [run(k) for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == alone

    reached, release = pause_after(1)
    requests = [model.submit(ids(5), max_tokens=900, **HOT)]
    reached.wait(60)
    requests += [model.submit(ids(9), max_tokens=900, **HOT) for _ in range(3)]
    release.set()
    next(iter(requests[-1]))
    assert ask_engine(model, lambda core: len(core.scheduler.running)) == 4


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_a_resumed_request_gives_the_rest_and_the_whole_result(model, count):
    options = {"max_tokens": 12, "top_logprobs": 2, "frequency_penalty": 1.0, **HOT}
    tokens = list(whole := model.submit(ids(60), **options))
    resumed = model.submit(ids(60), resume=[token.id for token in tokens[:count]], **options)
    assert list(resumed) == tokens[count:]
    assert resumed.result() == whole.result()
    assert resumed.result().top_logprobs == whole.result().top_logprobs


def test_a_stop_string_may_start_in_what_is_resumed(model, monkeypatch):
    decoders.dictate(monkeypatch, b"bbcd")
    result = model.submit("x", resume=[ord("b")], stop="bbc").result()
    assert (result.text, bytes(result.token_ids), result.finish_reason) == ("", b"bbc", "stop")


@pytest.mark.parametrize(
    ("resume", "message"),
    [([1, END, 2], "ends after 2"), ([1] * 5, "ends after 4"), ([260], "resume has the token id")],
)
def test_a_resume_that_the_request_could_not_have_written_is_refused(model, resume, message):
    with pytest.raises(ValueError, match=message):
        model.submit("x", resume=resume, max_tokens=4)


def test_end_tokens_can_be_added_and_ignored(model, monkeypatch):
    decoders.dictate(monkeypatch, [65, END, 66, 67])
    for options, expected in (
        ({"ignore_eos": True}, ("ABC", 4, "length")),
        ({"ignore_eos": True, "stop_token_ids": [66]}, ("A", 3, "stop")),
        ({"stop_token_ids": [66]}, ("A", 2, "stop")),
    ):
        (result,) = model.generate(["x"], max_tokens=4, **options)
        assert (result.text, len(result.token_ids), result.finish_reason) == expected


def test_a_cancelled_request_keeps_its_tokens_and_frees_its_pages(model, pause_after):
    (expected,) = model.generate([ids(100)], max_tokens=3, **HOT)
    reached, release = pause_after(3)
    request = model.submit(ids(100), max_tokens=900, **HOT)
    reached.wait(60)
    request.cancel()
    release.set()
    assert request.result() == expected._replace(finish_reason="cancelled")
    assert (len(list(request)), pages_in_use(model)) == (3, 0)


@pytest.mark.parametrize("start", [Generator.submit, Generator.stream])
def test_a_dropped_request_frees_its_pages(model, pause_after, start):
    reached, release = pause_after(2)
    request = start(model, ids(100), max_tokens=900, **HOT)
    reached.wait(60)
    del request
    release.set()
    assert pages_in_use(model) == 0


def test_a_request_outlives_its_model_and_the_thread_ends_with_both(cpu, folder):
    before = set(threading.enumerate())
    request = Generator(folder, device=cpu).submit("rain", max_tokens=9, **HOT)
    gc.collect()
    assert len(request.result().token_ids) == 9
    assert len(set(threading.enumerate()) - before) == 1
    del request
    gc.collect()
    assert not set(threading.enumerate()) - before


def test_a_later_turn_finds_the_earlier_ones_until_the_cache_is_cleared(model):
    prompt = ids(123)
    (first,) = model.generate([prompt], max_tokens=9, **HOT)
    turn = prompt + first.token_ids + ids(5)
    (cached,) = model.generate([turn], max_tokens=3, **HOT)
    model.clear_cache()
    assert ask_engine(model, lambda core: core.scheduler.blocks.pools[0].num_pages) == 0
    (fresh,) = model.generate([turn], max_tokens=3, **HOT)
    assert (cached, cached.cached_tokens, fresh.cached_tokens) == (fresh, 2 * PAGE_SIZE, 0)


def test_a_small_cache_refuses_what_cannot_fit_and_runs_the_rest(cpu, folder, model):
    small = Generator(folder, device=cpu, cache_bytes=2 * PAGE_BYTES + 9)
    assert small.cache_bytes == 2 * PAGE_BYTES
    running = small.submit(ids(100), max_tokens=9, **HOT)
    with pytest.raises(xpu.Error, match=r"prompt may reach 129 tokens.* at most 128 .*cache_bytes"):
        small.submit(ids(100), max_tokens=29)
    prompts = [ids(100), ids(60), ids(3)]
    expected = model.generate(prompts, max_tokens=9, **HOT)
    assert (small.generate(prompts, max_tokens=9, **HOT), running.result()) == (
        expected,
        expected[0],
    )


def test_a_request_that_meets_a_nan_fails_alone(cpu, tmp_path, model):
    tensors = load_file(decoders.write(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][259] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    faulty = Generator(tmp_path, device=cpu)
    options = {"max_tokens": 9, "logit_bias": {259: -100}, **HOT}
    good, bad = (faulty.submit(prompt, **options) for prompt in (ids(70), [*ids(70), 259]))
    for read in bad.result, lambda: list(bad):
        with pytest.raises(xpu.Error, match="logits for position 71 hold NaN"):
            read()
    assert ([good.result()], pages_in_use(faulty)) == (model.generate([ids(70)], **options), 0)


def test_a_shorter_context_changes_no_fingerprint(cpu, folder, model):
    short = pickle.loads(pickle.dumps(Generator(folder, device=cpu, context_length=8)))
    assert (short.context_length, model.context_length) == (8, CONTEXT)
    assert short.fingerprint == model.fingerprint
    assert short.generate([ids(5)], **HOT) == model.generate([ids(5)], max_tokens=3, **HOT)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"context_length": CONTEXT + 1}, ValueError, "made for at most 1200 tokens"),
        ({"context_length": 0}, ValueError, "context_length is 0"),
        ({"cache_bytes": 99}, ValueError, "cache_bytes is 99, but a page of 64 tokens takes"),
        ({"cache_bytes": "1G"}, TypeError, "cache_bytes must be an int"),
    ],
)
def test_a_bad_size_is_refused(cpu, folder, options, error, message):
    with pytest.raises(error, match=message):
        Generator(folder, device=cpu, **options)


def test_tokenize_gives_what_generate_reads_and_detokenize_spells_it(model):
    chat, values = [{"role": "user", "content": "é"}], {"name": "Ada"}
    (result,) = model.generate([chat], max_tokens=0, template_args=values)
    assert model.tokenize(chat, values) == result.prompt_token_ids
    assert model.detokenize(result.prompt_token_ids) == "<s>user: é\nAda:"


def test_the_chat_command_remembers_turns_until_it_is_cleared(model):
    def answer(*turns):
        roles = ("system", "user", "assistant", "user")
        chat = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        return model.generate([chat], max_tokens=5, temperature=3.0, top_k=99)[0].text

    options = ["--system", "Be.", "--max-tokens", "5", "--temperature", "3", "--top-k", "99"]
    typed = "a\r\n\nb\n/clear\nb\n/exit\nc\n"
    done = CliRunner().invoke(app, ["chat", model.name, *options], input=typed)
    first = answer("Be.", "a")
    expected = first, answer("Be.", "a", first, "b"), answer("Be.", "b")
    assert done.stdout_bytes.decode() == "\n".join(expected) + "\n"
    done = CliRunner().invoke(app, ["chat", model.name], input=" \n")
    assert "the standard input is empty" in str(done.exception)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_the_chat_command_takes_a_pipes_line_before_it_reads_on(monkeypatch, encoding):
    pipe = io.BytesIO("a\r\n\né\n".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(pipe))
    lines = chat._lines()
    assert next(lines) == "a"
    assert (pipe.tell() < len(pipe.getvalue())) == encoding.startswith("utf-8")
    assert list(lines) == ["é"]


def test_a_request_from_before_a_fork_takes_no_page_from_the_child(model, pause_after, monkeypatch):
    reached, release = pause_after(2)
    inherited = model.submit(ids(100), max_tokens=900, **HOT)
    reached.wait(60)
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        model.generate([ids(5)], max_tokens=1)
        inherited.cancel()
        assert pages_in_use(model) == 0
        assert len(inherited._sequence.block_tables[0]) == 2
    inherited.cancel()
    release.set()


def test_a_grammar_works_in_a_thread_that_outlives_the_main_one(model, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as when the main one ends
    assert model.generate(["x"], choices=["yes"])[0].text == "yes"


def test_a_call_after_the_thread_has_stopped_is_refused(cpu, folder):
    stopped = Generator(folder, device=cpu)
    stopped.clear_cache()
    stopped._parts.engine._worker().stop()  # as at exit
    for call in stopped.clear_cache, lambda: stopped.submit("x"):
        with pytest.raises(xpu.Error, match="Python is exiting"):
            call()


def test_a_panic_in_the_tokenizer_fails_only_its_request(model, monkeypatch):
    class Panic(BaseException):
        """As Rust's are."""

    def panic(token_id):
        raise Panic

    monkeypatch.setattr("xpu.models.generator._stop_check", lambda detokenizer: panic)
    good, bad = model.submit("x", max_tokens=9, **HOT), model.submit("x", stop="y", **HOT)
    with pytest.raises(Panic):
        bad.result()
    assert len(good.result().token_ids) == 9


def test_waiting_leaves_nothing_behind(model):
    async def abandon_a_wakeup():
        wakeup = Wakeup()
        waiting = asyncio.ensure_future(wakeup.wait())
        await asyncio.sleep(0)
        waiting.cancel()
        return wakeup, weakref.ref(asyncio.get_running_loop())

    wakeup, loop = asyncio.run(abandon_a_wakeup())
    wakeup.set()
    del wakeup
    gc.collect()
    assert loop() is None
    request = model.submit("x", max_tokens=1)
    assert request.result() == request.result() == request.result()
    assert len(request._sequence.on_done) <= 1


def test_it_warms_up_with_the_smallest_context_and_cache(cpu, folder):
    tiny = Generator(folder, device=cpu, context_length=2)
    tiny.set_cache_bytes(PAGE_BYTES)
    tiny.warm_up()
    assert (tiny.stats().total_pages, pages_in_use(tiny), tiny.stats().output_tokens) == (1, 0, 0)


def test_a_burst_that_finds_the_engine_idle_shares_its_first_step(model, monkeypatch):
    for name in "_FIRST_GAP_SECONDS", "_BURST_GAP_SECONDS", "_MAX_BURST_SECONDS":
        monkeypatch.setattr(f"xpu.engine.engine.{name}", 1)
    launch, num_prefills = ModelRunner.launch, []

    def count_and_launch(runner, step):
        num_prefills.append(len(step.prefills))
        return launch(runner, step)

    monkeypatch.setattr(ModelRunner, "launch", count_and_launch)
    requests = []
    for length in 3, 4, 5:
        requests.append(model.submit(ids(length), max_tokens=1))
        time.sleep(0.01)
    for request in requests:
        request.result()
    assert num_prefills == [3]


def test_no_burst_is_awaited_while_one_thread_makes_call_after_call(model, monkeypatch):
    model.generate([ids(3)], max_tokens=1)
    waits = []
    monkeypatch.setattr("xpu.engine.engine._Worker._rest_of_burst", lambda _: waits.append(1) or [])

    def num_waits(call):
        ask_engine(model, lambda core: None)  # It is then idle.
        waits.clear()
        call()
        return len(waits)

    generate = functools.partial(model.generate, [ids(3)], max_tokens=1)
    assert num_waits(generate) == 0
    assert num_waits(lambda: model.submit(ids(3), max_tokens=1).result()) == 1
    with ThreadPoolExecutor(1) as pool:
        assert num_waits(lambda: pool.submit(generate).result()) == 1
