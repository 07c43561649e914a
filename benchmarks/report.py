"""Measurements as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from benchmarks.measure import Measurement


def _figure(measured: Measurement, runner: str) -> str:
    seconds = measured.seconds[runner]
    if measured.operations:
        rate = measured.operations / seconds / 1e9
        return f"{rate / 1000:.0f} TOP/s" if rate >= 1e4 else f"{rate:.0f} GOP/s"
    if not measured.moved:
        return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    rate = measured.moved / seconds / 1e9
    return f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.1f} GB/s"


def _ratio(measured: Measurement, peer: str) -> str:
    text = f"{measured.ratio(peer):.2f} x {peer}"
    if measured.allowance:
        text += f" + {measured.allowance * 1e6:g} us"
    if measured.targets[peer]:
        text += f" ({measured.targets[peer]:.3g})"
    return text


def _verdict(measured: Measurement) -> str:
    if not any(measured.targets.values()):
        return ""
    return "yes" if measured.met else "NO"


def table(measurements: Sequence[Measurement]) -> Table:
    columns = ("work", "xpu (target)", "peers", "xpu over peer (target)", "met", "scratch")
    result = Table(*columns, box=box.MARKDOWN)
    for measured in measurements:
        peers = [runner for runner in measured.seconds if runner != "xpu"]
        ours = _figure(measured, "xpu")
        if measured.max_seconds:
            ours += f" ({measured.max_seconds * 1e3:.3f} ms)"
        result.add_row(
            measured.name,
            ours,
            ", ".join(f"{runner} {_figure(measured, runner)}" for runner in peers),
            ", ".join(_ratio(measured, peer) for peer in measured.targets),
            _verdict(measured),
            f"{measured.scratch / 2**20:.1f} MiB",
        )
    return result


def plot(measurements: Sequence[Measurement], path: Path) -> None:
    """For each device, a bar for each work: xpu's speed over that of its fastest peer."""
    panels: dict[str, dict[str, float]] = {}
    for measured in measurements:
        with_targets = [runner for runner, target in measured.targets.items() if target]
        peers = [runner for runner in with_targets or measured.seconds if runner != "xpu"]
        if peers:
            best = min(peers, key=measured.ratio)
            panels.setdefault(measured.device, {})[f"{measured.name} / {best}"] = measured.ratio(
                best
            )
    if not panels:
        return
    heights = [len(bars) + 4 for bars in panels.values()]
    figure = Figure((9, 0.22 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (device, bars) in zip(grid[:, 0], panels.items(), strict=True):
        drawn = axes.barh(list(bars), list(bars.values()), color="#9ecae1")
        axes.bar_label(drawn, fmt="%.2f", fontsize=8, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=device, xlabel="xpu's speed over the peer's", ylim=(len(bars) - 0.5, -0.5))
        axes.margins(x=0.1)
        axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=110)
