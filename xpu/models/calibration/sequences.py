"""The token sequences of a calibration: sampled by the model itself, or cut from a user's text."""

import contextlib
import itertools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xpu.files import texts
from xpu.models.calibration import prompts
from xpu.models.generator import Generator
from xpu.models.progress import progress
from xpu.text import arguments
from xpu.text.messages import Message
from xpu.text.tokenizer import Prompt

LENGTH = 256  # tokens in a sequence
NUM_FITTED = 64
NUM_HELD_OUT = 12

_MIN_PASSAGES = 8
_MIN_PASSAGE_CHARACTERS = 512
_MAX_PASSAGE_CHARACTERS = 32 * LENGTH
_CUT_WORD = re.compile(r"\A\S{0,32}\s+")
_FEW_TOKENS = 4096


class Sequences(NamedTuple):
    fitted: list[list[int]]
    probes: list[list[int]]  # They choose the weights that keep 8 bits.
    held_out: list[list[int]]  # They decide nothing, so the KL that is reported is theirs.

    @classmethod
    def split(cls, sequences: list[list[int]]) -> "Sequences":
        """The first ones are not fitted. Probes are run once for each weight, so they are short."""
        num_unfitted = max(len(sequences) * NUM_HELD_OUT // (NUM_FITTED + NUM_HELD_OUT), 2)
        num_probes = max(num_unfitted // 3, 1)
        probes = [sequence[: LENGTH // 2] for sequence in sequences[:num_probes]]
        return cls(sequences[num_unfitted:], probes, sequences[num_probes:num_unfitted])


def sample(model: Generator) -> Sequences:
    """No prompt of a fitted sequence starts one of the others."""
    kinds: list[list[Prompt]] = [list(prompts.PROSE), list(prompts.CODE)]
    if model.has_chat_template:
        kinds.append([_chat(model, content) for content in prompts.CHAT])
    mixed = [prompt for row in itertools.zip_longest(*kinds) for prompt in row if prompt]
    chosen = mixed[:NUM_HELD_OUT]
    chosen += itertools.islice(itertools.cycle(mixed[NUM_HELD_OUT:]), NUM_FITTED)

    length = min(LENGTH, model.context_length)
    starts = [model.tokenize(prompt)[: length - 1] for prompt in chosen]
    requests = []
    try:
        for seed, start in enumerate(starts):
            missing = length - len(start)
            requests.append(
                model.submit(start, seed=seed, temperature=1.0, max_tokens=missing, ignore_eos=True)
            )
        # They run side by side, so the one with the most to write shows the progress of all.
        slowest = int(np.argmin([len(start) for start in starts]))
        with progress(length - len(starts[slowest]), None, "Sampling text") as advance:
            for _ in requests[slowest]:
                advance(1)
        outputs = [request.result().token_ids for request in requests]
    finally:
        for request in requests:
            request.cancel()
    model.clear_cache()
    return Sequences.split([start + output for start, output in zip(starts, outputs, strict=True)])


def _chat(model: Generator, content: str) -> list[Message]:
    """The system prompt that some templates put in by default would fill a whole sequence."""
    chat: list[Message] = [{"role": "user", "content": content}]
    num_tokens = len(model.tokenize(chat))
    if num_tokens > LENGTH // 2:
        with_system: list[Message] = [{"role": "system", "content": prompts.SYSTEM}, *chat]
        with contextlib.suppress(ValueError):  # Not every template takes that role.
            if len(model.tokenize(with_system)) < num_tokens:
                return with_system
    return chat


def read_passages(path: Path) -> list[str]:
    """Passages from all over the file. None overlaps another."""
    records = texts.read(path, keeps_indents=True)
    text = "\n".join(
        arguments.text(f"line {record.line} of {path}", record.text)
        for record in records
        if record.text.strip()
    )
    count = min(len(text) // _MIN_PASSAGE_CHARACTERS, NUM_FITTED + NUM_HELD_OUT)
    if count < _MIN_PASSAGES:
        raise ValueError(
            f"{path} has {len(text)} characters of text, but calibration needs at least "
            f"{_MIN_PASSAGES * _MIN_PASSAGE_CHARACTERS}; add more, or leave --calibrate out"
        )
    spacing = len(text) // count
    size = min(spacing, _MAX_PASSAGE_CHARACTERS)
    starts = np.random.default_rng(0).permutation(count) * spacing
    return [_CUT_WORD.sub("", text[start : start + size]) for start in starts]


def tokenize(model: Generator, passages: list[str]) -> Sequences:
    length = min(LENGTH, model.context_length)
    tokenized = [model.tokenize(passage)[:length] for passage in passages]
    sequences = Sequences.split([sequence for sequence in tokenized if len(sequence) > 1])
    num_tokens = sum(map(len, sequences.fitted))
    if not num_tokens:
        raise ValueError("the text to calibrate on gives almost no tokens; use ordinary text")
    if num_tokens < _FEW_TOKENS:
        warnings.warn(
            f"the text gives only {num_tokens} tokens to fit; "
            "more text, or the model's own samples, would give better weights",
            stacklevel=2,
        )
    return sequences
