"""What a split-K operation computes: its types, and the stages that follow its linear combination."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.families.activations import Activation, activation_names, activations, find_activation
from opforge.families.stages.activation import Activate
from opforge.families.stages.base import Stage, headers_of
from opforge.families.stages.given_scale import GivenScale
from opforge.families.stages.total import Total
from opforge.generator.elements import ELEMENT_TYPES, ElementType, element_type

F32, F64 = ELEMENT_TYPES["f32"], ELEMENT_TYPES["f64"]
# Where two have the same workspace and output, `split_k_reduce` takes the first.
_TYPE_NAMES = (
    *("f32_f32_f16", "f32_f32_f32", "f32_f32_bf16", "f16_f32_f16", "f16_f32_f32", "f16_f16_f16"),
    *("bf16_f32_bf16", "bf16_f32_f32", "f64_f64_f64", "cf32_cf32_cf32", "cf64_cf64_cf64", "s32_s32_s32"),
    *(f"{workspace}_f32_{output}" for workspace in ("f32", "f16", "bf16") for output in ("e4m3", "e5m2", "s8")),
)
_TYPES = [[ELEMENT_TYPES[name] for name in names.split("_")] for names in _TYPE_NAMES]


@dataclass(frozen=True)
class Formula:
    workspace: ElementType
    accumulator: ElementType
    output: ElementType
    activation: Activation | None = None

    @property
    def epilogue(self) -> str | None:
        return self.activation.name if self.activation else None

    @property
    def types(self) -> str:
        return f"{self.workspace}_{self.accumulator}_{self.output}"

    @cached_property
    def name(self) -> str:
        return f"reduce_add_linear_combination{f'_{self.epilogue}' if self.epilogue else ''}_{self.types}"

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @cached_property
    def activate(self) -> Activate:
        return Activate(self.workspace, self.output, self.activation)

    @cached_property
    def given_scale(self) -> GivenScale:
        return GivenScale(self.workspace, self.output)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """They bring their own operands, fields, checks and arithmetic."""
        return self.activate, self.given_scale

    @property
    def headers(self) -> list[str]:
        return [*Total.headers, *headers_of(self.stages)]

    @property
    def saturates(self) -> bool:
        return self.output.size == 1

    @property
    def takes_weights(self) -> bool:
        return self.accumulator in (F32, F64)


@cache
def _formulas(activation: Activation | None) -> list[Formula]:
    offered = [types for types in _TYPES if activation is None or types[1].category == "real"]
    return [Formula(workspace, accumulator, output, activation) for workspace, accumulator, output in offered]


def formulas() -> list[Formula]:
    return [formula for activation in (None, *activations()) for formula in _formulas(activation)]


def operation_name(dtype: Any, output: ElementType | None, activation: Any) -> str:
    """The operation that `split_k_reduce` runs."""
    workspace = element_type(dtype, "workspace")
    output = output or workspace
    function = find_activation(activation)
    if activation is not None and function is None:
        raise unknown_name("activation", activation, activation_names())
    offered = [formula for formula in _formulas(function) if formula.workspace is workspace]
    if not offered:
        known = ", ".join(dict.fromkeys(formula.workspace.name for formula in _formulas(function)))
        taker = "split_k_reduce" if activation is None else f"the activation {activation}"
        raise ArgumentTypeError(f"workspace holds {workspace}; {taker} takes {known}")
    for formula in offered:
        if formula.output is output:
            return formula.name
    known = ", ".join(dict.fromkeys(formula.output.name for formula in offered))
    raise ArgumentTypeError(f"the output type is {output}; a workspace of {workspace} gives {known}")
