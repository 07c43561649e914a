"""Convert a language model and a sentence encoder to int8, and compare each with its float self."""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from sentences import ENCODER, embed, encoder, sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

import xpu

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = "cuda" if torch.cuda.is_available() else "cpu"


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    run()  # Kernels compile in the first call.
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def megabytes(model: Any) -> float:
    return float(sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e6)


def with_int8(model: Any) -> dict[str, Any]:
    return {"float32": model.to(HOME), "int8": xpu.nn.convert(copy.deepcopy(model))}


@torch.inference_mode()  # type: ignore[untyped-decorator]
def perplexity(model: Any, windows: Any) -> float:
    return float(torch.stack([model(w[None], labels=w[None]).loss for w in windows]).mean().exp())


print(f"{DECODER} on {HOME}, reading Python's language reference")
tokenizer = AutoTokenizer.from_pretrained(DECODER)
longest = sorted(set(topics.values()), key=len)[-8:]
windows = tokenizer(longest, truncation=True, max_length=512, return_tensors="pt").input_ids.to(
    HOME
)
perplexities = {}
for name, model in with_int8(AutoModelForCausalLM.from_pretrained(DECODER).float()).items():
    perplexities[name], reading = timed(partial(perplexity, model, windows))
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
    _, writing = timed(partial(model.generate, windows[:1, :16], **lengths))
    print(
        f"  {name:8} perplexity {perplexities[name]:.3f}  {megabytes(model):.0f} MB  "
        f"reads {windows.numel() / reading:.0f} tokens/s  writes {32 / writing:.1f} tokens/s"
    )
rise = perplexities["int8"] / perplexities["float32"] - 1
print(f"  Perplexity changes by {rise:+.1%}.")

print(f"{ENCODER} on {HOME}, embedding docstrings")
texts, vectors = sentences(512), {}
for name, model in with_int8(encoder()).items():
    vectors[name], seconds = timed(partial(embed, model, texts))
    print(f"  {name:8} {megabytes(model):.0f} MB  {len(texts) / seconds:.0f} sentences/s")
cosines = (vectors["int8"] * vectors["float32"]).sum(1)
print(f"  The mean cosine is {cosines.mean():.4f}, and the least {cosines.min():.4f}.")

if rise > 0.03 or cosines.mean() < 0.995:
    sys.exit("That is more than the 3% in perplexity or 0.005 in cosine that int8 should cost.")
