"""Verifies, then times, the rows of one problem on one device."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, OpforgeError, UnsupportedError
from opforge.generator import Definition, Problem, render
from opforge.generator.team import TeamMemory
from opforge.manifest import loader, tuning
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import MANIFEST
from opforge.profiler import environment, providers
from opforge.profiler.floor import Floors
from opforge.profiler.inputs import Distribution
from opforge.profiler.results import Row
from opforge.profiler.runners import Runner, kernel_runner, library_runner
from opforge.profiler.space import example_call
from opforge.profiler.timing import Schedule, Timer, Timing, Trial, timer_for
from opforge.profiler.verify import Leniency, find_fault
from opforge.profiler.workspace import Workspace, traffic
from opforge.runtime.device import Device

NOTHING_FINITE = "every output is infinite or NaN, which verifies nothing; try smaller inputs or scalars"


@dataclass(frozen=True)
class Settings:
    schedule: Schedule = field(default_factory=Schedule)
    distribution: Distribution = field(default_factory=Distribution)
    leniency: Leniency = field(default_factory=Leniency)
    seed: int = 2019
    verify: bool = True
    profile: bool = True
    floor: bool = True
    save_workspace: str = "never"
    save_prefix: str = ""
    on_real_ranks: bool = False

    def recorded(self) -> dict[str, Any]:
        return {
            "verification-enabled": self.verify,
            "profiling-enabled": self.profile,
            "use-cuda-graphs": self.schedule.use_graphs,
            "seed": self.seed,
            "dist": ",".join([self.distribution.kind, *(f"{k}:{v}" for k, v in self.distribution.settings.items())]),
            "epsilon": self.leniency.epsilon,
        }


def call_of(row: Row) -> tuple[Definition, Mapping[str, Any]]:
    definition = definition_of(MANIFEST.get(row.operation))
    return definition, example_call(definition, row.arguments)


class Bench:
    def __init__(self, device: Device, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.timer = (timer_for if settings.profile else Timer)(device, settings.schedule)
        self.floors = Floors(self.timer)
        self.facts = environment.describe_device(device)

    def measure(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Fills in rows that share an operation and its arguments, in their order."""
        name, settings = self.device.target.name, self.settings.recorded()
        rows = [replace(row, device=name, environment=self.facts, settings=settings) for row in rows]
        try:
            definition = definition_of(MANIFEST.get(rows[0].operation))
            problem = definition.problem(**self._call(definition, rows[0].arguments))
        except (ArgumentError, ArgumentTypeError) as error:
            yield from (replace(row, disposition="invalid_problem", status=str(error)) for row in rows)
            return
        read, written = traffic(definition, problem)
        self._compile_ahead(definition, problem, rows)
        floor_pdl = any(row.pdl for row in rows)
        floors = {cache: self._floor(read, written, cache, floor_pdl) for cache in {row.cache for row in rows}}
        copies = self.timer.copies(read + written) if "cold" in floors else 1
        workspace = self._workspace(definition, rows[0].arguments, copies)
        labels = {"ranks": ranks} if (ranks := self._ranks_are(problem)) else {}
        default = tuned = None
        with suppress(UnsupportedError):
            default = str(definition.choose(problem, self.device.target).configuration)
            tuned = str(tuning.tuned_or_default(definition, problem, self.device.target))
        verdicts: dict[tuple[str, str, bool], tuple[Runner, str | None]] = {}
        for row in rows:
            row.bytes, row.flops, row.floor_ms = read + written, definition.flops(problem), floors[row.cache]
            row.bytes_written, row.problem_class = written, definition.problem_class(problem)
            row.environment = row.environment | labels
            row.is_default = row.is_ours and row.configuration == default
            if tuned != default:
                row.environment["tuned"] = tuned
            try:
                self._measure_row(workspace, row, verdicts)
            except UnsupportedError as error:
                row.disposition, row.status = "not_supported", str(error)
            except Exception as error:  # A peer may raise anything, and the sweep goes on.
                row.disposition, row.status = "failed", str(error) or type(error).__name__
            if providers.is_registered(row.provider) and self.device.is_alive():
                workspace.restore_inputs()
            yield row

    def _call(self, definition: Definition, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return example_call(definition, arguments)

    def _workspace(self, definition: Definition, arguments: Mapping[str, Any], copies: int) -> Workspace:
        inputs = self.settings.distribution, self.settings.seed
        return Workspace(self.device, definition, self._call(definition, arguments), copies, *inputs)

    def _ranks_are(self, problem: Problem) -> str | None:
        if not any(isinstance(tensor, TeamMemory) for tensor in problem.tensors.values()):
            return None
        return "threads of the emulator" if self.device.is_host else "one launch, and share one GPU"

    def _runner(self, workspace: Workspace, row: Row, subject: Any) -> Runner:
        if callable(subject):
            return library_runner(workspace, row.provider, subject)
        if row.provider != "opforge" and self.device.is_host:
            raise UnsupportedError(f"{row.provider} needs a GPU")
        return kernel_runner(workspace, subject[0], subject[1], row.pdl)

    def _measure_row(self, workspace: Workspace, row: Row, verdicts: dict[Any, tuple[Runner, str | None]]) -> None:
        subject = _subject(workspace.definition, row)
        if (launch := (row.provider, row.configuration, row.pdl)) not in verdicts:
            run = self._runner(workspace, row, subject)
            verdicts[launch] = run, self._verify(workspace, row, run, callable(subject) or not subject[0].bit_exact)
        run, fault = verdicts[launch]
        if not callable(subject):
            self._describe_kernels(row, workspace.problem, *subject)
        if fault:
            row.disposition, row.status = "incorrect", fault
            return
        if self.settings.profile and workspace.outputs and row.bytes:
            trial = self.timer.try_out(run) if providers.is_registered(row.provider) else None
            timing = self.timer.time(run, workspace.copies, row.bytes, row.cache == "cold", trial)
            for peers in workspace.teams.values():
                peers.check()  # A failed team's kernels are quick.
            enter_timing(row, self.device, timing, trial)
        row.disposition = "passed" if self.settings.verify else "not_verified"
        if self.settings.verify and _has_nothing_finite(workspace):
            row.disposition, row.status = "not_verified", NOTHING_FINITE

    def _verify(self, workspace: Workspace, row: Row, run: Runner, peer: bool) -> str | None:
        workspace.reset_outputs()
        run([0], self.timer.stream)
        self.device.synchronize()
        fault = find_fault(workspace, peer=peer, leniency=self.settings.leniency) if self.settings.verify else None
        if self.settings.save_workspace == "always" or (fault and self.settings.save_workspace == "incorrect"):
            name = re.sub(r"\W+", "_", f"{row.operation} {row.problem} {row.label}")
            _save(workspace, Path(f"{self.settings.save_prefix}{name}.npz"))
        return fault

    def _describe_kernels(self, row: Row, problem: Problem, definition: Definition, configuration: Any) -> None:
        row.source_hash = render.source_hash(definition, configuration)
        if not self.device.is_host:
            kernels = loader.plan_kernels(
                definition, configuration, definition.plan(configuration, problem, self.device.target)
            )
            row.registers = max((compile_for_gpu(k, self.device.target.arch).registers for k in kernels), default=None)

    def _compile_ahead(self, definition: Definition, problem: Problem, rows: Sequence[Row]) -> None:
        """In parallel. An error is left for the row that it belongs to."""
        kernels = []
        for row in rows:
            with suppress(OpforgeError):
                if row.provider == "opforge" and not definition.refusal(c := _subject(definition, row)[1], problem):
                    kernels += loader.plan_kernels(definition, c, definition.plan(c, problem, self.device.target))
        with suppress(OpforgeError):
            loader.load(self.device, kernels)

    def _floor(self, read: int, written: int, cache: str, pdl: bool) -> float | None:
        is_wanted = self.settings.profile and self.settings.floor
        return self.floors.milliseconds(read, written, cache == "cold", pdl) if is_wanted else None


def enter_timing(row: Row, device: Device, timing: Timing, trial: Trial | None) -> None:
    row.runtime_ms, row.noise, row.samples = timing
    if not device.is_host:
        row.environment = row.environment | environment.clocks(device)
    if trial and trial.why_not_captured:
        row.status = f"timed with events, so Python's cost counts: {trial.why_not_captured}"


def _subject(definition: Definition, row: Row) -> Any:
    """What a row runs: a definition and its configuration, or a library's function."""
    if row.provider == "opforge":
        return definition, next(c for c in definition.configurations if str(c) == row.configuration)
    if providers.is_registered(row.provider):
        return providers.registered_peer(row.provider, row.kind, row.operation)
    peer = definition.peer(row.provider)
    return (peer, peer.configurations[0]) if isinstance(peer, Definition) else peer


def _has_nothing_finite(workspace: Workspace) -> bool:
    """Outputs start as NaN, so here even a kernel that wrote nothing could match the reference."""
    outputs = [workspace.expected[name] for name, slots in workspace.outputs.items() if slots.tensor.size]
    return bool(outputs) and not any(np.isfinite(output).any() for output in outputs)


def _save(workspace: Workspace, path: Path) -> None:
    arrays = {
        **workspace.inputs,
        **{name: slots.download()[0] for name, slots in workspace.outputs.items()},
        **{f"{name}_reference": array for name, array in workspace.expected.items()},
    }
    # The format has no bf16 or FP8; f32 holds them exactly.
    widened: dict[str, Any] = {
        name: value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype.isbuiltin != 1 else value
        for name, value in arrays.items()
        if value is not None
    }
    np.savez(path, **widened)
