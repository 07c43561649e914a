"""Attention beside torch's: in bfloat16 on a GPU, and in float32 on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import xpu
from benchmarks.on_gpu import normal
from benchmarks.products import graph_of, on_hopper
from benchmarks.work import CPU, Run, Work, assert_bits, on_host
from xpu.ops.kv_cache import paged_attention
from xpu.signatures.attention import BLOCK, page_bytes

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_CACHES = 3  # that take turns, so that none stays in L2
_CONTEXT_LENGTH = 1 << 17


def _theirs(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend):
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _check(q: Tensor, k: Tensor, v: Tensor, causal: bool, y: Tensor) -> None:
    """The last queries of the last KV head."""
    last = slice(-1, None), slice(-(q.shape[1] // k.shape[1]), None), slice(-70, None)
    few = map(on_host, (q[last], k[-1:, -1:], v[-1:, -1:]))
    assert_bits(y[last], xpu.reference.attention(*few, causal=causal))


def _prefill(make: Callable[..., Tensor], shape: tuple[int, ...], causal: bool) -> Work:
    q, k, v = (make(*shape) for _ in range(3))
    backends = _BACKENDS if q.is_cuda else {"float32": SDPBackend.FLASH_ATTENTION}
    targets = {"flash": 1.0} if q.is_cuda else {"float32": 1.2}
    if q.is_cuda and causal:
        targets["cuDNN"] = 0.9 * on_hopper()
    return Work(
        partial(xpu.attention, q, k, v, causal=causal, device=None if q.is_cuda else CPU),
        partial(_check, q, k, v, causal),
        None,
        {name: partial(_theirs, backend, q, k, v, causal) for name, backend in backends.items()},
        targets,
        tolerance=0.1,
        operations=4 * q.numel() * shape[2] // (1 + causal),
    )


def _in_turn(work: Callable[..., Tensor], inputs: list[tuple[Tensor, ...]]) -> Run:
    return graph_of([partial(work, *each) for each in inputs])


def _decode(batch: int, keys: int, target: float) -> Work:
    """Llama 3 8B's heads, in shuffled pages.

    xpu also applies rope to the last token and appends it. The peers only attend.
    """
    q, k, v = (normal(batch, h, n, 128) for h, n in [(32, 1), *[(8, keys)] * 2])
    pages_each = keys // BLOCK
    cache = torch.empty(batch * pages_each, 8, page_bytes(128), dtype=torch.uint8, device="cuda")
    block_tables = torch.randperm(len(cache), dtype=torch.int32, device="cuda")
    seqs = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    table_starts = seqs[:-1] * pages_each
    positions = torch.arange(keys, dtype=torch.int32, device="cuda").expand(batch, keys)
    frequencies = torch.from_numpy(xpu.rope_frequencies(128, 5e5)).cuda()
    paged = partial(
        paged_attention,
        block_tables=block_tables,
        table_starts=table_starts,
        frequencies=frequencies,
        max_seqlen=_CONTEXT_LENGTH,
    )
    all_k, all_v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
    paged(all_k, all_k, all_v, cache, positions.flatten(), seqs * keys, num_decodes=0)
    with_rope = xpu.rope(q, positions[:, -1:], frequencies), xpu.rope(k, positions, frequencies), v
    floats = [tuple(x.bfloat16() for x in with_rope) for _ in range(_CACHES)]
    last = q[:, :, -1], k[:, :, -1], v[:, :, -1]
    last_positions = positions[:, -1].contiguous()

    def step(cache: Tensor) -> Tensor:
        attn_output, _ = paged(*last, cache, last_positions, seqs, num_decodes=batch)
        return attn_output[:, :, None]

    return Work(
        _in_turn(step, [(cache.clone(),) for _ in range(_CACHES)]),
        partial(_check, *with_rope, True),
        None,
        {name: _in_turn(partial(_theirs, each), floats) for name, each in _BACKENDS.items()},
        dict.fromkeys(_BACKENDS, target),
        tolerance=0.01,
        repeats=_CACHES,
    )


def _prefills(
    make: Callable[..., Tensor], *shapes: tuple[int, ...]
) -> Iterator[tuple[str, Callable[[], Work]]]:
    """The first is causal."""
    for k, shape in enumerate(shapes):
        label = f"attention {' x '.join(map(str, shape))}{'' if k else ', causal'}"
        yield label, partial(_prefill, make, shape, not k)


def gpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    halves = partial(normal, dtype=torch.bfloat16)
    yield from _prefills(halves, (2, 32, 4096, 128), (64, 12, 512, 64), (256, 12, 128, 32))
    for batch, keys, target in (32, 8192, 1.5), (1, 32768, 1.0):
        yield f"attention, decoding {batch} x {keys} keys", partial(_decode, batch, keys, target)


def cpu_works() -> Iterator[tuple[str, Callable[[], Work]]]:
    yield from _prefills(torch.randn, (1, 16, 2048, 128), (8, 12, 512, 64), (32, 12, 128, 32))
