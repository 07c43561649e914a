"""Work on ragged shapes for a memory checker: python -m tests.server.ragged ID PART...

Each array has an allocation of its own size, so that no padding hides an overrun.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import xpu
from tests.server.shared_engine import engine
from tests.support import (
    checkpoints,
    decoders,
    encoders,
    experts,
    loops,
    paged,
    recurrent,
    sampling,
)
from tests.support.compare import assert_same, check_resident
from xpu.ops.attention import packed_attention
from xpu.ops.kv_cache import paged_attention
from xpu.ops.sampling import sample
from xpu.ops.segments import segment_sum
from xpu.runtime import arena, choice, dispatch, pool, staging
from xpu.verification.attention_cases import operands
from xpu.verification.cases import EXAMPLES, ROWS
from xpu.verification.inputs import integers, moderate, scales


def calls():
    x, q = moderate((37, 133), 1), integers((37, 133), "int8", 2)
    yield "quantize", {"x": x, "scale": scales((1, 133), 3)}
    yield "quantize", {"x": x.astype("f2").T, "scale": scales((133, 2), 4), "block_size": 32}
    yield "dequantize", {"q": q, "scale": scales((37, 1), 5), "dtype": "bfloat16"}
    for per in ("row", "column", "tensor"):
        yield "quantize_dynamic", {"x": x, "per": per, "dtype": "uint8"}
    yield "pack", {"q": q[:36].copy().T}
    yield "dot_acc", {"a": q, "b": q.view("u1")}
    yield "dot_acc", {"a": q.T, "b": q.T}
    yield "dot_acc", {"a": x.view("i4"), "b": x.view("u4"), "c": 3}
    yield "dot", {"a": moderate((301, 3), 6), "b": moderate((301, 3), 7)}
    halves = moderate((301, 2), 8).astype("f2")
    yield "dot2add", {"a": halves, "b": halves, "c": 1.5}
    yield "cumsum", {"x": moderate((17001,), 9)}
    yield "cumsum", {"x": x, "where": q > 0}
    yield "cumsum", {"x": x.astype("f8"), "axis": 0}
    b = integers((133, 71), "uint8", 10)
    yield "matmul", {"a": q, "b": b, "a_zero_point": 3, "b_zero_point": 5}
    yield "matmul", {"a": integers((3, 32771), "int8", 11), "b": integers((32771, 7), "int8", 12)}
    weight = xpu.Quantized(b.view("i1").T.copy(), scales((71, 1), 13))
    yield "linear", {"x": x.astype("f2"), "weight": weight, "bias": moderate((71,), 14)}
    yield "linear", {"x": x[:3].copy(), "weight": weight}
    corpus = xpu.Quantized(integers((1031, 19), "int8", 15), scales((1031, 1), 16))
    yield "search", {"queries": x[:9, :19].copy(), "corpus": corpus, "k": 3, "metric": "l2"}
    yield "search", {"queries": np.ones(19, "i1"), "corpus": corpus.values, "k": 70}
    where = np.arange(1031) % 515 == 0
    for count, mask in (9, where), (2, np.stack([where, ~where])):
        yield "search", {"queries": x[:count, :19].copy(), "corpus": corpus, "k": 4, "where": mask}
    yield "add", {"a": x, "b": x[0].astype("f2")}
    yield "gelu", {"x": x.astype("f2")}
    yield "sum", {"x": x}
    yield "sum", {"x": x, "axis": 0}
    yield "take", {"table": x, "indices": np.int64([36, -1, 99, -99])}
    yield "layer_norm", {"x": x, "weight": x[0].copy(), "bias": x[1].copy()}
    yield "softmax", {"x": moderate((2, 17001), 17)}
    heads, positions = moderate((2, 3, 5, 6), 18), np.arange(5, dtype="i4")
    yield "rope", {"x": heads, "positions": positions, "frequencies": scales((3,), 19)}
    yield "attention", {**operands(1, 1, 67, 67, 48), "causal": True, "starts": np.int32([2])}
    yield "attention", {**operands(1, 3, 1, 515, 32, "float16"), "bias": moderate((515,), 20)}
    yield "attention", operands(1, 1, 67, 67, 80)


def private_ops(device):
    sample(*sampling.awkward_batch(), top_logprobs=3, device=device)
    q, k, v = (xpu.asarray(x, device=device) for x in operands(1, 1, 70, 70, 32).values())
    packed = (x[0].transpose(1, 0, 2) for x in (q, k, v))
    np.asarray(packed_attention(*packed, np.int32([0, 3, 3, 70, 70]), 67))
    np.asarray(segment_sum(q[0, 0], np.int32([0, 69, -1]), np.int32([3, 99, 0])))
    paged_steps(device)


def paged_steps(device):
    """Whole and split sequences, and then tables and positions that point anywhere."""
    pages = paged.Pool(device, 32, 1, 12)
    long, first, second = pages.sequence(520), pages.sequence(66), pages.sequence(3)
    pages.step([first, paged.PADDING], [(second, 2), (paged.PADDING, 0)], spare_tokens=1)
    pages.step([second], [(first, 63)])
    pages.step([first])
    long.cached = 515  # A real prefill would take a checker minutes.

    # One sequence at a time, since two that write to one page would race.
    lowest, highest = -(1 << 31), (1 << 31) - 1
    for decodes, chunks in ([long], []), ([], [(long, 2)]):
        arguments = pages.arguments(decodes, chunks)
        for changes in (
            {},
            {"table_starts": [lowest], "positions": [700]},
            {"block_tables": [highest], "positions": [5]},
            {"positions": [highest]},
            {"cu_seqlens": [lowest, highest], "positions": [0]},
            {"cu_seqlens": [highest, lowest]},
        ):
            bad = {
                name: np.resize(np.int32(x), len(arguments[name])) for name, x in changes.items()
            }
            np.asarray(paged_attention(**arguments | bad, max_seqlen=1024)[0])


def many_rows(device):
    """Hopper's tiles that step back from both edges."""
    shapes = (2 * 2052, 2048), (2048, 2052)
    weights = [xpu.Weight(np.ones(shape, np.float32), device=device) for shape in shapes]
    x = xpu.asarray(moderate((131, 2048), 1), device=device)
    for result in xpu.jit(decoders.mlp)(x, *weights, xpu.silu):
        np.asarray(result)


def streamed_weights(device):
    """Hopper's kernel for few rows, with a weight that fits its rings and one that does not."""
    for bits in (8, 4):
        shapes = (17_280, 250), (250, 17_280)
        up, down = (xpu.Weight(moderate(each, 5), bits=bits, device=device) for each in shapes)
        layers = xpu.jit(lambda x, up, down: xpu.linear(xpu.linear(x, up), down))
        for rows in (1, 11):
            np.asarray(layers(xpu.asarray(moderate((rows, 250), 6), device=device), up, down))


def kernels(device):
    for op, arguments in calls():
        for variant in device.variants(op if op in dispatch.OPS else "layers").values():
            check_resident(op, variant, **arguments)
    for name, example in EXAMPLES.items():
        x = moderate((37, 133), 1)
        for variant in device.variants(ROWS[name]).values():
            assert_same(example(xpu, xpu.asarray(x, device=variant)), example(xpu.reference, x))
    for x in (moderate((37, 133), 1), moderate((5, 200), 2).astype("f2")):
        x = xpu.asarray(x, device=device)
        for result in (*loops.feed(x, x[0], x[1], rotate=True), *loops.there_and_back(x)):
            np.asarray(result)
    for variant in device.variants("linear").values():
        weight = xpu.Weight(moderate((71, 133), 3), bits=4, device=variant)
        for rows in (3, 133):
            xpu.linear(moderate((rows, 133), 4), weight, device=variant)
    for variant in device.variants("attention").values():
        private_ops(variant)
    recurrent.ragged_steps(device)
    for variant in device.variants("linear").values():
        experts.ragged_steps(variant)


def _outputs(folder, device):
    yield encoders.pooled(encoders.network(checkpoints.write(folder / "bert"), device))
    for bits in (8, 4):
        hot = {"max_tokens": 3, "temperature": 2, "top_k": 9}
        sequences = [decoders.sequence(decoders.ids(n), seed=n, **hot) for n in (3, 62)]
        yield np.float32(
            decoders.run(decoders.write_model(folder / "qwen3"), device, bits, sequences)
        )


def models(device):
    """A seeded encoder and decoder: their fused kernels, their graphs, and the cache."""
    with tempfile.TemporaryDirectory() as folder:
        got, expected = (
            tuple(_outputs(Path(folder), on)) for on in (device, choice.named("numpy"))
        )
    assert_same(got, expected)


PARTS = {part.__name__: part for part in (kernels, models, engine, many_rows, streamed_weights)}


def main(name, *parts):
    pool.KEPT_FRACTION = arena.MAX_BLOCK = 0
    pool.GRANULE = arena.GRANULE = 4  # Kernels may read the aligned word that holds a byte.
    staging.CHUNK_BYTES = 1 << 18  # Race detectors keep state for every byte.
    for part in parts:
        PARTS[part](choice.named(name))
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
