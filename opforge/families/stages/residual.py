"""h = t + residual, rounded to the residual's type and stored. Later stages read that rounded h."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from opforge.errors import ArgumentTypeError
from opforge.families.stages.base import FLOATS, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Input, Output, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.operands import Operand, Unused


@dataclass(frozen=True)
class Residual(Stage):
    template = "stages/residual.j2"
    adds: bool = False

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        return cls(input, output, choices["has_residual"])

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return cls(input, output), cls(input, output, adds=True)

    @property
    def is_on(self) -> bool:
        return self.adds

    @property
    def word(self) -> str:
        return "residual" if self.adds else ""

    @property
    def fetched(self) -> Sequence[str]:
        return ("residual",)

    def description(self) -> str:
        return "plus residual, which is stored"

    def operands(self) -> Iterator[Operand]:
        if self.adds:
            yield Input("residual", FLOATS, by_keyword=True)
            yield Output("residual_out", FLOATS, may_be="residual")
        else:
            yield Unused("residual", "residual is given, and this operation's name has no residual stage")
            yield Unused("residual_out", "residual_out is given, but there is no residual to add")

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        out = given["residual_out"]
        if out is not None and out.element is not rows.working:
            raise ArgumentTypeError(f"residual_out holds {out.element}; it must hold {rows.working}, as residual does")
        rows.add_matrix("residual", given["residual"], rows.working)
        rows.add_matrix("residual_out", out, rows.working)

    def twin(self, twin: Twin, t: Values) -> Values:
        twin.outputs["residual_out"] = h = twin.rounded(twin.loosened(t) + twin.matrix("residual"))
        return h

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        h = (t + given["residual"]).to(given["residual"].dtype)
        given["residual_out"].copy_(h)
        return h.float()

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        return {"residual": Tensor.dense(rows.working, rows.shape)}
