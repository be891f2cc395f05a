"""`opforge profile`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import click

from opforge import __version__
from opforge.cli import options as shared
from opforge.cli.display import print_problem, progress, say
from opforge.cli.sweep_files import SweepFiles
from opforge.cli.sweep_options import Request, read_request, sweep_options
from opforge.profiler.bench import NOTHING_FINITE
from opforge.profiler.environment import describe_device
from opforge.profiler.results import BAD, GOOD, Row
from opforge.profiler.sinks import CsvBlock
from opforge.profiler.space import NothingToRunError
from opforge.profiler.sweep import Sweep, why_invalid
from opforge.runtime.device import host_is_forced, open_device, why_no_gpu


@click.command("profile", cls=shared.ProblemCommand)
@sweep_options
@shared.boolean("--sort-results-flops-per-sec", False, "End with the CSV results, the highest GFLOPs first.")
@shared.boolean("--sort-results-flops-per-byte", False, "End with the CSV results, the fewest flops per byte first.")
@shared.boolean("--report-not-run", False, "List rows that could not run in those results too, as files always do.")
@click.version_option(__version__, prog_name="opforge")
def profile_command(**options: Any) -> None:
    """Verify, then time, each configuration on each problem.

    Problem arguments are lists of v, start:end and start:end:step, and all their combinations run. With no --kernels,
    the core operations run. The exit status is 1 after a wrong result or a failed launch, or if nothing ran.
    cutlass_profiler's other flags are accepted too.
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
    writes_file = options["output"] or options["json_path"] or options["junit_output"]
    is_wanted = by_rate or by_intensity or not (writes_file or sys.stdout.isatty())
    if not (is_wanted and options["verbose"] and request.reports):
        return None
    return CsvBlock(request.kinds, list(request.candidates.tags), by_rate=by_rate, by_intensity=by_intensity)


def run_sweep(options: dict[str, Any], keep: Callable[[Row], None]) -> None:
    _serve(options, read_request(options), keep)


def _serve(options: dict[str, Any], request: Request, keep: Callable[[Row], None]) -> None:
    if options["mode"] == "enumerate":
        click.echo("\n".join(dict.fromkeys(job.operation.name for job in request.jobs)))
        return
    named = options["device"] if options["devices"] is None else options["devices"]
    if options["device_info"] and named is None and not (host_is_forced() or why_no_gpu()):
        named = "all"
    ordinals = shared.device_ordinals(named, request.shard.local_rank)
    for job in request.jobs:
        if reason := why_invalid(job):
            click.echo(f"Warning: {job} is invalid: {reason}", err=True)
    if options["device_info"]:
        for device in map(open_device, ordinals):
            click.echo(f"{device.target.name}: {', '.join(f'{k} {v}' for k, v in describe_device(device).items())}")
    elif options["mode"] == "dry_run":
        target = open_device(ordinals[0]).target
        for job in request.jobs:
            for row in request.candidates.rows(job, target):
                click.echo(_row_name(row))
    elif not request.jobs:
        click.echo(f"Shard {request.shard.index} of {request.shard.count} has no problem to run.", err=True)
    else:
        if None in ordinals and request.reports:
            cause = "As asked" if named or host_is_forced() else f"No GPU ({why_no_gpu()})"
            click.echo(f"{cause}: running on the host emulator, whose times say nothing of a GPU.", err=True)
        with ExitStack() as claims:
            _run(options, request, ordinals, SweepFiles(options, request, claims), keep)


def _row_name(row: Row) -> str:
    return f"{row.operation} {row.problem_text} {row.label} {row.cache}"


def _run(
    options: dict[str, Any],
    request: Request,
    ordinals: list[int | None],
    files: SweepFiles,
    keep: Callable[[Row], None],
) -> None:
    counts = Counter[str]()
    statuses = Counter[str]()
    unprinted: dict[Any, list[Row]] = defaultdict(list)
    reason = ""

    def record(row: Row, resumed: bool) -> None:
        nonlocal reason
        if request.reports:
            files.add(row, resumed=resumed)
        keep(row)
        counts[row.disposition] += 1
        statuses[row.status] += 1
        reason = row.status

    def announce(row: Row) -> None:
        if options["print_kernel_before_running"] and request.reports:
            say(f"Running {_row_name(row)}")

    with Sweep(
        request.jobs, request.candidates, request.settings, ordinals, options["plugins"], options["row_timeout"]
    ) as sweep:
        sweep.require_same_conditions(files.resumed, options["json_path"])
        try:
            for row in files.resumed:
                record(row, resumed=True)
            with progress("Profiling", sweep.row_count(), len(files.resumed)) as advance:
                for row, ends_job in sweep.run({row.key for row in files.resumed}, announce):
                    record(row, resumed=False)
                    advance()
                    unprinted[row.problem_key].append(row)
                    if ends_job and (rows := unprinted.pop(row.problem_key)) and options["verbose"] and request.reports:
                        print_problem(rows, options["top"])
        finally:
            files.finish()
    if statuses[NOTHING_FINITE] and request.reports:
        click.echo(f"Warning: in {statuses[NOTHING_FINITE]} of {counts.total()} rows, {NOTHING_FINITE}.", err=True)
    summary = ", ".join(f"{count} {disposition}" for disposition, count in counts.items())
    if any(counts[disposition] for disposition in BAD):
        raise click.ClickException(summary)
    if not any(counts[disposition] for disposition in GOOD):
        raise NothingToRunError(f"nothing ran ({summary}): {reason}")
    if options["verbose"] and request.reports:
        resumed = f" ({len(files.resumed)} from the earlier run)" if files.resumed else ""
        say(f"\n{summary}{resumed}. * marks the default configuration.")
