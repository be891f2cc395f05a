"""A team's epilogues, under the family contract."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from opforge.errors import UnsupportedError
from opforge.families.collective.base import TEAM_FIELDS, OnTeam
from opforge.families.collective.configurations import WithBarriers
from opforge.families.collective.epilogue import choice
from opforge.families.collective.epilogue.configurations import RowExchange, configurations
from opforge.families.collective.epilogue.formula import PREFIX, OnSums, in_team, with_allreduce
from opforge.families.collective.epilogue.problem import RowsProblem, make_problem, stacked
from opforge.families.collective.epilogue.room import DESK_OFFSET, Room
from opforge.families.collective.heap import example_team, reaching_twins, twins
from opforge.families.epilogue import examples, plan, reference, variant
from opforge.families.epilogue.definition import Epilogue
from opforge.families.epilogue.formula import Formula, formula_named
from opforge.families.stages.allreduce import AllReduce
from opforge.families.stages.base import F32
from opforge.families.stages.twin import GROUP
from opforge.generator import Choice, Entry, Field, Interval, Operands, Parameters, Plan, Target, Tensor, TVTiler
from opforge.generator.contract import size_class
from opforge.generator.elements import ElementType
from opforge.generator.interval import Tolerance
from opforge.generator.operands import TeamOperand
from opforge.generator.team import MOST_RANKS, TeamMemory

_FROM_HEAP = "_from_heap"
_LISTED = (
    examples.CORE,
    "residual_rmsnorm_f32_f32_bf16",
    "residual_rmsnorm_block128_bf16_f32_e4m3",
    "swiglu_epilogue_f16_f32_f16",
    "nvfp4_bf16_f32_e2m1",
)


class TeamEpilogue(OnTeam):
    template = "collective/epilogue.cu.j2"
    pattern = "epilogue"
    trait = staticmethod(variant.trait)
    desk_offset = DESK_OFFSET

    def __init__(self, local: Formula) -> None:
        self._local = local
        self.allreduce = AllReduce(local.input, local.output)
        self.formula = with_allreduce(local, self.allreduce)
        self._on_rank = Epilogue(self.formula)
        self.name = in_team(local.name)
        self.core = self._on_rank.core
        self.description = self._on_rank.description
        self.elements = self._on_rank.elements
        self.configurations = configurations(local.statistics > 0, local.halves)

    @cached_property
    def after_allreduce(self) -> Epilogue:
        """For a transport that adds the ranks' rows by itself."""
        return Epilogue(OnSums.of(self._local))

    @cached_property
    def operands(self) -> Operands:
        own = self._on_rank.operands
        return Operands(*own, TeamOperand(), result=own.result, outputs=own.outputs)

    @cached_property
    def arrays_by_rank(self) -> list[str]:
        """Those that may have a first axis of ranks."""
        names = *self.per_rank, "residual", *self.outputs
        return [name for name in names if name in variant.placed_arrays(self.formula)]

    def make_problem(self, **given: Any) -> RowsProblem:
        return make_problem(self.name, self._on_rank, self.allreduce, given.pop("team"), given)

    def in_place_for(self, problem: RowsProblem) -> Sequence[tuple[str, str]]:
        return self._on_rank.in_place_for(problem.own)

    def device_headers(self, configuration: RowExchange) -> list[str]:
        return self._on_rank.device_headers(configuration.tiling) + ["common/tagged.cuh"] * configuration.eager

    def tilers(self, configuration: RowExchange) -> Mapping[str, TVTiler]:
        return self._on_rank.tilers(configuration.tiling)

    @cache  # noqa: B019  Definitions last as long as the process.
    def entries(self, configuration: RowExchange) -> Sequence[Entry]:
        """The packed ones. Others may spill a few registers, under the bound that keeps every block resident."""
        problems = [self.problem(**call) for call in self._typical_calls(2, 2 * GROUP)]
        return [self._entry_for_problem(configuration, each, None) for each in problems if each.own.is_packed]

    def entry_named(self, configuration: RowExchange, name: str) -> Entry | None:
        from_heap = name.endswith(_FROM_HEAP) and configuration.reads_heap
        own_name, _, sent = (name.removesuffix(_FROM_HEAP) if from_heap else name).rpartition("_sends_")
        named = variant.Variant.named(own_name)
        if named is None or sent not in (F32.name, self.formula.input.name):
            return None
        return self._entry_for(configuration, named, F32 if sent == F32.name else self.formula.input, from_heap)

    def _entry_for_problem(self, configuration: RowExchange, problem: RowsProblem, target: Target | None) -> Entry:
        own = variant.variant_for(self.formula, configuration.tiling, problem.own, target)
        return self._entry_for(configuration, own, problem.sent, problem.is_in_heap and configuration.reads_heap)

    @cache  # noqa: B019
    def _entry_for(self, configuration: RowExchange, own: variant.Variant, sent: ElementType, from_heap: bool) -> Entry:
        entry = variant.entry_for(self.formula, configuration.tiling, own)
        added = [*TEAM_FIELDS, Field.value("slots", "s32"), Field.value("annex", "u32")]
        added += [Field.value(f"{name}_pitch", "s64") for name in self.arrays_by_rank]
        if from_heap:
            added.append(Field.value("x_twins", "s64", MOST_RANKS))
        traits = {**entry.parameters.traits, "Sent": sent, "kFromHeap": from_heap}
        if configuration.repeats:  # A batch is then an exchange, and must be the same in every layout.
            traits["kBatch"] = 1
        parameters = Parameters(entry.parameters.name, [*added, *entry.parameters.fields], traits)
        name = f"{entry.name}_sends_{sent}{_FROM_HEAP if from_heap else ''}"
        return self._entry(replace(entry, name=name, parameters=parameters), configuration)

    def refusal(self, configuration: RowExchange, problem: RowsProblem) -> str | None:
        return Room(configuration, problem).refusal()

    def choose(self, problem: RowsProblem, target: Target) -> Choice:
        return choice.choose(self.configurations, problem, target, lambda each: self._most_crews(each, problem, target))

    def _launch_bound(self, configuration: Any) -> int:
        return 1 if configuration.tiling.loops else super()._launch_bound(configuration)

    def _most_crews(self, configuration: RowExchange, problem: RowsProblem, target: Target) -> int:
        resident = self._blocks_for_data(configuration, problem.team, target)
        if configuration.tiling.blocks > 1:  # A cluster lies in one group of multiprocessors, so some room is lost.
            resident = resident * 3 // 4
        return min(resident // configuration.blocks_for_a_run, Room(configuration, problem).most_crews)

    def plan(self, configuration: RowExchange, problem: RowsProblem, target: Target) -> Plan:
        team, tiling, room = problem.team, configuration.tiling, Room(configuration, problem)
        plan.require_clusters(tiling, target)
        most_crews = self._most_crews(configuration, problem, target)
        if configuration.blocks_for_a_run > 1 and most_crews < 1:
            raise UnsupportedError(f"{configuration} needs more blocks at once than a rank's share of {target.name}")
        blocks = configuration.roll_call_blocks + configuration.blocks_for_a_run * max(1, min(room.runs, most_crews))
        entry = self._entry_for_problem(configuration, problem, target)
        arguments = plan.arguments(entry, tiling, problem.own) | {"slots": room.slots, "annex": room.annex}
        # Only where no rank can be late: the next kernel's waiting blocks could keep out one that a late rank awaits.
        arguments["releases_early"] = team.rank is None and team.ranks * blocks <= target.multiprocessors
        arguments["x_twins"] = twins(team, self.formula.input, problem.pitches["x_pitch"])
        launch = self._launch(entry, configuration, problem, target, arguments, room.runs, blocks)
        if entry.name.endswith(_FROM_HEAP):
            launch = reaching_twins(launch, team, ["x"])
        return Plan([replace(launch, shared_bytes=4 * tiling.shared_floats * self.formula.statistics)])

    def problem_class(self, problem: RowsProblem) -> str:
        team, rows = problem.team, problem.own.rows
        sizes = f"rows<={size_class(rows.count)} width<={size_class(rows.width)}"
        in_heap = " heap=x" if problem.is_in_heap else ""
        return f"ranks={team.ranks} per_gpu={team.sharers} sends={problem.sent} {sizes}{in_heap}"

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        """For a local team."""
        return {name: interval.low for name, interval in self._bounds(inputs, "reference").items()}

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return {} if all(stage.is_exact for stage in self.formula.active) else self._bounds(inputs, "kernel")

    def _bounds(self, inputs: Mapping[str, Any], aim: Literal["reference", "kernel"]) -> dict[str, Interval]:
        ranks = len(inputs["x"])
        arrays = {name: Tensor.dense(a.dtype, a.shape) for name, a in inputs.items() if isinstance(a, np.ndarray)}
        problem = self.problem(**{**inputs, **arrays, "team": TeamMemory.local(ranks)})
        if "residual_pitch" in problem.pitches:
            calls = [{**inputs, "residual": residual} for residual in inputs["residual"]]
            by_rank = [reference.bounds(self.formula, problem.own, call, aim) for call in calls]
        else:
            by_rank = [reference.bounds(self.formula, problem.own, inputs, aim)] * ranks
        bounds = {}
        for name in by_rank[0]:
            ends = np.stack([each[name].low for each in by_rank]), np.stack([each[name].high for each in by_rank])
            bounds[name] = Interval(*(end.max(0) if name == "amax" else end for end in ends))
        return bounds

    def condition(self, name: str, values: np.ndarray, problem: RowsProblem) -> None:
        self._on_rank.condition(name, values, problem.own)

    def example(self, ranks: int, m: int, n: int, partitions: int = 1, heap: str = "none") -> dict[str, Any]:
        return self._in_team(examples.example(self.formula, m, n, partitions), example_team(ranks, heap))

    def flag_values(self, problem: RowsProblem) -> Mapping[str, Any]:
        own = self._on_rank.flag_values(problem.own)
        in_heap = {"heap": "x"} if problem.is_in_heap else {}
        return {"ranks": problem.team.ranks, **{name: own[name] for name in ("m", "n", "partitions")}, **in_heap}

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        halves = self.formula.halves
        yield self.example(2, 0, 8 * halves)
        yield from self._typical_calls(3, 120)
        yield self.example(8, 2, 1000 * halves)
        yield self.example(2, 70, 16 * halves)
        yield self.example(4, 3, 4088 * halves)
        yield self.example(2, 2, 40000 * halves)
        yield self.example(3, 11, 200 * halves, heap="x")
        # A buffer for one block, which takes several pieces.
        yield self.example(3, 9, 520 * halves) | {"team": TeamMemory.local(3, WithBarriers.block_bytes)}

    def _typical_calls(self, ranks: int, width: int) -> Iterator[dict[str, Any]]:
        """Each rank has a residual of its own."""
        for call in examples.typical_calls(self.formula, width):
            yield self._in_team(call, TeamMemory.local(ranks), "residual")

    def _in_team(self, call: Mapping[str, Any], team: TeamMemory, *also_by_rank: str) -> dict[str, Any]:
        by_rank = {name: stacked(call[name], team.ranks) for name in (*self.per_rank, *also_by_rank) if name in call}
        return {**call, **by_rank, "team": team}


_definition = cache(TeamEpilogue)


def find_definition(name: str) -> TeamEpilogue | None:
    formula = formula_named(name, PREFIX)
    return None if formula is None else _definition(formula)


def definitions() -> Sequence[TeamEpilogue]:
    return [definition for name in _LISTED if (definition := find_definition(f"{PREFIX}_{name}"))]
