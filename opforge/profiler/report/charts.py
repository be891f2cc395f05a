"""What a table's figures show, and where. charts.html.j2 draws them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from opforge.profiler.results import Row
from opforge.profiler.summary import Line, Table

MOST_PROBLEMS_AS_BARS = 4
_MOST_CONFIGURATIONS_AS_BARS = 5
_MOST_TICKS = 8
_CALLED, _OTHER_CONFIGURATION, _FLOOR = "#1f6fc4", "#a3c6ec", "#7d8795"
_PEERS = ("#e07b1a", "#2a9d5c", "#c93c3c", "#8a5cc2", "#8c5a44", "#d160a8", "#8f9413", "#17a2b0")


class Bar(NamedTuple):
    label: str
    microseconds: float
    colour: str


def bars(table: Table, line: Line) -> list[Bar]:
    """From the fastest: our best few configurations and the one that a call would run, the peers, and the floor."""
    found = [
        Bar(
            f"{row.configuration}{' *' * row.is_called}",
            row.microseconds,
            _CALLED if row is line.called else _OTHER_CONFIGURATION,
        )
        for place, row in enumerate(line.ours)
        if place < _MOST_CONFIGURATIONS_AS_BARS or row is line.called
    ]
    colours = _peer_colours(table)
    found += [Bar(name, row.microseconds, colours[name]) for name, row in line.peers.items() if row.is_ranked]
    if found and line.floor_microseconds:
        found.append(Bar("floor", line.floor_microseconds, _FLOOR))
    return sorted(found, key=lambda bar: bar.microseconds)


class Point(NamedTuple):
    nbytes: int
    value: float
    label: str
    curve: Hashable
    """Points are joined if they have this in common."""


class Series(NamedTuple):
    name: str
    colour: str
    points: list[Point]

    @property
    def curves(self) -> list[list[Point]]:
        curves: dict[Hashable, list[Point]] = defaultdict(list)
        for point in sorted(self.points, key=lambda point: point.nbytes):
            curves[point.curve].append(point)
        return [curve for curve in curves.values() if len(curve) > 1]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return (self.scale(value) - self.scale(self.low)) / (self.scale(self.high) - self.scale(self.low))


class Plot(NamedTuple):
    title: str
    series: list[Series]
    across: Axis
    up: Axis


def plots(table: Table) -> Iterator[Plot]:
    """Against the bytes that a problem moves."""
    points = _Points(table)
    if rates := points.rates():
        yield Plot("GB/s", rates, _byte_axis(rates), _linear_axis(rates, "{:,g}"))
    if speedups := points.speedups():
        yield Plot(f"Speed-up of {points.subject}", speedups, _byte_axis(speedups), _linear_axis(speedups, "{:g}x"))


class _Points:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.colours = _peer_colours(table)
        self.by_name: dict[str, list[Row | None]] = {}
        if table.has_ours:
            self.colours |= {"opforge": _CALLED, "its best configuration": _OTHER_CONFIGURATION}
            self.by_name["opforge"] = [line.called for line in table.lines]
            if any(line.best is not line.called for line in table.lines):
                self.by_name["its best configuration"] = [line.best for line in table.lines]
        self.by_name |= {name: [line.peers.get(name) for line in table.lines] for name in table.peers}
        self.by_name = {name: rows for name, rows in self.by_name.items() if any(map(_is_drawn, rows))}
        self.subject = next(iter(self.by_name), "")
        # A curve follows the argument that has the most values.
        swept = max(table.varying, key=lambda name: len({line.rows[0].arguments.get(name) for line in table.lines}))
        self.fixed = [name for name in table.varying if name != swept]

    def rates(self) -> list[Series]:
        series = [Series(name, self.colours[name], list(self._rates(rows))) for name, rows in self.by_name.items()]
        floors = []
        for line, row in zip(self.table.lines, self.by_name.get(self.subject, ()), strict=False):
            if row and row.bytes and (floor := line.floor_microseconds):
                floors.append(self._point(line, row, row.bytes / floor / 1e3, f"the floor takes {floor:.2f} us"))
        return series + [Series("floor", _FLOOR, floors)] * bool(floors)

    def speedups(self) -> list[Series]:
        peers = [name for name in self.table.peers if name in self.by_name and name != self.subject]
        series = [Series(f"over {name}", self.colours[name], list(self._speedups(name))) for name in peers]
        return [each for each in series if each.points]

    def _rates(self, rows: Sequence[Row | None]) -> Iterator[Point]:
        for line, row in zip(self.table.lines, rows, strict=True):
            if row and _is_drawn(row):
                yield self._point(
                    line, row, row.gigabytes_per_second or 0, f"{row.label} takes {row.microseconds:.2f} us"
                )

    def _speedups(self, peer: str) -> Iterator[Point]:
        for line, ours, theirs in zip(self.table.lines, self.by_name[self.subject], self.by_name[peer], strict=True):
            if ours and theirs and _is_drawn(ours) and _is_drawn(theirs):
                ratio = theirs.microseconds / ours.microseconds
                yield self._point(line, ours, ratio, f"{ratio:.2f}x the speed of {peer}")

    def _point(self, line: Line, row: Row, value: float, remark: str) -> Point:
        curve = tuple(row.arguments.get(name) for name in self.fixed)
        return Point(row.bytes, value, f"{self.table.problem_text(line)}: {remark}", curve)


def _is_drawn(row: Row | None) -> bool:
    return bool(row and row.is_ranked and row.bytes)


def _peer_colours(table: Table) -> dict[str, str]:
    return dict(zip(table.peers, cycle(_PEERS)))


def _byte_axis(series: Sequence[Series]) -> Axis:
    sizes = [point.nbytes for each in series for point in each.points]
    low, high = min(sizes).bit_length() - 1, max(sizes).bit_length()
    powers = range(low, high + 1, -(-(high - low + 1) // _MOST_TICKS))
    return Axis(2**low, 2**high, {2**power: _size_text(power) for power in powers}, math.log2)


def _size_text(power: int) -> str:
    thousands = min(power // 10, 4)
    return f"{2 ** (power - 10 * thousands)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[thousands]}"


def _linear_axis(series: Sequence[Series], pattern: str) -> Axis:
    most = max(point.value for each in series for point in each.points)
    decade = 10 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(decade * multiple for multiple in (1, 2, 5, 10, 20) if most <= decade * multiple * (_MOST_TICKS - 1))
    count = math.ceil(most / step)
    return Axis(0, count * step, {tick * step: pattern.format(tick * step) for tick in range(count + 1)})
