"""Inside jit, a linear joins its neighbours: fewer launches, and the bits of the plain calls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support.compare import assert_same
from tests.support.recording import idle_device, launches_of
from xpu.core.dtypes import to_numpy
from xpu.ops.experts import weighted_sum
from xpu.ops.weight import Weight
from xpu.runtime import program
from xpu.verification.inputs import floats, groups, moderate

SIDE = 136
W = moderate((SIDE, SIDE), 1) / 1024
GAIN, BIAS = moderate((SIDE,), 2) / 64, moderate((SIDE,), 3) / 64
PLAIN = xpu.reference.quantize_dynamic(W)


def moved(value, device):
    return xpu.asarray(value.copy() if isinstance(value, np.ndarray) else value, device=device)


def assert_bits_stay(function, device, *arguments):
    """As the reference gives them op by op, in the results and in the arguments."""
    ours, theirs = ([moved(each, to) for each in arguments] for to in (device, "numpy"))
    got, expected = xpu.jit(function)(*ours), function(*theirs)
    for a, b in zip([*got, *ours], [*expected, *theirs], strict=True):
        if isinstance(a, xpu.Array):
            assert_same(a, b)


def launches(function, *arguments):
    """In jit, and as plain calls."""
    gpu = idle_device("sm_90")
    there = [moved(each, gpu) for each in arguments]
    calls = xpu.jit(function), function
    return tuple(len(launches_of(gpu, lambda call=call: call(*there))) for call in calls)


def llama_mlp(x, w, gain):
    h = xpu.rms_norm(x, gain)
    gate, up = xpu.linear(h, w), xpu.linear(h, w)
    return (xpu.add(x, xpu.linear(xpu.multiply(xpu.silu(gate), up), w)),)


def bert_mlp(x, w, gain):
    h = xpu.layer_norm(x, gain, gain)
    return (xpu.add(xpu.linear(xpu.gelu(xpu.linear(h, w, gain)), w, gain), h),)


def weight(bits=8):
    return Weight(W, bits=bits, device="numpy")


def test_a_layer_takes_fewer_launches():
    x = moderate((5, SIDE), 4)
    assert launches(llama_mlp, x, weight(), GAIN) == (5, 10)
    assert launches(llama_mlp, x, weight(4), GAIN) == (5, 10)
    assert launches(bert_mlp, x, weight(), GAIN) == (4, 7)


def gated(x, w, other):
    return (xpu.multiply(other, xpu.silu(xpu.linear(x, w))),)


@pytest.mark.parametrize(("rows", "bits"), [(3, 8), (150, 8), (3, 4)])
def test_every_family_of_gemms_keeps_each_rounding(driven, rows, bits):
    x, other = groups((rows, SIDE), "bfloat16", 4), floats((rows, SIDE), "bfloat16", 5)
    assert_bits_stay(gated, driven, x, weight(bits), other)


def joined_gate(h, w):
    return (xpu.linear(xpu.multiply(xpu.silu(h[:, 0]), h[:, 1]), w),)


def test_a_gate_is_taken_while_its_rows_are_quantized(best):
    h = groups((25, 2 * SIDE), "bfloat16", 4).reshape(25, 2, SIDE)
    assert_bits_stay(joined_gate, best, h, weight())
    assert launches(joined_gate, h, weight()) == (2, 4)


def test_a_gate_of_one_element_keeps_a_factor_that_goes_by_value(driven):
    def gate(x, w):
        return (xpu.linear(xpu.multiply(xpu.silu(x), [[3.0]]), w),)

    assert_bits_stay(gate, driven, np.float32([[2]]), xpu.reference.quantize_dynamic(W[:, :1]))


@pytest.mark.parametrize(
    ("layer", "dtype"), [(llama_mlp, "float32"), (bert_mlp, "float32"), (bert_mlp, "float16")]
)
def test_whole_layers(best, layer, dtype):
    assert_bits_stay(layer, best, groups((25, SIDE), dtype, 4), weight(), GAIN)


@pytest.mark.parametrize(
    ("n", "dtype", "other"),
    [
        (131, "float16", floats((70, 131), "float16", 5)),
        (136, "bfloat16", floats((136, 70), "float32", 5).T),
        (136, "float32", floats((136,), "float16", 5)),
        (3, "bfloat16", floats((70, 1), "float64", 5)),
    ],
    ids=["ragged", "transposed", "broadcast", "narrow"],
)
def test_the_other_operand_has_any_layout_and_dtype(best, n, dtype, other):
    def layer(x, w, other):
        return (xpu.add(other, xpu.tanh(xpu.linear(x, w))),)

    arguments = groups((70, SIDE), dtype, 4), PLAIN[:n], other
    assert_bits_stay(layer, best, *arguments)
    fused, plain = launches(layer, *arguments)
    assert fused == plain - 2


def sandwich(x, w, gain):
    """Gemma has a norm after each block too."""
    for _ in range(2):
        x = xpu.add(x, xpu.rms_norm(xpu.linear(xpu.rms_norm(x, gain), w), gain, 1e-5))
    return (x,)


def test_a_norm_joins_the_add_and_the_norm_after_it(driven):
    x = groups((25, SIDE), "float32", 4)
    assert_bits_stay(sandwich, driven, x, weight(), GAIN)
    assert launches(sandwich, x, weight(), GAIN) == (5, 10)


def test_those_norms_take_rows_that_are_not_held(best):
    def layer(x, branch, w, gain):
        x = xpu.add(xpu.rms_norm(branch, gain), x)
        return x, xpu.linear(xpu.rms_norm(x, gain), w)

    x, branch, gain, w = moderate((4, 2, 66000), 4)
    assert_bits_stay(layer, best, x, branch, xpu.reference.quantize_dynamic(w), gain[0])


def gated_heads(z, heads, w, gains):
    return (xpu.linear(xpu.multiply(xpu.silu(z), xpu.rms_norm(heads, gains).reshape(z.shape)), w),)


@pytest.mark.parametrize(("rows", "num_heads"), [(3, 9), (70, 8)])
def test_a_gate_norms_the_heads_that_it_multiplies(best, rows, num_heads):
    length = num_heads * 128
    heads = moderate((rows, num_heads, 128), 5)
    heads[1:3] = groups((2 * num_heads, 128), "float32", 6).reshape(2, num_heads, 128)
    w = Weight(moderate((8, length), 7), device="numpy")
    arguments = moderate((rows, length), 4) / 32, heads, w, moderate((num_heads, 128), 8)
    assert_bits_stay(gated_heads, best, *arguments)
    assert launches(gated_heads, *arguments) == (2, 5)


def test_the_sum_of_experts_joins_one_add_after_it(driven):
    def layer(x, y, rows, weights, w):
        return (xpu.linear(xpu.add(xpu.add(x, weighted_sum(y, rows, weights)), x), w),)

    x, y = moderate((3, 256), 4), moderate((6, 256), 5)
    rows, w = np.int32([[5, 0], [2, 4], [1, 3]]), Weight(y, device="numpy")
    arguments = x, y, rows, moderate((3, 2), 6), w
    assert_bits_stay(layer, driven, *arguments)
    assert launches(layer, *arguments) == (4, 5)


def test_a_split_k(best):
    x, w = moderate((3, 33000), 1) / 4096, xpu.reference.quantize_dynamic(moderate((10, 33000), 2))
    assert_bits_stay(gated, best, x.astype(to_numpy("bfloat16")), w, moderate((3, 10), 3))


def test_host_arrays_in_several_blocks(best, monkeypatch):
    monkeypatch.setattr(program, "BLOCK_BYTES", 3000)
    x, other = groups((50, SIDE), "bfloat16", 4), floats((50, SIDE), "bfloat16", 5)
    there = moved(weight(), best)
    assert_same(*xpu.jit(gated)(x, there, other), *gated(x, weight(), other))


def returned(x, w, b):
    h = xpu.rms_norm(x, b)
    y = xpu.linear(h, w)
    z = xpu.silu(xpu.linear(h, w))
    return h, y, xpu.silu(y), z[1:], xpu.add(z, x)


def used_twice(x, w, b):
    y, z = xpu.linear(x, w), xpu.linear(x, w, b)
    return xpu.add(xpu.silu(y), y), xpu.multiply(z, z)


def both_sides(x, w, b):
    return (xpu.add(xpu.linear(x, w), xpu.silu(xpu.silu(xpu.linear(x, w, b)))),)


def views(x, w, b):
    h = xpu.rms_norm(x, b)
    whole, part = xpu.linear(h.reshape(2, 3, SIDE), w), xpu.linear(h[::-1], w)
    return xpu.silu(whole), xpu.silu(part[:2]), xpu.add(xpu.linear(x[:1], w), x)


def residual_in_place(x, w, b):
    return (xpu.add(x, xpu.linear(xpu.rms_norm(x, b), w), out=x),)


def x_changes_between_linears(x, w, b):
    first = xpu.linear(x, w)
    xpu.silu(x[2:], out=x[2:])
    return xpu.silu(first), xpu.linear(x, w)


def normed_rows_change(x, w, b):
    h = xpu.rms_norm(x, b)
    xpu.silu(h, out=h)
    return xpu.linear(h, w), xpu.linear(xpu.rms_norm(x, b, out=x), w)


def bias_changes_before_the_add(x, w, b):
    y = xpu.linear(x, w, b)
    xpu.silu(b, out=b)
    return (xpu.add(y, x),)


def result_replaces_the_bias(x, w, b):
    return (xpu.silu(xpu.linear(x, w, x[5]), out=x),)


def gates(x, w, b):
    shown, lone = xpu.sigmoid(x), xpu.multiply(x, xpu.sigmoid(x[::-1]))
    products = lone, xpu.multiply(shown, x), xpu.multiply(xpu.silu(x), b)
    return shown, *(xpu.linear(each, w) for each in products)


def activations(x, w, b):
    shown, lone, overtaken = xpu.tanh(x), xpu.gelu(x[::-1]), xpu.silu(x)
    products = [xpu.linear(each, w) for each in (shown, lone, xpu.silu(xpu.gelu(x)))]
    xpu.silu(x, out=x)
    return shown, *products, xpu.linear(overtaken, w)


def gated_rows_change(x, w, b):
    first, second = xpu.silu(x), xpu.multiply(xpu.silu(xpu.add(x, x)), x)
    xpu.silu(x, out=x)
    return xpu.linear(xpu.multiply(first, x), w), xpu.linear(second, w)


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (returned, 3),
        (used_twice, 1),
        (both_sides, 3),
        (views, 2),
        (residual_in_place, 2),
        (x_changes_between_linears, 1),
        (normed_rows_change, 1),
        (bias_changes_before_the_add, 0),
        (result_replaces_the_bias, 0),
        (gates, 2),
        (activations, 2),
        (gated_rows_change, 0),
    ],
)
def test_only_what_nothing_else_sees_is_left_out(cpu, function, saved):
    arguments = moderate((6, SIDE), 4) / 64, weight(), BIAS
    assert_bits_stay(function, cpu, *arguments)
    fused, plain = launches(function, *arguments)
    assert plain - fused == saved - (function is returned)  # A part that is returned is copied.


CALLS = {
    "linear": lambda a, b, w, **out: xpu.linear(a, w, **out),
    "biased": lambda a, b, w, **out: xpu.linear(a, w, b[0], **out),
    "norm": lambda a, b, w, **out: xpu.rms_norm(a, 0.5, **out),
    "silu": lambda a, b, w, **out: xpu.silu(a, **out),
    "add": lambda a, b, w, **out: xpu.add(a, b, **out),
}
recent = st.sampled_from((1, 1, 1, 2, 3, 4))
calls = st.tuples(st.sampled_from(list(CALLS)), recent, recent, st.sampled_from((0, 0, 0, 1, 2, 4)))


@given(programs=st.lists(st.tuples(st.lists(calls, min_size=4, max_size=9), recent), min_size=5))
def test_any_program(cpu, programs):
    for steps, also_returned in programs:

        def function(w, *given, steps=steps, also_returned=also_returned):
            values = list(given)
            for name, a, b, out in steps:
                a, b, target = values[-a], values[-b], values[-out] if out else None
                is_refused = name in ("linear", "biased") and (target is a or target is b)
                target = None if is_refused else target
                made = CALLS[name](a, b, w, out=target)
                values.append(made if target is None else target)  # So `is` holds in a trace too.
            return values[-1], values[-also_returned]

        assert_bits_stay(function, cpu, weight(), *moderate((4, 3, SIDE), 4) / 64)


def test_one_row_and_a_list(cpu):
    assert_bits_stay(llama_mlp, cpu, GAIN, weight(), GAIN)
    assert_bits_stay(lambda w, other: gated(GAIN.tolist(), w, other), cpu, weight(), BIAS)


def test_a_residual_in_place(best):
    assert_bits_stay(residual_in_place, best, moderate((25, SIDE), 4), weight(), BIAS)


def test_arguments_that_meet(cpu):
    def layer(x, w, bias, scratch):
        y = xpu.linear(x, w, bias)
        xpu.silu(scratch, out=scratch)
        return xpu.add(y, xpu.linear(x, w))

    jitted, there = xpu.jit(layer), moved(weight(), cpu)
    for rows in (slice(7, 9), slice(6, 8), slice(0, 2)):
        ours, theirs = (moderate((9, SIDE), 4) / 64 for _ in range(2))
        expected = layer(theirs[:6], weight(), theirs[6], theirs[rows])
        assert_same(jitted(ours[:6], there, ours[6], ours[rows]), expected)


def test_rotated_and_plain_weights_do_not_share_codes(cpu):
    def layer(x, rotated, plain, gain):
        h = xpu.rms_norm(x, gain)
        return tuple(xpu.linear(h, w) for w in (plain, rotated, plain, rotated))

    assert_bits_stay(layer, cpu, moderate((6, SIDE), 4), weight(), PLAIN, GAIN)
