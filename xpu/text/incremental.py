"""Decoding a token at a time, with the result that the library gives for all of them at once.

A token has no text of its own. It may hold a part of a character, its leading space is dropped at
the start of a text, and with byte fallback it can spoil the tokens before it. There is a decoder
for each way in which a tokenizer does such things. A character that the prompt began and the
output completes belongs to the output.
"""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from xpu.text.tokenizer_files import JsonObject, blaming

if TYPE_CHECKING:
    import tokenizers

_PromptIds: TypeAlias = Sequence[int] | NDArray[np.integer]
_Value = TypeVar("_Value")

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte is written as itself, and the others as U+0100 and on, in order."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)).difference(printable))
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class _PerToken(dict[int, _Value]):
    """A table that computes a token's entry when it is first looked up."""

    def __init__(self, compute: Callable[[int], _Value]) -> None:
        self._compute = compute

    def __missing__(self, token_id: int) -> _Value:
        value = self[token_id] = self._compute(token_id)
        return value


class Vocabulary:
    """What the decoders know of each token. All requests and threads share it."""

    def __init__(
        self,
        backend: "tokenizers.Tokenizer",
        steps: list[JsonObject],
        skip_special_tokens: bool,
        where: str,
        kept_tokens: frozenset[str] = frozenset(),
    ) -> None:
        """`steps` are those of the decoder in tokenizer.json, which is `where`.

        `kept_tokens` are special tokens that are not skipped.
        """
        self._backend = backend
        self._skip_special_tokens = skip_special_tokens and not kept_tokens
        self._keeps_some = bool(kept_tokens)
        self._where = where
        added = backend.get_added_tokens_decoder().values()
        self._skipped = {token.content for token in added if token.special and skip_special_tokens}
        self._skipped -= kept_tokens

        kinds = [step["type"] for step in steps]
        self._has_byte_fallback = "ByteFallback" in kinds
        self._decoder_class: type[IncrementalDecoder] = WholeTextDecoder
        if kinds == ["ByteLevel"]:
            self._decoder_class = ByteLevelDecoder
        elif _depends_on_previous_token_only(steps):
            self._decoder_class = ContextDecoder
        self.is_byte_level = self._decoder_class is ByteLevelDecoder
        # Whether `token_bytes` holds. In other decoders a token's text depends on its neighbours.
        self.has_token_bytes = self.is_byte_level or (
            self._decoder_class is ContextDecoder
            and bool(kinds)
            and {"WordPiece", "BPEDecoder"}.isdisjoint(kinds)
        )

        # The spelling of a token that decoding leaves out, and None for any other.
        self.hidden_text = _PerToken(self._hidden_text)
        self.byte_level_bytes = _PerToken(self._byte_level_bytes)
        # The byte of a token such as <0x0A>, and no bytes for any other.
        self.fallback_byte = _PerToken(self._fallback_byte)
        self.text_alone = _PerToken(lambda token_id: self.decode([token_id]))

    def decoder_after(self, prompt_token_ids: _PromptIds) -> "IncrementalDecoder":
        return self._decoder_class(self, prompt_token_ids)

    def decode(self, token_ids: list[int]) -> str:
        if self._keeps_some:  # The library skips all special tokens or none.
            token_ids = [token_id for token_id in token_ids if self.hidden_text[token_id] is None]
        try:
            text: str = self._backend.decode(token_ids, self._skip_special_tokens)
        except BaseException:
            with blaming(self._where):  # Entering it costs as much as decoding a token.
                raise
        return text

    def spelling(self, token_id: int) -> str:
        """The token as tokenizer.json writes it."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text that is valid UTF-8."""
        if self.hidden_text[token_id] is not None:
            return b""
        if self.is_byte_level:
            return self._byte_level_bytes(token_id)
        if self.fallback_byte[token_id]:
            return self.fallback_byte[token_id]
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()

    def _hidden_text(self, token_id: int) -> str | None:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            return ""  # The model has more rows than the tokenizer has tokens.
        return token if token in self._skipped else None

    def _byte_level_bytes(self, token_id: int) -> bytes:
        if self.hidden_text[token_id] is not None:
            return b""
        token = self.spelling(token_id)
        try:
            return bytes(map(_BYTE_LEVEL_ALPHABET.__getitem__, token))
        except KeyError:  # An added token may be plain text.
            return token.encode()

    def _fallback_byte(self, token_id: int) -> bytes:
        match = _BYTE_TOKEN.fullmatch(self.spelling(token_id))
        return bytes.fromhex(match[1]) if match and self._has_byte_fallback else b""


def _depends_on_previous_token_only(steps: list[JsonObject]) -> bool:
    """Whether what a token adds to a text follows from it and the token before it."""
    tokens_are_joined = False
    for step in steps:
        kind = step["type"]
        if kind in ("Fuse", "ByteFallback"):
            tokens_are_joined = True
        elif kind == "Replace":
            if tokens_are_joined and len(step["pattern"].get("String", "")) != 1:
                return False
        elif kind == "Strip":
            if tokens_are_joined and (step is not steps[-1] or steps[-2]["type"] != "Fuse"):
                return False
            if tokens_are_joined and (step["start"] > 1 or step["stop"] > 0):
                return False
        elif tokens_are_joined or kind not in ("Metaspace", "WordPiece", "BPEDecoder"):
            return False
    return True


class IncrementalDecoder(ABC):
    """Each method returns the text to append, after `num_retracted` characters are taken back."""

    num_tentative = 0
    """How many characters at the end must wait. A later token may take only those back."""
    num_retracted = 0
    """Set by a call that takes characters back. The caller resets it."""

    def __init__(self, vocabulary: Vocabulary, prompt_token_ids: _PromptIds) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def step(self, token_id: int) -> str:
        """Add a token that is not hidden."""

    @abstractmethod
    def extend(self, token_ids: list[int]) -> str:
        """Add any tokens. It may keep back text that `step` would give tentatively."""

    @abstractmethod
    def finish(self) -> str:
        """End the text. Nothing is tentative afterwards."""


class ByteLevelDecoder(IncrementalDecoder):
    """Every token is bytes, and the text is their UTF-8, as in GPT-2, Llama 3 and Qwen."""

    def __init__(self, vocabulary: Vocabulary, prompt_token_ids: _PromptIds) -> None:
        self.vocabulary = vocabulary
        self._bytes_of = vocabulary.byte_level_bytes
        tail = b""
        for token_id in reversed(prompt_token_ids):
            tail = self._bytes_of[int(token_id)] + tail
            if len(tail) >= 3:  # An incomplete character has at most three bytes.
                break
        _, num_used = codecs.utf_8_decode(tail, "replace", False)
        self._incomplete = tail[num_used:]
        # If the output does not complete that character, its replacement is the prompt's.
        self._prompt_leftover = self._incomplete.decode(errors="replace")

    def step(self, token_id: int) -> str:
        return self._decode(self._bytes_of[token_id], False)

    def extend(self, token_ids: list[int]) -> str:
        return self._decode(b"".join(map(self._bytes_of.__getitem__, token_ids)), False)

    def finish(self) -> str:
        return self._decode(b"", True)

    def _decode(self, data: bytes, is_last: bool) -> str:
        data = self._incomplete + data
        text, num_used = codecs.utf_8_decode(data, "replace", is_last)
        self._incomplete = data[num_used:]
        if self._prompt_leftover and text:
            text = text.removeprefix(self._prompt_leftover)
            self._prompt_leftover = ""
        # A reader may take a piece that ends in U+FFFD for half a character, so it waits for more.
        if text.endswith(_REPLACEMENT) and not is_last:
            self.num_tentative += len(text)
        elif text or is_last:
            self.num_tentative = 0
        return text


class ContextDecoder(IncrementalDecoder):
    """A token is decoded after the one before it, as SentencePiece and WordPiece need.

    With byte fallback, the library decodes each run of byte tokens as one. If a run is not valid
    UTF-8, every byte of it becomes U+FFFD. So a run's characters are tentative until it ends.
    """

    def __init__(self, vocabulary: Vocabulary, prompt_token_ids: _PromptIds) -> None:
        self.vocabulary = vocabulary
        self._context: list[int] = []  # the last token, or the tokens of the last character
        self._context_length = 0  # of its text
        self._incomplete_ids: list[int] = []
        self._incomplete = b""
        self._run_length = 0  # in bytes of the output
        self._run_is_invalid = False

        tail = []
        for token_id in map(int, reversed(prompt_token_ids)):
            if vocabulary.hidden_text[token_id] is None:
                tail.append(token_id)
                if not vocabulary.fallback_byte[token_id]:
                    break
        for token_id in reversed(tail):
            self.step(token_id)
        self._run_length = self.num_tentative = self.num_retracted = 0

    def step(self, token_id: int) -> str:
        byte = self.vocabulary.fallback_byte[token_id]
        if byte:
            return self._step_byte(token_id, byte)
        return self.finish() + self._decode_words([token_id])

    def _step_byte(self, token_id: int, byte: bytes) -> str:
        self._run_length += 1
        if self._run_is_invalid:
            return _REPLACEMENT
        self._incomplete += byte
        self._incomplete_ids.append(token_id)
        try:
            character, _ = codecs.utf_8_decode(self._incomplete, "strict", False)
        except UnicodeDecodeError:
            return self._invalidate_run()
        if not character:
            return ""
        character_ids = self._incomplete_ids
        self._incomplete, self._incomplete_ids = b"", []
        text = self.vocabulary.decode(self._context + character_ids)[self._context_length :]
        self._set_context(character_ids)
        self.num_tentative += len(text)
        return text

    def _invalidate_run(self) -> str:
        self._set_context(self._incomplete_ids)
        self._incomplete, self._incomplete_ids = b"", []
        self._run_is_invalid = True
        self.num_retracted, self.num_tentative = self.num_tentative, 0
        return _REPLACEMENT * self._run_length

    def _set_context(self, token_ids: list[int]) -> None:
        self._context = token_ids
        self._context_length = len(self.vocabulary.decode(token_ids))

    def _decode_words(self, token_ids: list[int]) -> str:
        """Decode tokens of which the first and the last are neither bytes nor hidden."""
        text = self.vocabulary.decode(self._context + token_ids)[self._context_length :]
        self._context = token_ids[-1:]
        self._context_length = len(self.vocabulary.text_alone[token_ids[-1]])
        return text

    def extend(self, token_ids: list[int]) -> str:
        hidden_text, fallback_byte = self.vocabulary.hidden_text, self.vocabulary.fallback_byte
        token_ids = [token_id for token_id in token_ids if hidden_text[token_id] is None]
        if len(token_ids) == 1:
            return self.step(token_ids[0])
        start, end = 0, len(token_ids)
        while start < end and fallback_byte[token_ids[start]]:
            start += 1
        while start < end and fallback_byte[token_ids[end - 1]]:
            end -= 1

        # Bytes at either end join runs that reach beyond these tokens. One call does the rest.
        characters: list[str] = []
        num_retracted = 0

        def append(text: str) -> None:
            nonlocal num_retracted
            num_own = min(self.num_retracted, len(characters))
            del characters[len(characters) - num_own :]
            num_retracted += self.num_retracted - num_own
            self.num_retracted = 0
            characters.extend(text)

        for token_id in token_ids[:start]:
            append(self.step(token_id))
        if start < end:
            append(self.finish())
            append(self._decode_words(token_ids[start:end]))
        for token_id in token_ids[end:]:
            append(self.step(token_id))
        self.num_retracted = num_retracted
        return "".join(characters)

    def finish(self) -> str:
        """It also serves to end a run of bytes."""
        text = self._invalidate_run() if self._incomplete else ""
        self._run_length = self.num_tentative = 0
        self._run_is_invalid = False
        return text


class WholeTextDecoder(IncrementalDecoder):
    """For any other decoder, which may rewrite any part of the text: all is tentative."""

    def __init__(self, vocabulary: Vocabulary, prompt_token_ids: _PromptIds) -> None:
        self.vocabulary = vocabulary
        self._token_ids = [int(token_id) for token_id in prompt_token_ids]
        self._prompt_text = vocabulary.decode(self._token_ids)
        self._text = ""

    def step(self, token_id: int) -> str:
        self._token_ids.append(token_id)
        return self._decode_again()

    def extend(self, token_ids: list[int]) -> str:
        self._token_ids += token_ids
        return ""

    def finish(self) -> str:
        text = self._decode_again()
        self.num_tentative = 0
        return text

    def _decode_again(self) -> str:
        whole = self.vocabulary.decode(self._token_ids)
        text = whole[_common_prefix_length(self._prompt_text, whole) :]
        num_kept = _common_prefix_length(self._text, text)
        self.num_retracted = len(self._text) - num_kept
        self.num_tentative = len(text)
        self._text = text
        return text[num_kept:]


def _common_prefix_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, len(second))
