"""Running Python in a process of its own, for what a process does only once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETTINGS = {"COLUMNS": "200"}  # in the environment of every program

# A base install on a machine with no driver, and one whose compiler is missing too.
NO_DRIVERS = "import sys; sys.modules.update(pyopencl=None, cuda=None, hip=None)\n"
NO_DEVICES = NO_DRIVERS + "sys.modules.update(ziglang=None)\n"


def start(*arguments, **env):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **SETTINGS, **{name: str(value) for name, value in env.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=1200)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*arguments, **env):
    return finish(start(*arguments, **env))


def output_of(code, prelude="", **env):
    """What a program prints. It has `np` and `xpu`, and must succeed."""
    done = run("-c", f"{prelude}import numpy as np, xpu\n{textwrap.dedent(code)}", **env)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
