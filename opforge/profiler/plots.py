"""The report's figures. Each takes the pooled rows of one operation, device, cache mode and set of conditions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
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
    axes.set_ylim(top=axes.get_ylim()[1] * 1.8)  # Room for the legend.
    _finish(axes, "Speed-up of opforge", "bytes read and written", "peer's time / opforge's")


def winners(axes: Axes, rows: Sequence[Row]) -> None:
    best = fastest(rows).get("opforge", {}).values()
    for index, (name, _) in enumerate(Counter(row.configuration for row in best).most_common()):
        won = [row for row in best if row.configuration == name]
        sizes = [max(row.bytes_written, 1) for row in won]
        depths = [max(row.bytes - size, 1) / size for row, size in zip(won, sizes, strict=True)]
        axes.scatter(sizes, depths, 45, f"C{index % 10}", marker=_MARKERS[(index + index // 10) % 10], label=name)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    _finish(
        axes,
        "Winning configuration",
        "bytes written",
        "bytes read per byte written",
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def _finish(axes: Axes, title: str, across: str, up: str, **legend: Any) -> None:
    axes.set(title=title, xlabel=across, ylabel=up, xscale="log")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8, **legend)
