"""Every device and variant gives the reference's bits. test_attention_reference.py judges those."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, check, check_resident, checks
from tests.support.layouts import any_layout, seeds
from tests.support.recording import empty, idle_device, launches_of
from xpu.kernels.attention import matrix, placement
from xpu.ops.attention import packed_attention
from xpu.reference import attending
from xpu.runtime import program
from xpu.tracing import cache
from xpu.verification.attention_cases import heads, operands
from xpu.verification.inputs import moderate, noise


@settings(max_examples=settings.default.max_examples // 2)
@given(
    data=st.data(),
    queries=st.sampled_from((1, 20, 70, 131)),
    keys=st.integers(1, 700),
    kind=st.sampled_from([(32, "float64", 1), (80, "bfloat16", 3), (256, "float16", 1)]),
    causal=st.booleans(),
    seed=seeds,
)
def test_any_shape_layout_and_dtype(best, data, queries, keys, kind, causal, seed):
    head_dim, dtype, gqa_ratio = kind
    q = data.draw(any_layout(heads((2, 2 * gqa_ratio, queries, head_dim), dtype, seed)))
    k, v = (data.draw(any_layout(heads((2, 2, keys, head_dim), dtype, seed + i))) for i in (1, 2))
    spans = st.lists(st.integers(-3, keys + 3), min_size=2, max_size=2).map(np.array)
    starts, lengths = data.draw(spans), data.draw(spans)
    options = {"causal": causal, "starts": starts, "lengths": lengths}
    data.draw(checks)("attention", best, q=q, k=k, v=v, **options)


@pytest.mark.parametrize("head_dim", range(32, 257, 16))
def test_every_size_of_head(cpu, head_dim):
    check("attention", cpu, **operands(1, 1, 7, 67, head_dim))


@pytest.mark.parametrize("head_dim", [48, 96, 112, 144, 208])
def test_sizes_of_head_on_a_gpu(gpu, head_dim):
    for variant in list(gpu.variants("attention").values())[:2]:
        check_resident("attention", variant, **operands(1, 1, 70, 67, head_dim))


@pytest.mark.parametrize(("head_dim", "keys", "causal"), [(64, 500, False), (32, 200, True)])
def test_so_many_heads_that_a_group_takes_each_whole(best, head_dim, keys, causal):
    given = operands(2, 1, 130, keys, head_dim, "bfloat16") | {"starts": np.int32([0, 70])}
    copies = min(best.info.units, 200) if best.backend in ("cuda", "hip") else 1
    expected = np.concatenate([xpu.reference.attention(**given, causal=causal)] * copies)
    many = {name: np.concatenate([x] * copies) for name, x in given.items()}
    for variant in list(best.variants("attention").values())[:2]:
        assert_same(xpu.attention(**many, causal=causal, device=variant), expected)


@pytest.mark.parametrize("splits", [False, True])
def test_runs_give_the_same_bits_together_and_apart(driven, monkeypatch, splits):
    (builder := program.Builder(driven)).begin("attention")
    planner = placement.planner_of(builder, head_dim=32)
    tile = planner.tile
    monkeypatch.setattr(planner, "tile", lambda *a: tile(*a)._replace(min_tasks=splits << 30))
    given = operands(1, 1, 70, 1100, 32)
    given["k"][:, :, 600:] *= 4  # The level rises within a run, and from one to the next.
    check("attention", driven, **given, causal=True)


@pytest.mark.parametrize("keys", [500, 1100])
def test_levels_that_rise_to_the_limit_of_scores_and_past_it(best, monkeypatch, keys):
    """Each row's scores climb or fall at a rate of its own."""
    tile = matrix.tile
    monkeypatch.setattr(matrix, "tile", lambda *a: tile(*a)._replace(min_tasks=0))
    given = operands(1, 1, 130, keys, 64)
    given["k"][..., 0] += np.linspace(0, 150, keys).clip(max=100)
    given["q"][..., 0] = np.geomspace(0.1, 30_000, 130) * np.resize([1, 1, -1], 130)
    check("attention", best, **given)


@pytest.mark.parametrize("min_tasks", [0, 1 << 30])
def test_scores_that_drift_from_the_level_of_the_first_block(best, monkeypatch, min_tasks):
    """Hopper holds that level while it may. Each 16 rows leave it at another block, or never."""
    tile = matrix.tile
    monkeypatch.setattr(matrix, "tile", lambda *a: tile(*a)._replace(min_tasks=min_tasks))
    given = operands(1, 1, 256, 1700, 64)
    given["k"][..., 0] += np.linspace(0, 30, 1700)
    given["q"][..., 0] = np.r_[np.geomspace(1, 30, 128), -np.geomspace(4, 120, 128)]
    check("attention", best, **given)


@pytest.mark.parametrize(("head_dim", "keys"), [(48, 4200), (256, 200)])
def test_single_blocks_give_the_bits_of_whole_runs(best, monkeypatch, head_dim, keys):
    given = operands(1, 1, 5 if keys > 999 else 19, keys, head_dim) | {
        "starts": np.int32([5]),
        "causal": True,
    }
    given["k"][:, :, keys // 7 :] *= 4
    given["q"][0, 0, 3], given["v"][0, 1, -1] = np.nan, np.inf
    tile = matrix.tile
    for few in (0, 1 << 30):
        monkeypatch.setattr(matrix, "tile", lambda *a, n=few: tile(*a)._replace(few_tasks=n))
        cache.clear_all()
        check("attention", best, **given)


def test_a_bias_in_any_layout(best):
    bias = np.where(noise((70, 9, 1), "uint8", 1) < 99, -np.inf, moderate((70, 9, 1), 2) / 16)
    given = operands(2, 1, 9, 70, 48)
    check("attention", best, **given, bias=bias.astype("f4").T, starts=[5, 0], causal=True)


def test_more_heads_than_a_block_and_a_result_in_place_of_another(best, monkeypatch):
    monkeypatch.setattr(program, "BLOCK_BYTES", 30_000)
    given, out = operands(2, 1, 150, 150, 64, "bfloat16"), heads((64, 150, 2, 2), "bfloat16", 0).T
    spans = {"starts": np.int32([0, 37]), "lengths": np.int32([150, 99]), "causal": True}
    assert xpu.attention(**given, **spans, out=out, device=best) is out
    assert_same(out, xpu.reference.attention(**given, **spans))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_attend_to(best, batch, queries, keys):
    assert not check("attention", best, **operands(batch, 1, queries, keys, 32)).any()


@pytest.mark.parametrize(
    ("lengths", "max_seqlen", "has_bias"),
    [([5, 0, 100, 1, 64, 0], 128, False), ([70, 1, 530], 576, True), ([9], 16, False)],
)
def test_packed_sequences_give_the_bits_that_each_gives_alone(best, lengths, max_seqlen, has_bias):
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    fused = heads((cu_seqlens[-1], 3, 2, 32), "bfloat16", 1)
    bias = heads((2, max_seqlen, max_seqlen), "float32", 2) if has_bias else None
    resident = xpu.asarray(fused, device=best)
    y = np.asarray(
        packed_attention(*(resident[:, i] for i in range(3)), cu_seqlens, max_seqlen, bias=bias)
    )
    assert_same(
        y, attending.packed_attention(*fused.swapaxes(0, 1), cu_seqlens, max_seqlen, bias=bias)
    )
    count, last = lengths[-1], fused[None, cu_seqlens[-2] :].transpose(2, 0, 3, 1, 4)
    alone = xpu.reference.attention(*last, bias=bias[:, :count, :count] if has_bias else None)
    assert_same(y[cu_seqlens[-2] :], alone[0].swapaxes(0, 1))


@pytest.mark.parametrize("arch", ["sm_61", "sm_90", "gfx942"])
def test_memory_grows_no_faster_than_the_keys(arch):
    device, keys = idle_device(arch), 1 << 17
    q, k = (
        empty(device, (1, 4, keys, 128), "bfloat16"),
        empty(device, (1, 1, keys, 128), "bfloat16"),
    )
    launches = launches_of(device, lambda: xpu.attention(q, k, k, causal=True))
    arena = device.context.driver.allocations[-1]
    assert len(launches) > 2
    assert arena < program.BLOCK_BYTES + 2 * keys * 140


def test_one_plan_serves_a_growing_number_of_keys(best):
    q, k, v = operands(1, 1, 1, 60, 32).values()
    plans_made = []
    for keys in (50, 51, 59):
        check("attention", best, q=q, k=k[:, :, :keys].copy(), v=v[:, :, :keys].copy())
        plans_made.append(xpu.attention._cache.plans_made)
    assert len(set(plans_made)) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": np.zeros((2, 3, 32))}, ValueError, r"q has shape \(2, 3, 32\); give it the axes"),
        ({"k": np.zeros((2, 2, 5, 40))}, ValueError, "k has heads of 40 elements"),
        ({"q": np.zeros((2, 2, 3, 64))}, ValueError, "q has heads of 64 elements, but k of 32"),
        ({"q": np.zeros((2, 3, 3, 32))}, ValueError, "q has 3 heads, which is no multiple"),
        ({"q": np.zeros((1, 2, 3, 32))}, ValueError, "q has 1 sequences, but k has 2"),
        ({"v": np.zeros((2, 2, 6, 32))}, ValueError, r"but v has \(2, 2, 6, 32\)"),
        ({"v": np.zeros((2, 2, 5, 32), "i1")}, TypeError, "v has dtype int8"),
        ({"k": np.broadcast_to(0.0, (2, 2, 1 << 25, 32))}, ValueError, "pass at most"),
        ({"starts": [0]}, ValueError, "starts has shape .* one entry for each sequence"),
        ({"lengths": [1.5, 2]}, TypeError, "lengths must be an int, not float"),
        ({"lengths": np.ones(2)}, TypeError, "lengths has dtype float64"),
        ({"bias": np.zeros((3, 4))}, ValueError, r"bias has shape \(3, 4\)"),
        ({"bias": np.zeros((3, 5), bool)}, TypeError, "bias has dtype bool"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"scale": np.ones(1)}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for module in (xpu, xpu.reference):
        with pytest.raises(error, match=message):
            module.attention(**{**operands(2, 1, 3, 5, 32), **arguments})
