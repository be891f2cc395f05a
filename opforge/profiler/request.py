"""All that a sweep is asked to do."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from opforge.generator import Target
from opforge.manifest.operation import definition_of
from opforge.profiler.bench import Settings
from opforge.profiler.results import Row
from opforge.profiler.space import Job, Shard, select_configurations, why_invalid

DEFAULT = "default"
"""The --configs pattern for the configuration that a call from Python runs when nothing is tuned."""


@dataclass(frozen=True)
class Candidates:
    """What is measured on each job."""

    providers: tuple[str, ...] = ("opforge",)
    configurations: tuple[str, ...] = ()
    caches: tuple[str, ...] = ("cold",)
    pdl: tuple[bool, ...] = ()
    tags: dict[str, str] = field(default_factory=dict)

    def rows(self, job: Job, target: Target) -> list[Row]:
        blank = replace(blank_row(job), tags=self.tags)
        ours = [(name, pdl) for name in self._configurations(job, target) for pdl in self.pdl or [target.arch >= 90]]
        return [
            replace(blank, provider=provider, configuration=name, cache=cache, pdl=pdl)
            for cache in self.caches
            for provider in self.providers
            for name, pdl in (ours if provider == "opforge" else [("", False)])
        ]

    def _configurations(self, job: Job, target: Target) -> list[str]:
        patterns = [pattern for pattern in self.configurations if pattern != DEFAULT]
        selected = select_configurations(job.operation, patterns) if patterns or not self.configurations else []
        if DEFAULT in self.configurations:
            definition = definition_of(job.operation)
            selected.append(DEFAULT if why_invalid(job) else definition.choose(job.checked(), target).configuration)
        return list(dict.fromkeys(map(str, selected)))


def blank_row(job: Job) -> Row:
    return Row(job.problem, "opforge", job.operation.kind, job.operation.name, job.arguments, "", "", False)


@dataclass(frozen=True)
class Outputs:
    """The files to write. Those of CSV and JUnit are named by the start of their names."""

    json: Path | None
    csv: str | None
    junit: str | None
    report: Path | None
    appends: bool
    resumes: bool


@dataclass(frozen=True)
class Request:
    jobs: list[Job]
    candidates: Candidates
    settings: Settings
    outputs: Outputs
    shard: Shard
    in_process: bool
    row_seconds: float
    reports: bool
    """False on all but the first of ranks that work together, since they all get the same rows."""

    def rows(self, target: Target) -> list[Row]:
        """Before any is measured."""
        return [row for job in self.jobs for row in self.candidates.rows(job, target)]

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(job.operation.kind for job in self.jobs))
