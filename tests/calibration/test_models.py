"""Whole calibrations, of every family and through `xpu convert`."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.families.case import SIZES, Case, Change, all_cases, llama_shapes, times
from tests.support import decoders, needs
from xpu.cli import app
from xpu.models import Generator
from xpu.models.calibration import sequences
from xpu.models.calibration.calibrating import calibrate
from xpu.models.calibration.sequences import Sequences
from xpu.models.calibration.streams import StreamMaker
from xpu.models.saving import save_calibrated

CASES = {case.name: case for case in all_cases()}
QUICK = "llama", "qwen3_5_moe"  # The second has recurrent states and experts.
IDS = np.random.default_rng(0).integers(24, size=(16, 96)).tolist()
SEQUENCES = Sequences(fitted=IDS[:8], probes=IDS[8:12], held_out=IDS[12:])
LINES = [f"Line {number} says that {number * number} is a square." for number in range(1200)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return decoders.write(tmp_path_factory.mktemp("source"))


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments), "--device=cpu:0"])


def mean_kl(right, other, texts):
    def logprobs(model):
        logits = np.concatenate([model.logits(ids)[1:] for ids in texts]).astype(float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    right_logprobs = logprobs(right)
    return (np.exp(right_logprobs) * (right_logprobs - logprobs(other))).sum(1).mean()


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough) for name in CASES],
)
def test_every_family_gains_and_reports_what_its_saved_model_gives(cpu, tmp_path, name):
    needs.module("tokenizers")
    model = Generator(CASES[name].write(tmp_path), device=cpu)
    weights, report = calibrate(model, SEQUENCES)
    assert report.calibrated.median < 0.9 * report.plain.median

    save_calibrated(model, tmp_path / "saved", weights.items())
    saved = Generator(tmp_path / "saved", device=cpu)
    measured = mean_kl(model, saved, SEQUENCES.held_out)
    assert report.calibrated.mean == pytest.approx(measured, rel=1e-3)


def test_a_layer_at_a_time_gives_the_bits_of_the_engine(cpu, source):
    model = Generator(source, device=cpu)
    store, texts = model.weight_store, [decoders.ids(count) for count in (256, 2, 65, 130, 70)]
    decoder = store.current.decoder
    streams = StreamMaker(decoder, store.config.caches, cpu).streams(texts)
    for layer in decoder.layers:
        for stream in streams:
            stream.advance_and_record(layer)
    logits = np.concatenate([decoder.compute_logits(stream.x) for stream in streams])
    assert np.array_equal(logits, np.concatenate([model.logits(ids) for ids in texts]))


def test_the_weight_that_matters_most_keeps_8_bits_within_the_budget(cpu, tmp_path):
    needs.module("tokenizers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
    case = Case(
        name="wide",
        config=SIZES | sizes | {"model_type": "llama"},
        shapes=llama_shapes,
        features={},
        pinned=("", "", ""),
    )
    loud = Change(tensors={"*layers.1.self_attn.o_proj*": times(30)})
    weights, report = calibrate(Generator(case.write(tmp_path, loud), device=cpu), SEQUENCES)
    assert report.wide_names == ["layers.1.self_attn.o_proj"]
    assert len(weights) == 11
    assert 4.7 < report.bits_per_weight <= 4.82


def test_4_bits_are_calibrated_by_default(cpu, source, tmp_path):
    done = convert(source, tmp_path / "fitted", "--bits=4")
    assert "Fitted to 16384 tokens" in done.stdout, done.exception
    assert "on 2048 tokens that were not fitted" in done.stdout
    assert convert(source, tmp_path / "plain", "--bits=4", "--no-calibrate").exit_code == 0

    right, rounded = (Generator(source, bits=bits, device=cpu) for bits in (8, 4))
    fitted, plain = (Generator(tmp_path / name, device=cpu) for name in ("fitted", "plain"))
    assert np.array_equal(plain.logits(IDS[0]), rounded.logits(IDS[0]))
    assert fitted.source_fingerprint == rounded.fingerprint
    assert rounded.fingerprint in done.stdout
    texts = [decoders.ids(count) for count in (200, 201, 202)]
    assert mean_kl(right, fitted, texts) < 0.9 * mean_kl(right, plain, texts)


def test_samples_fit_a_short_context_and_held_out_ones_start_otherwise(cpu, source):
    sampled = sequences.sample(Generator(source, context_length=40, device=cpu))
    assert [len(group) for group in sampled] == [64, 4, 8]
    assert {len(ids) for group in sampled for ids in group} == {40}
    assert not any(ids in sampled.fitted for ids in sampled.probes + sampled.held_out)


def test_a_long_default_system_prompt_does_not_fill_the_samples(cpu, tmp_path):
    """SmolLM3's has about 240 tokens."""
    default = "{% if messages[0].role != 'system' %}" + "Be thorough. " * 30 + "{% endif %}"
    turns = "{% for message in messages %}{{ message.content[:12] }}{% endfor %}"
    (decoders.write(tmp_path) / "chat_template.jinja").write_text(default + turns)
    sampled = sequences.sample(Generator(tmp_path, context_length=40, device=cpu))
    assert not any(ids in sampled.fitted for ids in sampled.probes + sampled.held_out)


def test_a_text_is_fitted_better_than_other_text(cpu, source, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(LINES))
    done = convert(source, tmp_path / "saved", "--bits=4", "--calibrate", tmp_path / "texts.txt")
    assert done.exit_code == 0, done.exception
    right, plain = (Generator(source, bits=bits, device=cpu) for bits in (8, 4))
    saved = Generator(tmp_path / "saved", device=cpu)

    def ratio(texts):
        return mean_kl(right, saved, texts) / mean_kl(right, plain, texts)

    alike = ratio([right.tokenize("Line 5000 says that 25000000 is a square.\n" * 4)])
    assert alike < 0.5
    assert alike < ratio([decoders.ids(200)])


def test_passages_cover_the_file_once_in_any_of_its_forms(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    (tmp_path / "b.txt").write_bytes("\r\n\r\n".join(LINES).encode("utf-16"))
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    passages, *others = (sequences.read_passages(path) for path in sorted(tmp_path.iterdir()))
    assert others == [passages, passages]
    whole_lines = [line for passage in passages for line in passage.splitlines()[1:-1]]
    assert len(set(whole_lines)) == len(whole_lines) > 0.8 * len(LINES)


def test_code_keeps_its_indentation(tmp_path):
    (tmp_path / "a.py").write_text("if x:\n    y = 1\n" * 400)
    passages = sequences.read_passages(tmp_path / "a.py")
    assert all("\nif x:\n    y = 1\n" in passage for passage in passages)


def test_little_text_gets_a_warning(cpu, source, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(LINES[:150]))
    passages = sequences.read_passages(tmp_path / "texts.txt")
    with pytest.warns(UserWarning, match="gives only 2048 tokens to fit"):
        sequences.tokenize(Generator(source, device=cpu), passages)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", ["--bits=4"], "has 0 characters of text, but calibration needs at least 4096"),
        ('"\\ud800"', ["--bits=4"], "line 1 of"),
        ("Rain", ["--bits=4"], "line 1 of .* is not JSON"),
        (None, ["--bits=4"], "No such file"),
        ("", [], "add --bits 4"),
        ("", ["--bits=4", "--no-calibrate"], "contradict each other"),
    ],
)
def test_bad_texts_are_refused_before_a_model_is_loaded(tmp_path, content, options, message):
    texts = tmp_path / "texts.jsonl"
    if content is not None:
        texts.write_text(content)
    done = convert(tmp_path / "no model", tmp_path / "saved", "--calibrate", texts, *options)
    with pytest.raises((ValueError, OSError), match=message):
        raise done.exception
    assert not (tmp_path / "saved").exists()


def test_a_saved_model_is_refused(cpu, source, tmp_path):
    Generator(source, device=cpu).save(tmp_path / "saved")
    done = convert(tmp_path / "saved", tmp_path / "again", "--bits=4")
    assert "is a saved model, which has no floats to calibrate" in str(done.exception)
    assert not (tmp_path / "again").exists()
