"""Decoding with drafts, beside the same model with `draft=False`.

    python -m benchmarks.drafts [--only PATTERN] [--device cpu] [--large MODEL]

Acceptance is measured on real models only. Each call starts with an empty cache, so its time
includes the prompt, and a draft model's reading of it. The two sides take turns: by the call, or
on a CPU, where they should be about as fast, by the step.
"""

import functools
import gc
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import typer

from benchmarks.figure import Figure
from xpu.engine.core import EngineCore
from xpu.models import Completion, Generator

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECK_TITLE = "drafts: Llama 3 8B in 8 bits, a step that checks 8 tokens"

_ROUNDS = 3
_GPU_ROUNDS = 9  # A small model's round takes a tenth of a second there.
_CHECKED_TOKENS = 8
_PASSAGE = (
    "The harbour town woke slowly on the morning of the fair. Martha opened the bakery at five, as "
    "she had done for thirty years, and set the first loaves on the rack by the window. Across the "
    "square, the fishermen were already unloading crates of mackerel, while gulls argued over "
    "whatever fell on the stones. By seven the carpenters had raised the last of the stalls, and "
    "children were carrying paper lanterns up the hill to the school. Martha counted her trays "
    "twice, wrote the prices on a slate, and sent her nephew to borrow a second table from the "
    "inn. Nobody mentioned the clouds that were gathering beyond the lighthouse, although "
    "everybody had seen them, and Martha quietly moved the flour sacks away from the door."
)
_COPYING = f"Repeat this text exactly, but change the name Martha to Helen.\n\n{_PASSAGE}"
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me some advice on preparing for a job interview.",
    "What were the main causes of the French Revolution?",
)


class Task(NamedTuple):
    calls: list[list[str]]  # the messages of each call to `generate`
    max_tokens: int
    temperature: float = 0.0


class Row(NamedTuple):
    title: str
    task: Task
    model: str
    draft: str | None
    target: float


def _unguessable(batch_size: int) -> Task:
    """At this temperature, the text is nearly random."""
    messages = [f"Write story number {number}." for number in range(batch_size)]
    return Task([messages], max_tokens=128 if batch_size == 1 else 48, temperature=3.0)


def _unguessable_rows(title: str, model: str, draft: str | None, is_cpu: bool) -> Iterator[Row]:
    for size in 1, 16, 64 if is_cpu else 512:  # 16 is the largest batch that gets drafts.
        yield Row(f"{title}, unguessable, {size} at once", _unguessable(size), model, draft, 0.97)


def _rows(large: str, is_cpu: bool) -> Iterator[Row]:
    copying = Task([[_COPYING]], max_tokens=160)
    if is_cpu:
        yield Row("SmolLM2-1.7B, copying with small edits", copying, large, None, 1.8)
    else:
        yield Row("SmolLM2-135M, copying with small edits", copying, SMALL, None, 2.5)
        yield from _unguessable_rows("SmolLM2-135M", SMALL, None, is_cpu)
    yield from _unguessable_rows("SmolLM2-1.7B", large, None, is_cpu)
    drafted = "SmolLM2-1.7B drafted by the 135M"
    if is_cpu:
        chat = Task([[question] for question in _QUESTIONS], max_tokens=96)
        yield Row(f"{drafted}, greedy chat answers", chat, large, SMALL, 1.4)
    yield from _unguessable_rows(drafted, large, SMALL, is_cpu)


class Outcome(NamedTuple):
    completions: list[Completion]
    seconds: float


def _run(model: Generator, task: Task) -> Outcome:
    completions, seconds = [], 0.0
    for messages in task.calls:
        model.clear_cache()
        gc.collect()  # Else one side may pay for the other's garbage.
        start = time.perf_counter()
        completions += model.generate(
            [[{"role": "user", "content": message}] for message in messages],
            max_tokens=task.max_tokens,
            temperature=task.temperature,
            ignore_eos=bool(task.temperature),
        )
        seconds += time.perf_counter() - start
    return Outcome(completions, seconds)


def _run_step_by_step(models: list[Generator], task: Task) -> list[Outcome]:
    """A shared CPU's speed drifts by more from call to call than the few percent at stake.

    So the calls run at once, and one thread takes their engines' steps in turn. A side's time is
    that of its steps, which include all the work on drafts.
    """

    def run(model: Generator) -> Outcome:
        times = []

        def timed_step(core: EngineCore) -> None:
            start = time.perf_counter()
            EngineCore.step(core)
            times.append(time.perf_counter() - start)

        def take_turns(core: EngineCore) -> None:
            vars(core)["step"] = lambda: stepper.submit(timed_step, core).result()

        engine = model._parts.engine
        engine.between_steps(take_turns)
        completions, _ = _run(model, task)
        engine.between_steps(lambda core: delattr(core, "step"))
        return Outcome(completions, sum(times))

    with ThreadPoolExecutor(1) as stepper, ThreadPoolExecutor(len(models)) as callers:
        return list(callers.map(run, models))


def _measure(row: Row, drafting: Generator, plain: Generator, is_cpu: bool) -> Figure:
    """The first round plans the steps, and does not count."""
    ratios = []
    for index in range(1 + (_ROUNDS if is_cpu else _GPU_ROUNDS)):
        before = drafting.stats()
        order = [plain, drafting] if index % 2 else [drafting, plain]
        if is_cpu and row.target < 1:
            outcomes = _run_step_by_step(order, row.task)
        else:
            outcomes = [_run(model, row.task) for model in order]
        ours, our_seconds = outcomes[order.index(drafting)]
        theirs, their_seconds = outcomes[order.index(plain)]
        assert ours == theirs
        ratios.append(their_seconds / our_seconds)
    after = drafting.stats()
    num_tokens = after.output_tokens - before.output_tokens
    unit = (
        f"x no drafts, at {num_tokens / our_seconds:.1f} tokens/s, with "
        f"{after.accepted_tokens - before.accepted_tokens} of "
        f"{after.drafted_tokens - before.drafted_tokens} drafted tokens accepted in {num_tokens}"
    )
    return Figure(f"drafts: {row.title}", statistics.median(ratios[1:]), unit, row.target)


def figures(only: str, device: str, large: str = LARGE) -> Iterator[Figure]:
    @functools.lru_cache(1)
    def plain(model: str) -> Generator:
        return Generator(model, device=device, draft=False)

    @functools.lru_cache(1)
    def drafting(model: str, draft: str | None) -> Generator:
        return Generator(model, device=device, draft=draft)

    is_cpu = device.startswith("cpu")
    for row in _rows(large, is_cpu):
        if re.search(only, f"drafts: {row.title}"):
            yield _measure(row, drafting(row.model, row.draft), plain(row.model), is_cpu)


def checking_step() -> Figure:
    """On a GPU, with random weights. A bias makes every draft right, so only its cost counts.

    Such steps overlap, as plain ones do.
    """
    from benchmarks import seeded_llama  # It needs torch.

    prompt = [*seeded_llama.prompts(1, 1000)[0], *[7] * 24]

    def seconds_per_step(model: Generator, max_steps: int) -> tuple[Completion, float]:
        times = []
        for _ in range(1 + _ROUNDS):
            before = model.stats()
            request = model.submit(prompt, max_tokens=513, logit_bias={7: 100.0}, ignore_eos=True)
            next(iter(request))
            start = time.perf_counter()
            completion = request.result()
            seconds, after = time.perf_counter() - start, model.stats()
            num_steps = 512 - (after.accepted_tokens - before.accepted_tokens)
            times.append(seconds / num_steps)
        assert num_steps <= max_steps
        return completion, statistics.median(times[1:])

    theirs, plain_seconds = seconds_per_step(seeded_llama.llama(), 512)
    drafting = seeded_llama.seeded(seeded_llama.CONFIG, drafts=True)
    engine = drafting._parts.engine  # No public option limits a draft, which would have 16 tokens.
    engine.config = replace(engine.config, max_draft_tokens=_CHECKED_TOKENS)
    ours, seconds = seconds_per_step(drafting, 512 // _CHECKED_TOKENS + 8)  # A few only decode.
    assert ours == theirs
    del drafting, engine
    seeded_llama.release()
    return Figure(CHECK_TITLE, seconds / plain_seconds, "plain steps", 1.15, is_limit=True)


def main(only: str = "", device: str = "cpu", large: str = LARGE) -> None:
    """`large` may be a folder with that model saved, which loads faster."""
    for figure in figures(only, device, large):
        print(figure, flush=True)


if __name__ == "__main__":
    typer.run(main)
