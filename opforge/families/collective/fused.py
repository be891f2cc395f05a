"""A split-K reduction whose partitions lie on several ranks: local sums, all-reduce and epilogue in one kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.families import split_k
from opforge.families.collective.base import TEAM_FIELDS, Collective, CollectiveProblem, on_every_rank, one_rank
from opforge.families.collective.configurations import EXCHANGES, Exchange, WithBarriers
from opforge.families.collective.heap import example_team, offsets_in_heap, with_places
from opforge.families.split_k import arguments, examples, plan, reference
from opforge.families.split_k.formula import F32, Formula, formulas
from opforge.families.split_k.problem import SplitKProblem
from opforge.generator import Entry, Field, Operands, Parameters, Plan, Target, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.interval import Tolerance
from opforge.generator.operands import TeamOperand
from opforge.generator.team import TeamMemory

_PER_RANK = ("workspace", "weights", "out")
_VECTOR = 4


@dataclass(frozen=True)
class FusedProblem(CollectiveProblem):
    own: SplitKProblem


def fused_name(dtype: Any, output: ElementType | None, activation: Any) -> str:
    """The operation that `team.split_k_reduce` runs."""
    name = split_k.operation_name(dtype, output, activation)
    for definition in definitions():
        if definition.formula.name == name:
            return definition.name
    raise ArgumentTypeError(f"workspace holds {dtype}; a team's split_k_reduce takes f32, f16 or bf16")


class Fused(Collective):
    template = "collective/split_k.cu.j2"
    configurations = EXCHANGES
    element, pattern = F32, "split_k"
    resident_eager_threads = 384  # Each holds every rank's letter, and the epilogue would spill.

    def __init__(self, formula: Formula, sampled: bool) -> None:
        self.formula, self.sampled = formula, sampled
        self.name = formula.name.replace("reduce_add_linear_combination", "tile_split_k_allreduce")
        self.core = self.name == "tile_split_k_allreduce_f32_f32_bf16"
        self.elements, self.slots_per_run = (formula.workspace, formula.output), 1 + formula.gated
        self.description = f"each rank's out = {formula.name}, over the partitions of all ranks"

    @cached_property
    def operands(self) -> Operands:
        return Operands(*arguments.operands(self.formula, per_rank=True), TeamOperand())

    def make_problem(self, **given: Any) -> FusedProblem:
        team = given.pop("team")
        pitches: dict[str, int] = {}
        shares = {name: one_rank(name, given[name], team, pitches) for name in _PER_RANK}
        own = arguments.make_problem(self.formula, **given | shares)
        if given["out"] is None:
            given["out"] = on_every_rank(own.tensors["out"], team)
            shares["out"] = one_rank("out", given["out"], team, pitches)
            own = arguments.make_problem(self.formula, **given | shares)
        tensors = {name: given[name] for name in own.tensors} | {"team": team}
        action = with_places(self.name, offsets_in_heap(team, {"workspace": given["workspace"]}))
        # Every rank must go through its outputs in the same order, whatever its layout.
        return FusedProblem(tensors, team, action, shares["out"].shape, pitches, replace(own, row_major=True))

    def entries(self, configuration: Exchange) -> Sequence[Entry]:
        return [
            self._entry(Entry(name, "", p, configuration.threads), configuration)
            for name, p in _parameters(self.formula).items()
        ]

    def plan(self, configuration: Exchange, problem: FusedProblem, target: Target) -> Plan:
        own = problem.own
        packs = own.widest_load >= _VECTOR and own.elements < 2**31 and not own.entry(_VECTOR).endswith("strided")
        name = "weighted_" * ("weights" in own.tensors) + ("rows" if packs else "strided")
        entry = next(entry for entry in self.entries(configuration) if entry.name == name)
        return self._plan(entry, configuration, problem, target, plan.arguments(self.formula, own))

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        """For a local team."""
        expected = reference.reference(self.formula, self._as_one_rank(inputs))
        return expected | {"out": np.broadcast_to(expected["out"], (len(inputs["workspace"]), *expected["out"].shape))}

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(self.formula, self._as_one_rank(inputs), peer)

    def _as_one_rank(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The call whose partitions are the ranks' sums."""
        workspace, weights, axis = inputs["workspace"], inputs.get("weights"), inputs.get("axis", 0)
        plain_sum = replace(self.formula, output=F32, activation=None)
        sums = np.empty((len(workspace), *np.delete(workspace.shape[1:], axis)), np.float32)
        for rank, own in enumerate(workspace):
            call = {"workspace": own, "axis": axis, "weights": None if weights is None else weights[rank]}
            sums[rank] = reference.reference(plain_sum, call)["out"]
        return {**inputs, "workspace": sums, "axis": 0, "weights": None}

    def example(self, ranks: int, m: int, n: int, partitions: int, heap: str = "none", **others: Any) -> dict[str, Any]:
        call = examples.example(self.formula, m, n, partitions, **others)
        team = example_team(ranks, heap, "workspace")
        return call | {name: on_every_rank(call[name], team) for name in self.per_rank if name in call} | {"team": team}

    def flag_values(self, problem: Any) -> Mapping[str, Any]:
        flags = dict(super().flag_values(problem))
        return flags | {"n": flags["n"] * self.slots_per_run, "partitions": problem.own.partitions}

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        yield self.example(2, 0, 8, 4)
        yield self.example(8, 2, 16, 0, beta=0.7)
        yield self.example(4, 3, 706, 11, alpha=1.3, bias="m")
        yield self.example(2, 7, 80, 9, weights="mk", bias="n")
        yield self.example(3, 5, 2000, 2, beta=0.7) | {"team": TeamMemory.local(3, WithBarriers.block_bytes)}
        turned = Tensor(self.formula.workspace, (2, 3, 5, 6), (100, 30, 1, 5), self.formula.workspace.size)
        yield self.example(2, 5, 6, 3, weights="km") | {"workspace": turned}


@cache
def _parameters(formula: Formula) -> dict[str, Parameters]:
    added = [*TEAM_FIELDS, *(Field.value(f"{name}_pitch", "s64") for name in _PER_RANK)]
    general = {
        name: entry.parameters
        for name, entry in plan.entries(formula, 0).items()
        if entry.parameters.traits["kGeneral"]
    }
    return {name: Parameters(p.name, [*p.fields, *added], p.traits) for name, p in general.items()}


_definition = cache(Fused)


def definitions() -> Sequence[Fused]:
    """The sample has each epilogue once or more, and each triple of types about as often."""
    listed = [formula for formula in formulas() if formula.accumulator is F32]
    return [_definition(formula, number % 11 == 0) for number, formula in enumerate(listed)]
