"""`xpu devices`: the capability report."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from xpu.runtime import report


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    target: Annotated[
        str | None,
        typer.Option(metavar="ARCH", help="Answer for an architecture such as sm_61 instead."),
    ] = None,
) -> None:
    """List each device with the kernel variant that each op gets, and say what is missing."""
    found = report.of_machine() if target is None else report.of_target(target)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    console = Console(markup=False, highlight=False)
    if target is not None:
        _show(console, found["arch"], found)
        return
    for device in found["devices"]:
        _show(console, f"{device['id']}  {device['name']}", device)
    for absent in found["left_out"]:
        console.print(f"{absent['id']}  {absent['name']}", style="bold yellow")
        console.print(f"  left out: {absent['reason']}\n", soft_wrap=True)
    for absent in found["missing"]:
        console.print(f"{absent['backend']}  not available", style="bold yellow")
        console.print(f"  why: {absent['reason']}\n  fix: {absent['remedy']}\n", soft_wrap=True)


def _show(console: Console, title: str, entry: dict[str, Any]) -> None:
    ops_by_variant: dict[str, list[str]] = {}
    for op, variant in entry["variants"].items():
        ops_by_variant.setdefault(variant or "refused", []).append(op)
    rows = {
        "architecture": entry["arch"],
        "memory": entry.get("memory") and f"{entry['memory'] / 2**30:.1f} GiB",
        "driver": entry.get("driver"),
        "compiler": entry.get("compiler"),
        "features": " ".join(entry["features"]) or "none",
        "fault": entry.get("fault"),
        "variants": "\n".join(f"{name}: {', '.join(ops)}" for name, ops in ops_by_variant.items()),
    }
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for label, value in rows.items():
        if value:
            table.add_row(label, value)
    console.print(title, style="bold")
    console.print(table, "")
