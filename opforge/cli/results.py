"""`opforge compare` and `opforge report`."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import click

from opforge.cli.display import say
from opforge.cli.options import EXISTING_FILE, Amount
from opforge.errors import ArgumentError
from opforge.profiler.compare import Comparison, broken_rows, compare
from opforge.profiler.repeats import conditions, on_last_source
from opforge.profiler.report import write_report
from opforge.profiler.results import BAD, Row, is_result_file, read_results
from opforge.profiler.space import NothingToRunError
from opforge.profiler.text import aligned


@click.command("compare")
@click.argument("old")
@click.argument("new")
@click.option(
    "--threshold", type=Amount(), default=3, show_default=True, help="The least change that counts, in percent."
)
@click.option("--all", "show_all", is_flag=True, help="Also print the rows that are the same, or missing.")
@click.option("--strict", is_flag=True, help="Also exit 1 if a row of OLD is missing from NEW.")
def compare_command(old: str, new: str, threshold: float, show_all: bool, strict: bool) -> None:
    """Say of each row: faster, slower, same or unclear, given its noise. Exit 1 if any is slower, or stopped passing.

    OLD and NEW are each a --json file, several with commas between, or a folder of such files.
    """
    old_rows = _read_side(old)
    new_rows = _read_side(new)
    comparisons, missing = compare(old_rows, new_rows, threshold / 100)
    broken = broken_rows(old_rows, new_rows)
    _print_differences(old_rows, new_rows)
    _print_comparisons([c for c in comparisons if show_all or c.verdict != "same"])
    _print_faults(new, new_rows, broken)
    if strict or show_all:
        for row in missing:
            say(f"missing from {new}: {_describe(row)}", "yellow")
    say(_summary(comparisons, len(broken), len(missing), old, new))
    if not comparisons:
        raise NothingToRunError(f"{old} and {new} have no timed row in common")
    is_slower = any(comparison.verdict == "slower" for comparison in comparisons)
    if is_slower or broken or (strict and missing):
        click.get_current_context().exit(1)


def _read_side(text: str) -> list[Row]:
    paths = [Path(text)] if Path(text).exists() else [Path(part) for part in text.split(",")]
    rows = read_results(file for path in paths for file in _result_files(path))
    latest = on_last_source(rows)
    if left_out := len(rows) - len(latest):
        say(f"{left_out} rows of {text} are left out, since later rows measure them on other source.", "yellow")
    return latest


def _result_files(path: Path) -> list[Path]:
    if not path.exists():
        raise ArgumentError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = []
    for file in sorted(path.iterdir()):
        suffix = file.suffix.lower()
        if suffix == ".jsonl" or (suffix == ".json" and is_result_file(file)):
            files.append(file)
    if not files:
        raise NothingToRunError(f"the folder {path} holds no .jsonl or .json file of results")
    return files


def _print_differences(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> None:
    def on_each_side(describe: Callable[[Row], str]) -> tuple[str, ...]:
        return tuple(", ".join(sorted(set(map(describe, rows)))) for rows in (old_rows, new_rows))

    before, after = on_each_side(lambda row: row.device)
    if before != after:
        say(f"The devices differ: {before} against {after}.", "yellow")
    before, after = on_each_side(lambda row: conditions(row) or "the defaults")
    if before != after:
        say(f"The settings differ: {before} against {after}. Only rows with equal settings are compared.", "yellow")
    unverified = sum(row.disposition == "not_verified" for row in new_rows)
    if unverified and any(row.disposition == "passed" for row in old_rows):
        say(f"{unverified} of the new rows were not verified.", "yellow")


def _print_comparisons(comparisons: Sequence[Comparison]) -> None:
    lines = [("verdict", "change", "noise", "old us", "new us", "row")]
    for comparison in sorted(comparisons, key=lambda comparison: -comparison.change):
        old, new, verdict = comparison
        subject = _describe(new)
        if old.configuration != new.configuration:
            subject += f"; the default, which was {old.configuration}"
        times = f"{old.microseconds:.2f}", f"{new.microseconds:.2f}"
        lines.append((verdict, f"{comparison.change:+.1%}", f"{comparison.noise:.1%}", *times, subject))
    if comparisons:
        say("\n".join(aligned(lines, "<>>>><")))


def _print_faults(new: str, new_rows: Sequence[Row], broken: Sequence[Row]) -> None:
    broken_ids = {id(row) for row in broken}
    for row in new_rows:
        if id(row) in broken_ids:
            say(f"{row.disposition} in {new}, and passed before: {_describe(row)}", "red")
        elif row.disposition in BAD:
            say(f"{row.disposition} in {new}: {_describe(row)}", "red")


def _summary(comparisons: Sequence[Comparison], broken: int, missing: int, old: str, new: str) -> str:
    counts = Counter(comparison.verdict for comparison in comparisons)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("faster", "slower", "same", "unclear"))
    if comparisons:
        summary += f"; the median difference is {median(abs(c.change) for c in comparisons):.2%}"
    if broken:
        summary += f". {broken} rows no longer pass"
    if missing:
        summary += f". {missing} rows of {old} are missing from {new}, or have no time there"
    return summary + "."


def _describe(row: Row) -> str:
    return f"{row.operation} {row.problem_text} {row.label} {row.cache} {conditions(row)}".rstrip()


@click.command("report")
@click.argument("files", nargs=-1, required=True, type=EXISTING_FILE)
@click.option("--output", required=True, type=Path, metavar="FILE.html", help="The page to write.")
def report_command(files: tuple[Path, ...], output: Path) -> None:
    """Make one offline HTML page with a summary, figures and a sortable table from --json FILES."""
    if output.exists() and any(output.samefile(file) for file in files):
        raise ArgumentError(f"--output would overwrite {output}, which is one of the result files")
    if not (rows := read_results(files)):
        raise NothingToRunError("the result files hold no rows")
    write_report(output, rows)
    click.echo(f"Wrote {output}: {len(rows)} rows.")
