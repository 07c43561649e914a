"""A decoder's tokenizer: prompts to token ids, and token ids to text."""

import array
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpu.loading.checkpoint import Checkpoint
from xpu.loading.hub import library
from xpu.loading.towers import text_settings
from xpu.text import arguments
from xpu.text.chat_template import ChatTemplate
from xpu.text.detokenizer import Detokenizer
from xpu.text.grammar import Grammar, GrammarCompiler, GrammarSpec
from xpu.text.incremental import Vocabulary
from xpu.text.messages import Message, is_message
from xpu.text.tokenizer_config import TokenizerConfig, decoder_steps
from xpu.text.tokenizer_files import (
    blaming,
    can_encode_in_batches,
    readable,
    special_tokens,
    tokenizer_from,
)

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer]
Prompt: TypeAlias = str | TokenIds | Sequence[Message]

# A longer text is refused without being tokenized. No text has as many on average.
_MAX_CHARACTERS_PER_TOKEN = 32
_MIN_CHARACTER_LIMIT = 1 << 15  # An average says little of a few tokens.


class Tokenizer:
    """Any number of threads may share one. `context_length` is no part of the fingerprint."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, context_length: int) -> None:
        self.vocab_size = vocab_size  # the model's, which may have rows that no token uses
        self.context_length = context_length
        self._where = checkpoint.where("tokenizer.json")

        config = TokenizerConfig(checkpoint)
        with readable(checkpoint) as parts:
            parts |= config.overrides(parts)
            source = json.dumps(parts, sort_keys=True)
            self._backend = tokenizer_from(source)
            missing_tokens = config.missing_tokens(parts)
            added_token = library("tokenizers").AddedToken
            self._backend.add_tokens([added_token(**token._asdict()) for token in missing_tokens])
            self._backend.encode_special_tokens = config.split_special_tokens
            named_tokens = {
                name: token.content for name, token in config.named_tokens(parts).items()
            }
            self._decoder_steps = decoder_steps(parts)
            self._keeping_vocabularies: dict[frozenset[str], Vocabulary] = {}
            self._vocabularies = {
                skip: Vocabulary(self._backend, self._decoder_steps, skip, self._where)
                for skip in (True, False)
            }

        self.eos_token_ids = self._eos_token_ids(checkpoint, named_tokens.get("eos_token", ""))
        self.chat_template = ChatTemplate(checkpoint, config.settings, named_tokens)
        self._grammars = GrammarCompiler(self._vocabularies[True], vocab_size, self.eos_token_ids)

        fingerprint = checkpoint.fingerprint
        fingerprint.add(f"vocabulary {sorted(self.eos_token_ids)}", source.encode())
        fingerprint.add_setting("added_tokens", missing_tokens, released=[])
        fingerprint.add_setting("split_special_tokens", config.split_special_tokens, released=False)
        self.chat_template.add_to(fingerprint, special_tokens(config.settings))

    def _eos_token_ids(self, checkpoint: Checkpoint, eos_token: str) -> frozenset[int]:
        token_ids = [self._backend.token_to_id(eos_token)]
        config = checkpoint.settings("config.json", optional=True)
        generation_config = checkpoint.settings("generation_config.json", optional=True)
        for settings in (config, text_settings(config), generation_config):
            stated: int | list[int] = settings.get("eos_token_id", int | list, [])
            token_ids += stated if isinstance(stated, list) else [stated]
            if not all(isinstance(token_id, int | None) for token_id in token_ids):
                raise settings.refusal("eos_token_id", "token ids that are ints")
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def encode(self, name: str, prompt: object, template_args: object = None) -> NDArray[np.int32]:
        """The ids of a `Prompt` that leaves the context at least one token for the output.

        Errors call the prompt by its argument's `name`.
        """
        token_ids = self.tokenize(name, prompt, template_args)
        self._check_length(name, len(token_ids), self.context_length - 1)
        return token_ids

    def tokenize(
        self, name: str, prompt: object, template_args: object = None
    ) -> NDArray[np.int32]:
        """As `encode`, but the result may be empty or have more tokens than the context."""
        if template_args is None:
            template_args = {}
        if not isinstance(template_args, Mapping):
            raise TypeError(f"template_args must be a dict, not {type(template_args).__name__}")

        if isinstance(prompt, str):
            prompt = self.encode_text(name, prompt, add_special_tokens=True)
        elif isinstance(prompt, list | tuple) and prompt and is_message(prompt[0]):
            chat = self.chat_template.render(name, prompt, template_args)
            prompt = self.encode_text(name, chat, add_special_tokens=False)
        elif not isinstance(prompt, list | tuple | np.ndarray):
            hint = "; for one prompt pass [prompt]" if name.endswith("]") else ""
            raise TypeError(
                f"{name} must be a str, a list of token ids or a list of chat messages, not "
                f"{type(prompt).__name__}{hint}"
            )
        return self.check_token_ids(name, prompt)

    def encode_text(self, name: str, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > max(_MAX_CHARACTERS_PER_TOKEN * self.context_length, _MIN_CHARACTER_LIMIT):
            raise self._too_long(name, f"{len(text)} characters")
        if not arguments.text(name, text):
            return []
        with blaming(self._where):
            if can_encode_in_batches():  # That call lets other threads run meanwhile.
                (encoding,) = self._backend.encode_batch_fast(
                    [text], add_special_tokens=add_special_tokens
                )
            else:
                encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def check_token_ids(
        self, name: str, token_ids: object, max_tokens: int | None = None
    ) -> NDArray[np.int32]:
        """The ids in a new array. With `max_tokens` there must be from one to that many."""
        is_flat = getattr(token_ids, "ndim", 1) == 1
        if not isinstance(token_ids, list | tuple | np.ndarray) or not is_flat:
            raise TypeError(
                f"{name} must be a flat list of token ids, not {type(token_ids).__name__}"
            )
        if max_tokens is not None:
            self._check_length(name, len(token_ids), max_tokens)

        values = _unsigned_array(token_ids)
        if values is not None and values.max() < self.vocab_size:
            return values.astype(np.int32)

        # This slower way finds the first bad id, and serves a list of NumPy's scalars.
        for index, token_id in enumerate(token_ids):
            if isinstance(token_id, bool) or not isinstance(token_id, int | np.integer):
                kind = type(token_id).__name__
                raise TypeError(f"{name}[{index}] must be a token id, not {kind}")
            if not 0 <= token_id < self.vocab_size:
                raise ValueError(
                    f"{name} has the token id {token_id} at {index}, but the model's are from 0 to "
                    f"{self.vocab_size - 1}; use its own tokenizer"
                )
        return np.array(token_ids, np.int32)

    def _check_length(self, name: str, num_tokens: int, max_tokens: int) -> None:
        if num_tokens == 0:
            raise ValueError(f"{name} is empty; a model needs at least one token to go on from")
        if num_tokens > max_tokens:
            raise self._too_long(name, f"{num_tokens} tokens")

    def _too_long(self, name: str, size: str) -> ValueError:
        return ValueError(
            f"{name} has {size}, too many for the model's context of {self.context_length} "
            "tokens; shorten it"
        )

    def decode(self, token_ids: object, *, skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence. For one that continues a prompt, use `detokenizer`."""
        checked = self.check_token_ids("token_ids", token_ids)
        return self._vocabularies[skip_special_tokens].decode(checked.tolist())

    def spelling(self, token_id: int) -> str:
        """The token as tokenizer.json writes it."""
        return self._vocabularies[False].spelling(token_id)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. A special one is spelled out."""
        return self._vocabularies[False].token_bytes(token_id)

    def detokenizer(
        self,
        prompt_token_ids: TokenIds,
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        kept_tokens: frozenset[str] = frozenset(),
    ) -> Detokenizer:
        """A Detokenizer for the tokens that follow this prompt. It never skips `kept_tokens`."""
        vocabulary = self._vocabularies[skip_special_tokens]
        if kept_tokens and skip_special_tokens:
            if kept_tokens not in self._keeping_vocabularies:
                self._keeping_vocabularies[kept_tokens] = Vocabulary(
                    self._backend, self._decoder_steps, True, self._where, kept_tokens
                )
            vocabulary = self._keeping_vocabularies[kept_tokens]
        return Detokenizer(vocabulary.decoder_after(prompt_token_ids), stop)

    def special_token_id(self, text: str) -> int | None:
        """The id of the special token that is spelled so, if the model has one."""
        token_id: int | None = self._backend.token_to_id(text)
        if token_id is None or token_id >= self.vocab_size:
            return None
        return token_id if self._vocabularies[True].hidden_text[token_id] is not None else None

    def compile_grammar(self, spec: GrammarSpec) -> Grammar:
        """It raises ValueError for what cannot be enforced. The latest grammars are kept.

        The first call indexes the vocabulary, and holds the GIL for a part of that time.
        """
        return self._grammars.compile(spec)


def _unsigned_array(
    token_ids: Sequence[int] | NDArray[np.generic],
) -> NDArray[np.unsignedinteger] | None:
    """The ids without a loop in Python. It is None unless there are some, all plain integers."""
    if isinstance(token_ids, np.ndarray):
        has_integers = token_ids.size and token_ids.dtype.kind in "iu"
        return np.asarray(token_ids, np.uint64) if has_integers else None  # -1 becomes too large.
    if set(map(type, token_ids)) != {int}:
        return None
    try:
        return np.frombuffer(array.array("I", token_ids), np.uint32)
    except OverflowError:
        return None
