"""`xpu chat`: a conversation in the terminal."""

import contextlib
import importlib
import io
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from xpu.cli import generating, options

if TYPE_CHECKING:
    from xpu.models import Request
    from xpu.text.message import MessageDelta
    from xpu.text.tokenizer import Tokenizer

_HELP = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."


def chat(
    model: generating.Model,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message to start with.")
    ] = None,
    max_tokens: generating.MaxTokens = 2048,
    temperature: generating.Temperature = 0.0,
    top_k: generating.TopK = None,
    top_p: generating.TopP = None,
    seed: generating.Seed = 0,
    bits: generating.Bits = None,
    context_length: generating.ContextLength = None,
    draft: generating.Draft = None,
    device: options.DeviceId = None,
) -> None:
    """Talk to a model. Each line is a message, and earlier turns stay in its cache."""
    sampling = generating.checked_sampling(max_tokens, temperature, top_k, top_p, seed)
    generator = generating.load(model, bits, context_length, draft, device)
    if not generator.has_chat_template:
        raise ValueError(f"{model} has no chat template; use an instruction model, or xpu generate")
    start = [{"role": "system", "content": system}] if system else []
    messages = start
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            messages = start
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            prompt = generator.tokenizer.encode("prompt", asked).tolist()
            request = generator.submit(prompt, **sampling)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            options.warn(f"{error}. That message was left out; /clear starts again")
            continue
        content = _print_answer(_deltas(generator.tokenizer, prompt, request), request)
        messages = [*asked, {"role": "assistant", "content": content}]


def _lines() -> Iterator[str]:
    """The user's messages, without empty ones."""
    return _typed_lines() if sys.stdin.isatty() else _piped_lines()


def _piped_lines() -> Iterator[str]:
    """Each comes as soon as it has ended, so that a program can wait for the answer."""
    from xpu.files import texts

    is_empty = True
    while data := sys.stdin.buffer.readline(texts.MAX_BYTES + 1):
        if not json.detect_encoding(data).startswith("utf-8") or b"\0" in data:
            data += sys.stdin.buffer.read(texts.MAX_BYTES)  # In UTF-16, a byte ends no line.
        for line in texts.lines_in(io.BytesIO(data), "a message on the standard input"):
            if line.strip():
                is_empty = False
                yield line.strip()
    if is_empty:
        raise ValueError("the standard input is empty; pass a message on each line")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # With it, `input` has editing and a history.
    print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            print()
            return
        if line:
            yield line


def _deltas(
    tokenizer: "Tokenizer", prompt: list[int], request: "Request"
) -> Iterator["MessageDelta"]:
    from xpu.text.message_parser import MessageParser

    parser = MessageParser(tokenizer, prompt)
    for token in request:
        if token.id in tokenizer.eos_token_ids:
            yield parser.finish(token.id)
            return
        yield parser.add(token.id)
    yield parser.finish()


def _print_answer(deltas: Iterator["MessageDelta"], request: "Request") -> str:
    """It returns the content. Reasoning goes to the standard error."""
    pieces = []
    is_reasoning = False
    try:
        for delta in deltas:
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            is_reasoning |= bool(delta.reasoning)
            if is_reasoning and delta.content:
                print("\n", file=sys.stderr)
                is_reasoning = False
            pieces.append(delta.content)
            print(delta.content, end="", flush=True)
    except KeyboardInterrupt:
        request.cancel()
        if not sys.stdin.isatty():
            raise
    print()
    if request.result().finish_reason == "length":
        options.warn("the answer was cut at --max-tokens, or at the end of the context")
    return "".join(pieces)
