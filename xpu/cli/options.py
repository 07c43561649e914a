"""What the commands share."""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

Tensor = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which tensor of a .safetensors file to read.")
]
DeviceId = Annotated[
    str | None, typer.Option(metavar="ID", help="Where to run, as `xpu devices` names it.")
]


def progress() -> Progress:
    """Bars on the standard error stream, if that is a terminal."""
    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
