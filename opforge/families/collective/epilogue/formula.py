"""A team's epilogue by name, and the part of it that follows the all-reduce."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opforge.families.epilogue import formula as local
from opforge.families.epilogue.formula import Formula
from opforge.families.stages.allreduce import AllReduce
from opforge.families.stages.base import F32
from opforge.generator.elements import ElementType

PREFIX = "tile_allreduce"


def in_team(local_name: str) -> str:
    return PREFIX + local_name.removeprefix(local.PREFIX)


def epilogue_name(*choices: Any) -> str:
    """The operation that `team.epilogue` runs, from the choices of `opforge.epilogue`."""
    return in_team(local.operation_name(*choices))


def with_allreduce(formula: Formula, allreduce: AllReduce) -> Formula:
    return replace(formula, stages=(allreduce, *(stage for stage in formula.stages if stage not in allreduce.own)))


@dataclass(frozen=True, kw_only=True)
class OnSums(Formula):
    """It takes the ranks' f32 sums for x, and keeps the working type that x itself gives."""

    whole: Formula

    @staticmethod
    def of(whole: Formula) -> "OnSums":
        stages = tuple(replace(stage, input=F32) for stage in whole.stages)
        return OnSums(F32, whole.output, stages, whole.rounds_each, whole=whole)

    def working(self, elements: Mapping[str, ElementType]) -> ElementType:
        return self.whole.working(elements)
