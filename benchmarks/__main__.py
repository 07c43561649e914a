"""python -m benchmarks"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

import xpu
from benchmarks import (
    amx,
    attention,
    audit,
    calls,
    cpu_products,
    decoders,
    drafts,
    experts,
    families,
    layers,
    llama_cpp,
    loading,
    models,
    new_weights,
    on_gpu,
    on_host,
    products,
    report,
    scans,
    searches,
    serving,
    startup,
    weights,
)
from benchmarks.figure import Figure
from benchmarks.measure import measure
from benchmarks.seeded_llama import llama
from benchmarks.work import CPU, Work
from xpu.runtime import choice

# Its title, its works, and whether they are queued on a GPU.
Suite = tuple[str, Iterator[tuple[str, Callable[[], Work]]], bool]


def _suites(name: str, console: Console) -> Iterator[Suite]:
    try:
        device = choice.named(CPU if name == "cpu" else "hip" if torch.version.hip else "cuda")
    except xpu.Error as error:
        console.print(f"Skipping the {name.upper()}: {error}")
        return
    assert not device.is_reference
    info = device.info
    title = f"{info.name}, {info.driver}, {next(iter(device.variants('matmul')))}"
    if name == "cpu":
        works = (
            each.cpu_works()
            for each in (on_host, layers, attention, scans, cpu_products, weights, searches)
        )
        yield title, chain(*works, models.cpu_works(), audit.cpu_works(), amx.cpu_works()), False
        return
    if torch.cuda.is_available():
        works = (
            each.gpu_works()
            for each in (calls, on_gpu, layers, attention, scans, products, weights, searches)
        )
        whole_models = (each.gpu_works() for each in (models, decoders, families))
        yield title, chain(*works, *whole_models), True
    else:
        console.print("Skipping work on GPU tensors: this torch has no GPU")
    yield f"{info.name}, host arrays", on_host.staged_works(device.id), False


def main(
    only: Annotated[str, typer.Option(help="Run the works whose names match this pattern.")] = "",
    gpu: bool = True,
    cpu: bool = True,
    output: Annotated[Path, typer.Option(help="For benchmarks.json and .png.")] = Path("results"),
) -> None:
    """Time xpu beside its peers. Exits with 1 if a target is missed."""
    console = Console(markup=False, highlight=False, width=200)
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    measurements = []
    for name in ["gpu"] * gpu + ["cpu"] * cpu:
        for title, works, queued in _suites(name, console):
            rows = []
            for label, make in (each for each in works if re.search(only, each[0])):
                try:
                    with console.status(label):
                        rows.append(measure(label, title, make(), queued))
                except (torch.OutOfMemoryError, MemoryError):
                    console.print(f"Skipping {label}: this device has too little memory")
                    continue
                except (ModuleNotFoundError, ConnectionError) as error:  # for a model
                    console.print(f"Skipping {label}: {error}")
                    continue
                for peer, reason in rows[-1].refusals.items():
                    console.print(f"In {label}, {peer} does not run: {reason}")
            if name == "cpu" and re.search(only, llama_cpp.TITLE):
                if all(map(shutil.which, llama_cpp.PROGRAMS)):
                    rows += llama_cpp.measurements(title)
                else:
                    console.print(
                        f"Skipping {llama_cpp.TITLE}: llama.cpp's programs are not on the path"
                    )
            if rows:
                console.print(title, report.table(rows))
            measurements += rows

    figures: list[Figure] = []
    http_verdicts = []
    if gpu and torch.cuda.is_available():
        for figure in chain(
            experts.figures(only), new_weights.figures(only), serving.figures(only)
        ):
            console.print(str(figure))
            figures.append(figure)
        if re.search(only, "http"):
            from benchmarks import http  # Only it needs the server's libraries.

            http_report = http.measure(llama(8), http.Load())
            console.print(str(http_report))
            http_verdicts.append(http_report.met)
        if re.search(only, drafts.CHECK_TITLE):
            figures.append(drafts.checking_step())
            console.print(str(figures[-1]))
    devices = ["hip" if torch.version.hip else "cuda"] * (gpu and torch.cuda.is_available())
    for device in devices + [CPU] * cpu:
        try:
            for figure in drafts.figures(only, device):
                console.print(f"{device}, {figure}")
                figures.append(figure)
        except (ModuleNotFoundError, ConnectionError) as error:
            console.print(f"Skipping drafts: {error}")
    if cpu and re.search(only, loading.CPU_TITLE):
        try:
            for figure in loading.figures():
                console.print(str(figure))
                figures.append(figure)
        except (ModuleNotFoundError, ConnectionError) as error:
            console.print(f"Skipping {loading.CPU_TITLE}: {error}")
    waits = list(startup.waits(cpu)) if re.search(only, "startup") else []
    for name, seconds, target in waits:
        console.print(f"{name}: {seconds:.3f} s (target: {target})")
    (output / "benchmarks.json").write_text(json.dumps(list(map(asdict, measurements)), indent=1))
    report.plot(measurements, output / "benchmarks.png")
    verdicts = [measurement.met for measurement in measurements]
    verdicts += [figure.met for figure in figures]
    verdicts += http_verdicts
    verdicts += [wait.seconds < wait.target for wait in waits]
    if not all(verdicts):
        raise typer.Exit(1)


typer.run(main)
