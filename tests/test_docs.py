"""The manual's examples run and print what it shows, and its links lead somewhere."""

import contextlib
import doctest
import re
import shlex
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from tests.support import checkpoints, needs, servers
from tests.support.programs import ROOT
from xpu.cli import app

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)#:]*)(?:#([^)]+))?\)")
# A command starts a line, and takes the indented lines after it.
COMMAND = re.compile(r"^(?:xpu (?!verify|serve)|curl |mkdir |printf |sed ).*(?:\n .*)*", re.M)
SERVER_URL = "http://127.0.0.1:8000"

pytestmark = pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: page.name,
)


@contextlib.contextmanager
def server():
    """What the guides start with `xpu serve`, on a free port."""
    needs.module("openai"), needs.module("fastapi")
    from xpu.server.local import LocalBackend, ModelNames

    names = ModelNames(checkpoints.SMOLLM2, checkpoints.MINILM)
    generator = checkpoints.hub_model(names.generator)
    backend = LocalBackend(names, generator, checkpoints.hub_model(names.embedder))
    with servers.running(backend) as client:
        yield client.url
    generator.clear_cache()  # Other tests share this model.


def run_command(command):
    """Gives its output. A comment may say that it fails."""
    program = command.split()[0]
    if program != "xpu":
        if not shutil.which(program):
            needs.missing(program, "it is not on the path")
        return subprocess.run(command, shell=True, check=True, capture_output=True).stdout.decode()
    done = CliRunner().invoke(app, shlex.split(command, comments=True)[1:])
    assert done.exit_code == int(command.endswith("# exits with 1")), command
    return done.stdout


def run_blocks(page, text):
    """A block of text that follows a shell's commands is their output, with ... for any part."""
    names, output = {}, ""
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
            names = example.globs
        elif language == "text" and output:
            assert doctest.OutputChecker().check_output(code, output, doctest.ELLIPSIS), output
        commands = COMMAND.findall(code) if language == "sh" else []
        output = "".join(run_command(command) for command in commands)
        output = re.sub(r" +$", "", output, flags=re.M)


def test_examples_run(page, cpu, tmp_path, monkeypatch):
    """A page's blocks share their names and their folder."""
    text = page.read_text("utf-8")
    if "import torch" in text:
        needs.module("torch")
    if re.search(r"^(>>> )?from xpu\.models|^xpu (embed|index)", text, re.MULTILINE):
        checkpoints.hub_model(checkpoints.MINILM)
    for name in checkpoints.RERANKER, checkpoints.SMOLLM2:  # A cache may hold only some models.
        if any(name in code for _, code in BLOCK.findall(text)):
            checkpoints.hub_model(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:
        if re.search(rf"^(curl |client = ).*{SERVER_URL}", text, re.MULTILINE):
            text = text.replace(SERVER_URL, stack.enter_context(server()))
        run_blocks(page, text)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_files_and_headings(page):
    for path, anchor in LINK.findall(BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
