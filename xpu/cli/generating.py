"""The arguments that the commands for decoders share."""

from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

import typer

from xpu.cli import options

if TYPE_CHECKING:
    from xpu.models import Generator

Model = Annotated[str, typer.Argument(help="A model on the hub, or its folder.")]
MaxTokens = Annotated[int, typer.Option(metavar="N", help="The most tokens of an answer.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Keep the K likeliest.")]
TopP = Annotated[
    float | None, typer.Option(metavar="P", help="Keep the likeliest that add up to P.")
]
Seed = Annotated[int, typer.Option(help="Equal seeds give equal text on any machine.")]
Bits = Annotated[
    int | None, typer.Option(help="Of the weights: 8 or 4. By default 8, or a saved model's own.")
]
ContextLength = Annotated[
    int | None, typer.Option(metavar="N", help="The most tokens in all; by default the model's.")
]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="A smaller model that guesses the next tokens, or 'off'. By default they are guessed "
        "from the text. The output is the same.",
    ),
]


def draft_of(option: str | None) -> str | Literal[False] | None:
    """As `Generator` takes it."""
    return False if option == "off" else option


def load(
    model: str, bits: int | None, context_length: int | None, draft: str | None, device: str | None
) -> "Generator":
    from xpu.models import Generator

    return Generator(
        model, bits=bits, device=device, context_length=context_length, draft=draft_of(draft)
    )


class Sampling(TypedDict):
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int


def checked_sampling(
    max_tokens: int, temperature: float, top_k: int | None, top_p: float | None, seed: int
) -> Sampling:
    """Call it first, so that a bad option is refused before the model loads."""
    from xpu.engine.sampler import SamplingParams

    sampling = Sampling(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    SamplingParams(**sampling)
    if temperature == 0 and (top_k, top_p, seed) != (None, None, 0):
        options.warn("--top-k, --top-p and --seed do nothing without --temperature")
    return sampling
