"""`opforge tune`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from opforge.cli import options as shared
from opforge.cli.display import say
from opforge.cli.profiling import run_sweep
from opforge.cli.sweep_options import sweep_options
from opforge.errors import ArgumentError
from opforge.manifest import tuning
from opforge.manifest.tuning import Winner
from opforge.profiler.results import Row, read_results
from opforge.profiler.space import NothingToRunError
from opforge.profiler.text import aligned
from opforge.profiler.tune import Age, Evidence, age, is_ours_on_a_gpu, pick_winners
from opforge.profiler.worker import was_killed
from opforge.runtime.device import why_no_gpu


@click.command("tune", cls=shared.ProblemCommand)
@click.argument("results", nargs=-1, type=shared.EXISTING_FILE)
@click.option(
    "--table", type=Path, metavar="FILE", help="The table to add to; else OPFORGE_TUNING, or one in the cache."
)
@sweep_options
def tune_command(results: tuple[Path, ...], table: Path | None, **options: Any) -> None:
    """Run a sweep, or read the RESULTS files of sweeps, and keep the winners for calls from Python."""
    table = table or tuning.table_path()
    tuning.read_table(table)
    if table.is_dir():
        raise ArgumentError(f"{table} is a folder; name the table's file")
    context = click.get_current_context()
    for name in options.keys() - {"plugins"} if results else ():
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise ArgumentError("result files are taken whole; pass either them or the flags of a sweep")
    rows = read_results(results)
    try:
        if not results:
            if None in shared.device_ordinals(options["devices"] or options["device"]):
                raise NothingToRunError(f"tuning needs a GPU: {why_no_gpu() or 'the emulator says nothing of speed'}")
            with _unwinding_on_termination():
                run_sweep(options, rows.append)
    finally:
        # A worker that was killed from outside says nothing against its configuration.
        rows = [row for row in rows if not was_killed(row)]
        winners = pick_winners(rows)
        if rows:
            _update_table(table, winners, rows)
    if not winners and options["mode"] == "profile" and not options["device_info"]:
        raise NothingToRunError("there is no winner, since no sound configuration was both verified and timed on a GPU")


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """A scheduler's SIGTERM, or a lost terminal's SIGHUP, would end the process before it saved its winners."""

    def unwind(number: int, frame: object) -> None:
        for caught in taken:  # A second signal must not cut the saving short.
            signal.signal(caught, signal.SIG_IGN)
        sys.exit(128 + number)

    taken = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)


def _update_table(path: Path, winners: Sequence[Winner], rows: Sequence[Row]) -> None:
    evidence = Evidence(rows)
    before, after = tuning.add_winners(path, winners, evidence.keeps)
    if winners:
        lines = [_entry_cells(after[winner.key], winner) for winner in winners]
        say("\n".join(["", *aligned(lines, "<<<><"), f"{len(winners)} winners are in {path}."]))
    for held in before.values():
        if fault := evidence.fault(held):
            removed = f"Removed {held.configuration} from {held.operation} [{held.problem_class}] on {held.device}"
            say(f"{removed}: {fault.disposition} at {fault.problem_text}.", "red")
    if older_rows := sum(is_ours_on_a_gpu(row) and age(row) > Age.CURRENT for row in rows):
        say(f"{older_rows} rows were measured on older source, and count only in classes with none on current source.")
    if older_entries := sum(age(entry) > Age.CURRENT for entry in after.values()):
        say(f"{older_entries} of the table's {len(after)} entries were measured on older source; tune them again.")


def _entry_cells(entry: Winner, winner: Winner) -> tuple[str, ...]:
    notes = []
    if age(entry) is Age.OLDER:
        notes.append("measured on older source")
    if age(entry) is Age.GONE:
        notes.append("no longer exists")
    if entry != winner:
        cause = "is from older source" if age(winner) > age(entry) else "was not measured against it"
        notes.append(f"kept, since the new winner, {winner.configuration}, {cause}")
    return entry.operation, entry.problem_class, entry.configuration, f"{entry.microseconds:.2f} us", "; ".join(notes)
