"""`opforge profile`."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import click

from opforge.cli import options as shared
from opforge.cli.display import print_problem, progress, say
from opforge.cli.sweep_options import Request, read_request, sweep_options
from opforge.manifest.registry import families
from opforge.profiler.environment import describe_device
from opforge.profiler.results import BAD, GOOD, Row
from opforge.profiler.sinks import CsvSink, JsonFile, JunitSink
from opforge.profiler.space import NothingToRunError
from opforge.profiler.sweep import Sweep, why_invalid
from opforge.runtime.device import host_is_forced, open_device, why_no_gpu


@click.command("profile", cls=shared.ProblemCommand)
@sweep_options
def profile_command(**options: Any) -> None:
    """Verify, then time, each configuration on each problem.

    Problem arguments are lists of v, start:end and start:end:step, and all their combinations run. With no --kernels,
    the core operations run. The exit status is 1 after a wrong result or a failed launch, or if nothing ran.
    """
    run_sweep(options, lambda row: None)


def run_sweep(options: dict[str, Any], keep: Callable[[Row], None]) -> None:
    request = read_request(options)
    if options["mode"] == "enumerate":
        click.echo("\n".join(dict.fromkeys(job.operation.name for job in request.jobs)))
        return
    named = options["device"] if options["devices"] is None else options["devices"]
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
                click.echo(f"{row.operation} {row.problem_text} {row.label} {row.cache}")
    elif not request.jobs:
        click.echo(f"Shard {request.shard.index} of {request.shard.count} has no problem to run.", err=True)
    else:
        if None in ordinals and request.reports:
            cause = "As asked" if named or host_is_forced() else f"No GPU ({why_no_gpu()})"
            click.echo(f"{cause}: running on the host emulator, whose times say nothing of a GPU.", err=True)
        _run(options, request, ordinals, keep)


class _Files:
    """Every check on them is made here, before any is touched."""

    def __init__(self, options: dict[str, Any], request: Request) -> None:
        suffix, tags, path = request.shard.suffix, request.candidates.tags, options["json_path"]
        kinds = dict.fromkeys(job.operation.kind for job in request.jobs)
        arguments = {kind: [flag.name for flag in families()[kind].flags] for kind in kinds}
        self.json = path and JsonFile(
            path.parent / f"{path.stem}{suffix}{path.suffix}", options["resume"] or options["append"]
        )
        self.csv = options["output"] and CsvSink(options["output"] + suffix, arguments, list(tags), options["append"])
        self.junit = options["junit_output"] and JunitSink(options["junit_output"] + suffix, list(kinds), tags)
        problems = {(job.operation.name, tuple(sorted(job.arguments.items()))) for job in request.jobs}
        self.resumed = [row for row in self.json.earlier if row.problem_key in problems] if options["resume"] else []
        self.csv_has_resumed = options["append"]

    def add(self, row: Row, *, resumed: bool) -> None:
        if self.json and not resumed:
            self.json.add(row.line())
        if self.csv and not (resumed and self.csv_has_resumed):
            self.csv.add(row)
        if self.junit:
            self.junit.add(row)


def _run(options: dict[str, Any], request: Request, ordinals: list[int | None], keep: Callable[[Row], None]) -> None:
    files, counts = _Files(options, request), Counter[str]()
    unprinted: dict[Any, list[Row]] = defaultdict(list)
    reason = ""

    def record(row: Row, resumed: bool) -> None:
        nonlocal reason
        if request.reports:
            files.add(row, resumed=resumed)
        keep(row)
        counts[row.disposition] += 1
        reason = row.status

    with Sweep(
        request.jobs, request.candidates, request.settings, ordinals, options["plugins"], options["row_timeout"]
    ) as sweep:
        sweep.require_same_conditions(files.resumed, options["json_path"])
        try:
            for row in files.resumed:
                record(row, resumed=True)
            with progress("Profiling", sweep.row_count(), len(files.resumed)) as advance:
                for row, ends_job in sweep.run({row.key for row in files.resumed}):
                    record(row, resumed=False)
                    advance()
                    unprinted[row.problem_key].append(row)
                    if ends_job and (rows := unprinted.pop(row.problem_key)) and options["verbose"] and request.reports:
                        print_problem(rows, options["top"])
        finally:
            if files.junit and request.reports:
                files.junit.finish()
    summary = ", ".join(f"{count} {disposition}" for disposition, count in counts.items())
    if any(counts[disposition] for disposition in BAD):
        raise click.ClickException(summary)
    if not any(counts[disposition] for disposition in GOOD):
        raise NothingToRunError(f"nothing ran ({summary}): {reason}")
    if options["verbose"] and request.reports:
        resumed = f" ({len(files.resumed)} from the earlier run)" if files.resumed else ""
        say(f"\n{summary}{resumed}. * marks the default configuration.")
