"""An int8 or FP8 GEMM's scales: t * column_scale[j] * row_scale[i]."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.families.stages.base import FLOATS, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Input, Tensor
from opforge.generator.operands import Operand


@dataclass(frozen=True)
class Dequantise(Stage):
    template = "stages/dequantise.j2"

    @property
    def fetched(self) -> Sequence[str]:
        return ("column_scale",)

    def description(self) -> str:
        return "times column_scale and row_scale"

    def operands(self) -> Iterator[Operand]:
        yield Input("row_scale", FLOATS, optional=True)
        yield Input("column_scale", FLOATS, optional=True)

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        rows.add_vector("column_scale", given["column_scale"])
        if given["row_scale"] is not None:
            rows.add_number_for_each_row("row_scale", given["row_scale"])

    def twin(self, twin: Twin, t: Values) -> Values:
        if twin.has("column_scale"):
            t = t * twin.matrix("column_scale")
        if twin.has("row_scale"):
            t = t * twin.rows(twin.inputs["row_scale"].reshape(*twin.leading, 1))
        return t

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        return t * given["column_scale"] * given["row_scale"] if "row_scale" in given else t

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        if flags["scales"] == "none":
            return {}
        return {
            "row_scale": Tensor.dense("f32", (*rows.leading, 1)),
            "column_scale": Tensor.dense("f32", (rows.width,)),
        }
