"""Windows, soft caps, sinks, long heads and shared caches: their bits, and their accuracy.

Each window and each cap has kernels of its own, so the tests share a few.
"""

import numpy as np
import pytest

import xpu
from tests.support import needs
from tests.support.compare import assert_same
from tests.support.paged import PADDING, LayerPool, run_mixed_steps, tune
from xpu.kernels.attention import matrix, paged
from xpu.ops.attention import packed_attention
from xpu.ops.kv_cache import paged_attention
from xpu.reference import attending
from xpu.signatures.attention import first_needed_page
from xpu.tracing import cache
from xpu.verification.attention_cases import heads

SINKS = np.float32([-3, 0.5, 9, -np.inf])
SHORT = {"window": 40, "sinks": SINKS}
LONG = {"window": 600, "softcap": 6.0, "sinks": SINKS, "scale": 0.3}

short_and_long = pytest.mark.parametrize("options", [SHORT, LONG], ids=["short", "long"])


@pytest.mark.parametrize("seed", range(6 if needs.THOROUGH else 2))
def test_any_mix_of_steps_in_a_window_and_through_a_shared_cache(device, seed):
    pool = LayerPool(device, 32, 2, 40, seed, is_shared=True, **SHORT)
    run_mixed_steps(pool, seed, lengths=(3, 140, 300), chunk_sizes=(0, 1, 39, 63, 64, 103, 129))


def _decode_across_pages(pool):
    first, second = pool.sequence(200), pool.sequence(3)
    pool.step([first], max_seqlen=1)
    pool.step([second], [(first, 101)])
    pool.step([first, second])
    pool.step([first])  # A window of 40 leaves the first page here.
    pool.step(chunks=[(first, 23)])
    third = pool.sequence(66, prefix_of=first)
    pool.step([third, PADDING, first])
    pool.step([first], [(third, 1)])  # This token opens a page, and needs the anchor.
    pool.step(chunks=[(first, 71)])


@pytest.mark.parametrize(
    ("head_dim", "gqa_ratio", "options"),
    [
        (32, 2, SHORT),
        (512, 2, SHORT),
        pytest.param(32, 2, {"window": 1}, marks=pytest.mark.thorough),
        pytest.param(32, 2, {"window": 64}, marks=pytest.mark.thorough),
        pytest.param(48, 2, LONG, marks=pytest.mark.thorough),
        pytest.param(
            64, 8, {"window": 128, "sinks": np.tile(SINKS, 4)}, marks=pytest.mark.thorough
        ),
        pytest.param(80, 17, {"window": 65, "softcap": 50}, marks=pytest.mark.thorough),
        pytest.param(256, 9, {"softcap": 50}, marks=pytest.mark.thorough),
        pytest.param(272, 2, LONG, marks=pytest.mark.thorough),
        pytest.param(512, 16, {"scale": 1.0}, marks=pytest.mark.thorough),
    ],
)
def test_decoding_from_the_first_token_and_out_of_a_page(best, head_dim, gqa_ratio, options):
    is_shared = head_dim == 32 or needs.THOROUGH
    _decode_across_pages(LayerPool(best, head_dim, gqa_ratio, 6, is_shared=is_shared, **options))


@pytest.mark.parametrize(
    ("sizes", "partial_bytes"),
    [
        ({"min_tasks": 999, "few_tasks": 0}, 1 << 20),  # by runs
        ({"min_tasks": 999, "few_tasks": 999}, 1 << 20),  # by blocks
        pytest.param({"min_tasks": 0, "few_tasks": 0}, 1 << 20, marks=pytest.mark.thorough),
        # Only one sequence gets partial sums.
        pytest.param({"min_tasks": 999, "few_tasks": 0}, 4000, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (32, LONG),
        pytest.param(32, {"sinks": SINKS}, marks=pytest.mark.thorough),
        pytest.param(512, LONG, marks=pytest.mark.thorough),
    ],
)
def test_a_long_window_split_and_whole(best, monkeypatch, head_dim, options, sizes, partial_bytes):
    pool = LayerPool(best, head_dim, 2, 30, is_shared=needs.THOROUGH, **options)
    first = pool.sequence(1200)
    pool.step(chunks=[(first, 1030)])
    tune(monkeypatch, **sizes)
    monkeypatch.setattr(paged, "_PARTIAL_BYTES", partial_bytes * head_dim // 32)
    monkeypatch.setattr(paged, "_DECODE_PARTIAL_BYTES", partial_bytes * head_dim // 32)
    cache.clear_all()
    second, third = pool.sequence(1030, prefix_of=first), pool.sequence(730, prefix_of=first)
    short = pool.sequence(2)
    pool.step([first, *[PADDING] * 32, short, second, third])
    pool.step([short], [(second, 2), (PADDING, 0), (third, 2)])
    pool.step([second], [(first, 150)])  # The window leaves the first run on the way.
    pool.step([first])


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_the_teams_and_dots_of_long_heads_on_matrix_units(simulated, monkeypatch, arch):
    """Heads of 512 do not fit these parts. Those of 384 also take 32 lanes, and pass 2^22."""
    monkeypatch.setattr(matrix, "has_kernels", lambda builder, head_dim: True)
    tune(monkeypatch, rows=32)
    pool = LayerPool(simulated[arch], 384, 2, 3, **SHORT)
    first, second = pool.sequence(100), pool.sequence(2)
    # Once rotated, these have only the largest codes, and so the largest dots.
    q, k, _ = pool.split(first.qkv)
    pool.frequencies[:] = q[:9] = k[:9] = 0
    q[:9, :, ::16] = k[1:9, :, ::16] = 0.5
    pool.step([second], [(first, 99)])
    pool.step([first, second])


@pytest.mark.thorough
def test_a_merge_of_blocks_with_two_values_for_each_thread(simulated, monkeypatch):
    """As for heads of 512 in the usual group."""
    monkeypatch.setattr(matrix, "MERGE_BLOCKS_GROUP", 64)
    pool = LayerPool(simulated["gfx942"], 128, 2, 12, **LONG)
    sequence = pool.sequence(710)
    pool.step(chunks=[(sequence, 709)])
    tune(monkeypatch, few_tasks=999)
    pool.step([sequence])


def test_a_table_may_lack_the_entries_of_freed_pages(best):
    pool = LayerPool(best, 32, 2, 5, **SHORT)
    sequence = pool.sequence(300)
    pool.step(chunks=[(sequence, 256)])
    for decodes, chunks in ([sequence], []), ([], [(sequence, 1)]):
        arguments = pool.arguments(decodes, chunks)
        num_freed = first_needed_page(sequence.cached, SHORT["window"])
        arguments["block_tables"] = np.int32(sequence.pages[num_freed:])
        arguments["table_starts"] = np.int32([-num_freed])
        y = pool.attend(**arguments, max_seqlen=1 << 17)
        sequence.cached += 1
        assert_same(y, pool.expected(sequence, 1))


def test_a_shared_cache_is_read_in_other_steps_than_it_was_written_in(best):
    """A decode leaves the rest of its page as it was, which here is NaNs."""
    pool = LayerPool(best, 32, 2, 4, **SHORT)
    pool.free = [2, 4]
    sequence = pool.sequence(66)
    pool.step(chunks=[(sequence, 64)])
    pool.step([sequence])
    sequence.cached -= 30
    arguments = pool.arguments([], [(sequence, 30)]) | {"k": None, "v": None}
    sequence.cached += 30
    assert_same(pool.attend(**arguments, max_seqlen=1 << 17), pool.expected(sequence, 30))


def test_one_program_writes_a_cache_and_then_only_reads_it(best):
    @xpu.jit
    def two_layers(k, v, **arguments):
        paged_attention(k=k, v=v, **arguments)
        return paged_attention(k=None, v=None, **arguments)[0]

    pool = LayerPool(best, 32, 2, 2, **SHORT)
    pool.attend = lambda **arguments: np.asarray(two_layers(**arguments))
    sequence = pool.sequence(66)
    pool.step(chunks=[(sequence, 63)])
    for _ in range(3):
        pool.step([sequence])


def _float64_attention(q, k, v, is_seen, scale=None, softcap=None, sinks=None, window=None):
    """Each array is (heads, tokens, head_dim), and `is_seen` has the window in it."""
    k, v = (x.astype(np.float64).repeat(len(q) // len(x), axis=0) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores = np.where(is_seen, scores, -np.inf)
    total = np.logaddexp.reduce(scores, axis=2, keepdims=True)
    if sinks is not None:
        total = np.logaddexp(total, sinks[:, None, None])
    return np.exp(scores - total) @ v


def _error(y, exact):
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


def _plain(pool, q, k, v):
    pass


def _beyond_float16(pool, q, k, v):
    q *= 2.0**-20
    k *= 2.0**20
    v *= 2.0**30


def _huge_gains(pool, q, k, v):
    """As if the norms of q and k multiplied by 300, and the scale made up for it."""
    q *= 300
    k *= 300
    pool.options["scale"] = 32**-0.5 / 300**2


def _shared_offset(pool, q, k, v):
    """It lies where rope turns nothing. The shift that it gives the scores has both signs."""
    pool.frequencies[-4:] = 0
    k[..., -4:] += np.float32([900, -700, 500, 800])
    q[..., -4:] *= 0.02


@pytest.mark.parametrize("harden", [_plain, _beyond_float16, _huge_gains, _shared_offset])
@short_and_long
def test_hard_inputs_stay_near_float64(best, options, harden):
    pool = LayerPool(best, 32, 2, 11, **options)
    sequence = pool.sequence(700)
    sequence.qkv = np.random.default_rng(0).standard_normal(sequence.qkv.shape, np.float32)
    harden(pool, *pool.split(sequence.qkv))
    y = np.concatenate([pool.step(chunks=[(sequence, 699)]), pool.step([sequence])]).swapaxes(0, 1)

    distance = np.subtract.outer(np.arange(700), np.arange(700))
    is_seen = (distance >= 0) & (distance < options["window"])
    qkv = pool.with_rope(sequence)
    assert _error(y, _float64_attention(*qkv, is_seen, **pool.options)) < 0.02
    assert _error(y, _float64_attention(*qkv, distance >= 0, **pool.options)) > 0.04
    for name in {"softcap", "sinks"} & options.keys():
        assert _error(y, _float64_attention(*qkv, is_seen, **pool.options | {name: None})) > 0.04


@short_and_long
def test_a_faulty_token_spoils_only_the_rows_that_see_it(best, options):
    pool = LayerPool(best, 32, 2, 11, **options)
    sequence = pool.sequence(700)
    q, k, v = pool.split(sequence.qkv)
    k[5, 0, 3], v[9, 1, 0], q[660, 0, 0] = np.nan, np.inf, 2.0**41
    y = np.concatenate([pool.step(chunks=[(sequence, 699)]), pool.step([sequence])])
    is_spoilt = np.zeros((700, 4), bool)
    is_spoilt[5 : 5 + options["window"], :2] = is_spoilt[9 : 9 + options["window"], 2:] = True
    is_spoilt[660, 0] = True
    assert_same(np.isnan(y).any(axis=2), is_spoilt)


@short_and_long
def test_sinks_and_shifts_beyond_any_score(best, options):
    sinks = np.float32([np.nan, np.inf, 1e30, -1e30])
    pool = LayerPool(best, 32, 2, 4, **options | {"sinks": sinks})
    plain, shifted = pool.sequence(70), pool.sequence(70)
    pool.frequencies[:] = 0
    pool.split(shifted.qkv)[1][:] = 2.0**60
    pool.step(chunks=[(plain, 69), (shifted, 69)])
    pool.step([plain, shifted])
    y = pool.expected(plain, 70)
    assert np.isnan(y[:, 0]).all()
    assert abs(y[:, 1:3]).max() < 2.0**-90
    assert abs(y[:, 3]).max() > 1
    assert np.isnan(pool.expected(shifted, 70)).all()


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([5, 0, 128, 1, 64], {"window": 20}),
        ([70, 1, 700], {"window": 20}),
        ([70, 1, 700], {"causal": True}),
        pytest.param([5, 60], {"window": 20}, marks=pytest.mark.thorough),
        pytest.param([5, 0, 128, 1, 64], {"causal": True}, marks=pytest.mark.thorough),
        pytest.param([300, 129] * 20, {"window": 64}, marks=pytest.mark.thorough),
        pytest.param([1300], {"window": 300, "causal": True}, marks=pytest.mark.thorough),
        pytest.param(
            [130, 3],
            {"window": 0, "bias": heads((130, 130), "float32", 3)},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_packed_sequences_in_a_window_or_causal(best, lengths, options):
    is_causal = options.get("causal", False)
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    random = np.random.default_rng(0)
    q = random.standard_normal((cu_seqlens[-1], 4 if is_causal else 2, 32), np.float32)
    k, v = random.standard_normal((2, cu_seqlens[-1], 2, 32), np.float32)
    if "bias" not in options:
        k += 1000
    arguments = q, k, v, cu_seqlens, max(lengths)
    y = packed_attention(*arguments, **options, device=best)
    assert_same(y, attending.packed_attention(*arguments, **options))

    last = [x[cu_seqlens[-2] :].swapaxes(0, 1) for x in (q, k, v)]
    y = y[cu_seqlens[-2] :].swapaxes(0, 1)
    distance = np.subtract.outer(np.arange(lengths[-1]), np.arange(lengths[-1]))
    is_seen = (abs(distance) <= options.get("window", np.inf)) & ((distance >= 0) | (not is_causal))
    assert _error(y, _float64_attention(*last, is_seen)) < 0.02
    if "window" not in options:
        assert_same(y, xpu.reference.attention(*(x[None] for x in last), causal=True)[0])


@pytest.mark.parametrize(
    ("dtype", "head_dim", "lengths"),
    [
        ("bfloat16", 64, [100, 0, 1, 67]),
        pytest.param("float16", 48, [3, 150], marks=pytest.mark.thorough),
        pytest.param("float32", 128, [600, 9], marks=pytest.mark.thorough),
    ],
)
def test_packed_sequences_with_rope(best, dtype, head_dim, lengths):
    """Each sequence has the bits of attention after rope in float32."""
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    q, k, v = (heads((cu_seqlens[-1], 2, head_dim), dtype, seed) for seed in range(3))
    frequencies = xpu.rope_frequencies(head_dim, 100)
    arguments = q, k, v, cu_seqlens, max(lengths)
    y = packed_attention(*arguments, frequencies=frequencies, device=best)
    assert_same(y, attending.packed_attention(*arguments, frequencies=frequencies))

    q, k, v = (x[cu_seqlens[-2] :].swapaxes(0, 1)[None].astype(np.float32) for x in (q, k, v))
    q, k = (xpu.reference.rope(x, np.arange(lengths[-1]), frequencies) for x in (q, k))
    expected = xpu.reference.attention(q, k, v)[0].swapaxes(0, 1)
    assert_same(y[cu_seqlens[-2] :], expected.astype(y.dtype))


@pytest.mark.thorough
@pytest.mark.parametrize(("arch", "head_dim"), [("gfx942", 64), ("gfx942", 48), ("gfx1100", 64)])
def test_rope_of_packed_sequences_on_matrix_units(simulated, arch, head_dim):
    test_packed_sequences_with_rope(simulated[arch], "float16", head_dim, [3, 150])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"frequencies": np.ones(8, np.float32)}, ValueError, r"give it \(16,\)"),
        (
            {"q": np.zeros((3, 2, 32), np.float16), "frequencies": np.ones(16, np.float32)},
            TypeError,
            "q is float16, but k is float64",
        ),
        ({"window": -1}, ValueError, "window is -1; pass at least 0, or None"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"q": np.zeros((3, 3, 32))}, ValueError, "q has 3 heads; give it a multiple of the 2"),
        ({"q": np.zeros((4, 2, 32))}, ValueError, r"q, k and v have the shapes \(4, 2, 32\)"),
    ],
)
def test_bad_packed_arguments(changes, error, message):
    x = np.zeros((3, 2, 32))
    arguments = {"q": x, "k": x, "v": x, "cu_seqlens": np.int32([0, 3]), "max_seqlen": 3}
    for function in packed_attention, attending.packed_attention:
        with pytest.raises(error, match=message):
            function(**arguments | changes)
