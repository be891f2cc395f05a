"""What a split-K operation computes: its types and its epilogue."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.families.activations import ACTIVATIONS, GATED, Activation
from opforge.generator.elements import ELEMENT_TYPES, ElementType, element_type

F32, F64 = ELEMENT_TYPES["f32"], ELEMENT_TYPES["f64"]
# Where two have the same workspace and output, `split_k_reduce` takes the first.
_TYPES = (
    *("f32_f32_f16", "f32_f32_f32", "f32_f32_bf16", "f16_f32_f16", "f16_f32_f32", "f16_f16_f16"),
    *("bf16_f32_bf16", "bf16_f32_f32", "f64_f64_f64", "cf32_cf32_cf32", "cf64_cf64_cf64", "s32_s32_s32"),
    *(f"{workspace}_f32_{output}" for workspace in ("f32", "f16", "bf16") for output in ("e4m3", "e5m2", "s8")),
)


@dataclass(frozen=True)
class Formula:
    workspace: ElementType
    accumulator: ElementType
    output: ElementType
    epilogue: str | None = None

    @property
    def types(self) -> str:
        return f"{self.workspace}_{self.accumulator}_{self.output}"

    @property
    def name(self) -> str:
        return f"reduce_add_linear_combination{f'_{self.epilogue}' if self.epilogue else ''}_{self.types}"

    @property
    def gated(self) -> bool:
        return self.epilogue in GATED

    @property
    def activation(self) -> Activation | None:
        return None if self.epilogue is None else (GATED if self.gated else ACTIVATIONS)[self.epilogue]

    @property
    def real(self) -> ElementType:
        """The type that the activation works in."""
        return F64 if self.accumulator is F64 else F32

    @property
    def saturates(self) -> bool:
        return self.output.size == 1

    @property
    def takes_weights(self) -> bool:
        return self.accumulator in (F32, F64)


@cache
def _formulas(epilogue: str | None) -> list[Formula]:
    every = [
        Formula(ELEMENT_TYPES[w], ELEMENT_TYPES[a], ELEMENT_TYPES[o], epilogue)
        for w, a, o in (t.split("_") for t in _TYPES)
    ]
    return [formula for formula in every if epilogue is None or formula.accumulator.category == "real"]


def formulas() -> list[Formula]:
    return [formula for epilogue in (None, *GATED, *ACTIVATIONS) for formula in _formulas(epilogue)]


def operation_name(dtype: Any, output: ElementType | None, activation: Any) -> str:
    """The operation that `split_k_reduce` runs."""
    workspace = element_type(dtype, "workspace")
    output = output or workspace
    if activation is not None and activation not in (names := [*ACTIVATIONS, *GATED]):
        raise unknown_name("activation", activation, names)
    offered = [formula for formula in _formulas(activation) if formula.workspace is workspace]
    if not offered:
        known = ", ".join(dict.fromkeys(formula.workspace.name for formula in _formulas(activation)))
        taker = "split_k_reduce" if activation is None else f"the activation {activation}"
        raise ArgumentTypeError(f"workspace holds {workspace}; {taker} takes {known}")
    for formula in offered:
        if formula.output is output:
            return formula.name
    known = ", ".join(dict.fromkeys(formula.output.name for formula in offered))
    raise ArgumentTypeError(f"the output type is {output}; a workspace of {workspace} gives {known}")
