"""Whole encoders, from token ids on the host to embeddings on the host."""

import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch

import xpu
from benchmarks.products import on_hopper
from benchmarks.work import CPU, Run, Work, assert_bits
from xpu.core.types import NumpyArray
from xpu.loading.checkpoint import Checkpoint
from xpu.loading.fingerprint import Fingerprint
from xpu.loading.hub import locate
from xpu.models import Embedder, registry
from xpu.models.pooled_encoder import PooledEncoder
from xpu.models.tensor_loader import TensorLoader
from xpu.runtime import choice
from xpu.text.encoder_tokenizer import Tokenizer, Tokens

MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
EAGER, COMPILED = "transformers float16", "the same under torch.compile"
# Each config leaves out what is transformers' default.
_SHAPES: dict[str, dict[str, object]] = {
    "MiniLM-L6": {
        "model_type": "bert",
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
    },
    "BERT-base": {"model_type": "bert"},
    "ModernBERT-base": {"model_type": "modernbert"},
}
_MINILM_MAX_TOKENS = 256


def _ours(encoder: PooledEncoder, tokens: Tokens, dim: int) -> Run:
    """All that `encode` does besides tokenizing."""
    return partial(encoder.encode, [""] * len(tokens.lengths), lambda _: tokens, dim)


def _checkpoint(model: str) -> Checkpoint:
    return Checkpoint(locate(model, None, ""), Fingerprint())


def _pooled_encoder(model: str, device_id: str) -> PooledEncoder:
    """With mean pooling, and rows of length 1."""
    checkpoint, device = _checkpoint(model), choice.named(device_id)
    config = registry.read_encoder_config(checkpoint)
    normalize = partial(
        xpu.rms_norm, weight=1 / math.sqrt(config.hidden_size), eps=1e-24 / config.hidden_size
    )
    encoder = config.load_model(TensorLoader(checkpoint, device))
    return PooledEncoder(config, encoder, "mean", normalize, device)


def _seeded(shape: str, count: int, length: int, device: str) -> Work:
    """The peers get no mask, since the texts are equally long, and so use their best attention."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(**_SHAPES[shape])
    options = {"add_pooling_layer": False} if config.model_type == "bert" else {}
    model, hidden_size = AutoModel.from_config(config, **options).eval(), config.hidden_size
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        encoder = _pooled_encoder(folder, device)
        reference = _pooled_encoder(folder, "numpy")
    model, ids = model.to("cuda", torch.float16), torch.randint(config.vocab_size, (count, length))
    tokens = Tokens(ids.numpy().astype(np.int32).ravel(), np.full(count, length, np.int32))

    def embed(ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(model(ids)[0].mean(1, dtype=torch.float32))

    def peer(function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        with torch.inference_mode():
            return function(ids.to("cuda")).cpu()

    def check(result: NumpyArray) -> None:
        last = Tokens(tokens.ids[-length:], tokens.lengths[-1:])
        assert_bits(result[-1:], _ours(reference, last, hidden_size)())

    torch.compiler.reset()
    peers: dict[str, Run] = {
        EAGER: partial(peer, embed),
        COMPILED: partial(peer, torch.compile(embed, dynamic=False)),
    }
    batch_target = 1.5 if config.model_type == "bert" else 1.3
    targets = dict.fromkeys(peers, batch_target) if count > 1 else {EAGER: 3, COMPILED: 0}
    targets = {who: low * on_hopper() for who, low in targets.items()}
    return Work(_ours(encoder, tokens, hidden_size), check, None, peers, targets, 0.03)


def gpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    device = "hip" if torch.version.hip else "cuda"
    for shape in _SHAPES:
        for count, length in ((256, 128), (1, 12)):
            name = f"model {shape}, {count} x {length} tokens"
            yield name, partial(_seeded, shape, count, length, device)


def _paragraphs() -> list[str]:
    """From Python's language reference."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(text for text in paragraphs if len(text) > 200))[:256]


def _in_batches(
    encoder: Callable[[dict[str, NumpyArray]], NumpyArray], tokens: Tokens, size: int
) -> Run:
    """Texts of like length go together, so that little is padded. That is done beforehand."""
    rows, order = np.split(tokens.ids, tokens.lengths.cumsum()[:-1]), tokens.lengths.argsort()
    batches = []
    for chosen in np.split(order, range(size, len(order), size)):
        lengths = tokens.lengths[chosen]
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([rows[k] for k in chosen])
        inputs = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids * 0}
        batches.append((inputs, mask[:, None].astype(np.float32)))

    def run() -> NumpyArray:
        sums = np.concatenate([(mask @ encoder(inputs))[:, 0] for inputs, mask in batches])
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return sums.take(order.argsort(), axis=0)

    return run


def _real(texts: list[str]) -> Work:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    model, floats = Embedder(MINILM, device=CPU), AutoModel.from_pretrained(MINILM).eval()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = model.device.info.units
    file = hf_hub_download(ONNX, "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def in_floats(inputs: dict[str, NumpyArray]) -> NumpyArray:
        with torch.inference_mode():
            tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
            return np.asarray(floats(**tensors)[0])

    tokens = Tokenizer(_checkpoint(MINILM), _MINILM_MAX_TOKENS).encode(texts)
    ours = _ours(_pooled_encoder(MINILM, CPU), tokens, model.dim)
    peers = {
        f"onnxruntime int8 by {size}": _in_batches(lambda x: session.run(None, x)[0], tokens, size)
        for size in ((1, 8, 32) if len(texts) > 1 else (1,))
    }
    exact = _in_batches(in_floats, tokens, 8)()
    for who, run in {"xpu": ours, **peers}.items():
        cosines = (np.asarray(run()) * np.asarray(exact)).sum(1)
        print(f"{who}: cosine to float32 {cosines.mean():.4f}, and at least {cosines.min():.4f}")

    def check(result: NumpyArray) -> None:
        assert_bits(result[-1:], Embedder(MINILM, device="numpy").encode(texts[-1:]))

    return Work(ours, check, None, peers, dict.fromkeys(peers, 1), 0.1)


def cpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    query = "how are exceptions handled in a with statement?"
    yield "model all-MiniLM-L6-v2, one query", partial(_real, [query])
    yield "model all-MiniLM-L6-v2, 256 paragraphs", partial(_real, _paragraphs())
