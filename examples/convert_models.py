"""Convert a language model and a sentence encoder, and compare each with its float self."""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from sentences import ENCODER, sentences
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import xpu

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = "cuda" if torch.cuda.is_available() else "cpu"


def encoder() -> Any:
    return AutoModel.from_pretrained(ENCODER).eval()


def embed(model: Any, texts: list[str]) -> Any:
    """The mean over each text's tokens, at length 1."""
    tokenizer, means = AutoTokenizer.from_pretrained(ENCODER), []
    for first in range(0, len(texts), 64):
        tokens = tokenizer(texts[first : first + 64], padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**tokens.to(model.device)).last_hidden_state
        means.append((states * tokens.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(means).float()).cpu()


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    run()  # Kernels compile in the first call.
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def megabytes(model: Any) -> float:
    state = model.state_dict()
    return float(sum({each.data_ptr(): each.nbytes for each in state.values()}.values()) / 1e6)


def versions(model: Any) -> Iterator[tuple[str, Any]]:
    yield "float32", model.to(HOME)
    yield "int8", xpu.nn.convert(copy.deepcopy(model))
    yield "exact", xpu.nn.convert(copy.deepcopy(model), exact=True)


def in_q4_0(model: Any) -> Any:
    """Float weights on the grids of ggml's Q4_0: 32 nibbles share a float16 step."""
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            blocks = layer.weight.view(-1, 32)
            step = blocks.take_along_dim(blocks.abs().argmax(1, keepdim=True), 1) / -8
            nibbles = ((blocks / step).nan_to_num() + 8.5).floor().clamp(max=15)
            blocks.copy_((nibbles - 8) * step.half())
    return model


def decoders(model: Any) -> Iterator[tuple[str, Any]]:
    yield from versions(model)
    yield "exact, 4 bits", xpu.nn.convert(copy.deepcopy(model), exact=True, bits=4)
    yield "Q4_0 in floats", in_q4_0(model)


def read(model: Any, windows: Any) -> Any:
    return torch.cat([model(window[None]).logits[0].log_softmax(1) for window in windows])


torch.set_grad_enabled(False)
print(f"{DECODER} on {HOME}, reading Python's language reference")
tokenizer = AutoTokenizer.from_pretrained(DECODER)
longest = sorted(set(topics.values()), key=len)[-8:]
windows = tokenizer(longest, truncation=True, max_length=512, return_tensors="pt").input_ids
windows, right, divergence = windows.to(HOME), None, {}
for name, model in decoders(AutoModelForCausalLM.from_pretrained(DECODER).float()):
    _, reading = timed(partial(read, model, windows[:1]))
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
    _, writing = timed(partial(model.generate, windows[:1, :16], **lengths))
    logs = read(model, windows)
    right = logs if right is None else right
    divergence[name] = float((right.exp() * (right - logs)).sum(1).mean())
    same = (logs.argmax(1) == right.argmax(1)).float().mean()
    print(
        f"  {name:14} KL {divergence[name]:.4f}  same top token {same:.0%}"
        f"  {megabytes(model):.0f} MB  reads {windows.shape[1] / reading:.0f} tokens/s"
        f"  writes {32 / writing:.1f} tokens/s"
    )

print(f"{ENCODER} on {HOME}, embedding docstrings")
texts, right, cosine = sentences(512), None, {}
for name, model in versions(encoder()):
    vectors, seconds = timed(partial(embed, model, texts))
    right = vectors if right is None else right
    cosine[name], least = (cosines := (vectors * right).sum(1)).mean(), cosines.min()
    print(
        f"  {name:14} mean cosine {cosine[name]:.5f}  least {least:.5f}  "
        f"{megabytes(model):.0f} MB  {len(texts) / seconds:.0f} sentences/s"
    )

if divergence["exact"] > 0.006 or cosine["exact"] < 0.9995:
    sys.exit("exact=True should keep the KL within 0.006, and the mean cosine above 0.9995.")
if divergence["exact, 4 bits"] > divergence["Q4_0 in floats"]:
    sys.exit("4 bits should be no worse than Q4_0.")
