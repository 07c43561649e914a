"""A small decoder with seeded weights, whose tokens are bytes."""

import json

import numpy as np
from safetensors.numpy import save_file

import xpu
from tests.support import needs
from tests.support.checkpoints import put, seeded
from xpu.engine.engine import Engine
from xpu.engine.sampler import SamplingParams
from xpu.engine.sequence import Sequence
from xpu.loading.checkpoint import Checkpoint
from xpu.loading.fingerprint import Fingerprint
from xpu.loading.hub import Folder
from xpu.models import registry
from xpu.models.tensor_loader import TensorLoader
from xpu.verification.inputs import noise

START, END, OTHER_END, VOCABULARY, CONTEXT = 256, 257, 258, 260, 1200
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}{{ name | default('bot') }}:{% endif %}"
)


def ids(count):
    return noise((count,), "uint8", count).tolist()


def write_tokenizer(folder):
    """A byte's id is its value."""
    tokenizers = needs.module("tokenizers")
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    signs = {chr(b): b for b in shown} | {chr(256 + k): b for k, b in enumerate(hidden)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(signs, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    put(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    put(folder / "tokenizer_config.json", config)


def write(folder):
    write_tokenizer(folder)
    return write_model(folder)


def write_model(folder):
    config = {
        "model_type": "qwen3",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 50000,
    }
    put(folder / "config.json", config)
    put(folder / "generation_config.json", {"eos_token_id": [OTHER_END]})
    layer = {
        **{f"self_attn.{x}_proj": (n, 64) for x, n in (("q", 128), ("k", 64), ("v", 64))},
        **{f"self_attn.{x}_norm": (32,) for x in "qk"},
        **{f"{x}_layernorm": (64,) for x in ("input", "post_attention")},
        **{f"mlp.{x}_proj": (128, 64) for x in ("gate", "up")},
        **dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), (64, 128)),
    }
    shapes = {f"model.layers.{k}.{name}": shape for k in (0, 1) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, 64))
    shapes["model.norm"] = (64,)
    tensors = seeded({f"{name}.weight": shape for name, shape in shapes.items()})
    halves = {name: x.astype(np.float16) for name, x in tensors.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
    return folder


def load(folder, device, bits=8):
    """The decoder and its config. They take token ids, and so need no tokenizer."""
    checkpoint = Checkpoint(Folder(str(folder)), Fingerprint())
    config = registry.read_decoder_config(checkpoint)
    loader = TensorLoader(checkpoint, device, config.base_model_prefix, bits=bits)
    return config.load_model(loader), config


def sequence(prompt, **options):
    params = SamplingParams(**options)
    return Sequence(np.int32(prompt), params, len(prompt) + params.max_tokens)


def run(folder, device, bits, sequences):
    """Each one's output tokens and logprobs."""
    model, config = load(folder, device, bits)
    engine = Engine(model, config, config.context_length, device)
    engine.submit(sequences)
    for each in sequences:
        each.wait()
    return [(each.token_ids[each.prompt_length :].tolist(), each.logprobs) for each in sequences]


def mlp(x, gate_up, down, activation):
    """Its first linear alone, and a gated MLP that is added to x in place."""
    halves = xpu.linear(x, gate_up).reshape(x.shape[0], 2, -1)
    hidden = xpu.multiply(activation(halves[:, 0]), halves[:, 1])
    return xpu.linear(x, gate_up), xpu.add(x, xpu.linear(hidden, down), out=x)


def dictate(monkeypatch, token_ids):
    """Make every model write these tokens, each with the logprob 0."""
    append, deliver = Sequence.append, Sequence.deliver
    monkeypatch.setattr(Sequence, "append", lambda s, _: append(s, token_ids[len(s.logprobs)]))
    monkeypatch.setattr(Sequence, "deliver", lambda s, _, top: deliver(s, 0.0, top))
