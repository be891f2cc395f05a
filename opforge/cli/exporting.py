"""`opforge export`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from opforge.cli import options as shared
from opforge.errors import ArgumentError
from opforge.export import exported_files, write_files
from opforge.manifest.compile_log import compiling_allowed
from opforge.manifest.operation import Operation, definition_of
from opforge.profiler.space import Job, make_jobs, require_configurations, select_configurations, why_invalid


@click.command("export", cls=shared.ProblemCommand)
@shared.selection_options
@shared.patterns("--configs", "Configurations that C may name, beside the one that a call would run.")
@shared.testlist_option
@shared.arch_option
@shared.target_option
@click.option("--prefix", default="opforge", show_default=True, help="Starts the names of the files and the symbols.")
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to fill.")
def export_command(output: Path, prefix: str, **options: Any) -> None:
    """Write operations as plain C, with their kernels inside, for the problems that the flags or the test list name."""
    targets = shared.targets(options)
    if any(target.name == "host" for target in targets):
        raise ArgumentError("arch is 'host', and the emulator cannot be exported; name GPUs' architectures only")
    by_operation: dict[Operation, list[Job]] = {}
    for job in make_jobs(shared.selected_cases(options), shared.problem_flags(options)):
        by_operation.setdefault(job.operation, []).append(job)
    require_configurations(list(by_operation), options["configs"])
    calls = {operation: _calls(jobs, options["configs"]) for operation, jobs in by_operation.items()}
    with compiling_allowed():
        files = exported_files(calls, targets, prefix)
    write_files(output, files)
    cards = ", ".join(target.name for target in targets)
    click.echo(f"Wrote {', '.join(files)} to {output}: {sum(map(len, files.values())) / 1e3:,.0f} KB, for {cards}.")


def _calls(jobs: Sequence[Job], patterns: Sequence[str]) -> Iterator[Mapping[str, Any]]:
    named = select_configurations(jobs[0].operation, patterns) if patterns else []
    for job in jobs:
        if reason := why_invalid(job):
            raise ArgumentError(f"{job} is invalid: {reason}")
        yield job.call
        able = (each for each in named if not definition_of(job.operation).refusal(each, job.checked()))
        yield from ({**job.call, "config": configuration} for configuration in able)
