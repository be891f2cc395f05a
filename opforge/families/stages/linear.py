"""t * alpha + bias"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.families.stages.base import F32, FLOATS, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Field, Input, Scalar, Tensor
from opforge.generator.operands import Operand


@dataclass(frozen=True)
class Linear(Stage):
    template = "stages/linear.j2"

    @property
    def fetched(self) -> Sequence[str]:
        return ("bias",)

    def description(self) -> str:
        return "times alpha, plus bias"

    def operands(self) -> Iterator[Operand]:
        yield Scalar("alpha", F32, 1, or_array=True)
        yield Input("bias", FLOATS, optional=True)

    def fields(self) -> Sequence[Field]:
        return Field.value("alpha", F32), Field.pointer("alpha_pointer", F32)

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        rows.add_scalar("alpha", given["alpha"])
        rows.add_vector("bias", given["bias"], may_be_by_row=True)

    def twin(self, twin: Twin, t: Values) -> Values:
        t = t * twin.scalar("alpha", 1)
        if twin.has("bias"):
            t = twin.loosened(t) + twin.matrix("bias")
        return twin.rounded_if_each(t)

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        t = t * given["alpha"] if "alpha" in given else t
        return t + given["bias"] if "bias" in given else t

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        shapes = {"n": (rows.width,), "m": (*rows.leading, 1)}
        return {"bias": Tensor.dense(rows.working, shapes[flags["bias"]])} if flags["bias"] in shapes else {}
