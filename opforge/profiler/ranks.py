"""Measuring collectives on the real ranks of torchrun, which must all make the same launches."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np

from opforge.errors import UnsupportedError
from opforge.generator import Definition, Problem, Tensor
from opforge.generator.interval import Interval, Tolerance
from opforge.generator.team import HEAP_BYTES, TeamMemory
from opforge.manifest.registry import MANIFEST
from opforge.profiler.bench import Bench, Settings
from opforge.profiler.inputs import Distribution
from opforge.profiler.results import Row
from opforge.profiler.runners import Runner, library_runner
from opforge.profiler.space import example_call
from opforge.profiler.timing import Timer
from opforge.profiler.workspace import TEAM_TIMEOUT, Slots, Workspace
from opforge.runtime.device import Buffer, Device, open_device
from opforge.runtime.peers import Peers
from opforge.teams import Team
from opforge.teams.joining import require_torch

# Cold timing takes two copies or more of each array. Only a run with arrays in the heap allocates it.
_BENCH_HEAP_BYTES = 2 << 30


def join_torchrun(device: Device, transport: str | None = None, heap_bytes: int = HEAP_BYTES) -> Team:
    """The team of all ranks. With a GPU each, the group is NCCL's too, for when they share no memory."""
    torch = require_torch("running under torchrun")
    has_own_gpu = not device.is_host and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not device.is_host:
        torch.cuda.set_device(device.ordinal)
    if not device.is_host and not has_own_gpu:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=10 * TEAM_TIMEOUT))
    if device.is_host and transport is None:
        transport = "process_group"
    return Team.from_process_group(timeout=TEAM_TIMEOUT, heap_bytes=heap_bytes, transport=transport)


def from_all_ranks(value: Any) -> list[Any]:
    import torch.distributed as dist

    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class RankWorkspace(Workspace):
    """One rank's share of a local team's problem, which each rank also holds whole, on the host, for the reference."""

    def __init__(self, device: Device, team: Team, whole: Workspace, call: Mapping[str, Any], copies: int) -> None:
        self.team, self.whole = team, whole
        super().__init__(device, whole.definition, call, copies)

    def _peers(self, layout: TeamMemory) -> Peers | None:
        return self.team._seat.peers if self.team._seat else None

    def _slots(self, name: str, tensor: Tensor) -> Slots:
        is_in_heap = name in dict(self.call["team"].places)
        return Slots(self.device, tensor, self.copies, self._allocate_in_heap if is_in_heap else None)

    def _allocate_in_heap(self, nbytes: int) -> Buffer:
        array = self.team.empty(nbytes, "s8")
        return Buffer(array.data_ptr(), array)

    def _fill(self, name: str, span: np.ndarray, distribution: Distribution, seed: tuple[int, int]) -> None:
        self.inputs[name][...] = self._share(name, self.whole.inputs[name])

    def _share(self, name: str, array: Any) -> Any:
        own = self.problem.tensors[name]
        if own.size == 0:
            return np.zeros(own.shape, own.element.dtype)
        return array[self.team.rank] if np.ndim(array) > len(own.shape) else array

    @cached_property
    def expected(self) -> Mapping[str, np.ndarray]:
        return {name: self._share(name, array) for name, array in self.whole.expected.items()}

    @cached_property
    def own_tolerance(self) -> Mapping[str, Tolerance]:
        return {
            name: Interval(self._share(name, allowed.low), self._share(name, allowed.high))
            if isinstance(allowed, Interval)
            else self._share(name, allowed)
            for name, allowed in self.whole.own_tolerance.items()
            if name in self.slots
        }


class RanksBench(Bench):
    """Every rank gets the same rows, with the slowest rank's times."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self.team = join_torchrun(device, heap_bytes=_BENCH_HEAP_BYTES)
        super().__init__(device, settings)
        if self.team._seat is None:
            self.timer = Timer(device, settings.schedule)
        self.timer.of_all_ranks = from_all_ranks
        self.layout = (self.team._seat or self.team._fallback).layout

    def measure(self, rows: Sequence[Row]) -> Iterator[Row]:
        for row in super().measure(rows):
            ran_no_kernel = self.team._seat is None and row.is_default
            yield (
                replace(row, configuration="process_group", pdl=False, problem_class="", source_hash="")
                if ran_no_kernel
                else row
            )

    def _call(self, definition: Definition, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        call = dict(example_call(definition, arguments))
        call["team"] = self.layout.as_if_holding(dict(call["team"].places))
        shares = call.keys() & set(definition.per_rank)
        return call | {name: Tensor.dense(call[name].element, call[name].shape[1:]) for name in shares}

    def _workspace(self, definition: Definition, arguments: Mapping[str, Any], copies: int) -> Workspace:
        inputs = self.settings.distribution, self.settings.seed
        whole = Workspace(open_device(None), definition, example_call(definition, arguments), 1, *inputs)
        return RankWorkspace(self.device, self.team, whole, self._call(definition, arguments), copies)

    def _ranks_are(self, problem: Problem) -> str | None:
        if self.team._seat is None:
            return "processes, through the process group, by the host's clock"
        return "processes that share one GPU" if self.layout.sharers > 1 else "processes with a GPU each"

    def _compile_ahead(self, definition: Definition, problem: Problem, rows: Sequence[Row]) -> None:
        if self.team._seat:
            super()._compile_ahead(definition, problem, rows)

    def _floor(self, read: int, written: int, cache: str, pdl: bool) -> float | None:
        """There is none, as a rank's own memory is not what bounds it."""
        return None

    def _runner(self, workspace: Workspace, row: Row, subject: Any) -> Runner:
        if row.provider != "opforge":
            raise UnsupportedError(f"{row.provider} has no counterpart of {row.operation}")
        if self.team._seat:
            return super()._runner(workspace, row, subject)
        if not row.is_default:
            raise UnsupportedError("the process_group transport has no configurations")
        first = workspace.definition.per_rank[0]

        def run(**call: Any) -> None:
            out = call.pop("out")
            self.team._fallback.run(
                MANIFEST.get(row.operation), call.pop(first), call | {"out": out if out.numel() else None}
            )
            self.team.synchronize()

        return library_runner(workspace, "torch", run)

    def _verify(self, workspace: Workspace, row: Row, run: Runner, peer: bool) -> str | None:
        faults = from_all_ranks(super()._verify(workspace, row, run, peer))
        return next((f"on rank {rank}: {fault}" for rank, fault in enumerate(faults) if fault), None)
