"""The causal convolution and the gated delta rule."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same, to_numpy
from tests.support.layouts import any_layout, resident, seeds
from tests.support.recurrent import CONV, DELTA_RULE, conv_inputs, delta_inputs, tables
from xpu.ops.recurrent import causal_conv, gated_delta_rule
from xpu.reference import recurrent as reference
from xpu.verification.inputs import floats, moderate

each_op = pytest.mark.parametrize("op", [CONV, DELTA_RULE], ids=["conv", "delta rule"])
NUM_SLOTS = 7


@st.composite
def batches(draw):
    """The first two slots are only read. The tokens at the end belong to no sequence."""
    lengths = draw(st.lists(st.sampled_from((1, 1, 0, 2, 3, 8, 17, 35)), min_size=1, max_size=5))
    free = draw(st.permutations(range(2, NUM_SLOTS)))[: len(lengths)]
    slots = [draw(st.sampled_from((slot, slot, slot, -1, NUM_SLOTS))) for slot in free]
    sources = [draw(st.sampled_from((slot, -1, 0, 1, 1 << 30))) for slot in slots]
    return tables(lengths, sources, slots), sum(lengths) + draw(st.sampled_from((0, 3)))


def check(op, device, inputs, batch, place=lambda values: values):
    """A slot is part of a wider row, whose other floats must stay as they are."""
    num_floats = op.num_floats(inputs)
    rows = moderate((NUM_SLOTS, num_floats + 8), 1) / np.float32(128)
    there = xpu.asarray(rows.copy(), device=device)
    placed = {name: place(values) for name, values in (inputs | batch).items()}
    y, _ = op.function(**placed, states=there[:, 4:-4])

    expected, rows[:, 4:-4] = op.reference(**inputs, **batch, states=rows[:, 4:-4])
    assert_same(there, rows)
    is_live = np.zeros(len(expected), bool)
    bounds = itertools.pairwise(batch["cu_seqlens"])
    for (start, end), slot in zip(bounds, batch["state_slots"], strict=True):
        is_live[start:end] = 0 <= slot < NUM_SLOTS
    assert_same(to_numpy(y)[is_live], expected[is_live])


@each_op
@given(batch=batches(), seed=seeds, has_extremes=st.booleans())
def test_any_mix_of_decodes_chunks_and_padding(driven, op, batch, seed, has_extremes):
    batch, num_tokens = batch
    inputs = op.inputs(num_tokens, seed)
    if has_extremes:
        name = op.by_token[seed % len(op.by_token)]
        inputs[name] = floats(inputs[name].shape, "float32", seed)
    check(op, driven, inputs, batch)


@each_op
@settings(max_examples=3)
@given(data=st.data())
def test_inputs_in_any_layout(cpu, op, data):
    def place(values):
        return resident(data.draw(any_layout(values)), cpu)

    check(op, cpu, op.inputs(12, 2), tables([1, 11], [0, 3], [2, 3]), place)


@pytest.mark.parametrize("kernel_size", [2, 8])
def test_other_kernel_sizes(driven, kernel_size):
    inputs = conv_inputs(26, 3, channels=1056, kernel_size=kernel_size)
    check(CONV, driven, inputs, tables([1, 6, 19], [2, 3, 0], [2, 3, 4]))


@pytest.mark.parametrize("key_dim", [32, 64])
def test_other_key_sizes(driven, key_dim):
    check(DELTA_RULE, driven, delta_inputs(20, 4, key_dim), tables([1, 19], [2, 0], [2, 3]))


@pytest.mark.parametrize("lengths", [(1, 49, 33, 48, 50), (40, 1, 70, 0, 36)])
def test_long_sequences_beside_short_ones(driven, lengths):
    """On a GPU, those with over a quarter of the tokens have a launch of their own."""
    batch = tables(lengths, [2, -1, 0, 5, 1], [2, 3, 4, 5, 6])
    check(DELTA_RULE, driven, delta_inputs(sum(lengths), 4), batch)


@each_op
def test_chunks_and_decodes_give_the_bits_of_one_prefill(device, op):
    inputs = op.inputs(40, 5)

    def run(bounds):
        states = xpu.asarray(np.full((2, op.num_floats(inputs)), np.nan, "f4"), device=device)
        results, source = [], -1
        for start, end in itertools.pairwise(bounds):
            chunk = inputs | {name: inputs[name][start:end] for name in op.by_token}
            slot = int(end < 20)
            y, _ = op.function(**chunk, **tables([end - start], [source], [slot]), states=states)
            results.append(to_numpy(y))
            source = slot
        return np.append(np.concatenate(results), to_numpy(states)[0])

    whole = run([0, 40])
    assert np.isfinite(whole).all()
    assert_same(run([0, 1, 2, 19, 20, 39, 40]), whole)


def test_the_convolution_follows_its_formula():
    inputs, states = conv_inputs(9, 6), moderate((1, 3 * 288), 7)
    y, new_states = reference.causal_conv(**inputs, **tables([9], [0], [0]), states=states)
    rows = np.vstack([states.reshape(3, -1), inputs["x"]]).astype(np.float64)
    total = np.array([(rows[t : t + 4] * inputs["weight"]).sum(0) for t in range(9)])
    np.testing.assert_allclose(y, total / (1 + np.exp(-total)), rtol=1e-5, atol=3e-5)
    assert_same(new_states.reshape(3, -1), inputs["x"][-3:])


def test_the_delta_rule_follows_its_formula():
    inputs = delta_inputs(200, 8)
    states = np.zeros((1, DELTA_RULE.num_floats(inputs)), np.float32)
    y, states = reference.gated_delta_rule(**inputs, **tables([200], [-1], [0]), states=states)

    q, k, v, a, b, a_log, dt_bias = (values.astype(np.float64) for values in inputs.values())
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    for head, got in enumerate(reference.matrices_of(states[0], num_heads=4, key_dim=128)):
        state = np.zeros((128, 64))
        for t in range(200):
            key, beta = k[t, head // 2], 1 / (1 + np.exp(-b[t, head]))
            state *= np.exp(-np.exp(a_log[head]) * np.logaddexp(0, a[t, head] + dt_bias[head]))
            state += np.outer(key, beta * (v[t, head] - key @ state))
            np.testing.assert_allclose(y[t, head], q[t, head // 2] @ state / 128**0.5, atol=2e-7)
        np.testing.assert_allclose(got, state, atol=2e-6)


def test_a_state_decays_through_the_denormals(device):
    inputs = delta_inputs(12, 9)
    inputs["a"][:], inputs["b"][:], inputs["dt_bias"][:], inputs["a_log"][:] = 8, -np.inf, 0, 0
    batch, start = tables([12], [0], [0]), np.ones((1, DELTA_RULE.num_floats(inputs)), "f4")
    _, states = gated_delta_rule(**inputs, **batch, states=xpu.asarray(start.copy(), device=device))
    assert_same(states, reference.gated_delta_rule(**inputs, **batch, states=start)[1])
    assert 0 < to_numpy(states).min() < np.finfo(np.float32).tiny


@pytest.mark.parametrize(
    ("op", "name", "shape", "message"),
    [
        (CONV, "x", (2, 40), "a multiple of 32 channels"),
        (CONV, "weight", (9, 288), "a kernel_size of 2 to 8"),
        (CONV, "states", (3, 288), r"give it the shape \(slots, 864\)"),
        (DELTA_RULE, "k", (2, 2, 48), "a key_dim of 32, 64 or 128"),
        (DELTA_RULE, "v", (2, 3, 64), "a multiple of the 2 heads of k"),
        (DELTA_RULE, "a", (2, 2), r"give it \(2, 4\)"),
    ],
)
def test_a_wrong_shape_is_refused(cpu, op, name, shape, message):
    inputs = op.inputs(2, 0)
    inputs["states"] = xpu.asarray(np.zeros((3, op.num_floats(inputs)), "f4"), device=cpu)
    with pytest.raises(ValueError, match=f"^{name} has shape .*{message}"):
        op.function(**inputs | {name: np.zeros(shape, "f4")}, **tables([2], [0], [0]))


def test_states_with_gaps_are_refused(cpu):
    states = xpu.asarray(np.zeros((3, 2 * 864), "f4"), device=cpu)[:, ::2]
    with pytest.raises(ValueError, match="states has rows that are not contiguous"):
        causal_conv(**conv_inputs(2, 0), **tables([2], [0], [0]), states=states)
