"""Measurements as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from benchmarks.measure import Measurement
from benchmarks.work import COPY


def _figure(measured: Measurement, who: str) -> str:
    seconds = measured.seconds[who]
    if not measured.moved:
        return f"{seconds * 1e6:.1f} us"
    rate = measured.moved / seconds / 1e9
    return f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.1f} GB/s"


def table(measurements: Sequence[Measurement]) -> Table:
    columns = ("work", "xpu", "peers", "xpu over peer (target)", "met", "scratch")
    result = Table(*columns, box=box.MARKDOWN)
    for each in measurements:
        peers = [who for who in each.seconds if who != "xpu"]
        ratios = (f"{each.ratio(who):.2f} x {who} ({low:g})" for who, low in each.targets.items())
        result.add_row(
            each.name,
            _figure(each, "xpu"),
            ", ".join(f"{who} {_figure(each, who)}" for who in peers),
            ", ".join(ratios),
            ("yes" if each.met else "NO") if each.targets else "",
            f"{each.scratch / 2**20:.1f} MiB",
        )
    return result


def plot(measurements: Sequence[Measurement], path: Path) -> None:
    """A bar for xpu and a mark for each peer, in a panel for each device."""
    panels: dict[str, list[Measurement]] = {}
    for each in measurements:
        if each.moved:
            panels.setdefault(each.device, []).append(each)
    if not panels:
        return
    heights = [len(rows) + 3 for rows in panels.values()]
    figure = Figure((9, 0.22 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (device, rows) in zip(grid[:, 0], panels.items(), strict=True):
        rates = [{who: (m.moved or 0) / s / 1e9 for who, s in m.seconds.items()} for m in rows]
        axes.barh([m.name for m in rows], [r["xpu"] for r in rates], color="#9ecae1", label="xpu")
        for who in dict.fromkeys(who for rate in rates for who in rate if who != "xpu"):
            points = [(rate[who], y) for y, rate in enumerate(rates) if who in rate]
            style = {"marker": "|", "color": "black"} if who == COPY else {"marker": "o"}
            axes.plot(*zip(*points, strict=True), linestyle="", label=who, **style)
        axes.set(title=device, xlabel="GB/s read and written", ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(labelsize=8)
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)
