"""The `xpu` command. Each subcommand has a file."""

import sys

import typer

from xpu.cli import devices, embed, generate, index, quantize, query, search, verify
from xpu.core.errors import Error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (
    devices.devices,
    verify.verify,
    quantize.quantize,
    search.search,
    embed.embed,
    index.index,
    query.query,
    generate.generate,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    """int8 compute that gives the same bits on every device. With no command, lists the devices."""
    if context.invoked_subcommand is None:
        devices.devices()


def main() -> None:
    try:
        app(prog_name="xpu")
    except (Error, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        is_system = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if is_system else error  # type: ignore[union-attr]
        print(f"xpu: {cause}", file=sys.stderr)
        sys.exit(2)
