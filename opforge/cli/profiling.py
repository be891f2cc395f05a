"""`opforge profile`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from opforge import __version__
from opforge.cli import options as shared
from opforge.cli.screen import Screen, row_name
from opforge.cli.sweep_options import devices_of, read_request, sweep_options
from opforge.profiler import session, summary
from opforge.profiler.environment import describe_device
from opforge.profiler.request import Request
from opforge.profiler.results import BAD, GOOD, Row
from opforge.profiler.sinks import CsvBlock
from opforge.profiler.space import NothingToRunError, why_invalid
from opforge.runtime.device import host_is_forced, open_device, why_no_gpu


@click.command("profile", cls=shared.ProblemCommand)
@sweep_options
@shared.boolean("--sort-results-flops-per-sec", False, "End with the CSV results, the highest GFLOPs first.")
@shared.boolean("--sort-results-flops-per-byte", False, "End with the CSV results, the fewest flops per byte first.")
@shared.boolean("--report-not-run", False, "List rows that could not run in those results too, as files always do.")
@click.version_option(__version__, prog_name="opforge")
def profile_command(**options: Any) -> None:
    """Verify, then time, each configuration on each problem.

    Problem arguments are lists of v, start:end, start:end:step and start:end:xfactor, and all their combinations run.
    With no --kernels, the core operations run. The exit status is 1 after a wrong result or a failed launch, or if
    nothing ran. cutlass_profiler's other flags are accepted too.
    """
    request = read_request(options)
    block = _csv_block(options, request)

    def keep(row: Row) -> None:
        if block and (options["report_not_run"] or row.disposition in GOOD + BAD):
            block.add(row)

    try:
        _serve(options, request, keep)
    finally:
        if block:
            click.echo(block.text(), nl=False)


def _csv_block(options: dict[str, Any], request: Request) -> CsvBlock | None:
    """Results that are piped, with no file to go to, end in CSV. So do sorted ones."""
    by_rate = options["sort_results_flops_per_sec"]
    by_intensity = options["sort_results_flops_per_byte"]
    outputs = request.outputs
    writes_file = outputs.csv or outputs.json or outputs.junit or outputs.report
    is_wanted = by_rate or by_intensity or not (writes_file or sys.stdout.isatty())
    if not (is_wanted and options["verbose"] is not False and request.reports):
        return None
    return CsvBlock(request.kinds, list(request.candidates.tags), by_rate=by_rate, by_intensity=by_intensity)


def run_sweep(options: dict[str, Any], keep: Callable[[Row], None]) -> None:
    _serve(options, read_request(options), keep)


def _serve(options: dict[str, Any], request: Request, keep: Callable[[Row], None]) -> None:
    if options["mode"] == "enumerate":
        click.echo("\n".join(dict.fromkeys(job.operation.name for job in request.jobs)))
        return
    ordinals = devices_of(options, request)
    for job in request.jobs:
        if reason := why_invalid(job):
            click.echo(f"Warning: {job} is invalid: {reason}", err=True)
    if options["device_info"]:
        for device in map(open_device, ordinals):
            click.echo(f"{device.target.name}: {', '.join(f'{k} {v}' for k, v in describe_device(device).items())}")
    elif options["mode"] == "dry_run":
        for row in request.rows(open_device(ordinals[0]).target):
            click.echo(row_name(row))
    elif not request.jobs:
        click.echo(f"Shard {request.shard.index} of {request.shard.count} has no problem to run.", err=True)
    else:
        if None in ordinals and request.reports:
            was_asked = options["device"] or options["devices"] or host_is_forced()
            cause = "As asked" if was_asked else f"No GPU ({why_no_gpu()})"
            click.echo(f"{cause}: running on the host emulator, whose times say nothing of a GPU.", err=True)
        with Screen(options, request, keep) as screen:
            rows = session.run(request, ordinals, screen)
        _require_success(rows)


def _require_success(rows: list[Row]) -> None:
    if any(row.disposition in BAD for row in rows):
        raise click.ClickException(summary.tally(rows))
    if not any(row.disposition in GOOD for row in rows):
        raise NothingToRunError(f"nothing ran ({summary.tally(rows)}): {rows[-1].status if rows else ''}")
