"""RMSNorm, and LayerNorm, which takes the variance of the centred values so that a large mean cancels nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.families.stages.base import F32, FLOATS, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Field, Input, Output, Scalar, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.operands import Operand, Unused

_KINDS = ("rms", "layer")
EPS = 1e-6


@dataclass(frozen=True)
class Norm(Stage):
    template = "stages/norm.j2"
    kind: str | None = None

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        if choices["norm"] not in (None, *_KINDS):
            raise unknown_name("norm", choices["norm"], _KINDS)
        return cls(input, output, choices["norm"])

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return [cls(input, output, kind) for kind in (None, *_KINDS)]

    @property
    def is_on(self) -> bool:
        return self.kind is not None

    @property
    def word(self) -> str:
        return f"{self.kind}norm" if self.kind else ""

    @property
    def statistics(self) -> int:
        return 2 if self.kind == "layer" else 1

    @property
    def fetched(self) -> Sequence[str]:
        return ("norm_weight", "norm_bias") if self.kind == "layer" else ("norm_weight",)

    def description(self) -> str:
        return "LayerNorm" if self.kind == "layer" else "RMSNorm"

    def operands(self) -> Iterator[Operand]:
        if self.kind is None:
            for name, default in {"norm_weight": None, "norm_bias": None, "norm_offset": 0, "eps": EPS}.items():
                yield Unused(name, f"{name} is given, but there is no norm", default=default)
            yield Unused("normed", "normed is given, but there is no norm", default=False)
            return
        yield Input("norm_weight", FLOATS, optional=True)
        if self.kind == "layer":
            yield Input("norm_bias", FLOATS, optional=True)
        else:
            yield Unused("norm_bias", 'norm_bias goes with norm="layer", and this is RMSNorm')
        yield Scalar("norm_offset", F32, 0)
        yield Scalar("eps", "f64", EPS)  # In f32, a tiny negative one would pass for 0.
        yield Output("normed", FLOATS, on_request=True)

    def fields(self) -> Sequence[Field]:
        return [Field.value(name, F32) for name in ("count", "eps", "norm_offset")]

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        eps, offset, normed = given["eps"], given["norm_offset"], given["normed"]
        if not 0 <= eps < 1e38:
            raise ArgumentError(f"eps is {eps:g}; it must be 0 or more, and finite in f32")
        if given["norm_weight"] is None and offset != 0:
            raise ArgumentError(f"norm_offset is {offset:g}, but there is no norm_weight to add it to")
        rows.arguments |= {"count": rows.width, "eps": eps, "norm_offset": offset}
        for name in self.fetched:
            rows.add_vector(name, given[name])
        if isinstance(normed, Tensor) and normed.element is not rows.working:
            raise ArgumentTypeError(f"normed holds {normed.element}; it must hold the working type, {rows.working}")
        if normed:
            rows.add_matrix("normed", None if normed is True else normed, rows.working)

    def twin(self, twin: Twin, t: Values) -> Values:
        count, eps = np.float32(t.low.shape[-1]), twin.scalar("eps", EPS)
        if self.kind == "layer":
            t = t - twin.row_sum(t).rising(lambda total: total / count)
        squares = twin.row_sum(abs(t).rising(np.square))
        t = twin.loosened(t * squares.falling(lambda total: 1 / np.sqrt(np.maximum(total, 0) / count + eps)), 8)
        if self.kind == "rms":
            t = twin.rounded_if_each(t)
        if twin.has("norm_weight"):
            t = t * (twin.matrix("norm_weight") + twin.scalar("norm_offset", 0))
        if twin.has("norm_bias"):
            t = t + twin.matrix("norm_bias")
        twin.outputs["normed"] = t
        return t

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        from torch.nn import functional

        weight = given["norm_weight"].float()
        if self.kind == "layer":
            return functional.layer_norm(t, t.shape[-1:], weight, given["norm_bias"].float(), EPS)
        return functional.rms_norm(t, t.shape[-1:], weight, EPS)

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        return {name: Tensor.dense(rows.working, (rows.width,)) for name in self.fetched}
