"""What an axis reduction computes: its operator and types."""

from dataclasses import dataclass
from typing import Any

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.generator.elements import ELEMENT_TYPES, ElementType, element_type

# Input, accumulator and output. An input's first entry is its default.
_FLOATS = ("f16_f32_f16", "f16_f32_f32", "bf16_f32_bf16", "bf16_f32_f32", "f32_f32_f32", "f32_f64_f64", "f64_f64_f64")
_NUMBERS = (*_FLOATS, "s32_s32_s32", "s32_s64_s64", "s64_s64_s64")
_INDICES = ("f16_f32_s64", "bf16_f32_s64", "f32_f32_s64", "f64_f64_s64", "s32_s32_s64", "s64_s64_s64")
_OPERATORS = {
    **dict.fromkeys(("Sum", "Prod", "Max", "Min"), _NUMBERS),
    "Mean": _FLOATS,
    **dict.fromkeys(("ArgMax", "ArgMin"), _INDICES),
    **dict.fromkeys(("All", "Any"), ("bool_bool_bool",)),
    "AbsMax": _NUMBERS,
}


@dataclass(frozen=True)
class Formula:
    cuda_operator: str
    input: ElementType
    accumulator: ElementType
    output: ElementType

    @property
    def operator(self) -> str:
        return self.cuda_operator.lower()

    @property
    def name(self) -> str:
        return f"axis_reduce_{self.operator}_{self.input}_{self.accumulator}_{self.output}"

    @property
    def loaded(self) -> ElementType:
        """The type that x is read as. Any byte but 0 is true, where C++ takes a bool to hold 0 or 1."""
        return ELEMENT_TYPES["s8"] if self.input.category == "bool" else self.input

    @property
    def gives_index(self) -> bool:
        return self.operator.startswith("arg")

    @property
    def state_bytes(self) -> int:
        return 16 if self.gives_index else self.accumulator.size


FORMULAS = [
    Formula(operator, *(ELEMENT_TYPES[name] for name in types.split("_")))
    for operator, listed in _OPERATORS.items()
    for types in listed
]


def operation_name(dtype: Any, output: ElementType | None, operator: Any) -> str:
    """The operation that `opforge.reduce` runs."""
    element = element_type(dtype, "x")
    with_operator = [formula for formula in FORMULAS if formula.operator == operator]
    if not with_operator:
        raise unknown_name("operator", operator, map(str.lower, _OPERATORS))
    offered = [formula for formula in with_operator if formula.input is element]
    if not offered:
        known = ", ".join(dict.fromkeys(formula.input.name for formula in with_operator))
        raise ArgumentTypeError(f"x holds {element}; {operator} takes {known}")
    for formula in offered:
        if output in (None, formula.output):
            return formula.name
    known = " or ".join(formula.output.name for formula in offered)
    raise ArgumentTypeError(f"the output type is {output}; {operator} of {element} gives {known}")
