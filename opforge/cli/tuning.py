"""`opforge tune`."""

from pathlib import Path
from typing import Any

import click

from opforge.cli import options as shared
from opforge.cli.display import aligned, say
from opforge.cli.profiling import run_sweep
from opforge.cli.sweep_options import sweep_options
from opforge.errors import ArgumentError
from opforge.manifest import tuning
from opforge.profiler.results import read_results
from opforge.profiler.space import NothingToRunError
from opforge.profiler.tune import is_superseded, pick_winners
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
            run_sweep(options, rows.append)
    finally:
        if found := pick_winners(rows):
            winners = tuning.add_winners(table, found, lambda held: is_superseded(held, rows))
            lines = [(w.operation, w.problem_class, w.configuration, f"{w.microseconds:.2f} us") for w in winners]
            say("\n".join(["", *aligned(lines, "<<<>"), f"{len(winners)} winners are in {table}."]))
    if not found and options["mode"] == "profile" and not options["device_info"]:
        raise NothingToRunError("there is no winner, since no row was both verified and timed on a GPU")
