"""`xpu generate`: a model's answer, as it is written."""

import json
import sys
from typing import Annotated

import typer

from xpu.cli import generating, options


def generate(
    model: generating.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Read from the standard input if it is left out.")
    ] = None,
    max_tokens: generating.MaxTokens = 256,
    temperature: generating.Temperature = 0.0,
    top_k: generating.TopK = None,
    top_p: generating.TopP = None,
    seed: generating.Seed = 0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this. It may be repeated.")
    ] = None,
    bits: generating.Bits = None,
    context_length: generating.ContextLength = None,
    draft: generating.Draft = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Go on from the prompt, without the chat template.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the text, token ids, logprobs and receipt.")
    ] = False,
    device: options.DeviceId = None,
) -> None:
    """Write a model's answer to a prompt."""
    from xpu.files import texts

    if prompt is None:
        prompt = "\n".join(texts.lines_in(sys.stdin.buffer, "the standard input"))
    if not prompt.strip():
        raise ValueError("PROMPT is empty; pass it as an argument, or on the standard input")
    sampling = generating.checked_sampling(max_tokens, temperature, top_k, top_p, seed)
    generator = generating.load(model, bits, context_length, draft, device)
    is_chat = generator.has_chat_template and not raw
    model_input = [{"role": "user", "content": prompt}] if is_chat else prompt
    if as_json:
        (completion,) = generator.generate([model_input], stop=stop or [], **sampling)
        print(json.dumps({**completion._asdict(), "receipt": completion.receipt}))
        return
    for piece in generator.stream(model_input, stop=stop or [], **sampling):
        print(piece, end="", flush=True)
    print()
