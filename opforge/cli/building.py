"""`opforge generate`, `opforge build` and `opforge check`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from opforge.cli import notice
from opforge.cli import options as shared
from opforge.cli.display import progress
from opforge.errors import ArgumentError
from opforge.generator import Target
from opforge.generator.render import Kernel
from opforge.manifest import loader
from opforge.manifest.cache import cache_folder
from opforge.manifest.compile_log import compiling_allowed
from opforge.manifest.compilers import host_compiler
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import MANIFEST
from opforge.profiler import check, needed, sources
from opforge.profiler.check import Outcome
from opforge.profiler.files import require_writable
from opforge.profiler.request import DEFAULT
from opforge.profiler.sinks import junit_path
from opforge.profiler.space import make_jobs, require_configurations, select_configurations
from opforge.runtime.device import open_device

_options = shared.stack(shared.selection_options, shared.patterns("--configs", "Configurations to take; else all."))


@click.command("generate", cls=shared.Command)
@_options
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to fill.")
@click.option(
    "--check", "only_check", is_flag=True, help="Write nothing; exit 1, naming the files, if the folder differs."
)
def generate_command(output: Path, only_check: bool, **options: Any) -> None:
    """Write stand-alone .cu files and manifest.json, the same bytes on every run."""
    files = sources.generated_files(_selections(options, core_only=True))
    if only_check:
        _conclude(sources.differences(output, files), f"{output} is up to date: {len(files)} files.")
    else:
        sources.write_files(output, files)
        click.echo(f"Wrote {len(files)} files to {output}.")


@click.command("build", cls=shared.ProblemCommand)
@_options
@shared.arch_option
@shared.target_option
@shared.testlist_option
@click.option("--entry", metavar="NAME", help="One kernel of each configuration, listed or not; else those listed.")
def build_command(entry: str | None, **options: Any) -> None:
    """Compile kernels into the cache, in parallel. --arch=host builds them for the emulator.

    Given problems, by flags or a test list, it compiles just the kernels that calls would run, and those that the list
    names.
    """
    has_problems = bool(options["testlist_file"] or shared.problem_flags(options))
    if has_problems and entry:
        raise ArgumentError("problems choose their own entries; pass them or --entry, not both")
    targets = shared.targets(options)
    by_target = _for_problems(options, targets) if has_problems else dict.fromkeys(targets, _listed(options, entry))
    for_host = by_target.pop(open_device(None).target, None)
    with compiling_allowed():
        if for_host is not None:
            loader.host_libraries(for_host)
            click.echo(f"{len(for_host)} kernels are compiled for the emulator, in {cache_folder()}.")
        if by_target:
            # What a program calls must be in the cache, even if it spills.
            outcomes, compiled = _compile(by_target, allows_spills=has_problems)
            _conclude(_faults(outcomes), f"{compiled}, in {cache_folder()}.")


def _listed(options: dict[str, Any], entry: str | None) -> list[Kernel]:
    selections = _selections(options, core_only=True)
    kernels = [k for each in selections for k in (each.kernels if entry is None else each.kernels_of_entry(entry))]
    if not kernels:
        raise ArgumentError(f"none of these operations has the entry {entry!r}")
    return kernels


def _for_problems(options: dict[str, Any], targets: list[Target]) -> dict[Target, list[Kernel]]:
    cases = shared.selected_cases(options)
    jobs = make_jobs(cases, shared.problem_flags(options))
    patterns = options["configs"]
    require_configurations([job.operation for job in jobs], [pattern for pattern in patterns if pattern != DEFAULT])
    recorded = needed.recorded_kernels(cases, notice)
    return {target: list(dict.fromkeys(recorded + needed.kernels_for(jobs, patterns, target))) for target in targets}


@click.command("check", cls=shared.Command)
@_options
@shared.arch_option
@click.option("--junit-output", metavar="BASE", help="Write BASE.<kind>.junit.xml.")
def check_command(junit_output: str | None, **options: Any) -> None:
    """The gate for a CI with no GPU: compile, fail on spills, and run the source on the emulator against NumPy.

    With no --kernels or --configs, core operations are checked in every configuration, and the others, or a sample of
    a large family's, in one each.
    """
    selections = _selections(options, core_only=False)
    if not (shared.kernel_patterns(options) or options["configs"]):
        selections = [
            check.Selection(definition, listed if definition.core else [listed[number % len(listed)]])
            for number, (definition, listed) in enumerate(selections)
            if definition.core or definition.sampled
        ]
    host_compiler()
    if junit_output:
        require_writable(junit_path(junit_output, MANIFEST.get(selections[0].definition.name).kind))
    kernels = [kernel for selection in selections for kernel in selection.kernels]
    targets = shared.targets(options | {"target": None})
    if open_device(None).target in targets:
        raise ArgumentError("arch is 'host', and check always runs on the emulator; name GPUs' architectures only")
    outcomes, compiled = _compile(dict.fromkeys(targets, kernels))
    outcomes += _collect("Emulating", check.run_all(open_device(None), selections), len(selections))
    if junit_output:
        check.write_junit(junit_output, outcomes)
    count = sum(len(selection.configurations) for selection in selections)
    success = f"{compiled}, with no spills. {count} configurations of {len(selections)} operations match NumPy."
    _conclude(_faults(outcomes), success)


def _selections(options: dict[str, Any], *, core_only: bool) -> list[check.Selection]:
    operations = shared.selected_operations(options, core_only=core_only)
    require_configurations(operations, options["configs"])
    selections = [check.Selection(definition_of(o), select_configurations(o, options["configs"])) for o in operations]
    return [selection for selection in selections if selection.configurations]


def _compile(by_target: dict[Target, list[Kernel]], *, allows_spills: bool = False) -> tuple[list[Outcome], str]:
    pairs = list(dict.fromkeys((kernel, target.arch) for target, kernels in by_target.items() for kernel in kernels))
    outcomes = _collect("Compiling", check.compile_all(pairs, allows_spills=allows_spills), len(pairs))
    archs = ", ".join(dict.fromkeys(f"sm_{target.arch}" for target in by_target))
    return outcomes, f"{len({kernel for kernel, _ in pairs})} kernels are compiled for {archs}"


def _collect(label: str, steps: Iterable[list[Outcome]], total: int) -> list[Outcome]:
    outcomes = []
    with progress(label, total) as advance:
        for found in steps:
            outcomes += found
            advance()
    return outcomes


def _faults(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(fault for outcome in outcomes for fault in outcome.faults))


def _conclude(faults: list[str], success: str) -> None:
    click.echo("\n".join(faults) or success)
    if faults:
        raise click.ClickException(f"{len(faults)} {'fault' if len(faults) == 1 else 'faults'}.")
