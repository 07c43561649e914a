"""Other dense families on a GPU, with random weights in 8 bits: one text's step, and a prefill."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from benchmarks import decoders, seeded_llama
from benchmarks.products import on_hopper
from benchmarks.work import Work
from xpu.engine.kv_cache import PAGE_SIZE, RecurrentCache
from xpu.models import Completion, Generator

SHAPES: dict[str, Mapping[str, object]] = {
    "Qwen3.5 9B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "Gemma 3 12B": {
        "model_type": "gemma3_text",
        "vocab_size": 262208,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
STEP_COPY = "a copy that moves a step's bytes"
_PROMPT_TOKENS, _STEPS = 961, 128


def _step_bytes(model: Generator, num_tokens: int) -> int:
    """A step reads every Weight and the keys that it sees. It reads and writes each state."""
    store = model.weight_store
    total = sum(kept.weight.layout.nbytes for kept in store.current.contents.weights.values())
    for cache in store.config.caches:
        if isinstance(cache, RecurrentCache):
            total += 2 * cache.bytes_per_page
        else:
            total += cache.bytes_per_page * min(num_tokens, cache.window or num_tokens) // PAGE_SIZE
    return total


def _decode(config: Mapping[str, object]) -> Work:
    """The prompt's full pages are cached, so that each step of a call runs one token."""
    model = seeded_llama.seeded(config)
    batch = seeded_llama.prompts(1, _PROMPT_TOKENS, model.weight_store.config.vocab_size)
    completions: list[Completion] = []
    moved = _step_bytes(model, _PROMPT_TOKENS + _STEPS // 2)
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)

    def ours() -> None:
        completions[:] = model.generate(batch, max_tokens=_STEPS, ignore_eos=True)

    def copies() -> None:
        for _ in range(_STEPS):
            target.copy_(source)

    def check(_: object) -> None:
        assert completions[0].cached_tokens == _PROMPT_TOKENS - 1
        seeded_llama.check(model, completions[0])
        ours()

    targets = {STEP_COPY: 0.75 * on_hopper()}
    return Work(ours, check, None, {STEP_COPY: copies}, targets, None, repeats=_STEPS)


def _prefill(config: Mapping[str, object]) -> Work:
    if config["model_type"] == "qwen3_5_text":
        importlib.import_module("fla")  # transformers needs it for its DeltaNet kernels.
    return decoders.prefill(config)


def gpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    for name, config in SHAPES.items():
        label = f"decoder {name} in 8 bits"
        yield f"{label}, a step of 1 x 1024 tokens", partial(_decode, config)
        yield f"{label}, prefill of 4096 tokens", partial(_prefill, config)
