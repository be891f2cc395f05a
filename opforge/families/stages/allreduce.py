"""Each rank runs the first stages on its own operands, and the f32 results are added in rank order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opforge.errors import UnsupportedError
from opforge.families.stages.base import F32, Stage
from opforge.families.stages.dequantise import Dequantise
from opforge.families.stages.rows import Rows
from opforge.families.stages.total import Total
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Field, Input
from opforge.generator.elements import ElementType
from opforge.generator.operands import Operand


@dataclass(frozen=True)
class AllReduce(Stage):
    """It holds the stages before it, since a kernel runs those on several rows before it finishes any."""

    template = "stages/allreduce.j2"
    headers = (*Total.headers, *Dequantise.headers, "common/team.cuh")

    @cached_property
    def own(self) -> tuple[Stage, ...]:
        return Total(self.input, self.output), Dequantise(self.input, self.output)

    @cached_property
    def arrays(self) -> list[str]:
        return [operand.name for operand in self.operands() if isinstance(operand, Input)]

    def description(self) -> str:
        return "; ".join([*(stage.description() for stage in self.own), "added over the ranks, in their order"])

    def operands(self) -> Iterator[Operand]:
        for stage in self.own:
            for operand in stage.operands():
                yield replace(operand, per_rank=True) if isinstance(operand, Input) else operand

    def fields(self) -> Sequence[Field]:
        return [field for stage in self.own for field in stage.fields()]

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        for stage in self.own:
            stage.place(rows, given)

    def sent(self, rows: Rows) -> ElementType:
        """The type that crosses ranks. A 16-bit x that is neither summed nor scaled gives the same sum as it is."""
        return self.input if self.input.size == 2 and not self.changes_x(rows) else F32

    def changes_x(self, rows: Rows) -> bool:
        return "partitions" in rows.arguments or any(name in rows.tensors for name in self.arrays if name != "x")

    def twin(self, twin: Twin, t: Values) -> Values:
        """Its arrays have a first axis of ranks."""
        total = Values.of(np.zeros_like(t.low))
        for rank in range(len(twin.inputs["x"])):
            shares = {name: twin.inputs[name][rank] for name in self.arrays if twin.has(name)}
            on_rank = replace(twin, inputs={**twin.inputs, **shares})
            own = t
            for stage in self.own:
                own = stage.twin(on_rank, own)
            total += own
        return total

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        raise UnsupportedError("torch has no all-reduce among the ranks of one process")

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        """For one rank."""
        return {name: value for stage in self.own for name, value in stage.example(rows, flags).items()}
