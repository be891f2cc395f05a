"""The conversion to a one-byte type by a scale that the caller gives, with amax and saturation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from opforge.families.quantise import largest, magnitudes, saturate
from opforge.families.stages.base import F32, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Field, Scalar, Tensor, Updated
from opforge.generator.operands import Operand, Unused


@dataclass(frozen=True)
class GivenScale(Stage):
    """A wider output takes no scale, and is only rounded."""

    template = "stages/quantise.j2"
    headers: ClassVar[Sequence[str]] = ("common/quantise.cuh",)

    @property
    def saturates(self) -> bool:
        return self.output.size == 1

    @property
    def is_on(self) -> bool:
        return self.saturates

    @property
    def is_given(self) -> bool:
        return self.saturates

    @property
    def limit(self) -> float:
        return largest(self.output)

    def description(self) -> str:
        return f"times scale, as {self.output}" if self.saturates else f"as {self.output}"

    def operands(self) -> Iterator[Operand]:
        if self.saturates:
            yield Scalar("scale", F32, None, or_array=True)
            yield Updated("amax", F32, single=True)
        else:
            reason = f"the output is {self.output}; scale and amax go with e4m3, e5m2 and s8 outputs"
            yield from (Unused(name, f"{name} is given, but {reason}") for name in ("scale", "amax"))

    def fields(self) -> Sequence[Field]:
        if not self.is_given:
            return ()
        return Field.pointer("scale_pointer", F32), Field.pointer("amax", F32, writable=True), Field.value("scale", F32)

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        if not self.is_given:
            return
        rows.add_scalar("scale", 1 if given["scale"] is None else given["scale"])
        rows.arguments["amax"] = None if given["amax"] is None else "amax"
        if given["amax"] is not None:
            rows.tensors["amax"] = given["amax"]

    def converted(self, values: np.ndarray, scale: Any) -> np.ndarray:
        """The twin of `quantised` in common/quantise.cuh."""
        return saturate(values * scale, self.output) if self.saturates else values.astype(self.output.dtype)

    def twin(self, twin: Twin, t: Values) -> Values:
        twin.outputs["amax"] = abs(t).rising(lambda end: magnitudes(end).max(-1, keepdims=True, initial=0))
        return t * twin.scalar("scale", 1)

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        from opforge.families.stages.torch_scales import saturated

        if not self.is_given:
            return t
        given["amax"].copy_(given["amax"].maximum(t.abs().max()))
        return saturated(t * given["scale"], self.output)

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        return {"scale": 24.0, "amax": Tensor.dense(F32, (1,))} if self.is_given else {}
