"""The summary's tables as cells, and as plain text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opforge.profiler import summary
from opforge.profiler.results import Row
from opforge.profiler.summary import Line, Table


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_number: bool = True


def title(table: Table) -> str:
    unit = "host us" if table.setting.device == "host" else "us"
    return "  ".join(filter(None, (table.operation, table.shared_text, f"({table.setting}; {unit})")))


def columns(table: Table) -> list[Column]:
    """Those that have anything in them."""
    lines = table.lines
    is_tuned = any(line.called and not line.called.is_default for line in lines)
    has_choice = any(line.best is not line.called for line in lines) or any(len(line.ours) > 1 for line in lines)
    found = [Column("problem", [table.problem_text(line) for line in lines], is_number=False)]
    if table.has_ours:
        found += _timed("as tuned" if is_tuned else "default", [_called_or_cause(line) for line in lines])
        found += _timed("best", [line.best for line in lines]) if has_choice else []
    found += [Column(name, [_figure(line.peers.get(name)) for line in lines]) for name in table.peers]
    found.append(Column("floor", [f"{floor:.2f}" if (floor := line.floor_microseconds) else "" for line in lines]))
    return [column for column in found if any(column.cells)]


def _timed(heading: str, rows: Sequence[Row | None]) -> list[Column]:
    names = [row.configuration if row and row.disposition != "invalid_problem" else "" for row in rows]
    return [Column(heading, list(map(_figure, rows))), Column("", names, is_number=False)]


def _called_or_cause(line: Line) -> Row | None:
    return line.called or next((row for row in line.rows if row.disposition == "invalid_problem"), None)


def _figure(row: Row | None) -> str:
    if row is None:
        return ""
    return f"{row.microseconds:.2f}" if row.is_ranked else row.disposition


def table_lines(table: Table) -> list[str]:
    found = columns(table)
    cells = zip(*([column.heading, *column.cells] for column in found), strict=True)
    return aligned(list(cells), "".join(">" if column.is_number else "<" for column in found)) if found else []


def conclusion(rows: Sequence[Row], tables: Sequence[Table]) -> Iterator[str]:
    yield from summary.remarks(rows)
    for verdict in summary.verdicts(tables):
        yield verdict.heading
        yield from (f"  {sentence}" for sentence in verdict.sentences)


def as_text(rows: Sequence[Row]) -> str:
    tables = summary.tables(rows)
    parts = ["\n".join([title(table), *(f"  {line}" for line in table_lines(table))]) for table in tables]
    ending = [*summary.faults(rows), *conclusion(rows, tables), f"{summary.tally(rows) or 'No rows'}."]
    return "\n\n".join([*parts, "\n".join(ending)])


def aligned(lines: Sequence[Sequence[str]], alignment: str) -> list[str]:
    widths = [max(len(line[column]) for line in lines) for column in range(len(alignment))]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, alignment, widths, strict=True)).rstrip()
        for line in lines
    ]
