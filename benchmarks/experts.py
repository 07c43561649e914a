"""A Generator of Qwen3-30B-A3B's shape on a GPU, in 8 bits. Targets are for an H100.

The peer does not fit beside it, and so is timed right after it.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks import seeded_llama
from benchmarks.figure import Figure
from benchmarks.measure import gpu_seconds
from benchmarks.on_gpu import normal
from xpu.engine.kv_cache import PAGE_SIZE
from xpu.models import Completion, Generator

VOCAB_SIZE, HIDDEN_SIZE, NUM_LAYERS = 151936, 2048, 48
NUM_EXPERTS, TOP_K = 128, 8
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "moe_intermediate_size": 768,
    "num_experts": NUM_EXPERTS,
    "num_experts_per_tok": TOP_K,
    "norm_topk_prob": True,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}
_TITLE = "experts, Qwen3-30B-A3B"
_PROMPT_TOKENS, _STEPS, _PREFILL_TOKENS = 961, 128, 4096
_BATCH_SIZE = 64
_ROUNDS = 5
# Random layers would draw all tokens to the same few experts. With embeddings that outweigh the
# layers' outputs, the choices are as spread as those of a trained router.
_EMBEDDING_SCALE = 100


def _model() -> Generator:
    model = seeded_llama.seeded(CONFIG)
    embeddings = normal(VOCAB_SIZE, HIDDEN_SIZE, dtype=torch.bfloat16) * _EMBEDDING_SCALE
    model.update_weights({"model.embed_tokens.weight": embeddings})
    return model


def _median_seconds(run: Callable[[], object]) -> float:
    """The first run compiles and plans, and does not count."""
    seconds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _generating_seconds(
    model: Generator, make_batch: Callable[[], list[list[int]]], max_tokens: int
) -> float:
    completions: list[Completion] = []

    def run() -> None:
        completions[:] = model.generate(make_batch(), max_tokens=max_tokens, ignore_eos=True)

    seconds = _median_seconds(run)
    seeded_llama.check(model, completions[-1])
    return seconds


def _step_seconds(model: Generator, batch_size: int) -> float:
    """The prompts' full pages are cached, so that each step of a call runs one token of each."""
    batch = seeded_llama.prompts(batch_size, _PROMPT_TOKENS, VOCAB_SIZE)
    return _generating_seconds(model, lambda: batch, _STEPS) / _STEPS


def _step_bytes(model: Generator, batch_size: int) -> float:
    """Of the experts, a step needs those that at least one token chooses."""
    store = model.weight_store
    chosen_share = 1 - (1 - TOP_K / NUM_EXPERTS) ** batch_size
    weight_bytes = sum(
        kept.weight.layout.nbytes * (chosen_share if ".experts." in name else 1)
        for name, kept in store.current.contents.weights.items()
    )
    router_bytes = NUM_LAYERS * NUM_EXPERTS * HIDDEN_SIZE * 4
    pages = batch_size * (_PROMPT_TOKENS + _STEPS / 2) / PAGE_SIZE
    cache_bytes = pages * sum(cache.bytes_per_page for cache in store.config.caches)
    return weight_bytes + router_bytes + cache_bytes


def _copy_rate() -> float:
    """In bytes a second, both read and written."""
    source = normal(1 << 28)
    target = torch.empty_like(source)
    return 2 * int(source.nbytes) / gpu_seconds(partial(target.copy_, source), calls=20)


def _one_text(name: str) -> Figure:
    return Figure(name, 1 / _step_seconds(_model(), 1), "tokens/s", 250)


def _many_texts(name: str) -> Figure:
    model = _model()
    seconds = _step_seconds(model, _BATCH_SIZE)
    share = _step_bytes(model, _BATCH_SIZE) / seconds / _copy_rate()
    return Figure(f"{name} ({1000 * seconds:.1f} ms)", share, "x a copy", 0.7)


def _peer_prefill_seconds(make_batch: Callable[[], list[list[int]]]) -> float:
    """With its fastest experts. "batched_mm" would copy an expert's weight for every pair."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        config = AutoConfig.for_model(**CONFIG)
        theirs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def run() -> None:
        input_ids = torch.tensor(make_batch(), device="cuda")
        with torch.inference_mode():
            theirs(input_ids, logits_to_keep=1).logits.argmax().cpu()

    theirs.get_input_embeddings().weight.data.normal_(std=_EMBEDDING_SCALE)
    seconds = []
    for implementation in ("grouped_mm", "eager"):
        theirs.set_experts_implementation(implementation)
        seconds.append(_median_seconds(run))
    return min(seconds)


def _prefill(name: str) -> Figure:
    make_batch = partial(seeded_llama.prompts, 1, _PREFILL_TOKENS, VOCAB_SIZE)
    seconds = _generating_seconds(_model(), make_batch, max_tokens=1)
    seeded_llama.release()
    ratio = _peer_prefill_seconds(make_batch) / seconds
    seeded_llama.release()
    return Figure(f"{name} ({1000 * seconds:.0f} ms)", ratio, "x transformers bfloat16", 1.5)


def figures(only: str) -> Iterator[Figure]:
    """Of the rows whose names match the pattern."""
    rows = {
        f"{_TITLE}, one text at 1024 tokens": _one_text,
        f"{_TITLE}, a step of {_BATCH_SIZE} x 1024 tokens": _many_texts,
        f"{_TITLE}, prefill of {_PREFILL_TOKENS} tokens": _prefill,
    }
    for name, measure in rows.items():
        if re.search(only, name):
            yield measure(name)
