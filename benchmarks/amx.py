"""What AMX gives a whole model, beside the variant `vnni` on the same CPU."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.seeded_llama import prompts, seeded_on
from benchmarks.work import CPU, Work
from xpu.models import Completion, Generator
from xpu.runtime import choice

VNNI = "xpu's vnni"
VOCAB_SIZE = 49152
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}
_NUM_TOKENS = 512


def _prefill(bits: int, target: float) -> Work:
    """The weights are random, so that nothing is downloaded."""
    variants = choice.named(CPU).variants("linear")
    on_amx, on_vnni = (seeded_on(variants[name], SMOLLM2_135M, bits) for name in ("amx", "vnni"))

    def prefill(model: Generator) -> Completion:
        return model.generate(prompts(1, _NUM_TOKENS, VOCAB_SIZE), max_tokens=1)[0]

    def check(completion: Completion) -> None:
        assert completion.prompt_token_ids is not None
        (theirs,) = on_vnni.generate([completion.prompt_token_ids], max_tokens=1)
        assert (completion.token_ids, completion.logprobs) == (theirs.token_ids, theirs.logprobs)

    peers = {VNNI: partial(prefill, on_vnni)}
    return Work(partial(prefill, on_amx), check, None, peers, {VNNI: target}, None)


def cpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    if not {"amx", "vnni"} <= choice.named(CPU).features:
        return
    for bits, target in (8, 1.5), (4, 0):
        title = f"AMX: SmolLM2-135M in {bits} bits, a prefill of {_NUM_TOKENS} tokens"
        yield title, partial(_prefill, bits, target)
