"""Measurements as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from benchmarks.measure import Measurement


def _figure(measured: Measurement, who: str) -> str:
    seconds = measured.seconds[who]
    if measured.operations:
        rate = measured.operations / seconds / 1e9
        return f"{rate / 1000:.0f} TOP/s" if rate >= 1e4 else f"{rate:.0f} GOP/s"
    if not measured.moved:
        return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    rate = measured.moved / seconds / 1e9
    return f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.1f} GB/s"


def table(measurements: Sequence[Measurement]) -> Table:
    columns = ("work", "xpu", "peers", "xpu over peer (target)", "met", "scratch")
    result = Table(*columns, box=box.MARKDOWN)
    for each in measurements:
        peers = [who for who in each.seconds if who != "xpu"]
        more = f" + {each.allowance * 1e6:g} us" * bool(each.allowance)
        ratios = (
            f"{each.ratio(who):.2f} x {who}{more}" + f" ({low:.3g})" * bool(low)
            for who, low in each.targets.items()
        )
        result.add_row(
            each.name,
            _figure(each, "xpu"),
            ", ".join(f"{who} {_figure(each, who)}" for who in peers),
            ", ".join(ratios),
            ("yes" if each.met else "NO") if any(each.targets.values()) else "",
            f"{each.scratch / 2**20:.1f} MiB",
        )
    return result


def plot(measurements: Sequence[Measurement], path: Path) -> None:
    """For each device, a bar for each work: xpu's speed over that of its fastest peer."""
    panels: dict[str, dict[str, float]] = {}
    for each in measurements:
        aimed_at = [who for who, target in each.targets.items() if target]
        if peers := [who for who in aimed_at or each.seconds if who != "xpu"]:
            best = min(peers, key=each.ratio)
            panels.setdefault(each.device, {})[f"{each.name} / {best}"] = each.ratio(best)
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
