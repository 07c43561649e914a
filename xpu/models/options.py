"""The options of one request, as users give them and once they are checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from xpu.engine.sampler import SamplingParams
from xpu.text.arguments import stop_strings
from xpu.text.grammar import Grammar, GrammarSpec, grammar_spec
from xpu.text.tokenizer import Tokenizer


class SamplingOptions(TypedDict, total=False):
    """docs/sampling.md and docs/generating.md have each one's meaning and default."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float
    logit_bias: Mapping[int, float]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    top_logprobs: int
    stop_token_ids: Collection[int]
    ignore_eos: bool


class Options(SamplingOptions, total=False):
    """How to generate, besides the seed."""

    stop: str | Sequence[str]
    json_schema: Mapping[str, object] | str | None
    regex: str | None
    choices: Sequence[str] | None


class RequestOptions(NamedTuple):
    params: SamplingParams
    stop: list[str]
    grammar_spec: GrammarSpec | None
    grammar: Grammar | None

    def with_seed(self, seed: int) -> "RequestOptions":
        return self._replace(params=replace(self.params, seed=seed))


def check_options(
    tokenizer: Tokenizer, options: Options, seed: int, grammar: GrammarSpec | None
) -> RequestOptions:
    for name in options:
        if name not in Options.__annotations__:
            known = ", ".join([*Options.__annotations__, "seed", "template_args"])
            raise TypeError(f"{name} is no option of generating; choose from {known}")
    options = options.copy()
    stop = stop_strings(options.pop("stop", ()))
    asked = grammar_spec(
        options.pop("json_schema", None), options.pop("regex", None), options.pop("choices", None)
    )
    sampling: SamplingOptions = options
    params = SamplingParams(seed=seed, **sampling)
    params.check_token_ids(tokenizer.vocab_size)

    spec = grammar or asked
    if spec is None:
        return RequestOptions(params, stop, None, None)
    endings = {
        "stop": stop,
        "stop_token_ids": params.stop_token_ids,
        "ignore_eos": params.ignore_eos,
    }
    for name, value in endings.items():
        if value:
            raise ValueError(
                f"{name} cannot be used with {spec.kind}, which decides where the output ends; "
                "leave one of them out"
            )
    return RequestOptions(params, stop, spec, tokenizer.compile_grammar(spec))
