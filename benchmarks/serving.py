"""Many requests through one Generator of Llama 3 8B's shape on a GPU. Targets are for an H100.

Rates are output tokens a second, with the prefill included.
"""

import gc
import itertools
import random
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.figure import Figure
from benchmarks.seeded_llama import check, llama, prompts
from xpu.models import Generator


def _seconds(model: Generator, batch: list[list[int]], max_tokens: int) -> float:
    start = time.perf_counter()
    completions = model.generate(batch, max_tokens=max_tokens, ignore_eos=True)
    seconds = time.perf_counter() - start
    assert {len(completion.token_ids) for completion in completions} == {max_tokens}
    check(model, completions[len(batch) // 2])
    return seconds


def _offline(model: Generator, count: int, length: int, max_tokens: int) -> float:
    return count * max_tokens / _seconds(model, prompts(count, length), max_tokens)


def _one_text(model: Generator) -> float:
    return statistics.median(_offline(model, 1, 128, 256) for _ in range(3))


def _one_long_among_short(model: Generator) -> float:
    return 256 * 128 / _seconds(model, prompts(255, 128) + prompts(1, 30_000), 128)


def _threads_over_one_call(model: Generator) -> float:
    def in_threads(pool: ThreadPoolExecutor) -> float:
        batch, start = prompts(32, 128), time.perf_counter()
        generate = partial(model.generate, max_tokens=128, ignore_eos=True)
        results = list(pool.map(generate, [[prompt] for prompt in batch]))
        seconds = time.perf_counter() - start
        check(model, results[-1][0])
        return seconds

    with ThreadPoolExecutor(32) as pool:
        ratios = [_seconds(model, prompts(32, 128), 128) / in_threads(pool) for _ in range(9)]
    return statistics.median(ratios)


def _first_token_of_a_turn(model: Generator) -> float:
    (history,) = prompts(1, 16_384)
    model.generate([history], max_tokens=1)
    waits = []
    for turn in prompts(5, 32):
        start = time.perf_counter()
        request = model.submit(history + turn, max_tokens=2, ignore_eos=True)
        next(iter(request))
        waits.append(time.perf_counter() - start)
        completion = request.result()
        assert completion.cached_tokens == len(history)
    check(model, completion)
    return 1000 * statistics.median(waits)


def _samples_of_one_prompt(model: Generator) -> float:
    def seconds() -> float:
        batch, start = prompts(1, 4096) * 64, time.perf_counter()
        sample = partial(model.generate, max_tokens=32, temperature=1.0, ignore_eos=True)
        completions = sample(batch, seed=range(64))
        elapsed = time.perf_counter() - start
        assert sample(batch[:1], seed=63) == completions[-1:]
        return elapsed

    return 1000 * statistics.median(seconds() for _ in range(3))


def _longest_pause(
    model: Generator, meanwhile: Callable[[], object], top_logprobs: int = 0
) -> float:
    """Between two tokens of a stream.

    The heap is frozen meanwhile, as `xpu serve` freezes it. A full collection of the objects of
    torch and transformers would stop every thread for 0.3 s or more.
    """
    gc.freeze()
    stream = model.submit(
        prompts(1, 128)[0], max_tokens=20_000, ignore_eos=True, top_logprobs=top_logprobs
    )
    times: list[float] = []

    def listen() -> None:
        times.extend(time.perf_counter() for _ in stream)

    next(iter(stream))
    listener = threading.Thread(target=listen)
    listener.start()
    meanwhile()
    stream.cancel()
    listener.join()
    gc.unfreeze()
    check(model, stream.result())
    return 1000 * max(later - earlier for earlier, later in itertools.pairwise(times))


def _pause_for_a_long_prompt(model: Generator) -> float:
    batch = prompts(1, 30_000)
    return _longest_pause(model, lambda: model.generate(batch, max_tokens=1))


def _small_bursts(model: Generator, seed: int) -> None:
    """Their steps take a few milliseconds."""
    rng = random.Random(seed)
    for _ in range(25):
        count = rng.choice([1, 2, 3, 6, 12, 24, 48])
        batch = prompts(count, rng.randint(1, 600 // count))
        model.generate(batch, max_tokens=3, ignore_eos=True)


def _pause_for_planning(model: Generator) -> float:
    """No earlier step has had top logprobs beside a decode, so each shape here is planned anew."""
    return _longest_pause(model, partial(_small_bursts, model, seed=1), top_logprobs=1)


def _warm_up(model: Generator) -> None:
    """Compile the kernels for every number of rows, and let the cache grow."""
    model.warm_up()
    _longest_pause(model, partial(_small_bursts, model, seed=0))
    model.generate(prompts(1024, 128), max_tokens=8, ignore_eos=True)
    model.generate(prompts(1, 30_000) + prompts(200, 2), max_tokens=12, ignore_eos=True)


# The targets for 1024 requests are just past what NVIDIA publishes for TensorRT-LLM in FP8.
_ROWS: tuple[tuple[str, Callable[[Generator], float], str, float], ...] = (
    ("one text", _one_text, "tokens/s", 327),
    ("1024 x 128 in, 128 out", lambda model: _offline(model, 1024, 128, 128), "tokens/s", 28_400),
    ("255 x 128 and 30,000 in, 128 out", _one_long_among_short, "tokens/s", 10_000),
    ("32 threads", _threads_over_one_call, "x one call", 0.9),
    ("first token of a turn of 32 after 16,384", _first_token_of_a_turn, "ms", 20),
    ("64 samples of 4096 in, 32 out", _samples_of_one_prompt, "ms", 450),
    ("longest pause during a prefill of 30,000", _pause_for_a_long_prompt, "ms", 100),
    ("longest pause for planning", _pause_for_planning, "ms", 50),
    ("1024 x 2048 in, 128 out", lambda model: _offline(model, 1024, 2048, 128), "tokens/s", 3_460),
    ("1024 x 1000 in, 1000 out", lambda m: _offline(m, 1024, 1000, 1000), "tokens/s", 15_300),
)


def figures(only: str) -> Iterator[Figure]:
    """Of the rows whose names match the pattern."""
    rows = [row for row in _ROWS if re.search(only, f"serving, {row[0]}")]
    if rows:
        _warm_up(llama(8))
    for name, measure, unit, target in rows:
        yield Figure(f"serving, {name}", measure(llama(8)), unit, target)
