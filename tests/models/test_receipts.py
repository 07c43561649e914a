"""Completion.receipt and Generator.verify."""

import copy
import hashlib
import json
import pickle
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import decoders, needs, tokenizers
from tests.support.checkpoints import SMOLLM2, hub_model
from tests.support.decoders import CONTEXT, END, OTHER_END, START, VOCABULARY, ids
from tests.support.programs import ROOT
from xpu.models import Completion, Generator, receipt_parser, verifying
from xpu.models.options import Options
from xpu.models.receipt import ReceiptOptions

PROMPT = [START, *b"Once upon a time"]
LETTERS = dict.fromkeys(b"abcdefgh", 6.0)  # With this bias an output is mostly text.
SAMPLED = {
    "max_tokens": 24,
    "temperature": 1.5,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 2**64 - 1,
    "logit_bias": LETTERS,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "repetition_penalty": 1.25,
    "top_logprobs": 2,
}
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"enum": ["x", "y"]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.write(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(cpu, folder):
    return Generator(folder, device=cpu)


@pytest.fixture(scope="module")
def answer(model):
    return model.generate([PROMPT], **SAMPLED)[0]


def receipt_of(model, prompt=PROMPT, **options):
    return model.generate([prompt], **SAMPLED | options)[0].receipt


def changed(receipt, **fields):
    """A copy with other values for these fields or options."""
    receipt = copy.deepcopy(receipt)
    for name, value in fields.items():
        (receipt["options"] if name in ReceiptOptions.__annotations__ else receipt)[name] = value
    return receipt


def assert_fails(verdict, position, reason=""):
    assert (bool(verdict), verdict.checked, verdict.position) == (False, True, position), verdict
    assert reason in verdict.reason


def assert_unchecked(verdict, reason):
    assert (bool(verdict), verdict.checked, verdict.position) == (False, False, None), verdict
    assert reason in verdict.reason


def test_a_receipt_states_every_option_and_no_path(model):
    (answer,) = model.generate([PROMPT], max_tokens=3)
    assert json.loads(json.dumps(answer.receipt)) == answer.receipt
    assert answer.receipt == {
        "version": 1,
        "model": None,
        "revision": None,
        "bits": 8,
        "fingerprint": model.fingerprint,
        "prompt_token_ids": PROMPT,
        "options": {
            "max_tokens": 3,
            "temperature": 0,
            "top_k": None,
            "top_p": None,
            "min_p": 0,
            "seed": 0,
            "logit_bias": {},
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "repetition_penalty": 1,
            "top_logprobs": 0,
            "stop": [],
            "stop_token_ids": [],
            "ignore_eos": False,
            "json_schema": None,
            "regex": None,
            "choices": None,
            "lark": None,
        },
        "context_length": None,
        "llguidance": None,
        "token_ids": answer.token_ids,
        "text": answer.text,
        "finish_reason": "length",
        "logprobs_sha256": hashlib.sha256(np.array(answer.logprobs, "<f4")).hexdigest(),
    }


def test_a_receipt_ignores_what_the_caller_changes_before_reading_it(model):
    options = {"max_tokens": 3, "stop": ["xyz"], "logit_bias": {5: 1.0}}
    first, second = model.generate([PROMPT] * 2, **options)
    expected = first.receipt
    for changing in second.token_ids, second.logprobs, second.prompt_token_ids:
        changing.clear()
    options["stop"].clear(), options["logit_bias"].clear()
    assert second.receipt == expected


def test_no_option_of_generating_is_missing_from_a_receipt():
    assert {*ReceiptOptions.__annotations__} >= {*Options.__annotations__, "seed"}


def test_a_receipt_and_a_verdict_survive_pickling(model, answer):
    assert pickle.loads(pickle.dumps(answer)).receipt == answer.receipt
    verdict = model.verify(answer.receipt)
    assert (bool(verdict), verdict.checked, verdict.position) == (True, True, None)
    assert pickle.loads(pickle.dumps(verdict)) == verdict
    assert b"xpu.models.verdict" not in pickle.dumps(verdict)
    assert Completion(*answer).receipt is None
    assert receipt_of(pickle.loads(pickle.dumps(model))) == answer.receipt


def test_a_cancelled_request_has_none(model):
    requests = []

    def submit_and_cancel(_):
        requests.append(model.submit(PROMPT))
        requests[0].cancel()

    model._parts.engine.between_steps(submit_and_cancel)
    assert requests[0].result().receipt is None
    with pytest.raises(TypeError, match="not cancelled"):
        model.verify(None)


def test_a_long_receipt_holds_on_another_device(model, folder, best):
    """Its logits come in several chunks and blocks."""
    receipt = receipt_of(model, ids(100), max_tokens=600, ignore_eos=True)
    auditor = Generator(folder, device=best)
    assert auditor.verify(json.dumps(receipt))
    receipt["token_ids"][555] ^= 1
    assert_fails(auditor.verify(receipt), 555)


def test_the_pass_samples_in_blocks_and_ends_at_the_first_wrong_token(model, monkeypatch):
    receipt = receipt_of(model, max_tokens=600, ignore_eos=True)
    block_sizes, sample = [], verifying.sample

    def counting_sample(logits, *arguments, **options):
        block_sizes.append(len(logits))
        return sample(logits, *arguments, **options)

    monkeypatch.setattr(verifying, "sample", counting_sample)
    assert model.verify(receipt)
    assert (sum(block_sizes), max(block_sizes), len(block_sizes)) == (600, 256, 3)
    receipt["token_ids"][9] ^= 1
    assert_fails(model.verify(receipt), 9)
    assert block_sizes[3:] == [256]


def test_each_ending_holds_and_no_other(model, answer):
    ends_soon = {"logit_bias": LETTERS | {OTHER_END: 6.0}}
    endings = [
        ("length", {"max_tokens": 0}, {"max_tokens": 1}),
        ("length", {"temperature": 0}, {"max_tokens": 25}),
        ("stop", {"stop": answer.text[5:8]}, {"stop": []}),
        ("stop", {"stop_token_ids": answer.token_ids[6:7]}, {"stop_token_ids": []}),
        ("stop", ends_soon, {"ignore_eos": True}),
        ("stop", {"logit_bias": {START: 100}, "stop": "<s><s>"}, {"stop": ["<s>x"]}),
    ]
    for finish_reason, options, unending in endings:
        receipt = receipt_of(model, **options)
        assert receipt["finish_reason"] == finish_reason
        assert model.verify(receipt)
        length = len(receipt["token_ids"])
        assert_fails(model.verify(changed(receipt, **unending)), length, "nothing ends")

    first_end = len(receipt_of(model, **ends_soon)["token_ids"])
    past_the_end = receipt_of(model, **ends_soon, ignore_eos=True)
    assert model.verify(past_the_end)
    assert_fails(model.verify(changed(past_the_end, ignore_eos=False)), first_end, "more follow")


def test_a_stop_string_may_be_completed_by_half_a_character(model):
    receipt = receipt_of(model, logit_bias={0xC3: 100}, max_tokens=1, stop="\ufffd")
    assert (receipt["text"], receipt["finish_reason"]) == ("", "stop")
    assert model.verify(receipt)


def test_contexts_may_differ(model, folder, answer):
    short = Generator(folder, device=model.device, context_length=len(PROMPT) + 5)
    receipt = receipt_of(short)
    assert (receipt["context_length"], len(receipt["token_ids"])) == (short.context_length, 5)
    assert short.verify(receipt)
    assert model.verify(receipt)
    assert_fails(model.verify(changed(receipt, context_length=None)), 5, "nothing ends")
    assert receipt_of(short, max_tokens=5) == receipt_of(model, max_tokens=5)
    assert_unchecked(short.verify(answer.receipt), "raise context_length")
    assert_unchecked(
        model.verify(changed(answer.receipt, prompt_token_ids=[1] * CONTEXT)), "context"
    )


def test_resumed_tokens_are_checked_too(model, answer):
    resumed = answer.token_ids[:9]
    assert model.submit(PROMPT, resumed, **SAMPLED).result().receipt == answer.receipt
    resumed[4] ^= 1
    assert_fails(model.verify(model.submit(PROMPT, resumed, **SAMPLED).result().receipt), 4)


def other_value(rng, name, receipt):
    def edited(values, new):
        index = rng.randrange(len(values))
        kept, rest = values[:index], values[index + 1 :]
        return rng.choice([kept + new + rest, kept + rest, kept, values + new, new + values])

    text, token_ids = receipt["text"], receipt["token_ids"]
    start = rng.randrange(len(text))
    return {
        "prompt_token_ids": [START, *edited(PROMPT[1:], [rng.randrange(256)])],
        "context_length": len(PROMPT) + rng.randrange(1, 30),
        "token_ids": edited(token_ids, [rng.randrange(VOCABULARY)]),
        "text": edited(text, rng.choice("az ")),
        "finish_reason": rng.choice(["stop", "length"]),
        "logprobs_sha256": rng.randbytes(32).hex(),
        "max_tokens": rng.randrange(30),
        "temperature": rng.choice([0, 1.501, rng.uniform(0.1, 9)]),
        "top_k": rng.choice([None, rng.randrange(1, 9)]),
        "top_p": rng.choice([None, rng.uniform(0.1, 1)]),
        "min_p": rng.random(),
        "seed": rng.getrandbits(64),
        "logit_bias": receipt["options"]["logit_bias"] | {"97": rng.uniform(-9, 9)},
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "top_logprobs": rng.randrange(5),
        "stop": [text[start : start + 2]],
        "stop_token_ids": [rng.choice(token_ids)],
        "ignore_eos": rng.random() < 0.5,
    }[name]


def first_difference(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


NOT_VARIED = {"version", "model", "revision", "bits", "fingerprint", "options", "llguidance"}
NOT_VARIED |= {"json_schema", "regex", "choices", "lark"}  # Each has a test of its own.


@pytest.mark.parametrize(
    "name", sorted({*receipt_parser._FIELDS, *receipt_parser._OPTIONS} - NOT_VARIED)
)
def test_a_changed_receipt_holds_only_if_generating_gives_it(model, name):
    rng, num_faults = random.Random(name), 0
    for seed in range(8):
        bias = LETTERS | {END: 5.0 * (seed % 2)}
        receipt = receipt_of(model, seed=seed, logit_bias=bias, stop="\0\0")
        receipt = changed(receipt, **{name: other_value(rng, name, receipt)})
        prompt, options = receipt["prompt_token_ids"], dict(receipt["options"])
        options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
        del options["lark"]
        if receipt["context_length"]:
            options["max_tokens"] = min(24, receipt["context_length"] - len(prompt))
        request = model.submit(prompt, **options)
        pieces = [token.text for token in request]
        true = request.result().receipt

        verdict = model.verify(receipt)
        num_faults += not verdict
        if true["token_ids"] != receipt["token_ids"]:
            assert_fails(verdict, first_difference(true["token_ids"], receipt["token_ids"]))
        elif true["finish_reason"] != receipt["finish_reason"]:
            assert_fails(verdict, len(pieces) - 1, "finish_reason")
        elif true["text"] != receipt["text"]:
            character = first_difference(true["text"], receipt["text"])
            ends = np.cumsum([len(piece) for piece in pieces])
            assert_fails(verdict, (ends <= character).sum(), "text")
        elif true["logprobs_sha256"] != receipt["logprobs_sha256"]:
            assert_fails(verdict, 0, "logprobs")
        else:
            assert verdict
    assert bool(num_faults) == (name != "top_logprobs")


def test_ids_that_the_model_lacks_are_faults(model, answer):
    token_ids = [*answer.token_ids[:7], VOCABULARY, *answer.token_ids[8:]]
    assert_fails(model.verify(changed(answer.receipt, token_ids=token_ids)), 7, "lacks")
    assert_fails(model.verify(changed(answer.receipt, prompt_token_ids=[VOCABULARY])), 0, "lacks")


def test_other_weights_cannot_pass_for_the_models(model, folder, answer, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.norm.weight"][0] += 2**-10
    save_file(tensors, tmp_path / "model.safetensors")
    nearly = receipt_of(Generator(tmp_path, device=model.device))
    assert nearly["token_ids"] == answer.token_ids
    assert_unchecked(model.verify(nearly), nearly["fingerprint"])
    assert_fails(model.verify(changed(nearly, fingerprint=model.fingerprint)), 0, "logprobs")

    cheaper = receipt_of(Generator(folder, device=model.device, bits=4))
    assert_unchecked(model.verify(cheaper), "in 4 bits")
    position = first_difference(cheaper["token_ids"], answer.token_ids)
    assert_fails(model.verify(changed(cheaper, fingerprint=model.fingerprint, bits=8)), position)
    assert_fails(model.verify(changed(answer.receipt, bits=4)), 0, "bits")


@pytest.mark.parametrize(
    ("name", "grammar", "other"),
    [
        ("json_schema", SCHEMA, json.loads(json.dumps(SCHEMA, sort_keys=True))),
        ("regex", "[a-h]{300}é", "[a-h]{270}[0-9]+"),
        ("choices", ["yes", "yet"], ["yam", "yak"]),
    ],
)
def test_a_grammar_is_enforced_again(model, name, grammar, other):
    needs.module("llguidance")
    receipt = receipt_of(model, max_tokens=400, **{name: grammar})
    assert (receipt["options"][name], receipt["finish_reason"]) == (grammar, "stop")
    assert model.verify(json.dumps(receipt))
    assert model.verify(changed(receipt, llguidance="0.0.1"))

    true = receipt_of(model, max_tokens=400, **{name: other})
    position = first_difference(true["token_ids"], receipt["token_ids"])
    assert_fails(model.verify(changed(receipt, **{name: other})), position)
    assert_unchecked(model.verify(changed(receipt, llguidance="0.0.1", **{name: other})), "0.0.1")
    with pytest.raises(ValueError, match="llguidance is null"):
        model.verify(changed(receipt, llguidance=None))


def test_a_grammars_first_mask_follows_the_prompt(cpu, tmp_path):
    """SentencePiece drops a text's first space, so after <s> alone a space is not allowed."""
    needs.module("llguidance")
    tokenizer = tokenizers.sentencepiece()
    tokenizers.save(decoders.write_model(tmp_path), tokenizer, eos_token="</s>")
    model = Generator(tmp_path, device=cpu)
    space, letter = map(tokenizer.token_to_id, (tokenizers.SPACE, "<0x41>"))
    for prompt, text in ([1], "b"), ([1, letter], " b"):
        receipt = receipt_of(model, prompt, regex=" ?b", logit_bias={space: 100})
        assert receipt["text"] == text
        assert model.verify(receipt)


def test_a_grammar_that_does_not_compile_cannot_steer_the_terminal(model):
    needs.module("llguidance")
    receipt = changed(receipt_of(model, regex="a"), regex="\x1b[2J(")
    with pytest.raises(ValueError, match="regex") as raised:
        model.verify(receipt)
    assert str(raised.value).isprintable()
    assert_unchecked(model.verify(changed(receipt, llguidance="0.0.1")), "install llguidance")


def test_a_later_version_cannot_be_checked(model):
    assert_unchecked(model.verify({"version": 2, "anything": None}), "upgrade xpu")


def test_every_field_is_required_and_has_a_strict_type(model, answer):
    for path in [], ["options"]:
        for name in answer.receipt["options"] if path else answer.receipt:
            receipt = copy.deepcopy(answer.receipt)
            fields = receipt["options"] if path else receipt
            wrong_values = [[[]], {"\x1b": []}, -3, float("nan"), 10**400]
            if type(fields[name]) is not bool:
                wrong_values.append(True)
            if name in ("version", "max_tokens", "top_k", "context_length"):
                wrong_values.remove(10**400)
            if name in ("json_schema", "choices"):
                del wrong_values[:2]
            for value in wrong_values:
                fields[name] = value
                with pytest.raises(ValueError, match=name) as raised:
                    model.verify(receipt)
                assert str(raised.value).isprintable()
            del fields[name]
            with pytest.raises(ValueError, match=name):
                model.verify(receipt)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"text"', '"text": "", "text"', "'text' twice"),
        ('"text"', '"note\\u001b": 1, "text"', r"key 'note\\x1b'"),
        ('"seed"', '"template_args": 1, "seed"', "key 'template_args'"),
        ('"97"', '"097"', "logit_bias"),
        ("1.5", "NaN", "no finite number"),
        ("1.5", "1e999", "no finite number"),
        ('"model": null', '"model": "../weights"', "a name on the hub"),
        ('"revision": null', '"revision": "main"', "a commit"),
        ('"length"', '"cancelled"', '"stop" or "length"'),
        ('"stop": []', f'"stop": {json.dumps(["a"] * 1025)}', "at most 1024 strings"),
        ('"stop": []', '"stop": ' + "[" * 10**5, "nested too deeply"),
        ("{", " " * 2**25 + "{", "limit of 33554432 bytes"),
    ],
    ids=range(12),
)
def test_doubtful_json_is_refused(model, answer, old, new, message):
    with pytest.raises(ValueError, match=message):
        model.verify(json.dumps(answer.receipt).replace(old, new, 1))


def test_the_kept_receipt_of_version_1_holds():
    receipt = json.loads((ROOT / "tests/files/receipt_1.json").read_bytes())
    assert (receipt["version"], receipt["model"], len(receipt["token_ids"])) == (1, SMOLLM2, 256)
    model = hub_model(SMOLLM2)
    assert model.verify(receipt)
    receipt["token_ids"][200] += 1
    assert_fails(model.verify(receipt), 200)
