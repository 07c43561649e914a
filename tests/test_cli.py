import json
import re
from functools import partial

import pytest
from typer.testing import CliRunner

import xpu
from tests.support import programs
from tests.support.digests import DIGESTS
from xpu.cli import app
from xpu.runtime import dispatch
from xpu.verification import cases, runner, sweeps


def command(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)


def test_devices_reports_each_device_and_each_missing_backend(cpu):
    report = json.loads(command("devices", "--json").stdout)
    assert [entry["id"] for entry in report["devices"]] == [each.id for each in xpu.devices()]
    (entry,) = (entry for entry in report["devices"] if entry["id"] == cpu.id)
    assert all(entry[key] for key in ("name", "arch", "memory", "driver", "compiler", "features"))
    assert list(entry["variants"]) == list(dispatch.OPS)
    named = {e["backend"] for e in report["devices"] + report["missing"]}
    assert named == {"cuda", "hip", "opencl", "cpu", "numpy"}

    text = command("devices").stdout
    assert all(each.name in text for each in xpu.devices())
    assert all(entry["reason"] in text and entry["remedy"] in text for entry in report["missing"])


@pytest.mark.parametrize(
    ("target", "variant"), [("sm_61", "dp4a"), ("SM_60", "scalar"), ("gfx90a:xnack-", "sdot4")]
)
def test_devices_answers_for_an_absent_architecture(target, variant):
    report = json.loads(command("devices", "--json", "--target", target).stdout)
    assert report["variants"]["dot_acc"] == variant
    assert variant in command("devices", "--target", target).stdout


@pytest.mark.parametrize(("prelude", "absent"), [("NO_DRIVERS", 3), ("NO_DEVICES", 4)])
def test_the_module_runs_with_no_driver_at_all(cpu, prelude, absent):
    done = programs.run("-c", getattr(programs, prelude) + "import xpu.__main__")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("not available") == absent


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("devices", "--target", "pascal"), "target is 'pascal'; name an architecture"),
        (("verify", "--device", "cuda:99"), "--device is 'cuda:99', which is not available"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    done = programs.run("-m", "xpu", *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_verify_prints_the_digests():
    done = command("verify", "--device", "numpy")
    assert done.exit_code == 0
    assert all(digest in done.stdout for digest in DIGESTS.values())


def test_exhaustive_verify_adds_a_digest_and_an_error_for_each_function(cpu, monkeypatch):
    for op in list(cases.CASES):
        monkeypatch.delitem(cases.CASES, op)
    monkeypatch.setattr(runner, "FLOAT_BATCHES", 1)
    monkeypatch.setattr(sweeps, "BOUNDS", {"log": sweeps.BOUNDS["log"]})
    monkeypatch.setattr(sweeps, "check", partial(sweeps.check, every=1000))
    done = command("verify", "--exhaustive", "--device", cpu.id)
    assert done.exit_code == 0
    assert re.search(r"all log +cpu:0 +\w+ +[0-9a-f]{16} +ok", done.stdout)
    assert re.search(r"The largest error of log is [01]\.\d+ ulp", done.stdout)


def test_verify_fails_on_one_wrong_bit_and_shows_its_input(monkeypatch):
    def wrong(x, **rest):
        codes = xpu.reference.quantize(x, dtype=rest["dtype"])
        codes[5] ^= 1
        return codes

    for op in set(cases.CASES) - {"quantize"}:
        monkeypatch.delitem(cases.CASES, op)
    first = next(cases.CASES["quantize"]())
    monkeypatch.setitem(cases.CASES, "quantize", lambda: [first])
    monkeypatch.setattr(xpu, "quantize", wrong)
    done = command("verify", "--device", "numpy")
    assert done.exit_code == 1
    assert "MISMATCH" in done.stdout
    assert "result[5] is" in done.stdout
    assert f"{first.arguments['x'][5].view('u4'):#010x}" in done.stdout


def test_the_command_starts_without_the_models():
    code = "import sys, xpu.cli; print('xpu.models' in sys.modules)"
    assert programs.output_of(code) == "False"
