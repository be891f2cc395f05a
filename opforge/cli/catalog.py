"""`opforge list` and `opforge show`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from opforge.cli import options as shared
from opforge.errors import ArgumentError
from opforge.generator import Definition, Problem, Target
from opforge.manifest import loader, tuning
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.operation import definition_of, named_configuration
from opforge.manifest.registry import MANIFEST
from opforge.profiler.space import Case, arguments_text, make_jobs
from opforge.profiler.text import aligned
from opforge.runtime.cards import card_named
from opforge.runtime.device import open_device


@click.command("list", cls=shared.Command)
@shared.selection_options
def list_command(**options: Any) -> None:
    """List operations: names alone, one a line, when piped."""
    operations = shared.selected_operations(options, core_only=False)
    width = max(len(operation.name) for operation in operations)
    for operation in operations:
        details = f"{operation.name:{width}}  {operation.kind}, {len(operation.configurations)} configurations"
        click.echo(details if sys.stdout.isatty() else operation.name)


@click.command("show", cls=shared.ProblemCommand)
@click.argument("name")
@click.option(
    "--config", metavar="NAME", help="The configuration for --source and --layout; else the one that would run."
)
@click.option("--source", is_flag=True, help="Print the CUDA source and nothing else.")
@click.option("--layout", type=Path, metavar="FILE.svg", help="Draw which thread touches which element.")
@click.option("--device", help="A GPU's number, or host.")
@shared.target_option
def show_command(name: str, config: str | None, source: bool, layout: Path | None, **options: Any) -> None:
    """Say what an operation computes, list its configurations, and say which would run a problem, and why."""
    operation = MANIFEST.get(name)
    definition = definition_of(operation)
    job, *more = make_jobs([Case([operation], {})], shared.problem_flags(options))
    if more:
        raise ArgumentError("show takes one problem; give each argument one value")
    problem = job.checked()
    if options["target"] and options["device"]:
        raise ArgumentError("pass --device or --target, not both")
    if options["target"]:
        target = card_named(options["target"])
    else:
        target = open_device(shared.device_ordinals(options["device"])[0]).target
    choice = tuning.choose(definition, problem, target)
    configuration = choice.configuration if config is None else named_configuration(operation, config)
    if layout:
        from opforge.profiler.drawing import draw_layouts

        draw_layouts(definition.tilers(configuration), f"{name} {configuration}", layout)
    if source:
        click.echo(operation.source(configuration), nl=False)
    if source or layout:
        return
    with ThreadPoolExecutor(loader.core_count()) as pool:
        lines = list(pool.map(lambda c: _resources(definition, c, problem, target), operation.configurations))
    click.echo(f"{name} ({operation.kind})\n{definition.description}\n")
    click.echo(
        "\n".join(aligned([("configuration", f"registers (sm_{target.arch})", "shared bytes", ""), *lines], "<>><"))
    )
    click.echo(
        f"\nAt {arguments_text(job.arguments)} on {target.name}, {choice.configuration} would run.\n"
        f"Why: {choice.reason}."
    )


def _resources(definition: Definition, configuration: Any, problem: Problem, target: Target) -> tuple[str, ...]:
    if refusal := definition.refusal(configuration, problem):
        return str(configuration), "", "", f"cannot run this problem: {refusal}"
    plan = definition.plan(configuration, problem, target)
    cubins = [compile_for_gpu(kernel, target.arch) for kernel in loader.plan_kernels(definition, configuration, plan)]
    shared_bytes = [
        cubin.static_shared_bytes + launch.shared_bytes for cubin, launch in zip(cubins, plan.launches, strict=True)
    ]
    return (
        str(configuration),
        ", ".join(str(cubin.registers) for cubin in cubins),
        ", ".join(map(str, shared_bytes)),
        "",
    )
