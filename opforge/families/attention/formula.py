"""A merge's types, and its name."""

from dataclasses import dataclass
from typing import Any

from opforge.errors import ArgumentTypeError
from opforge.generator.elements import ElementType, element_type

# Each type, and CUDA's type for two of them.
_PAIRS = {"f32": "float2", "f16": "__half2", "bf16": "__nv_bfloat162"}


@dataclass(frozen=True)
class Formula:
    values: ElementType
    output: ElementType

    @property
    def name(self) -> str:
        return f"attention_merge_{self.values}_f32_{self.output}"

    @property
    def two_outputs(self) -> str:
        return _PAIRS[self.output.name]


FORMULAS = [Formula(element_type(values), element_type(output)) for values in _PAIRS for output in _PAIRS]


def operation_name(dtype: Any, output: ElementType | None) -> str:
    """The operation that `opforge.merge_attention` runs."""
    values = element_type(dtype, "values")
    output = output or values
    if values.name not in _PAIRS:
        raise ArgumentTypeError(f"values holds {values}; merge_attention takes {', '.join(_PAIRS)}")
    if output.name not in _PAIRS:
        raise ArgumentTypeError(f"the output type is {output}; merge_attention gives {', '.join(_PAIRS)}")
    return Formula(values, output).name
