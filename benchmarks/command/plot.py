"""The README's figure, from the rows of split-K's suite."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, NullFormatter

from opforge.profiler.results import Row

_MARKERS = "osD^vP*X<>"
_COLOURS = {"opforge": "C0", "cutlass": "C2", "torch": "C1", "torch_compile": "C3", "cupy": "C4"}


def fastest(rows: Sequence[Row]) -> dict[str, dict[Any, Row]]:
    """Per provider and problem."""
    best: dict[str, dict[Any, Row]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: -row.microseconds):
        best[row.provider][row.problem_key] = row
    return dict(sorted(best.items(), key=lambda item: (item[0] != "opforge", item[0])))


def bandwidth(axes: Axes, rows: Sequence[Row]) -> None:
    floor = sorted({(row.bytes, row.bytes / row.floor_ms / 1e6) for row in rows if row.floor_ms})
    if floor:
        axes.plot(*zip(*floor, strict=True), color="0.4", linewidth=1, marker="_", label="floor")
    for (provider, best), marker in zip(fastest(rows).items(), _MARKERS, strict=False):
        sizes, rates = [row.bytes for row in best.values()], [row.gigabytes_per_second or 0 for row in best.values()]
        axes.scatter(
            sizes, rates, 22, _COLOURS.get(provider), marker=marker, label=provider, zorder=3 + (provider == "opforge")
        )
    axes.set_ylim(bottom=0)
    _finish(axes, "Bandwidth", "bytes read and written", "GB/s")


def speedup(axes: Axes, rows: Sequence[Row]) -> None:
    best = fastest(rows)
    ours = best.pop("opforge", {})
    for (provider, theirs), marker in zip(best.items(), _MARKERS[1:], strict=False):
        shared = [key for key in ours if key in theirs]
        if ratios := [theirs[key].microseconds / ours[key].microseconds for key in shared]:
            label = f"{provider}: {geometric_mean(ratios):.2f}x geometric mean"
            axes.scatter(
                [ours[key].bytes for key in shared], ratios, 22, _COLOURS.get(provider), marker=marker, label=label
            )
    axes.axhline(1, color="0.4", linewidth=1)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%gx"))
    _finish(axes, "Speed-up of opforge", "bytes read and written", "peer's time / opforge's")


def _finish(axes: Axes, title: str, across: str, up: str) -> None:
    axes.set(title=title, xlabel=across, ylabel=up, xscale="log")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, frameon=False)


def draw(measured: Sequence[Row], path: Path) -> None:
    rows = [row for row in measured if row.is_ranked and (row.pdl or not row.is_ours)]
    figure = Figure((11, 4), layout="constrained")
    figure.suptitle(f"{rows[0].operation}, default configuration, {rows[0].cache}, {rows[0].device}", size=10)
    left, right = figure.subplots(1, 2)
    bandwidth(left, rows)
    speedup(right, rows)
    figure.savefig(path, dpi=110)
