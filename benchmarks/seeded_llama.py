"""A Generator of Llama 3 8B's shape, or of any other, whose random weights are made in memory."""

import functools
import gc
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tokenizers
import torch

from xpu.core.types import NumpyArray
from xpu.core.view import Shape
from xpu.models import Completion, Generator
from xpu.models.recording_loader import RecordingLoader, Source
from xpu.ops.transfer import to_numpy
from xpu.runtime.device import Device

VOCAB_SIZE, HIDDEN_SIZE, INTERMEDIATE_SIZE = 128256, 4096, 14336
NUM_LAYERS, NUM_HEADS, NUM_KV_HEADS = 32, 32, 8
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": NUM_HEADS,
    "num_key_value_heads": NUM_KV_HEADS,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
}
_random = np.random.default_rng(0)


@functools.cache
def _values(shape: Shape) -> NumpyArray:
    is_gain = len(shape) == 1
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return to_numpy(torch.randn(shape, dtype=torch.bfloat16, device=device) * 0.02 + is_gain)


class _SeededLoader(RecordingLoader):
    """Layers have equal values, but each its own memory."""

    def stored_names(self) -> set[str]:
        return set()

    def has(self, name: str) -> bool:
        """Experts then come in fused tensors."""
        return False

    def _stored_name(self, name: str) -> str | None:
        """There is no file to look in, and so a tied head is the embeddings."""
        return None

    def _source(self, name: str, shape: Shape) -> Source:
        return Source(_values(shape), {})


class _SeededGenerator(Generator):
    _loader_class = _SeededLoader


def _write_tokenizer(path: Path, vocab_size: int) -> None:
    """Of the real size, so that making text costs what it would."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())  # Its order is random.
    pieces += [f"\u0120w{number}" for number in range(vocab_size - len(pieces))]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path))


def llama(bits: int = 8) -> Generator:
    return seeded(CONFIG, bits)


def seeded(config: Mapping[str, object], bits: int = 8, drafts: bool = False) -> Generator:
    """Only the last one is kept. Its cache may take most of the card, as a server's does.

    By default it drafts nothing, since random weights repeat themselves and would flatter drafts.
    """
    return _seeded(json.dumps(config), bits, drafts)


@functools.lru_cache(1)
def _seeded(config: str, bits: int, drafts: bool) -> Generator:
    release()  # Two models and their caches may not fit.
    cache_bytes = torch.cuda.get_device_properties(0).total_memory * 2 // 3
    device = "hip" if torch.version.hip else "cuda"
    return seeded_on(device, json.loads(config), bits, drafts, cache_bytes)


def seeded_on(
    device: Device | str,
    config: Mapping[str, object],
    bits: int = 8,
    drafts: bool = False,
    cache_bytes: int | None = None,
) -> Generator:
    """Models of one shape have the same weights, on whichever device."""
    vocab_size = config["vocab_size"]
    assert isinstance(vocab_size, int)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        _write_tokenizer(Path(folder, "tokenizer.json"), vocab_size)
        return _SeededGenerator(
            folder,
            bits=bits,
            device=device,
            cache_bytes=cache_bytes,
            draft=None if drafts else False,
        )


def release() -> None:
    """Give the card the memory of the model that is kept."""
    _seeded.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def prompts(count: int, length: int, vocab_size: int = VOCAB_SIZE) -> list[list[int]]:
    """No two calls give the same, so the prefix cache holds none of them."""
    token_ids: list[list[int]] = _random.integers(vocab_size, size=(count, length)).tolist()
    return token_ids


def check(model: Generator, completion: Completion, num_tokens: int = 8) -> None:
    """Its last tokens must be those of a lone run that finds nothing in the cache."""
    assert completion.prompt_token_ids is not None
    num_tokens = min(num_tokens, len(completion.token_ids))
    prompt = completion.prompt_token_ids + completion.token_ids[:-num_tokens]
    keeping_memory = model.submit([0], max_tokens=model.context_length // 8, ignore_eos=True)
    next(iter(keeping_memory))
    model.clear_cache()
    keeping_memory.cancel()
    (alone,) = model.generate([prompt], max_tokens=num_tokens, ignore_eos=True)
    assert alone.cached_tokens == 0
    assert alone.token_ids == completion.token_ids[-num_tokens:]
    assert alone.logprobs == completion.logprobs[-num_tokens:]
