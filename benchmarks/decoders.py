"""A decoder of Llama 3 8B's shape on a GPU, beside torch: a decode step, and a prefill."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from benchmarks import seeded_llama
from benchmarks.on_gpu import normal
from benchmarks.products import graph_of, on_hopper
from benchmarks.seeded_llama import (
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    NUM_HEADS,
    NUM_KV_HEADS,
    NUM_LAYERS,
    VOCAB_SIZE,
    llama,
    prompts,
)
from benchmarks.work import Work
from xpu.models import Completion

LAYERS, TRANSFORMERS = "its bfloat16 linear layers", "transformers bfloat16"
_STEPS = 128
_ONE_TEXT_RATES = {8: 355, 4: 550}  # targets in tokens a second, by bits, for an H100


def _decode(bits: int, batch_size: int, target: float) -> Work:
    """The prompts' full pages are cached, so that each step of a call runs one token of each."""
    model, batch = llama(bits), prompts(batch_size, 961)
    completions: list[Completion] = []

    def ours() -> None:
        completions[:] = model.generate(batch, max_tokens=_STEPS, ignore_eos=True)

    qkv_size = (NUM_HEADS + 2 * NUM_KV_HEADS) * HIDDEN_SIZE // NUM_HEADS
    layer = [
        (qkv_size, HIDDEN_SIZE),
        (HIDDEN_SIZE, HIDDEN_SIZE),
        (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
        (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    ]
    halves, linear = partial(normal, dtype=torch.bfloat16), torch.nn.functional.linear
    shapes = [*layer * NUM_LAYERS, (VOCAB_SIZE, HIDDEN_SIZE)]
    step = graph_of([partial(linear, halves(batch_size, k), halves(n, k)) for n, k in shapes])

    def peer() -> None:
        for _ in range(_STEPS):
            step()

    def check(_: object) -> None:
        seeded_llama.check(model, completions[-1])
        ours()

    targets = {LAYERS: target * on_hopper()}
    limit = 1 / _ONE_TEXT_RATES[bits] if batch_size == 1 and on_hopper() else None
    return Work(ours, check, None, {LAYERS: peer}, targets, None, repeats=_STEPS, max_seconds=limit)


def prefill(config: Mapping[str, object], target: float = 1.4) -> Work:
    """Of 4096 tokens, for a model with this config.json."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = seeded_llama.seeded(config)
    vocab_size = model.weight_store.config.vocab_size
    their_config = AutoConfig.for_model(**config)
    with torch.device("cuda"):
        theirs = AutoModelForCausalLM.from_config(their_config, dtype=torch.bfloat16).eval()
    completions: list[Completion] = []

    def ours() -> None:
        completions[:] = model.generate(prompts(1, 4096, vocab_size), max_tokens=1)

    def peer() -> None:
        input_ids = torch.tensor(prompts(1, 4096, vocab_size), device="cuda")
        with torch.inference_mode():
            theirs(input_ids, logits_to_keep=1).logits.argmax().cpu()

    def check(_: object) -> None:
        seeded_llama.check(model, completions[0])

    targets = {TRANSFORMERS: target * on_hopper()}
    return Work(ours, check, None, {TRANSFORMERS: peer}, targets, None)


def gpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    for bits, batch_size, target in (4, 1, 2.2), (8, 1, 1.6), (8, 64, 1.1):
        label = f"decoder Llama 3 8B in {bits} bits, a step of {batch_size} x 1024 tokens"
        yield label, partial(_decode, bits, batch_size, target)
    yield (
        "decoder Llama 3 8B in 8 bits, prefill of 4096 tokens",
        partial(prefill, seeded_llama.CONFIG),
    )
