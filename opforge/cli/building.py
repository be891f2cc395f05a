"""`opforge generate`, `opforge build` and `opforge check`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from opforge.cli import options as shared
from opforge.cli.display import progress
from opforge.errors import ArgumentError
from opforge.generator.render import Kernel
from opforge.manifest import loader
from opforge.manifest.cache import cache_folder
from opforge.manifest.compile_log import compiling_allowed
from opforge.manifest.compilers import host_compiler, parse_arch
from opforge.manifest.operation import definition_of
from opforge.manifest.patterns import split_patterns
from opforge.profiler import check, export
from opforge.profiler.space import require_configurations, select_configurations
from opforge.runtime.device import open_device

_options = shared.stack(shared.selection_options, shared.patterns("--configs", "Configurations to take; else all."))
_arch_option = click.option(
    "--arch", "archs", multiple=True, metavar="LIST", help="Such as sm_80,sm_90. Else this machine's GPU's, or sm_90."
)


@click.command("generate", cls=shared.Command)
@_options
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to fill.")
@click.option(
    "--check", "only_check", is_flag=True, help="Write nothing; exit 1, naming the files, if the folder differs."
)
def generate_command(output: Path, only_check: bool, **options: Any) -> None:
    """Write stand-alone .cu files and manifest.json, the same bytes on every run."""
    files = export.generated_files(_selections(options, core_only=True))
    if only_check:
        _conclude(export.differences(output, files), f"{output} is up to date: {len(files)} files.")
    else:
        export.write_files(output, files)
        click.echo(f"Wrote {len(files)} files to {output}.")


@click.command("build", cls=shared.Command)
@_options
@_arch_option
@click.option("--entry", metavar="NAME", help="One kernel of each configuration, listed or not; else those listed.")
def build_command(archs: tuple[str, ...], entry: str | None, **options: Any) -> None:
    """Compile kernels into the cache, in parallel. --arch=host builds them for the emulator."""
    selections = _selections(options, core_only=True)
    kernels = [k for each in selections for k in (each.kernels if entry is None else each.kernels_of_entry(entry))]
    if not kernels:
        raise ArgumentError(f"none of these operations has the entry {entry!r}")
    named = split_patterns(",".join(archs).lower())
    for_gpus = tuple(arch for arch in named if arch != "host")
    with compiling_allowed():
        if "host" in named:
            loader.host_libraries(kernels)
            click.echo(f"{len(kernels)} kernels are compiled for the emulator, in {cache_folder()}.")
        if for_gpus or not named:
            faults, compiled = _compile(kernels, for_gpus)
            _conclude(faults, f"{compiled}, in {cache_folder()}.")


@click.command("check", cls=shared.Command)
@_options
@_arch_option
def check_command(archs: tuple[str, ...], **options: Any) -> None:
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
    faults, compiled = _compile([kernel for selection in selections for kernel in selection.kernels], archs)
    faults += _collect("Emulating", check.run_all(open_device(None), selections), len(selections))
    count = sum(len(selection.configurations) for selection in selections)
    _conclude(
        faults, f"{compiled}, with no spills. {count} configurations of {len(selections)} operations match NumPy."
    )


def _selections(options: dict[str, Any], *, core_only: bool) -> list[check.Selection]:
    operations = shared.selected_operations(options, core_only=core_only)
    require_configurations(operations, options["configs"])
    selections = [check.Selection(definition_of(o), select_configurations(o, options["configs"])) for o in operations]
    return [selection for selection in selections if selection.configurations]


def _compile(kernels: list[Kernel], arch_lists: tuple[str, ...]) -> tuple[list[str], str]:
    archs = list(dict.fromkeys(map(parse_arch, split_patterns(",".join(arch_lists)))))
    archs = archs or [open_device(shared.device_ordinals(None)[0]).target.arch]
    faults = _collect("Compiling", check.compile_all(kernels, archs), len(kernels) * len(archs))
    return faults, f"{len(kernels)} kernels are compiled for {', '.join(f'sm_{arch}' for arch in archs)}"


def _collect(label: str, steps: Iterable[list[str]], total: int) -> list[str]:
    faults = []
    with progress(label, total) as advance:
        for found in steps:
            faults += found
            advance()
    return faults


def _conclude(faults: list[str], success: str) -> None:
    click.echo("\n".join(faults) or success)
    if faults:
        raise click.ClickException(f"{len(faults)} {'fault' if len(faults) == 1 else 'faults'}.")
