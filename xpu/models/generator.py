"""Generator: a decoder that writes the same tokens on every machine."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from xpu.core.arguments import integer
from xpu.engine import sequence as sequences
from xpu.engine.engine import Engine, Stats
from xpu.engine.sampler import SamplingParams, seeds_for
from xpu.engine.sequence import LogitsReader
from xpu.engine.warm_up import warm_up
from xpu.interop.array import Array
from xpu.loading.checkpoint import Checkpoint
from xpu.loading.saved_model import saved_context_length
from xpu.models import registry, saving
from xpu.models.drafting import load_draft, locate_draft
from xpu.models.model import Model
from xpu.models.options import Options, RequestOptions, check_options
from xpu.models.progress import progress
from xpu.models.recording_loader import RecordingLoader
from xpu.models.request import Completion, Request, Score
from xpu.models.updating import NamedArrays, update_weights
from xpu.models.verdict import Verdict
from xpu.models.verifying import verify
from xpu.models.weight_store import WeightStore
from xpu.runtime.device import Device
from xpu.text.detokenizer import Detokenizer
from xpu.text.grammar import GrammarSpec
from xpu.text.tokenizer import Prompt, TokenIds, Tokenizer

T = TypeVar("T")


class _Prepared(NamedTuple):
    request: Request
    sequence: sequences.Sequence


class _Parts(NamedTuple):
    tokenizer: Tokenizer
    engine: Engine
    store: WeightStore


class Generator(Model[_Parts]):
    """A decoder, such as a Llama, Gemma, Phi or Qwen, with weights of 8 or 4 `bits`.

    `model` is a hub name or a folder, with float safetensors or from `save`. A prompt is a string,
    a list of token ids or a list of chat messages. The requests of all threads share the device's
    steps and a KV cache of at most `cache_bytes`, and no result depends on the device or on other
    requests. Nor does it depend on `draft`: a smaller model with the same tokenizer that guesses
    the next tokens, None to guess them from the text itself, or False for no guesses.
    """

    _loader_class: ClassVar[type[RecordingLoader]] = RecordingLoader  # Another may make up weights.

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        bits: int | None = None,
        revision: str | None = None,
        device: Device | str | None = None,
        context_length: int | None = None,
        cache_bytes: int | None = None,
        draft: str | os.PathLike[str] | Literal[False] | None = None,
    ) -> None:
        if bits not in (8, 4, None):
            raise ValueError(f"bits is {bits!r}; it must be 8 or 4")
        self._has_drafts = draft is not False
        self._draft_source = locate_draft(draft)
        self._bits = None if bits is None else int(bits)
        self._max_context = _at_least("context_length", context_length, 2)
        self._cache_bytes = _at_least("cache_bytes", cache_bytes, 1)
        super().__init__(model, revision=revision, device=device)
        options = {
            "bits": self.weight_store.bits,
            "context_length": self._max_context,
            "cache_bytes": self._cache_bytes,
            "draft": self._draft_source.name if self._draft_source else draft,
        }
        self._options = tuple((name, value) for name, value in options.items() if value is not None)

    def _load(self, checkpoint: Checkpoint, device: Device) -> _Parts:
        max_context = self._max_context or saved_context_length(checkpoint)
        config = registry.read_decoder_config(checkpoint, max_context)
        context_length = max_context or config.context_length
        if context_length > config.context_length:
            raise ValueError(
                f"context_length is {context_length}, but the model was made for at most "
                f"{config.context_length} tokens; lower it, or leave it out"
            )
        tokenizer = Tokenizer(checkpoint, config.vocab_size, context_length)
        draft = load_draft(self._draft_source, tokenizer, device) if self._draft_source else None
        store = WeightStore(checkpoint, config, device, self._bits, self._loader_class)
        decoder, _, identity = store.current
        engine = Engine(
            decoder,
            config,
            context_length,
            device,
            self._cache_bytes,
            tag=identity,
            drafts=self._has_drafts,
            draft=draft,
        )
        return _Parts(tokenizer, engine, store)

    @property
    def fingerprint(self) -> str:
        """Of the weights, the settings and the tokenizer. Equal ones give equal bits anywhere.

        That of a saved model is computed from its codes, when it is first needed.
        """
        if self._loaded is None:  # It is a pickle's.
            return self._fingerprint
        return self.weight_store.current.identity.fingerprint.value()

    @property
    def source_fingerprint(self) -> str | None:
        """Of the model that a saved one was made from. None if it is not saved, or has changed."""
        origin = self.weight_store.current.identity.origin()
        return origin.fingerprint if origin else None

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._parts.tokenizer.context_length

    @property
    def cache_bytes(self) -> int:
        """The most memory that the KV cache takes for the requests that share it."""
        return self._parts.engine.cache_bytes

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of chat messages."""
        return self._parts.tokenizer.chat_template.exists

    def tokenize(
        self, prompt: Prompt, template_args: Mapping[str, object] | None = None
    ) -> list[int]:
        """The ids that `generate` would read for this prompt."""
        token_ids: list[int] = self._parts.tokenizer.tokenize(
            "prompt", prompt, template_args
        ).tolist()
        return token_ids

    def detokenize(self, token_ids: TokenIds) -> str:
        """The text of these ids, with their special tokens."""
        return self._parts.tokenizer.decode(token_ids, skip_special_tokens=False)

    def clear_cache(self) -> None:
        """Forget the cached prefixes. If no request is running, the cache's memory is freed."""
        self._parts.engine.clear_cache()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the quantized model to a new or empty folder, whole or not at all.

        `Generator(folder)` then gives this model's bits on any device, and quantizes nothing.
        """
        saving.save(self.weight_store, folder)

    def update_weights(self, named_arrays: NamedArrays) -> None:
        """Replace any of the checkpoint's tensors with floats of any library, on any device.

        It takes a dict, or pairs of a name and an array such as torch's `named_parameters()`. The
        model then has the bits and the fingerprint of a fresh load of those weights. Requests that
        were submitted before finish on the old ones. If it raises an error, nothing has changed.
        """
        parts = self._unshared_parts()
        update_weights(parts.store, parts.engine, named_arrays)

    def __getstate__(self) -> dict[str, object]:
        if self._loaded and self.weight_store.is_updated:
            raise TypeError(
                "a pickle names a model's files, and this model's weights were updated since; "
                "save it, and pickle Generator(folder)"
            )
        return super().__getstate__()

    def submit(
        self,
        prompt: Prompt,
        resume: TokenIds = (),
        *,
        seed: int = 0,
        template_args: Mapping[str, object] | None = None,
        **options: Unpack[Options],
    ) -> Request:
        """Start on a prompt, and return at once. The options are those of `generate`.

        `resume` has the first tokens of the output, made elsewhere with the same prompt and
        options. The request goes on from there, and its result is that of an unbroken run.
        """
        (seed,) = seeds_for(1, seed)
        checked = check_options(self.tokenizer, options, seed, None)
        return self.enqueue(self.tokenizer.encode("prompt", prompt, template_args), checked, resume)

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        seed: int | Sequence[int] = 0,
        template_args: Mapping[str, object] | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """A Completion for each prompt. `seed` is one for all, or a list of one for each.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `logit_bias`,
        `presence_penalty`, `frequency_penalty`, `repetition_penalty`, `top_logprobs`, `stop`,
        `stop_token_ids`, `ignore_eos`, and one of `json_schema`, `regex` and `choices`. Every
        prompt is checked before any work starts.
        """
        named = _named_prompts(prompts)
        seeds = seeds_for(len(named), seed)
        shared = check_options(self.tokenizer, options, 0, None)
        by_seed = {each: shared.with_seed(each) for each in set(seeds)}
        prepared = [
            self._prepare(name, self.tokenizer.encode(name, prompt, template_args), by_seed[each])
            for (name, prompt), each in zip(named.items(), seeds, strict=True)
        ]
        return self._run_all(prepared, Request.result, "Generating")

    def stream(
        self,
        prompt: Prompt,
        *,
        seed: int = 0,
        template_args: Mapping[str, object] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """The text that `generate` gives, in pieces of whole characters, as it is written."""
        return _pieces_of(self.submit(prompt, seed=seed, template_args=template_args, **options))

    def score(self, prompts: Iterable[Prompt], top_logprobs: int = 0) -> list[Score]:
        """The logprob of each token of each prompt, with the bits that generating reports.

        A prompt may fill the whole context. Prompts that start alike share that work.
        """
        tokenizer = self.tokenizer
        options = self.check_options(max_tokens=0, top_logprobs=top_logprobs)
        prepared = []
        for name, prompt in _named_prompts(prompts).items():
            token_ids = tokenizer.tokenize(name, prompt)
            token_ids = tokenizer.check_token_ids(name, token_ids, tokenizer.context_length)
            prepared.append(self._prepare(name, token_ids, options, scores_prompt=True))

        def score_of(request: Request) -> Score:
            request.result()
            return request.prompt_score()

        return self._run_all(prepared, score_of, "Scoring")

    def verify(self, receipt: Mapping[str, object] | str | bytes) -> Verdict:
        """Whether this model gives the answer of a `Completion.receipt`, or of its JSON.

        It reads the whole text in one pass. A malformed receipt raises ValueError.
        """
        while True:
            identity = self.weight_store.current.identity
            verdict = verify(self, identity, receipt)
            if self.weight_store.current.identity is identity:  # Else it may have read new weights.
                return verdict

    def logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """float32 `(tokens, vocab_size)`. Row i is for the token that follows token i."""
        tokenizer = self.tokenizer
        checked = tokenizer.check_token_ids("token_ids", token_ids, tokenizer.context_length)
        all_logits = np.empty((len(checked), tokenizer.vocab_size), np.float32)

        def keep(position: int, rows: Array) -> None:
            all_logits[position : position + len(rows)] = rows

        self.read_logits(checked, range(len(checked)), keep)
        return all_logits

    # The rest is xpu's own, for its server and its receipts.

    @property
    def tokenizer(self) -> Tokenizer:
        """xpu's own."""
        return self._parts.tokenizer

    @property
    def max_text_length(self) -> int:
        """xpu's own. The most tokens that fit both the context and `cache_bytes`."""
        return self._parts.engine.max_tokens

    @property
    def weight_store(self) -> WeightStore:
        """xpu's own."""
        return self._parts.store

    def check_options(
        self, *, seed: int = 0, grammar: GrammarSpec | None = None, **options: Unpack[Options]
    ) -> RequestOptions:
        """xpu's own. It compiles any grammar, which may take a while."""
        return check_options(self.tokenizer, options, seed, grammar)

    def enqueue(
        self,
        prompt_ids: TokenIds,
        options: RequestOptions,
        resume: TokenIds = (),
        *,
        cache_salt: bytes = b"",
        scores_prompt: bool = False,
    ) -> Request:
        """xpu's own. As `submit`. Requests with different `cache_salt` share no prefix."""
        tokenizer = self.tokenizer
        prompt = tokenizer.check_token_ids("prompt", prompt_ids, tokenizer.context_length)
        resumed = tokenizer.check_token_ids("resume", resume).tolist()
        prepared = self._prepare("prompt", prompt, options, resumed, cache_salt, scores_prompt)
        self._parts.engine.submit([prepared.sequence])
        return prepared.request

    def read_logits(self, token_ids: TokenIds, positions: range, reader: LogitsReader) -> None:
        """xpu's own. The engine's thread gives the reader these positions' logits, in blocks."""
        tokenizer, engine = self.tokenizer, self._parts.engine
        checked = tokenizer.check_token_ids("token_ids", token_ids, tokenizer.context_length)
        engine.check_length("token_ids", len(checked))
        assert not positions or 0 <= positions.start < positions.stop <= len(checked)
        sequence = sequences.Sequence(checked, SamplingParams(), max_length=len(checked))
        sequence.wanted_logits = positions
        sequence.logits_reader = reader
        try:
            engine.submit([sequence], caller_waits=True)
            sequence.wait()
        finally:
            engine.cancel(sequence)

    def set_cache_bytes(self, cache_bytes: int) -> None:
        """xpu's own. For a size that depends on what the weights have left free."""
        self._parts.engine.set_cache_bytes(cache_bytes)

    def warm_up(self) -> None:
        """xpu's own. Compile the kernels of every size of step."""
        warm_up(self._parts.engine, self.context_length)

    def stats(self) -> Stats:
        """xpu's own."""
        return self._parts.engine.stats()

    def _prepare(
        self,
        name: str,
        prompt: NDArray[np.int32],
        options: RequestOptions,
        resumed: list[int] | None = None,
        cache_salt: bytes = b"",
        scores_prompt: bool = False,
    ) -> _Prepared:
        tokenizer, engine = self.tokenizer, self._parts.engine
        params = options.params
        max_length = min(len(prompt) + params.max_tokens, tokenizer.context_length)
        engine.check_length(name, max_length)
        end_token_ids = frozenset(() if params.ignore_eos else tokenizer.eos_token_ids)
        new_detokenizer = functools.partial(tokenizer.detokenizer, prompt, options.stop)
        sequence = sequences.Sequence(
            prompt,
            params,
            max_length,
            end_token_ids=end_token_ids.union(params.stop_token_ids),
            completes_stop=_stop_check(new_detokenizer()) if options.stop else None,
            constraint=options.grammar.start(prompt) if options.grammar else None,
            cache_salt=cache_salt,
        )
        if resumed:
            sequence.resume(resumed)
        if resumed or scores_prompt:
            sequence.want_scores(of_prompt=scores_prompt)
        request = Request(engine, sequence, new_detokenizer, options)
        return _Prepared(request, sequence)

    def _run_all(
        self, prepared: list[_Prepared], outcome_of: Callable[[Request], T], title: str
    ) -> list[T]:
        """They arrive together. If one fails, or on Ctrl-C, the rest are cancelled."""
        outcomes = []
        try:
            self._parts.engine.submit([sequence for _, sequence in prepared], caller_waits=True)
            with progress(len(prepared), None, title) as advance:
                for request, _ in prepared:
                    outcomes.append(outcome_of(request))
                    advance(1)
        finally:
            for request, _ in prepared[len(outcomes) :]:
                request.cancel()
        return outcomes


def _named_prompts(prompts: Iterable[Prompt]) -> dict[str, Prompt]:
    if isinstance(prompts, str | bytes | set | dict) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be a list, not {type(prompts).__name__}; for one, pass [prompt]"
        )
    return {f"prompts[{index}]": prompt for index, prompt in enumerate(prompts)}


def _pieces_of(request: Request) -> Iterator[str]:
    try:
        for token in request:
            if token.text:
                yield token.text
    finally:
        request.cancel()


def _stop_check(detokenizer: Detokenizer) -> Callable[[int], bool]:
    """Only a request with stop strings needs its text while it runs."""

    def completes_stop(token_id: int) -> bool:
        detokenizer.add(token_id)
        return detokenizer.has_stopped

    return completes_stop


def _at_least(name: str, value: object, minimum: int) -> int | None:
    if value is None:
        return None
    number = integer(name, value)
    if number < minimum:
        raise ValueError(f"{name} is {number}; it must be at least {minimum}, or None")
    return number
