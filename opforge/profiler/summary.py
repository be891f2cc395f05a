"""What rows say: a table for each operation, with a line for each problem, and geometric means over them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import geometric_mean
from typing import Any, NamedTuple

from opforge.manifest.registry import families
from opforge.profiler.repeats import conditions, on_last_source, pool_all
from opforge.profiler.results import BAD, BENCHMARK, GOOD, Row
from opforge.profiler.space import arguments_text

_WORTH_TUNING = 1.02


@dataclass(frozen=True)
class Line:
    """The rows of one problem, with repeats pooled."""

    rows: Sequence[Row]

    @cached_property
    def ours(self) -> list[Row]:
        """Those that are ranked, from the fastest."""
        return sorted((row for row in self.rows if row.is_ours and row.is_ranked), key=lambda row: row.microseconds)

    @property
    def best(self) -> Row | None:
        return self.ours[0] if self.ours else None

    @cached_property
    def called(self) -> Row | None:
        """What a call would run: the tuned configuration, or else the default, and with pdl if it can."""
        return max((row for row in self.rows if row.is_called), key=lambda row: row.pdl, default=None)

    @cached_property
    def peers(self) -> dict[str, Row]:
        return {row.provider: row for row in self.rows if not row.is_ours and row.disposition != "not_supported"}

    @property
    def floor_microseconds(self) -> float | None:
        return min((1e3 * row.floor_ms for row in self.rows if row.floor_ms), default=None)


class Setting(NamedTuple):
    """Times compare only within one."""

    device: str
    cache: str
    conditions: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


@dataclass(frozen=True)
class Table:
    operation: str
    setting: Setting
    lines: Sequence[Line]

    @property
    def is_emulated(self) -> bool:
        return self.setting.device == "host" and self.lines[0].rows[0].kind != BENCHMARK

    @cached_property
    def has_ours(self) -> bool:
        return any(row.is_ours for line in self.lines for row in line.rows)

    @cached_property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(name for line in self.lines for name in line.peers))

    @cached_property
    def varying(self) -> list[str]:
        """The arguments that tell its problems apart."""
        problems = [dict(line.rows[0].problem_key[1]) for line in self.lines]
        names = dict.fromkeys(name for line in self.lines for name in line.rows[0].arguments)
        return [name for name in names if len({problem.get(name) for problem in problems}) > 1]

    @property
    def shared_text(self) -> str:
        """The other arguments, but for choices that are left at their defaults."""
        row = self.lines[0].rows[0]
        flags = families()[row.kind].flags if row.kind in families() else ()
        usual = [(flag.name, flag.default) for flag in flags if isinstance(flag.values, tuple)]
        shared = [item for item in row.arguments.items() if item[0] not in self.varying and item not in usual]
        return arguments_text(dict(shared))

    @property
    def anchor(self) -> str:
        return f"{self.operation} {self.setting}".replace(" ", "-")

    @property
    def best_against_called(self) -> list[tuple[Row | None, Row | None]]:
        return [(line.best, line.called) for line in self.lines]

    def against(self, peer: str) -> list[tuple[Row | None, Row | None]]:
        return [(line.called, line.peers.get(peer)) for line in self.lines]

    def problem_text(self, line: Line) -> str:
        return arguments_text({name: value for name, value in line.rows[0].arguments.items() if name in self.varying})


def tables(rows: Sequence[Row]) -> list[Table]:
    rows = on_last_source(rows)
    # One bad repeat is enough to keep a measurement out of the ranking.
    faulty = {_measurement(row): row for row in rows if row.disposition in BAD}
    pooled = {_measurement(row): row for row in pool_all(rows)}
    grouped: dict[tuple[str, Setting], dict[Hashable, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in ({_measurement(row): row for row in rows} | pooled | faulty).values():
        grouped[row.operation, Setting(row.device, row.cache, conditions(row))][row.problem_key].append(row)
    return [Table(*heading, list(map(Line, problems.values()))) for heading, problems in grouped.items()]


def _measurement(row: Row) -> Hashable:
    return row.key, row.device, conditions(row)


class Mean(NamedTuple):
    ratio: float
    problems: int


def mean_speedup(pairs: Iterable[tuple[Row | None, Row | None]]) -> Mean | None:
    """Of the first of each pair over the second, where both are ranked."""
    ratios = [b.microseconds / a.microseconds for a, b in pairs if a and b and a.is_ranked and b.is_ranked]
    return Mean(geometric_mean(ratios), len(ratios)) if ratios else None


def mean_of_floor(rows: Iterable[Row | None]) -> float | None:
    shares = [row.percent_of_floor for row in rows if row and row.is_ranked and row.percent_of_floor]
    return geometric_mean(shares) if shares else None


class Verdict(NamedTuple):
    heading: str
    sentences: list[str]


def verdicts(all_tables: Sequence[Table]) -> list[Verdict]:
    by_setting: dict[tuple[Setting, bool], list[Line]] = defaultdict(list)
    for table in all_tables:
        if not table.is_emulated:
            by_setting[table.setting, table.has_ours] += table.lines
    found = []
    for (setting, has_ours), lines in by_setting.items():
        is_timed = any(row.is_ranked for line in lines for row in line.rows)
        if is_timed and (sentences := _on_ours(lines) if has_ours else _on_peers(lines)):
            means = ", as geometric means" if len(lines) > 1 else ""
            found.append(Verdict(f"Summary of {counted(len(lines), 'problem')} ({setting}){means}", sentences))
    return found


def _on_ours(lines: Sequence[Line]) -> list[str]:
    sentences = []
    for peer in dict.fromkeys(name for line in lines for name in line.peers):
        called = mean_speedup((line.called, line.peers.get(peer)) for line in lines)
        best = mean_speedup((line.best, line.peers.get(peer)) for line in lines)
        if called and best:
            beside = f" ({best.ratio:.2f}x with the best configuration)" if _has_choice(lines) else ""
            sentences.append(f"opforge runs at {_speed(called, peer, lines)}{beside}.")
        elif best:
            sentences.append(f"The best of these configurations runs at {_speed(best, peer, lines)}.")
    if share := mean_of_floor(line.called for line in lines):
        sentences.append(_on_floor("opforge", share))
    elif share := mean_of_floor(line.best for line in lines):
        sentences.append(_on_floor("The best of these configurations", share))
    gain = mean_speedup((line.best, line.called) for line in lines)
    if gain and gain.ratio >= _WORTH_TUNING:
        sentences.append(
            f"The best configurations are {gain.ratio - 1:.0%} faster; `opforge tune` makes calls use them."
        )
    return sentences


def _has_choice(lines: Sequence[Line]) -> bool:
    return any(len(line.ours) > 1 for line in lines)


def _on_peers(lines: Sequence[Line]) -> list[str]:
    """The first that is ranked is held against the others."""
    ranked = {name for line in lines for name, row in line.peers.items() if row.is_ranked}
    first, *others = (name for name in dict.fromkeys(name for line in lines for name in line.peers) if name in ranked)
    means = {name: mean_speedup((line.peers.get(first), line.peers.get(name)) for line in lines) for name in others}
    sentences = [f"{first} runs at {_speed(mean, name, lines)}." for name, mean in means.items() if mean]
    if share := mean_of_floor(line.peers.get(first) for line in lines):
        sentences.append(_on_floor(first, share))
    return sentences


def _speed(mean: Mean, peer: str, lines: Sequence[Line]) -> str:
    part = f", on the {counted(mean.problems, 'problem')} that both ran" if mean.problems < len(lines) else ""
    return f"{mean.ratio:.2f}x the speed of {peer}{part}"


def _on_floor(subject: str, share: float) -> str:
    return f"{subject} reaches {share:.0f}% of the floor: the speed of a plain copy of the same bytes."


def faults(rows: Iterable[Row]) -> list[str]:
    wrong = (row for row in rows if row.disposition in BAD)
    return list(dict.fromkeys(f"{r.disposition}: {r.operation} {r.problem_text} {r.label}: {r.status}" for r in wrong))


def remarks(rows: Sequence[Row]) -> list[str]:
    """Each is said once, however many rows it is true of."""
    said: dict[Any, str] = {}
    ran = {row.problem_key for row in rows if row.is_ours and row.disposition != "not_supported"}
    refusals = Counter(row.provider for row in rows if row.disposition == "not_supported")
    totals = Counter(row.provider for row in rows)
    for row in rows:
        if row.disposition == "not_supported" and not row.is_ours:
            count, total = refusals[row.provider], totals[row.provider]
            extent = "here" if count == total else f"{count} of its {total} rows"
            said.setdefault(row.provider, f"{row.provider} cannot run {extent}: {row.status}.")
        elif row.disposition == "invalid_problem" or (
            row.disposition == "not_supported" and row.problem_key not in ran
        ):
            said.setdefault(row.status, f"{row.operation} at {row.problem_text} cannot run: {row.status}.")
        elif row.disposition in (*GOOD, "not_run") and row.status != "success":
            said.setdefault((row.provider, row.status), f"{row.provider}: {row.status}.")
    if {row.disposition for row in rows} & {*GOOD, *BAD} == {"passed"}:
        said["right"] = "Everything that ran gave the reference's result."
    if any(row.device == "host" and row.kind != BENCHMARK and row.is_ranked for row in rows):
        said["emulated"] = "Times on the host are an emulator's, and say nothing of a GPU."
    return list(said.values())


def tally(rows: Iterable[Row]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(row.disposition for row in rows).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
