"""The kernels that a program's problems need, for `opforge build`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import Target, render
from opforge.generator.render import Kernel
from opforge.manifest import loader, tuning
from opforge.manifest.operation import definition_of
from opforge.profiler.request import DEFAULT
from opforge.profiler.space import Case, Job, select_configurations, why_invalid


def recorded_kernels(cases: Sequence[Case], notice: Callable[[str], None]) -> list[Kernel]:
    kernels = []
    for case in cases:
        definition = definition_of(case.operations[0])
        for name, entry_name in case.kernels:
            configuration = tuning.find_configuration(definition, name)
            if configuration is not None and (entry := definition.entry_named(configuration, entry_name)):
                kernels.append(render.kernel(definition, configuration, entry))
            else:
                notice(f"{definition.name} no longer has the recorded kernel {name}/{entry_name}")
    return kernels


def kernels_for(jobs: Sequence[Job], patterns: Sequence[str], target: Target) -> list[Kernel]:
    """Of the configurations that match, or with no patterns, of the one that a call would run."""
    kernels = []
    for job in jobs:
        if reason := why_invalid(job):
            raise ArgumentError(f"{job} is invalid: {reason}")
        definition, problem = definition_of(job.operation), job.checked()
        for configuration in _configurations(job, problem, patterns, target):
            kernels += loader.plan_kernels(definition, configuration, definition.plan(configuration, problem, target))
    return kernels


def _configurations(job: Job, problem: Any, patterns: Sequence[str], target: Target) -> Iterator[Any]:
    definition = definition_of(job.operation)
    if not patterns:
        yield tuning.tuned_or_default(definition, problem, target)
    if DEFAULT in patterns:
        yield definition.choose(problem, target).configuration
    if named := [pattern for pattern in patterns if pattern != DEFAULT]:
        yield from (
            each for each in select_configurations(job.operation, named) if not definition.refusal(each, problem)
        )
