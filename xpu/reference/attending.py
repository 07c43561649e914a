"""Attention on 8-bit codes. A row depends on itself and on the keys that it attends to.

Scores are in log2 units, and have the logarithm of their value's scale added. So the weights that
they give multiply the values' codes as they are.
"""

import itertools
from typing import NamedTuple

import numpy as np

from xpu.core.arguments import on_host
from xpu.core.dtypes import Values
from xpu.core.types import ArrayLike, Scalar
from xpu.reference import elementary
from xpu.reference.floats import float32, fma, rounded
from xpu.reference.rotary import rope
from xpu.reference.rotation import hadamard, signs
from xpu.signatures.attention import (
    BLOCK,
    AttentionArgs,
    check_attention,
    check_packed_attention,
)

__all__ = ["attention"]

RUN = 8 * BLOCK  # keys that are summed apart from the others
ROTATED = 16  # elements of a head that are rotated together

_LOG2_E = np.float32(1.4426950408889634)
_LARGEST = np.float32(2.0**40)  # of an element. Its inverse is the smallest absmax.
_SCORE_LIMIT = np.float32(2.0**17)
_SINK_LIMIT = np.float32(112)  # log2 units from the level, past which a sink is nothing or all
_LOWEST_LEVEL = -(1 << 13)


class QuantizedKV(NamedTuple):
    """Keys and values as codes, with three terms for each token."""

    keys: Values  # (..., tokens, head_dim)
    values: Values
    key_scale: Values  # (..., tokens)
    value_log: Values  # log2 of the value's scale, or +inf if the key or the value is faulty
    value_inverse: Values  # of that scale


class Visible(NamedTuple):
    """Query i sees the keys from `first[i]` up to `end[i]`."""

    first: Values
    end: Values


class Scoring(NamedTuple):
    """What goes into a score besides the query and the key."""

    scale: Values
    bias: Values | None = None  # (num_heads, queries, keys)
    softcap: float | None = None
    sinks: Values | None = None  # (num_heads,)
    anchor: Values | None = None  # (num_kv_heads, 1, head_dim). A soft cap or sinks need it.


class _Sums(NamedTuple):
    """Weighted values and weights, both in units of 2^(16 level)."""

    level: Values
    values: Values
    weights: Values


def _quantized(x: Values) -> tuple[Values, Values, Values]:
    """Each row's codes, its scale, and whether it is faulty."""
    absmax = np.abs(x).max(axis=-1)
    is_faulty = ~(absmax < _LARGEST)
    scale = np.where(is_faulty, 1, np.maximum(absmax, 1 / _LARGEST)) * np.float32(1 / 127)
    scale = (scale.view(np.uint32) & 0xFFFFFF00).view(np.float32)
    exact = np.where(is_faulty[..., None], 0, x).astype(np.float64) * (1 / scale)[..., None]
    return np.rint(exact).astype(np.int8), scale, is_faulty


def _rotated(x: Values) -> Values:
    """The rotation is not normalized, so the result is 4 times as long."""
    return hadamard(x * np.resize(signs(ROTATED), x.shape[-1]), ROTATED)


def _log2(x: Values) -> Values:
    """Within 0.001: a float's exponent and fraction, bent by a cubic."""
    significand, exponent = np.frexp(x)
    fraction = 2 * significand - 1
    bent = fma(fraction * (1 - fraction), fma(fraction, -10 / 64, 27 / 64), fraction)
    return bent + float32(exponent - 1)


@np.errstate(all="ignore")
def quantize_kv(k: Values, v: Values, anchor: Values) -> QuantizedKV:
    keys, key_scale, is_faulty_key = _quantized(_rotated(float32(k) - anchor))
    values, value_scale, is_faulty_value = _quantized(float32(v))
    value_log = np.where(is_faulty_key | is_faulty_value, np.inf, _log2(value_scale))
    return QuantizedKV(keys, values, key_scale, value_log, 1 / value_scale)


def _power(steps: Values) -> Values:
    """2^(steps / 256) within 0.3%, or 0 below 2^-127: a float's bits, bent by a parabola."""
    n = np.maximum(steps + 127 * 256, 0).astype(np.int32)
    fraction = n % 256
    return np.asarray((n << 15) - 44 * fraction * (256 - fraction)).view(np.float32)


def _rescaling(levels: Values) -> Values:
    """2^(16 levels), for levels that are not positive."""
    return _power(levels * (16 * 256))


def _add_block(sums: _Sums, scores: Values, block: QuantizedKV) -> _Sums:
    """The weights are kept as 16 sums, of the keys that are equal modulo 16."""
    max_score = scores.max(axis=-1, keepdims=True)
    top = np.rint(16 * np.clip(max_score, -_SCORE_LIMIT, _SCORE_LIMIT)).astype(np.int64)
    steps = np.rint(256 * np.clip(scores, -2 * _SCORE_LIMIT, _SCORE_LIMIT)).astype(np.int64)
    weights = _power(steps - 16 * top + 127 * 16)  # The largest is from 240 to 251.
    products = np.rint(weights) @ float32(block.values)  # of integers, and below 2^24
    total = np.zeros((), np.float32)
    for first in range(0, BLOCK, 16):
        columns = slice(first, first + 16)
        total = fma(weights[..., columns], block.value_inverse[..., None, columns], total)

    level = np.maximum(sums.level, -(-top // 256))
    scale = np.where(max_score > _SCORE_LIMIT, np.nan, _power(16 * top - 16 * 256 * level))
    rescale = _rescaling(sums.level - level)
    return _Sums(
        level=level,
        values=fma(products, scale, sums.values * rescale),
        weights=fma(total, scale, sums.weights * rescale),
    )


def _add_run(sums: _Sums, run: _Sums) -> _Sums:
    weights = run.weights
    while weights.shape[-1] > 1:
        weights = weights[..., 0::2] + weights[..., 1::2]
    level = np.maximum(sums.level, run.level)
    earlier, later = _rescaling(sums.level - level), _rescaling(run.level - level)
    return _Sums(
        level=level,
        values=fma(run.values, later, sums.values * earlier),
        weights=fma(weights, later, sums.weights * earlier),
    )


def _anchor_score(q: Values, anchor: Values, scale: Values) -> Values:
    """What taking the anchor off the keys has taken off each of a row's scores.

    The products of 16 elements are added in order, and those sums in pairs.
    """
    sums: Values = np.zeros((), np.float32)
    for i in range(ROTATED):
        sums = fma(q[..., i::ROTATED], anchor[..., i::ROTATED], sums)
    while sums.shape[-1] > 1:
        if sums.shape[-1] % 2:
            sums = np.concatenate([sums, np.zeros_like(sums[..., :1])], axis=-1)
        sums = sums[..., 0::2] + sums[..., 1::2]
    return sums * (scale * _LOG2_E)


def log2_softcap(softcap: float) -> np.float32:
    return np.float32(softcap) * _LOG2_E


def _sink_weight(sink_score: Values, level: Values) -> Values:
    """In the units of sums at this level, in which a score of 0 weighs 2^(127 / 16)."""
    exponent = np.clip(sink_score - float32(16 * level), -_SINK_LIMIT, _SINK_LIMIT)
    steps = np.rint(256 * np.nan_to_num(exponent)).astype(np.int64)
    return np.where(np.isnan(sink_score), np.nan, _power(steps + 127 * 16))


@np.errstate(all="ignore")
def attend(q: Values, kv: QuantizedKV, visible: Visible, scoring: Scoring) -> Values:
    """One sequence's (num_heads, queries, head_dim)."""
    gqa_ratio = len(q) // len(kv.keys)
    kv_heads = np.arange(len(q)) // gqa_ratio
    num_keys = int(visible.end.max(initial=0))
    first_key = int(visible.first.min(initial=num_keys))
    scale = float32(scoring.scale)

    codes, query_scale, is_faulty = _quantized(_rotated(float32(q)))
    query_scale = query_scale * (scale * (_LOG2_E / ROTATED))
    is_faulty = (is_faulty | ~(np.abs(query_scale) < _LARGEST))[..., None]
    shift = np.zeros((), np.float32)
    if scoring.softcap is not None or scoring.sinks is not None:
        assert scoring.anchor is not None
        shift = _anchor_score(float32(q), scoring.anchor[kv_heads], scale)
        is_faulty |= ~(np.abs(shift) < _LARGEST)
        shift = np.where(is_faulty, 0, shift)
    query_scale = np.where(is_faulty, 0, query_scale[..., None])

    def block_of(x: Values, first: int, axis: int) -> Values:
        """Past the last key it repeats that one, and no query attends to those."""
        return np.take(x, np.minimum(np.arange(first, first + BLOCK), num_keys - 1), axis)

    def scores_of(block: QuantizedKV, first: int) -> Values:
        dots = float32(codes) @ float32(block.keys).mT  # of integers, and below 2^24
        dots = dots * block.key_scale[:, None]
        if scoring.softcap is None:
            scores = fma(dots, query_scale, block.value_log[:, None])
        else:
            cap = log2_softcap(scoring.softcap)
            capped = elementary.evaluate("tanh", fma(dots, query_scale, shift) * (1 / cap))
            scores = fma(capped, cap, block.value_log[:, None])
        positions = np.arange(first, first + BLOCK)
        attends = (visible.first[:, None] <= positions) & (positions < visible.end[:, None])
        if scoring.bias is not None:
            log2_bias = float32(block_of(scoring.bias, first, 2)) * _LOG2_E
            attends = attends & (log2_bias != -np.inf)
            scores = scores + log2_bias
            scores[np.isnan(scores)] = np.inf
        return np.where(attends, scores, -np.inf)

    zeros = np.zeros((*q.shape[:-1], 1), np.float32)
    empty = _Sums(np.array(_LOWEST_LEVEL), zeros, zeros)
    sums = empty
    for run_start in range(0, num_keys, RUN):
        run = empty
        for first in range(run_start, min(run_start + RUN, num_keys), BLOCK):
            if first + BLOCK > first_key:  # A block that is all masked changes no sum.
                block = QuantizedKV(*(block_of(field, first, 1)[kv_heads] for field in kv))
                run = _add_block(run, scores_of(block, first), block)
        sums = _add_run(sums, run)

    weights = np.where(is_faulty & (sums.weights != 0), np.nan, sums.weights)
    if scoring.sinks is not None:
        sink_score = scoring.sinks[:, None, None] * _LOG2_E
        if scoring.softcap is None:  # The keys' scores still lack the shift.
            sink_score = sink_score - shift
        weights = weights + _sink_weight(sink_score, sums.level)
    return np.broadcast_to(np.where(weights == 0, 0, fma(sums.values, 1 / weights, 0)), q.shape)


def _attend_floats(q: Values, k: Values, v: Values, visible: Visible, scoring: Scoring) -> Values:
    anchor = float32(k[:, :1])  # An offset that all keys share changes no weight.
    if scoring.bias is not None:  # It may exclude the first key, which therefore is no anchor.
        anchor = np.zeros((), np.float32)
    return attend(q, quantize_kv(k, v, anchor), visible, scoring)


def _spans(args: AttentionArgs) -> list[tuple[int, int]]:
    """Each sequence's start and length, cut to the keys that there are."""
    batch, _, num_keys, _ = args.k.shape
    starts, lengths = np.zeros(batch, int), np.full(batch, num_keys)
    if args.starts:
        starts = on_host("starts", args.starts).clip(0, num_keys)
    if args.lengths:
        lengths = on_host("lengths", args.lengths)
    lengths = np.clip(lengths, 0, num_keys - starts)
    return list(zip(starts.tolist(), lengths.tolist(), strict=True))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    starts: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: Scalar | None = None,
) -> Values:
    """The bits of `xpu.attention`, from NumPy."""
    args = check_attention(q, k, v, causal, starts, lengths, bias, scale)
    queries, keys, values = on_host("q", args.q), on_host("k", args.k), on_host("v", args.v)
    y = np.zeros(queries.shape, np.float32)
    if not y.size:
        return rounded(y, args.dtype)
    positions = np.arange(keys.shape[2] - queries.shape[2], keys.shape[2])
    for seq, (start, length) in enumerate(_spans(args)):
        real = slice(start, start + length)
        own_bias = on_host("bias", args.bias)[seq, :, :, real] if args.bias else None
        end = np.clip(positions + 1 - start, 0 if causal else length, length)
        visible, scoring = Visible(np.zeros_like(end), end), Scoring(args.scale.numpy(), own_bias)
        own_keys, own_values = keys[seq, :, real], values[seq, :, real]
        y[seq] = _attend_floats(queries[seq], own_keys, own_values, visible, scoring)
    return rounded(y, args.dtype)


def packed_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens: ArrayLike,
    max_seqlen: int,
    *,
    causal: bool = False,
    bias: ArrayLike | None = None,
    scale: Scalar | None = None,
    window: int | None = None,
    frequencies: ArrayLike | None = None,
) -> Values:
    args = check_packed_attention(
        q, k, v, cu_seqlens, max_seqlen, causal, bias, scale, window, frequencies
    )
    packed = on_host("q", args.q), on_host("k", args.k), on_host("v", args.v)
    y = np.zeros(args.q.shape, np.float32)
    if not y.size:
        return rounded(y, args.dtype)
    for start, end in itertools.pairwise(on_host("cu_seqlens", args.cu_seqlens).clip(0, len(y))):
        length = min(max(end - start, 0), max_seqlen)
        tokens = slice(start, start + length)
        own_bias = on_host("bias", args.bias)[:, :length, :length] if args.bias else None
        scoring = Scoring(args.scale.numpy(), own_bias)
        positions = np.arange(length)
        before = length if args.window is None else args.window
        after = 0 if args.causal else before
        visible = Visible((positions - before).clip(0), (positions + after + 1).clip(0, length))
        queries, keys, values = (x[tokens].swapaxes(0, 1) for x in packed)
        if args.frequencies and length:
            inv_freq = on_host("frequencies", args.frequencies)
            queries = rope(float32(queries)[None], positions, inv_freq)[0]
            keys = rope(float32(keys)[None], positions, inv_freq)[0]
        y[tokens] = _attend_floats(queries, keys, values, visible, scoring).swapaxes(0, 1)
    return rounded(y, args.dtype)
