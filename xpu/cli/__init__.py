"""The `xpu` command. Each subcommand has a file."""

import sys

import typer

from xpu.cli.devices import devices
from xpu.cli.verify import verify
from xpu.errors import Error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(devices)
app.command()(verify)


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    """int8 compute that gives the same bits on every device. With no command, lists the devices."""
    if context.invoked_subcommand is None:
        devices()


def main() -> None:
    try:
        app(prog_name="xpu")
    except (Error, ValueError) as error:
        print(f"xpu: {error}", file=sys.stderr)
        sys.exit(2)
