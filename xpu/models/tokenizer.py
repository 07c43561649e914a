"""A checkpoint's tokenizer.json, with what transformers lays over it from tokenizer_config.json."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.models.checkpoint import Checkpoint
from xpu.models.settings import Settings
from xpu.models.source import library

_CHARACTERS_PER_TOKEN = 16  # More than any prose has.
_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPECIAL = ("bos", "eos", "cls", "sep", "pad", "unk", "mask")
# For decoding, padding or a slow tokenizer, or only a note of how the file was made.
_INERT = """
    _commit_hash _from_auto additional_special_tokens backend chat_template
    clean_up_tokenization_spaces do_basic_tokenize errors extra_special_tokens from_slow
    full_tokenizer_file is_local legacy local_files_only max_len max_length
    model_specific_special_tokens name_or_path never_split pad_to_multiple_of pad_token_type_id
    padding padding_side processor_class sp_model_kwargs special_tokens_map_file stride
    tokenizer_file trim_offsets truncation truncation_strategy use_fast vocab_file
"""


class Tokens(NamedTuple):
    """Sequences, end to end."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    types: NDArray[np.int32] | None = None  # which text of a pair each token is from


@contextmanager
def readable(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """The parts of tokenizer.json. What fails on them is blamed on that file.

    Its own padding and truncation are those of whatever call came before saving it.
    """
    checkpoint.path("tokenizer.json", "write one with AutoTokenizer's save_pretrained")
    try:
        parts = checkpoint.json("tokenizer.json") | {"padding": None, "truncation": None}
        if parts["model"].get("dropout"):
            raise ValueError(
                f"{checkpoint.where('tokenizer.json')} sets dropout, which picks tokens at random; "
                "set it to null"
            )
        yield parts
    except Exception as error:  # The library raises no narrower type.
        if type(error) not in (Exception, KeyError, TypeError, AttributeError):
            raise
        raise ValueError(
            f"{checkpoint.where('tokenizer.json')} is no tokenizer ({str(error)[:200]}); "
            "download it again, or upgrade tokenizers"
        ) from None


def tokenizer_from(source: str) -> Any:
    return library("tokenizers").Tokenizer.from_str(source)


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def special_tokens(config: Settings) -> dict[str, str]:
    named = {key: config.get(key, str | dict, None) for key in map("{}_token".format, _SPECIAL)}
    return {key: _content(token) for key, token in named.items() if token}


class Tokenizer:
    """It cuts a text, or a pair, to `limit` tokens. Any number of threads may share it."""

    def __init__(
        self, checkpoint: Checkpoint, positions: int, limit: int | None = None, lower: bool = False
    ) -> None:
        config = checkpoint.settings("tokenizer_config.json", optional=True)
        stated = config.get("model_max_length", int | float, positions)
        self.limit = int(min(limit or stated, positions))
        side = config.choice("truncation_side", ("right", "left"), "right")
        self._keeps_start = side == "right"
        self._has_types = "token_type_ids" in config.get(
            "model_input_names", list, ["token_type_ids"]
        )
        with readable(checkpoint) as parts:
            self._json = json.dumps(_configured(parts, config, lower), sort_keys=True)
            self._cutting = tokenizer_from(self._json)
        self._require_special_tokens(config)
        config.finish(_INERT)
        if self.limit <= self._cutting.num_special_tokens_to_add(True):
            raise ValueError(
                f"{checkpoint.source.name} limits texts to {self.limit} tokens, which its special "
                "tokens fill; raise max_seq_length or model_max_length"
            )
        self._cutting.enable_truncation(self.limit, direction=side)
        self.room: int = self.limit - self._cutting.num_special_tokens_to_add(False)
        checkpoint.fingerprint.add(
            f"tokenizer {self.limit} {side} {self._has_types}", self._json.encode()
        )

    @functools.cached_property
    def _whole(self) -> Any:
        return tokenizer_from(self._json)

    def _require_special_tokens(self, config: Settings) -> None:
        """transformers would add one that tokenizer.json lacks."""
        added = config.get("added_tokens_decoder", dict, {}).values()
        for text in (*special_tokens(config).values(), *map(_content, added)):
            if self._cutting.token_to_id(text) is None:
                raise ValueError(
                    f"{config.where} has the token {text!r}, which tokenizer.json lacks; "
                    "write both again with AutoTokenizer's save_pretrained"
                )

    def encode(self, texts: Iterable[str], first: str | None = None) -> Tokens:
        """With `first`, each text is the second of a pair."""
        inputs: list[Any] = [*map(self.shortened, texts)]
        if first is not None:
            inputs = [(first, text) for text in inputs]
        found = self._cutting.encode_batch_fast(inputs)
        lengths = np.fromiter(map(len, found), np.int32, len(found))
        ids = _joined([each.ids for each in found])
        types = (
            _joined([each.type_ids for each in found])
            if first is not None and self._has_types
            else None
        )
        return Tokens(ids, lengths, types)

    def shortened(self, text: str) -> str:
        """A start of it that gives the same tokens, so that a huge text costs no more."""
        size = _CHARACTERS_PER_TOKEN * self.limit
        while self._keeps_start and len(text) > 2 * size:
            words = self._whole.encode(text[:size], add_special_tokens=False).word_ids
            # The cut may have split a word, or a special token that reads as a few of them.
            if len(words) > self.limit and words[self.limit] + 8 < words[-1]:
                return text[:size]
            size *= 4
        return text

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters of each token of a text, uncut and without special tokens."""
        return self._whole.encode(text, add_special_tokens=False).offsets  # type: ignore[no-any-return]

    def prefix_length(self, text: str) -> int:
        """Its tokens, with the special ones that come before it."""
        found = self._cutting.encode(text)
        return len(found) - int(sum(found.special_tokens_mask[-1:]))


def _joined(lists: list[list[int]]) -> NDArray[np.int32]:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32)


def _configured(parts: dict[str, Any], config: Settings, lower: bool) -> dict[str, Any]:
    family = config.get("tokenizer_class", str, "").removesuffix("Fast")
    normalizer, splitter = parts.get("normalizer") or {}, parts.get("pre_tokenizer") or {}
    for key, field in _NORMALIZER.items():
        value = config.get(key, bool, None)
        is_generic = family in ("PreTrainedTokenizer", "TokenizersBackend")
        if value is not None and normalizer.get("type") == "BertNormalizer" and not is_generic:
            normalizer[field] = value
    space = config.get("add_prefix_space", bool, None)
    if space is not None and splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = space
    config.choice("split_special_tokens", [False], False)
    steps = normalizer.get("normalizers", [normalizer] if normalizer else [])
    if lower and not any(step.get("lowercase") or step["type"] == "Lowercase" for step in steps):
        parts["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
    return parts
