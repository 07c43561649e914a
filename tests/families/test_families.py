"""The tests that every family of decoders passes. `-k NAME` runs one case of `cases/`."""

import numpy as np
import pytest

import xpu
from tests.engine.test_one_rule import lone_runner, run_schedule
from tests.families.case import TEXT, all_cases, distance
from tests.support import needs, servers
from xpu.engine import model_runner
from xpu.models import Generator, registry
from xpu.verification.model_cases import digest

CASES = {case.name: case for case in all_cases()}
FEATURES = [(name, feature) for name, case in CASES.items() for feature in case.features]

every_case = pytest.mark.parametrize("name", CASES)


def test_every_family_has_a_case():
    configs = [case.config.get("text_config", case.config) for case in CASES.values()]
    assert {config["model_type"] for config in configs} == set(registry.DECODERS)


@every_case
def test_it_is_close_to_transformers(cpu, oracle, folder_of, name):
    right = oracle(folder_of(name)).logits
    logits = Generator(folder_of(name), device=cpu).logits(TEXT)
    assert distance(logits, right) < CASES[name].tolerance


@every_case
def test_it_is_close_with_activations_beyond_float16(cpu, oracle, tmp_path, name):
    case = CASES[name]
    right, largest = oracle(case.write(tmp_path, case.huge))
    assert largest > 2**16
    assert distance(Generator(tmp_path, device=cpu).logits(TEXT), right) < case.tolerance


@pytest.mark.parametrize(("name", "feature"), FEATURES)
def test_it_is_not_close_without_a_feature(cpu, oracle, folder_of, tmp_path, name, feature):
    """So the comparison would notice the feature's loss, and so would the fingerprint."""
    case = CASES[name]
    right = oracle(folder_of(name)).logits
    model = Generator(case.write(tmp_path, case.features[feature]), device=cpu)
    assert distance(model.logits(TEXT), right) > 1.5 * case.tolerance
    assert model.fingerprint != case.pinned[0]


def digest_of(model):
    """Of a batch's tokens and a text's logits. A prefill and the decodes after it must agree."""
    prompts = [TEXT[:3], TEXT[:126]]  # The decodes of the second go on into a new page.
    options = {"max_tokens": 4, "temperature": 2, "ignore_eos": True}
    completions = model.generate(prompts, seed=[5, 6], **options)
    token_ids, logprobs = completions[1].token_ids, completions[1].logprobs
    model.clear_cache()
    logits = model.logits(prompts[1] + token_ids[:-1])
    assert xpu.reference.log_softmax(logits[-4:])[range(4), token_ids].tolist() == logprobs
    all_token_ids = np.int32([completion.token_ids for completion in completions])
    return digest(np.append(logits.view(np.int32), all_token_ids))


@every_case
def test_it_is_pinned(device, folder_of, name):
    model = Generator(folder_of(name), device=device)
    assert (model.fingerprint, digest_of(model)) == CASES[name].pinned[:2]


@every_case
@pytest.mark.thorough
def test_it_is_pinned_in_4_bits(device, folder_of, name):
    assert digest_of(Generator(folder_of(name), bits=4, device=device)) == CASES[name].pinned[2]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "llama" else pytest.mark.thorough) for name in CASES],
)
def test_it_is_pinned_when_tokens_skip_the_last_mlp(cpu, folder_of, monkeypatch, name):
    monkeypatch.setattr(model_runner, "_MIN_SKIPPED_TOKENS", 1)
    assert digest_of(Generator(folder_of(name), device=cpu)) == CASES[name].pinned[1]


@every_case
def test_any_schedule_gives_the_bits_of_a_lone_run(cpu, folder_of, name):
    lone_run = lone_runner(cpu, folder_of(name))
    for seed in range(12) if needs.THOROUGH else (3,):
        run_schedule(seed, cpu, folder_of(name), lone_run, 12 if needs.THOROUGH else 8)


@every_case
def test_it_is_served(cpu, folder_of, name):
    model = Generator(folder_of(name), device=cpu)
    options = {"max_tokens": 4, "temperature": 2, "ignore_eos": True, "seed": 6}
    (expected,) = model.generate([TEXT[:126]], **options)
    with servers.running(servers.local_backend(model)) as client:
        reply = client.post(
            "/v1/completions", model=servers.MODEL, prompt=TEXT[:126], logprobs=0, **options
        )
    (choice,) = reply["choices"]
    assert choice["text"] == expected.text
    assert choice["logprobs"]["token_logprobs"] == expected.logprobs
