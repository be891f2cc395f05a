"""What a sweep prints."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import click

from opforge.cli.display import progress, say
from opforge.profiler import summary, text
from opforge.profiler.bench import NOTHING_FINITE
from opforge.profiler.request import Request
from opforge.profiler.results import BAD, GOOD, Row
from opforge.profiler.session import Watcher

_USUAL_TOP = 3


class Screen(Watcher):
    """A context manager. It ends with the tables and their summary, even of a sweep that is cut short."""

    def __init__(self, options: dict[str, Any], request: Request, keep: Callable[[Row], None]) -> None:
        self.request = request
        self.keep = keep
        self.is_quiet = options["verbose"] is False or not request.reports
        self.shows_each_problem = not self.is_quiet and (options["verbose"] or options["top"] is not None)
        self.top = _USUAL_TOP if options["top"] is None else options["top"]
        self.names_rows = options["print_kernel_before_running"] and request.reports
        self.rows: list[Row] = []
        self.resumed = 0
        self._unprinted: dict[Hashable, list[Row]] = defaultdict(list)
        self._bar = ExitStack()

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        unverified = sum(row.status == NOTHING_FINITE for row in self.rows)
        if unverified and self.request.reports:
            click.echo(f"Warning: in {unverified} of {len(self.rows)} rows, {NOTHING_FINITE}.", err=True)
        if self.rows and not self.is_quiet:
            self._print_ending()

    def begin(self, total: int, resumed: Sequence[Row]) -> None:
        self.resumed = len(resumed)
        self.rows += resumed
        for row in resumed:
            self.keep(row)
        self._advance = self._bar.enter_context(progress("Profiling", total, len(resumed)))

    def announce(self, row: Row) -> None:
        if self.names_rows:
            say(f"Running {row_name(row)}")

    def add(self, row: Row, ends_job: bool) -> None:
        self.rows.append(row)
        self.keep(row)
        self._advance()
        if self.shows_each_problem:
            self._unprinted[row.problem_key].append(row)
            if ends_job:
                _print_problem(self._unprinted.pop(row.problem_key), self.top)

    def _print_ending(self) -> None:
        tables = summary.tables(self.rows)
        if not self.shows_each_problem:
            for table in tables:
                _print_table(table)
            if faults := summary.faults(self.rows):
                say("\n".join(["", *faults]), "red")
        resumed = f" ({self.resumed} from the earlier run)" if self.resumed else ""
        marks = " * marks the configuration that a call would run." if self.shows_each_problem else ""
        say("\n".join(["", *text.conclusion(self.rows, tables), f"{summary.tally(self.rows)}{resumed}.{marks}"]))
        if self.request.outputs.report:
            say(f"The report is in {self.request.outputs.report}.")


def row_name(row: Row) -> str:
    return f"{row.operation} {row.problem_text} {row.label} {row.cache}"


def _print_table(table: summary.Table) -> None:
    if lines := text.table_lines(table):
        say(f"\n{text.title(table)}", "bold")
        say(f"  {lines[0]}", "dim")
        say("\n".join(f"  {line}" for line in lines[1:]))


def _print_problem(rows: Sequence[Row], top: int) -> None:
    """The fastest few configurations, the one that a call would run, the peers that ran, and all that went wrong."""
    for cache in dict.fromkeys(row.cache for row in rows):
        members = sorted((row for row in rows if row.cache == cache), key=lambda row: row.runtime_ms or float("inf"))
        first = members[0]
        floor = f", floor {first.floor_ms * 1e3:.2f} us" if first.floor_ms else ""
        say(f"\n{first.operation}  {first.problem_text}  ({first.device}, {cache}{floor})", "bold")
        if ranks := first.environment.get("ranks"):
            say(f"  The ranks are {ranks}.", "dim")
        if first.disposition == "invalid_problem":
            say(f"  invalid_problem: {first.status}", "yellow")
            continue
        ran = [row for row in members if row.disposition in GOOD]
        leaders = [row for row in ran if row.is_ours][: top or None] + [row for row in ran if not row.is_ours]
        shown = [row for row in members if row in leaders or row.is_called or row.disposition in BAD] or [first]
        header = ("", "kernel", "host us" if first.device == "host" else "us", "noise", "GB/s", "of floor", "result")
        heading, *lines = text.aligned([header, *map(_cells, shown)], "<<>>>><")
        say(heading, "dim")
        for row, line in zip(shown, lines, strict=True):
            say(line, "red" if row.disposition in BAD else None)


def _cells(row: Row) -> tuple[str, ...]:
    figures = ("", "", "", "")
    if row.runtime_ms:
        floor = f"{row.percent_of_floor:.0f}%" if row.floor_ms else ""
        figures = (f"{row.microseconds:.2f}", f"{row.noise:.1%}", f"{row.gigabytes_per_second:.1f}", floor)
    result = row.disposition if row.status == "success" else f"{row.disposition}: {row.status}"
    return "*" if row.is_called else " ", row.label, *figures, result
