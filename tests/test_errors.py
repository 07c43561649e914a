"""Bad input is refused with the argument, the cause and the fix, by an op and its reference."""

import numpy as np
import pytest

import xpu

x, q = np.ones((4, 4), np.float32), np.ones((4, 4), np.int8)
words, row = np.ones(4, np.int32), np.ones(4, np.float32)

REFUSED = [
    ("quantize", (q,), {}, TypeError, r"x has dtype int8.*x\.astype\(np\.float32\)"),
    ("quantize", ("1.5",), {}, TypeError, "x must be a NumPy, torch, CuPy or DLPack array"),
    ("quantize", (x.astype(complex),), {}, TypeError, "x has dtype complex128"),
    ("quantize", (np.ma.masked_array(x),), {}, TypeError, r"masked.*\.filled"),
    ("quantize", ([[1.0], [1.0, 2.0]],), {}, ValueError, "x has rows of different lengths"),
    *(
        ("quantize", (x, scale), {}, ValueError, "scale is .* finite and positive.*quantize_dyn")
        for scale in (0, -1.0, np.nan, np.inf, 1e-50, 1e50, np.float16(-0.0))
    ),
    ("quantize", (x, row), {}, ValueError, r"scale has shape \(4,\).*axis="),
    ("quantize", (x, row[:3]), {"axis": 0}, ValueError, r"must have shape \(4,\)"),
    ("quantize", (x, row), {"axis": 2}, ValueError, "axis is 2.*choose from -2 to 1"),
    ("quantize", (x, row), {"axis": 1.0}, TypeError, "axis must be an int"),
    ("quantize", (x, x), {"block_size": 3}, ValueError, r"must have shape \(4, 2\)"),
    ("quantize", (x,), {"block_size": 0}, ValueError, "block_size is 0"),
    ("quantize", (x, 1, 128), {}, ValueError, "zero_point 128 does not fit int8"),
    ("quantize", (x, 1, -1), {"dtype": "uint8"}, ValueError, "-1 does not fit uint8"),
    ("quantize", (x, 1, 0.5), {}, TypeError, "zero_point must be an integer"),
    ("quantize", (x, 1, q), {"dtype": "uint8"}, TypeError, "zero_point has dtype int8"),
    ("quantize", (x,), {"dtype": "int16"}, TypeError, "dtype must be int8 or uint8"),
    ("dequantize", (x,), {}, TypeError, "q has dtype float32"),
    ("dequantize", (q,), {"dtype": np.float64}, TypeError, "dtype must be float32, float16 or"),
    ("dequantize", (xpu.Quantized(q, 1.0), 2.0), {}, ValueError, "brings its own scale"),
    ("quantize_dynamic", (x,), {"per": "channel"}, ValueError, "per must be 'tensor', 'row'"),
    ("quantize_dynamic", (x,), {"per": "tensor", "block_size": 2}, ValueError, "splits rows"),
    ("pack", (q[:, :3],), {}, ValueError, "pad the last axis"),
    ("unpack", (q,), {}, TypeError, "words has dtype int8"),
    ("dot_acc", (q, words), {}, TypeError, "do not mix; xpu.pack"),
    ("dot_acc", (q, q[:, :1]), {}, ValueError, "last axis of the same length"),
    ("dot_acc", (words, words[:3]), {}, ValueError, r"a has \(4,\), b has \(3,\)"),
    ("dot_acc", ([1, 2], q), {}, TypeError, r"a is a list.*np\.asarray\(a, dtype\)"),
    ("dot_acc", (1, 1 << 32), {}, ValueError, "b does not fit a 32-bit word"),
    ("dot_acc", (q, q, np.ones(4, np.int64)), {}, TypeError, "c has dtype int64"),
    ("add", (x, q), {}, TypeError, r"b has dtype int8.*b\.astype"),
    ("divide", (x, row[:3]), {}, ValueError, r"a has \(4, 4\), b has \(3,\)"),
    ("astype", (x, "int8"), {}, TypeError, "dtype must be float32, float16 or bfloat16"),
    ("gelu", (x, "erf"), {}, ValueError, "approximate must be 'none' or 'tanh'"),
    ("gelu", (x, True), {}, TypeError, "approximate must be 'none' or 'tanh'"),
    ("sum", (x, 2), {}, ValueError, "axis is 2.*choose from -2 to 1"),
    ("sum", (words,), {}, TypeError, "x has dtype int32"),
    ("take", (x, row), {}, TypeError, "indices has dtype float32, but must be int32 or int64"),
    ("take", (x, [0.5]), {}, TypeError, "indices must hold signed integers"),
    ("take", (x[:0], words), {}, ValueError, r"table has shape \(0, 4\).*from 1 to"),
    ("softmax", (1.0,), {}, ValueError, "x is 0-d"),
    ("rms_norm", (x, row[:3]), {}, ValueError, r"weight has shape \(3,\), but x has \(4, 4\)"),
    ("layer_norm", (row, row, x), {}, ValueError, r"bias has shape \(4, 4\), but x has \(4,\)"),
    *(
        ("rms_norm", (x, row, eps), {}, ValueError, "eps is .* finite, and 0 or more")
        for eps in (-1, np.nan, np.inf)
    ),
    ("rms_norm", (x, row, row), {}, TypeError, "eps must be a number, not an array"),
    ("rope", (x, words, row), {}, ValueError, r"must be \(batch, heads, tokens, dim\)"),
    ("rope", (x[None, None], words[:3], row), {}, ValueError, r"\(batch, tokens\) is \(1, 4\)"),
    ("rope", (x[None, None], row, row), {}, TypeError, "positions has dtype float32"),
    ("rope", (x[None, None], words, row), {}, ValueError, r"2 pairs.*rope_frequencies\(4, base"),
    ("rope_frequencies", (7, 1e4), {}, ValueError, "dim is 7; it must be even"),
    ("rope_frequencies", (8, 0), {}, ValueError, "base is 0; it must be finite and positive"),
]


@pytest.mark.parametrize("module", [xpu, xpu.reference], ids=["op", "reference"])
@pytest.mark.parametrize(("op", "args", "kwargs", "error", "message"), REFUSED)
def test_a_bad_argument_is_named(module, op, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        getattr(module, op)(*args, **kwargs)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        ([0] * 4, TypeError, "out must be an array"),
        (np.zeros((4, 4), np.uint8), TypeError, "out has dtype uint8, but the result is int8"),
        (np.zeros(16, np.int8), ValueError, r"out has shape \(16,\)"),
        (np.broadcast_to(np.int8(0), (4, 4)), ValueError, "out is read-only"),
        (np.lib.stride_tricks.as_strided(q.copy(), strides=(1, 1)), ValueError, "share memory"),
        (x.view(np.int8)[:, :4], ValueError, "out overlaps x"),
    ],
)
def test_a_bad_out_is_left_as_it_was(device, out, error, message):
    before = np.array(out)
    with pytest.raises(error, match=message):
        xpu.quantize(x, out=out, device=device)
    assert np.array_equal(out, before)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("gpu", ValueError, "device is 'gpu', which names no device"),
        (0, TypeError, "device must be an xpu.Device"),
        ("cuda:99", xpu.Error, "device is 'cuda:99', which is not available"),
        ("opencl:99", xpu.Error, "device is 'opencl:99', which is not available"),
    ],
)
def test_a_device_that_is_not_there_is_never_replaced(name, error, message):
    with pytest.raises(error, match=message):
        xpu.quantize(x, device=name)


def test_arrays_on_two_devices_are_refused(driven):
    here, there = xpu.asarray(q, device=driven), xpu.asarray(q, device="numpy")
    with pytest.raises(ValueError, match=rf"a is on {driven.id} and b is on numpy; move one"):
        xpu.dot_acc(here, there)
