"""An activation from the table. A gate multiplies the function of a row's left half by its right half."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.families.activations import Activation, activation_names, find_activation
from opforge.families.stages.base import F32, Stage
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values, given_scalar
from opforge.families.torch_activations import in_torch
from opforge.generator import Field, Scalar
from opforge.generator.elements import ElementType
from opforge.generator.operands import Operand, Unused

# With the values that the profiler gives them.
_PARAMETERS = {"negative_slope": 0.1, "lower_bound": -1.5, "upper_bound": 6.0}


@dataclass(frozen=True)
class Activate(Stage):
    template = "stages/activation.j2"
    headers = ("common/activations.cuh",)
    function: Activation | None = None

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        name = choices["activation"]
        if name is not None and name not in activation_names():
            raise unknown_name("activation", name, activation_names())
        return cls(input, output, name and find_activation(name))

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return [cls(input, output, function) for function in (None, *map(find_activation, activation_names()))]

    @property
    def is_on(self) -> bool:
        return self.function is not None

    @property
    def word(self) -> str:
        return self.function.name if self.function else ""

    @property
    def halves(self) -> int:
        return 2 if self.function and self.function.gated else 1

    @property
    def is_exact(self) -> bool:
        return self.function is None or self.function.exact

    @property
    def real(self) -> ElementType:
        """The type that the function works in."""
        return self.input if self.input.name == "f64" else F32

    @property
    def defaults(self) -> Mapping[str, float]:
        return self.function.parameters if self.function else {}

    def description(self) -> str:
        return self.word

    def operands(self) -> Iterator[Operand]:
        for name in _PARAMETERS:
            if name in self.defaults:
                yield Scalar(name, self.real, None)
            else:
                owner = f"the activation {self.word}" if self.function else "a call with no activation"
                yield Unused(name, f"{name} is not a parameter of {owner}", ArgumentTypeError)

    def fields(self) -> Sequence[Field]:
        return [Field.value(name, self.real) for name in self.defaults]

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        if rows.width % self.halves:
            raise ArgumentError(f"{rows.input_name} has width {rows.width}; {self.word} needs an even one, to halve")
        rows.width //= self.halves
        rows.arguments |= _checked_parameters(self.defaults, given)

    def twin(self, twin: Twin, t: Values) -> Values:
        width = t.low.shape[-1] // self.halves
        result = twin.rounded_if_each(self._activated(twin, t[..., :width]))
        return twin.rounded_if_each(result * t[..., width:]) if self.halves == 2 else result

    def true_value(self, x: np.ndarray, inputs: Mapping[str, Any]) -> np.ndarray:
        """Of the function, before any gate's product. A smooth one's is in float64."""
        assert self.function
        dtype = self.real.dtype
        parameters = {name: given_scalar(inputs, name, default, dtype) for name, default in self.defaults.items()}
        return np.asarray(self.function.reference(x.astype(dtype if self.is_exact else np.float64), **parameters))

    def error(self, true: np.ndarray) -> np.ndarray:
        """How far a result may lie from the true value. A peer's exact function may round in another order."""
        assert self.function
        dtype = self.real.dtype
        return (self.function.error_bound(dtype) or 2 * float(np.finfo(dtype).eps)) * (1 + abs(true))

    def _activated(self, twin: Twin, t: Values) -> Values:
        assert self.function
        true = self.true_value(t.low, twin.inputs)
        if twin.aim == "reference" or (self.is_exact and twin.aim == "kernel"):
            return Values.of(true)
        error = self.error(true)
        if not t.is_exact:
            error += (t.high - t.low) * self.function.steepest(abs(t).high)
        error = np.where(np.isfinite(true), error, 0)
        return Values((true - error).astype(np.float32), (true + error).astype(np.float32))

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        return in_torch(self.function)(t, **{name: given[name] for name in self.defaults})

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        rows.width //= self.halves
        return {name: _PARAMETERS[name] for name in self.defaults}


def _checked_parameters(defaults: Mapping[str, float], given: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: default if given[name] is None else given[name] for name, default in defaults.items()}
    if not values.get("lower_bound", 0) <= values.get("upper_bound", 0):
        raise ArgumentError(
            f"lower_bound is {values['lower_bound']:g}; it must be at most upper_bound, {values['upper_bound']:g}"
        )
    return values
