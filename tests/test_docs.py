"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shlex

import pytest
from typer.testing import CliRunner

from tests.support import checkpoints, needs
from tests.support.programs import ROOT
from xpu.cli import app

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)

pytestmark = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def test_examples_run(page, cpu, tmp_path, monkeypatch):
    """A page's blocks share their names and their folder. Of a shell's, xpu's commands run."""
    text, names = page.read_text("utf-8"), {}
    if "import torch" in text:
        needs.module("torch")
    if re.search(r"^(>>> )?from xpu\.models|^xpu (embed|index)", text, re.MULTILINE):
        checkpoints.hub_model(checkpoints.MINILM)
    monkeypatch.chdir(tmp_path)
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
            names = example.globs
        for command in re.findall(r"^xpu (?!verify)(.*)", code, re.MULTILINE):
            done = CliRunner().invoke(app, shlex.split(command, comments=True))
            assert done.exit_code == 0, command


def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
