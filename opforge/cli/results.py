"""`opforge compare` and `opforge report`."""

from collections import Counter
from pathlib import Path
from statistics import median

import click

from opforge.cli.display import aligned, say
from opforge.cli.options import EXISTING_FILE, Amount
from opforge.errors import ArgumentError
from opforge.manifest.files import replace_file
from opforge.profiler.compare import compare
from opforge.profiler.results import BAD, Row, read_results
from opforge.profiler.space import NothingToRunError


@click.command("compare")
@click.argument("old")
@click.argument("new")
@click.option(
    "--threshold", type=Amount(), default=3, show_default=True, help="The least change that counts, in percent."
)
@click.option("--all", "show_all", is_flag=True, help="Also print the rows that are the same.")
def compare_command(old: str, new: str, threshold: float, show_all: bool) -> None:
    """Say of each row: faster, slower, same or unclear, given its noise. Exit 1 if any is slower.

    OLD and NEW are each a --json file, several with commas between, or a folder of .jsonl files.
    """
    old_rows, new_rows = _read_side(old), _read_side(new)
    comparisons, lost = compare(old_rows, new_rows, threshold / 100)
    if not comparisons:
        raise NothingToRunError(f"{old} and {new} have no timed row in common")
    devices = [sorted({row.device for row in rows}) for rows in (old_rows, new_rows)]
    if devices[0] != devices[1]:
        say(f"The devices differ: {', '.join(devices[0])} against {', '.join(devices[1])}.", "yellow")
    shown = sorted((c for c in comparisons if show_all or c.verdict != "same"), key=lambda c: -c.change)
    lines = [
        (c.verdict, f"{c.change:+.1%}", f"{c.noise:.1%}", f"{c.old_us:.2f}", f"{c.new_us:.2f}", _describe(c.row))
        for c in shown
    ]
    if lines:
        say("\n".join(aligned([("verdict", "change", "noise", "old us", "new us", "row"), *lines], "<>>>><")))
    for row in new_rows:
        if row.disposition in BAD:
            say(f"{row.disposition} in {new}: {_describe(row)}", "red")
    counts = Counter(comparison.verdict for comparison in comparisons)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("faster", "slower", "same", "unclear"))
    missing = f" {len(lost)} rows of {old} have no time in {new}." if lost else ""
    say(f"{summary}; the median difference is {median(abs(c.change) for c in comparisons):.2%}.{missing}")
    click.get_current_context().exit(1 if counts["slower"] else 0)


def _read_side(text: str) -> list[Row]:
    paths = [Path(text)] if Path(text).exists() else [Path(part) for part in text.split(",")]
    for path in paths:
        if not path.exists():
            raise ArgumentError(f"{path} does not exist")
    return read_results(file for path in paths for file in (sorted(path.glob("*.jsonl")) if path.is_dir() else [path]))


def _describe(row: Row) -> str:
    return f"{row.operation} {row.problem_text} {row.label} {row.cache}"


@click.command("report")
@click.argument("files", nargs=-1, required=True, type=EXISTING_FILE)
@click.option("--output", required=True, type=Path, metavar="FILE.html", help="The page to write.")
def report_command(files: tuple[Path, ...], output: Path) -> None:
    """Make one offline HTML page of plots and a sortable table from --json FILES."""
    from opforge.profiler.report import render_report

    if output.exists() and any(output.samefile(file) for file in files):
        raise ArgumentError(f"--output would overwrite {output}, which is one of the result files")
    if not (rows := read_results(files)):
        raise NothingToRunError("the result files hold no rows")
    replace_file(output, render_report(rows).encode(errors="xmlcharrefreplace"))
    click.echo(f"Wrote {output}: {len(rows)} rows.")
