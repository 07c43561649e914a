"""`xpu serve` as a process."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support import needs, servers
from tests.support.programs import ROOT
from xpu.cli import app
from xpu.models import Generator


@pytest.fixture(autouse=True)
def _libraries():
    for name in "fastapi", "uvicorn", "httptools", "prometheus_client":
        needs.module(name)


def test_it_serves_with_a_key_and_finishes_its_requests_on_sigterm(folder, model):
    command = [sys.executable, "-m", "xpu", "serve", folder, "--port", "0", "--device", "cpu"]
    options = {"max_tokens": 1000, "ignore_eos": True, "temperature": 0}
    body = json.dumps({"prompt": "the secret plan", "stream": True, **options})
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"XPU_API_KEY": "key"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())[1])
            assert servers.Client(port).call("/v1/models").status == 401
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/v1/completions", body, headers)
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            events = servers.Answer(response.status, response.headers, response.read()).events
            connection.close()
            output = "".join(process.communicate(timeout=60))
        finally:
            process.kill()
    (expected,) = model.generate(["the secret plan"], **options)
    assert "".join(event["choices"][0]["text"] for event in events) == expected.text
    assert process.returncode == 128 + signal.SIGTERM
    assert output == f"Loading {folder}\n"


def test_it_refuses_another_address_before_it_listens(folder, monkeypatch):
    monkeypatch.setattr("xpu.server.run.listen", lambda *_: pytest.fail("it has listened"))
    monkeypatch.delenv("XPU_API_KEY", raising=False)
    done = CliRunner().invoke(app, ["serve", str(folder), "--host", "0.0.0.0"])
    assert "--host is '0.0.0.0', which other machines may reach" in str(done.exception)


def test_it_is_warm_before_it_answers(folder, embedder, reranker, monkeypatch):
    steps = []
    monkeypatch.setattr(Generator, "warm_up", lambda _: steps.append("warm"))
    monkeypatch.setattr("xpu.server.run.tune_process", lambda: None)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: steps.append("answer"))
    models = [str(folder), "--embedder", embedder.name, "--reranker", reranker.name]
    done = CliRunner().invoke(app, ["serve", *models, "--port", "0", "--device", "cpu"])
    assert (done.exit_code, steps) == (0, ["warm", "answer"])


def test_a_gpus_cache_takes_most_of_what_is_free(folder, cpu, monkeypatch):
    from xpu.server import loading

    model = Generator(folder, device=cpu)
    monkeypatch.setattr(type(cpu.context.driver), "free_memory", lambda _: 10_000_000)
    loading.enlarge_cache(model)
    page_bytes = model.cache_bytes // model.stats().total_pages
    assert 9_000_000 - page_bytes < model.cache_bytes <= 9_000_000


@pytest.mark.skipif(not hasattr(socket, "TCP_NOTSENT_LOWAT"), reason="this Python lacks the option")
@pytest.mark.skipif(sys.platform != "linux", reason="the option is set only on Linux")
def test_it_limits_unsent_bytes_under_a_python_that_lacks_the_options_name(monkeypatch):
    from xpu.server import run

    option = socket.TCP_NOTSENT_LOWAT
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT")
    with run.listen("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, option) == 1 << 16
