"""The private op `sample`: every device gives the reference's tokens, and those are fair."""

import itertools
import struct
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpu
from tests.support import checkpoints, needs
from tests.support.compare import assert_same
from tests.support.layouts import seeds
from tests.support.sampling import Text, arguments, awkward_batch
from xpu.engine import sampler
from xpu.engine.sampler import SamplingParams
from xpu.ops.sampling import sample
from xpu.reference import sampling as reference
from xpu.verification.inputs import moderate

CHOICES = {
    "temperature": (0, 1e-40, 0.7, 0.7, 9, 1e30),
    "top_k": (None, None, 1, 20, 1000),
    "top_p": (None, None, 1e-9, 0.5, 0.99999),
    "min_p": (0, 0, 0.05, 1),
    "presence_penalty": (0, 0, 0, -2, 0.3),
    "frequency_penalty": (0, 0, 0, -0.7, 2),
    "repetition_penalty": (1, 1, 1, 1.3, 1e-50, 9e37),
    "top_logprobs": (0, 1, 5, 20),
}


def random_text(rng, vocab_size):
    options = {name: values[rng.integers(len(values))] for name, values in CHOICES.items()}
    biased = rng.integers(vocab_size, size=rng.choice([0, 0, 1, 40]))
    options["logit_bias"] = {token: rng.uniform(-9, 9) for token in biased}
    prompt = rng.integers(vocab_size, size=rng.choice([1, 7, 1100]))
    output = rng.integers(min(vocab_size, 30), size=rng.choice([0, 1, 50]))
    seed = rng.integers(2**64, dtype=np.uint64)
    is_allowed = None
    if rng.random() < 0.4:
        is_allowed = rng.random(vocab_size) < rng.choice([0, 0.01, 0.5, 1])
    return Text(SamplingParams(seed=seed, **options), prompt, output, is_allowed)


def tokens_of(logits, texts, device):
    """One row of logits serves all texts."""
    logits = np.tile(np.float32(logits), (len(texts), 1))
    return sample(logits, *arguments(texts), top_logprobs=0, device=device)[:, 0]


def check(device, logits, *rest, top_logprobs):
    results = sample(logits, *rest, top_logprobs=top_logprobs, device=device)
    assert_same(results, reference.sample(logits, *rest, top_logprobs=top_logprobs))
    return results


@given(seed=seeds, vocab_size=st.sampled_from((1, 37, 1025, 17001)), ties=st.booleans())
def test_rows_with_any_options_share_a_launch(driven, seed, vocab_size, ties):
    rng = np.random.default_rng(seed)
    texts = [random_text(rng, vocab_size) for _ in range(20)]
    logits = rng.normal(0, 3, (len(texts), vocab_size)).astype(np.float32)
    if ties:
        logits = np.rint(logits / 4)  # That gives both zeros.
    logits[:, 1::7] = -np.inf
    logits[:4, 9:] = -np.inf
    check(driven, logits, *arguments(texts), top_logprobs=20)


def test_more_rows_than_groups_reuse_the_workspace(driven):
    rng = np.random.default_rng(0)
    texts = [random_text(rng, 37) for _ in range(7)]
    logits, (params, last_tokens, extras) = moderate((7, 37), 1), arguments(texts)
    expected = reference.sample(logits, params, last_tokens, extras, top_logprobs=0)
    rows = rng.integers(7, size=4 * driven.info.units + 9)
    given = logits[rows], params[rows], last_tokens[rows], extras
    assert_same(sample(*given, top_logprobs=0, device=driven), expected[rows])


def test_arguments_in_any_layout(device):
    texts = [random_text(np.random.default_rng(seed), 37) for seed in range(3)]
    params, last_tokens, extras = arguments(texts)
    spaced = last_tokens.repeat(2)[::2], extras.repeat(2)[::2]
    check(device, moderate((37, 3), 1).T, np.asfortranarray(params), *spaced, top_logprobs=2)
    check(device, moderate((0, 37), 1), params[:0], last_tokens[:0], extras, top_logprobs=0)


def test_offsets_and_ids_outside_their_arrays_are_skipped(device):
    check(device, *awkward_batch(), top_logprobs=3)


def test_any_words_give_a_token_of_the_vocabulary_or_none(device):
    rng = np.random.default_rng(0)
    params = rng.integers(-(2**31), 2**31, (40, sampler.SAMPLING_ROW_WORDS), np.int32)
    params[rng.random(params.shape) < 0.5] %= 50
    extras = rng.integers(-3, 40, 99, np.int32)
    results = sample(
        moderate((40, 37), 1), params, extras[:40], extras, top_logprobs=2, device=device
    )
    ids = results[:, [0, 2, 3]]
    assert ((ids >= -1) & (ids < 37)).all()


def test_a_row_of_zeros_is_greedy(device):
    logits, zeros = moderate((2, 37), 1), np.zeros((2, sampler.SAMPLING_ROW_WORDS), np.int32)
    results = check(device, logits, zeros, np.int32([-1, 99]), np.int32([7]), top_logprobs=1)
    assert results[:, 0].tolist() == logits.argmax(1).tolist()
    assert results[:, 2].tolist() == [-1, -1]


@pytest.mark.parametrize("vocab_size", [37, 128256, *[17001, 262208] * needs.THOROUGH])
def test_a_greedy_row_takes_the_first_of_its_largest_logits(driven, vocab_size):
    """Those are zeros of both signs, like the padding past a row's end. The last row has none."""
    rng = np.random.default_rng(vocab_size)
    logits = np.full((20, vocab_size), -1, np.float32)
    firsts = [0, vocab_size - 1, *rng.integers(vocab_size, size=17)]
    for row, first in zip(logits, firsts, strict=False):
        row[rng.integers(first, vocab_size, size=5)] = 0.0
        row[first] = -0.0
    results = check(driven, logits, *arguments([Text(SamplingParams())] * 20), top_logprobs=0)
    assert results[:, 0].tolist() == [*firsts, 0]


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
@pytest.mark.parametrize("bias", [{}, {0: 0.5}])
def test_a_row_without_a_finite_maximum_fails_alone(device, options, bias):
    logits = np.full((6, 37), -np.inf, np.float32)
    lowest = np.finfo(np.float32).min
    logits[:, :2] = [
        [0, np.nan],
        [np.inf, 0],
        [-np.inf] * 2,
        [-3e38, 3e38],
        [-99, -1],
        [lowest] * 2,
    ]
    logits[5, 0] = -np.inf
    text = Text(SamplingParams(top_logprobs=2, logit_bias=bias, **options))
    results = check(device, logits, *arguments([text] * 6), top_logprobs=2)
    assert results[:, 0].tolist() == [-1, -1, -1, 1, 1, 1]


def test_logprobs_are_those_of_the_plain_logits(device):
    logits = np.float32([[1, 3, 0, 3, 2, *[-9] * 32]])
    options = SamplingParams(temperature=0.1, logit_bias={2: 100}, top_logprobs=3)
    (result,) = sample(logits, *arguments([Text(options)]), top_logprobs=4, device=device)
    (logprobs,) = xpu.log_softmax(logits, device=device)
    assert result[[0, 2, 3, 4, 5]].tolist() == [2, 1, 3, 4, -1]
    assert_same(result[[1, 6, 7, 8]].view(np.float32), logprobs[[2, 1, 3, 4]])


@pytest.mark.parametrize("temperature", [0, 1e30])
def test_a_forbidden_token_is_never_picked(device, temperature):
    logits = np.zeros(70, np.float32)
    logits[[31, 32, 69]] = -3e38, -2e38, -3e38
    options = SamplingParams(temperature=temperature, top_k=1, logit_bias={0: 100, 33: 100})
    allowed_ids = [[31], [31, 32, 69], [69], [32, 33], []]
    texts = [Text(options, is_allowed=np.isin(np.arange(70), ids)) for ids in allowed_ids]
    results = check(device, np.tile(logits, (5, 1)), *arguments(texts), top_logprobs=0)
    assert results[:, 0].tolist() == [31, 32, 69, 33, -1]
    assert_same(
        results[:4, 1].view(np.float32), xpu.reference.log_softmax(logits)[[31, 32, 69, 33]]
    )


def token_by_the_manual(logits, temperature, seed, token_ids):
    """docs/sampling.md, with plain Python ints."""
    context_hash = 0
    for position, token_id in enumerate(token_ids):
        z = int.from_bytes(struct.pack("<II", token_id, position), "little")
        z = (z + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        context_hash = (context_hash + (z ^ z >> 31)) % 2**64
    assert sampler.hash_tokens(token_ids) == context_hash

    c0, c1, c2, c3 = struct.unpack("<4I", struct.pack("<IQI", len(token_ids), context_hash, 0))
    k0, k1 = struct.unpack("<2I", struct.pack("<Q", seed))
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high2, low2 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32

    exponents = (logits - logits.max()) / np.float32(temperature)
    weights = [int(value * 2**31) for value in xpu.reference.exp(exponents).tolist()]
    threshold = sum(weights) * c0 // 2**32
    return next(k for k, total in enumerate(itertools.accumulate(weights)) if total > threshold)


def test_the_manual_defines_the_token(device):
    rng = np.random.default_rng(1)
    logits = rng.normal(size=1025).astype(np.float32)
    prompts = [rng.integers(2**22, size=length).tolist() for length in (1, 2, 9, 300)]
    cases = list(itertools.product((0, 5, 2**64 - 1), prompts))
    texts = [Text(SamplingParams(temperature=0.8, seed=seed), prompt) for seed, prompt in cases]
    expected = [token_by_the_manual(logits, 0.8, seed, prompt) for seed, prompt in cases]
    assert tokens_of(logits, texts, device).tolist() == expected


def test_the_generators_give_their_published_first_outputs():
    assert reference.random_word(0, 0, 0) == 0x6627E8D5
    assert sampler.hash_terms(0, [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_the_manuals_example():
    context_hash = sampler.hash_tokens([1, 2, 3])
    assert (context_hash, reference.random_word(7, 3, context_hash)) == (
        0x73342872AA22EED4,
        0x7A61D832,
    )


def assert_counts_follow(outcomes, shares):
    counts = np.bincount(outcomes, minlength=len(shares))
    expected = len(outcomes) * np.divide(shares, sum(shares))
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all(), counts


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 4, 2, 1, 2]),
        ({"temperature": 0.5}, [1, 16, 4, 1, 4]),
        ({"top_k": 2}, [0, 4, 2, 0, 0]),
        ({"top_p": 0.85}, [1, 4, 2, 0, 2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 4, 2, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.4}, [0, 4, 2, 0, 2]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.4, "top_p": 0.78}, [0, 4, 2, 0, 2]),
        ({"logit_bias": {0: np.log(3), 1: -100}, "top_k": 2}, [3, 0, 2, 0, 0]),
    ],
)
def test_prompts_with_one_seed_draw_as_often_as_they_should(cpu, options, shares):
    options = SamplingParams(**{"temperature": 1, **options})
    texts = [Text(options, (number, 7)) for number in range(2000)]
    assert_counts_follow(tokens_of(np.log([1, 4, 2, 1, 2]), texts, cpu), shares)


@pytest.mark.parametrize(
    "pair",
    [
        lambda n: ((n, 7, 7), (n + 2**16, 7, 7)),
        lambda n: ((n, 7, 8), (n, 7, 9)),
        lambda n: ((n, 1, 2, 7), (n, 2, 1, 7)),
        lambda n: ((n, 5, 5, 7), (n, 4, 6, 7)),
        lambda n: ((n, 7), (n, 7, 0)),
    ],
    ids=["first token", "last token", "order", "equal sums", "next position"],
)
def test_similar_prompts_draw_independently(cpu, pair):
    options = SamplingParams(temperature=1)
    texts = [Text(options, prompt) for number in range(1600) for prompt in pair(number)]
    first, second = tokens_of([0, 0, 0, 0, -np.inf], texts, cpu).reshape(-1, 2).T
    assert_counts_follow(4 * first + second, [1] * 16)


def test_a_real_model_flips_coins_independently(cpu):
    model = checkpoints.hub_model(checkpoints.SMOLLM2)
    prompts = [f"Flip {number}. The coin landed on" for number in range(10, 42)]
    completions = model.generate(prompts, max_tokens=1, temperature=1.0, top_k=4)
    counts = Counter(completion.text for completion in completions)
    assert counts == {" its": 18, " the": 10, " a": 3, " ": 1}


@pytest.mark.parametrize(
    ("options", "prompt", "output", "token"),
    [
        ({"presence_penalty": 1.5}, (0,), (), 0),
        ({"frequency_penalty": 1.5}, (0, 0), (3,), 0),
        ({"presence_penalty": 1.5}, (3,), (0,), 1),
        ({"presence_penalty": 0.6}, (3,), (0, 0), 0),
        ({"frequency_penalty": 0.6}, (3,), (0, 0), 1),
        ({"frequency_penalty": 0.6}, (0,), (0, 3), 0),
        ({"frequency_penalty": -2}, (3,), (2, 2, 2, 2), 2),
        ({"repetition_penalty": 1.5}, (0, 3), (), 1),
        ({"repetition_penalty": 1.2}, (0, 0), (0,), 0),
        ({"repetition_penalty": 2, "logit_bias": {0: -99, 1: -99}}, (2,), (), 3),
        ({"repetition_penalty": 2, "logit_bias": {0: 1.5}}, (0,), (), 1),
        ({"repetition_penalty": 0.5, "presence_penalty": 2}, (3,), (0, 1), 0),
        ({"repetition_penalty": 1e-300, "temperature": 1}, (1,), (), 1),
    ],
)
def test_what_penalties_count_and_their_order(cpu, options, prompt, output, token):
    text = Text(SamplingParams(**options), prompt, output)
    assert tokens_of([4, 3, -2, -3, -9], [text], cpu).tolist() == [token]


@pytest.mark.parametrize(
    ("error", "name", "values"),
    [
        (ValueError, "max_tokens", [-1]),
        (ValueError, "temperature", [-1, np.nan, np.inf, 10**400]),
        (ValueError, "top_k", [0]),
        (ValueError, "top_p", [0, 1.1, np.nan]),
        (ValueError, "min_p", [-0.1, 1.1, np.nan]),
        (ValueError, "seed", [-1, 2**64]),
        (ValueError, "presence_penalty", [-2.1, 2.1, np.nan]),
        (ValueError, "frequency_penalty", [-2.1, 2.1]),
        (ValueError, "repetition_penalty", [0, -1, np.inf, np.nan]),
        (ValueError, "top_logprobs", [-1, 21]),
        (ValueError, "logit_bias", [{-1: 0}, {1: 101}, {1: np.nan}, {50: 1}, {2**70: 1}]),
        (ValueError, "stop_token_ids", [[-1], [3, 50], range(2**40)]),
        (TypeError, "min_p", ["0.1", True]),
        (TypeError, "top_logprobs", [True, 1.0]),
        (TypeError, "logit_bias", [[1], {"1": 1}, {1: "1"}]),
        (TypeError, "stop_token_ids", [3, "3", [1.0]]),
        (TypeError, "ignore_eos", [1, "no"]),
    ],
)
def test_a_bad_option_is_refused_by_name(error, name, values):
    for value in values:
        with pytest.raises(error, match=name):
            SamplingParams(**{name: value}).check_token_ids(50)


def test_options_are_copied():
    bias, stops = {np.int64(3): np.float32(1)}, [4, 2, 4]
    options = SamplingParams(logit_bias=bias, stop_token_ids=stops)
    bias.clear()
    stops.clear()
    assert options == SamplingParams(logit_bias={3: 1.0}, stop_token_ids=(2, 4))


@pytest.mark.parametrize("name", ["logits", "params", "last_tokens", "extras"])
def test_an_argument_of_another_shape_is_refused_by_name(name):
    given = dict(zip(["logits", "params", "last_tokens", "extras"], awkward_batch(), strict=True))
    given[name] = given[name][None]
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        sample(**given, top_logprobs=0)
