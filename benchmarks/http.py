"""What the HTTP server costs, beside the engine that it serves. Targets are for an H100.

`python -m benchmarks.http` runs it alone, and with `--model` on any model and device. The engine
and the server get the same prompts, and every streamed text must be the engine's.
"""

import contextlib
import gc
import itertools
import json
import os
import secrets
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.http_client import Plan, Stream
from xpu.models import Completion, Generator
from xpu.server import run
from xpu.server.access import Access
from xpu.server.app import create_app
from xpu.server.limits import Limits
from xpu.server.local import LocalBackend, ModelNames

_MIN_RATIO = 0.9
_MAX_ADDED_MS = 5
_NUM_LONE_REQUESTS = 100
_LONE_TOKENS = 2


class Load(NamedTuple):
    num_clients: int = 256
    input_length: int = 1000
    output_length: int = 1000


class Latency(NamedTuple):
    median: float  # in ms
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        return cls(*(1000 * np.percentile(seconds, [50, 99])).tolist())

    def __str__(self) -> str:
        return f"median {self.median:.2f} ms, 99th percentile {self.p99:.2f} ms"


class Report(NamedTuple):
    load: Load
    engine_rate: float  # in output tokens a second, with the prefill included
    server_rate: float
    first_token: Latency
    between_chunks: Latency
    tokens_per_chunk: float
    lone_engine: Latency
    lone_server: Latency

    @property
    def ratio(self) -> float:
        return self.server_rate / self.engine_rate

    @property
    def added_ms(self) -> float:
        return self.lone_server.median - self.lone_engine.median

    @property
    def met(self) -> bool:
        return self.ratio >= _MIN_RATIO and self.added_ms <= _MAX_ADDED_MS

    def __str__(self) -> str:
        load = self.load
        lines = (
            f"http, {load.num_clients} streams of {load.input_length} in and "
            f"{load.output_length} out, all sent at once{'' if self.met else ', MISSED'}",
            f"  {self.server_rate:.0f} tokens/s, which is {self.ratio:.3f} x the engine's "
            f"{self.engine_rate:.0f} (target: {_MIN_RATIO})",
            f"  first token: {self.first_token}",
            f"  between chunks, of {self.tokens_per_chunk:.2f} tokens: {self.between_chunks}",
            f"  a lone first token from the engine: {self.lone_engine}",
            f"  a lone first token from the server: {self.lone_server}",
            f"  the server adds {self.added_ms:.2f} ms (target: {_MAX_ADDED_MS})",
        )
        return "\n".join(lines)


class _Clients:
    """Processes of benchmarks/http_client.py."""

    def __init__(self, url: str, processes: list[subprocess.Popen[str]]) -> None:
        self._url = url
        self._processes = processes

    def stream(
        self, prompts: list[list[int]], max_tokens: int, is_concurrent: bool = True
    ) -> list[Stream]:
        options = {
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_salt": secrets.token_hex(),  # No earlier run's prefixes are found.
        }
        bodies = [json.dumps({"prompt": prompt, **options}) for prompt in prompts]
        share = -(-len(bodies) // len(self._processes)) if is_concurrent else len(bodies)
        plans = [
            Plan(self._url, bodies[start : start + share], is_concurrent)
            for start in range(0, len(bodies), share)
        ]
        self._ask([json.dumps(plan) for plan in plans])
        self._ask(["start"] * len(plans))
        answers = self._ask(["report"] * len(plans))
        return [Stream(*fields) for answer in answers for fields in json.loads(answer)]

    def _ask(self, lines: list[str]) -> list[str]:
        processes = self._processes[: len(lines)]
        for process, line in zip(processes, lines, strict=True):
            print(line, file=process.stdin, flush=True)
        answers = [process.stdout.readline() for process in processes if process.stdout]
        assert all(answers), "a client has failed"
        return answers


@contextlib.contextmanager
def _served(model: Generator) -> Iterator[_Clients]:
    """As `xpu serve` serves it, on a free port of the loopback address."""
    # FastAPI caches its routes' functions for good, and later rows need the model's memory.
    backend = LocalBackend(ModelNames("model"), weakref.proxy(model))
    app = create_app(backend, Access([], "127.0.0.1"), Limits())
    server = run.create_server(app, Limits())
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(run.listen("127.0.0.1", 0))
        url = f"{run.url_of(listener)}/v1/completions"
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        stack.callback(gc.unfreeze)
        run.tune_process()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        processes = []
        for _ in range(min(8, max(1, (os.cpu_count() or 1) // 2))):
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.http_client"],
                cwd=Path(__file__).parent.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
        yield _Clients(url, processes)


def _check(streams: list[Stream], completions: list[Completion]) -> None:
    for stream, completion in zip(streams, completions, strict=True):
        assert (stream.text, stream.num_tokens) == (completion.text, len(completion.token_ids))


def _lone_latencies(
    model: Generator, clients: _Clients, prompts: list[list[int]]
) -> tuple[Latency, Latency]:
    """Of the engine, and of the server."""
    waits, completions = [], []
    for prompt in prompts:
        start = time.monotonic()
        request = model.submit(prompt, max_tokens=_LONE_TOKENS, ignore_eos=True)
        next(iter(request))
        waits.append(time.monotonic() - start)
        completions.append(request.result())
    streams = clients.stream(prompts, _LONE_TOKENS, is_concurrent=False)
    _check(streams, completions)
    return Latency.of(waits), Latency.of([stream.arrivals[0] - stream.sent for stream in streams])


def measure(model: Generator, load: Load) -> Report:
    rng = np.random.default_rng(list(load))

    def prompts(count: int) -> list[list[int]]:
        shape = count, load.input_length
        token_ids: list[list[int]] = rng.integers(model.tokenizer.vocab_size, size=shape).tolist()
        return token_ids

    model.set_cache_bytes(model.cache_bytes)  # It takes the memory now, as a server does.
    model.warm_up()
    with _served(model) as clients:
        clients.stream(prompts(load.num_clients), max_tokens=min(load.output_length, 80))
        _lone_latencies(model, clients, prompts(3))

        batch, start = prompts(load.num_clients), time.monotonic()
        completions = model.generate(batch, max_tokens=load.output_length, ignore_eos=True)
        engine_seconds = time.monotonic() - start
        streams = clients.stream(batch, load.output_length)
        _check(streams, completions)
        lone_engine, lone_server = _lone_latencies(model, clients, prompts(_NUM_LONE_REQUESTS))

    num_tokens = load.num_clients * load.output_length
    first_sent = min(stream.sent for stream in streams)
    server_seconds = max(stream.arrivals[-1] for stream in streams) - first_sent
    pairs = [pair for stream in streams for pair in itertools.pairwise(stream.arrivals)]
    return Report(
        load=load,
        engine_rate=num_tokens / engine_seconds,
        server_rate=num_tokens / server_seconds,
        first_token=Latency.of([stream.arrivals[0] - stream.sent for stream in streams]),
        between_chunks=Latency.of([later - earlier for earlier, later in pairs] or [0]),
        tokens_per_chunk=num_tokens / sum(len(stream.arrivals) for stream in streams),
        lone_engine=lone_engine,
        lone_server=lone_server,
    )


def main(
    model: Annotated[str, typer.Option(help="By default Llama 3 8B's shape, on a GPU.")] = "",
    device: Annotated[str | None, typer.Option(help="For --model.")] = None,
    clients: int = 256,
    input_length: int = 1000,
    output_length: int = 1000,
) -> None:
    """Time the server beside its engine. Exits with 1 if a target is missed."""
    if model:
        generator = Generator(model, device=device, draft=False)
    else:
        from benchmarks.seeded_llama import llama  # It needs torch.

        generator = llama(8)
    report = measure(generator, Load(clients, input_length, output_length))
    print(report)
    if not report.met:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
