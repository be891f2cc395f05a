"""What an epilogue computes: its types and its stages, and the name that stands for them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.families.stages import STAGES
from opforge.families.stages.activation import Activate
from opforge.families.stages.base import F32, FLOATS, Stage
from opforge.families.stages.quantise import NVFP4, Quantise, block_length
from opforge.generator.elements import E2M1, ELEMENT_TYPES, ElementType, element_type

PREFIX = "reduce_add_linear_combination"
INPUTS = (*FLOATS, ELEMENT_TYPES["s32"])
OUTPUTS = (*FLOATS, *(ELEMENT_TYPES[name] for name in ("e4m3", "e5m2", "e2m1", "s8")))
_ROUNDINGS = ("once", "each")


@dataclass(frozen=True)
class Formula:
    input: ElementType
    output: ElementType
    stages: tuple[Stage, ...]
    rounds_each: bool = False

    @property
    def words(self) -> list[str]:
        words = [stage.word for stage in self.stages if stage.word] + ["each"] * self.rounds_each
        # With an activation at most, the name would be a split-K operation's.
        is_distinct = self.rounds_each or any(stage.word for stage in self.after_gate)
        return words if is_distinct else [*words, "epilogue"]

    @property
    def types(self) -> str:
        return f"{self.input}_{F32 if self.input.category == 'real' else self.input}_{self.output}"

    @property
    def name(self) -> str:
        return "_".join([PREFIX, *self.words, self.types])

    @cached_property
    def active(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_on]

    @cached_property
    def up_to_gate(self) -> list[Stage]:
        last = next(place for place, stage in enumerate(self.stages) if isinstance(stage, Activate))
        return [stage for stage in self.stages[: last + 1] if stage.is_on]

    @property
    def after_gate(self) -> list[Stage]:
        return self.active[len(self.up_to_gate) :]

    @property
    def quantise(self) -> Quantise:
        return next(stage for stage in self.stages if isinstance(stage, Quantise))

    @property
    def halves(self) -> int:
        return max(stage.halves for stage in self.stages)

    @property
    def statistics(self) -> int:
        return sum(stage.statistics for stage in self.active)

    def first_statistic(self, stage: Stage) -> int:
        return sum(earlier.statistics for earlier in self.active[: self.active.index(stage)])

    @cached_property
    def fetched(self) -> dict[str, int]:
        """The inputs that lie along the row, and the halves that each has."""
        return {name: self.halves if stage in self.up_to_gate else 1 for stage in self.active for name in stage.fetched}

    def working(self, elements: Mapping[str, ElementType]) -> ElementType:
        """The working type, from the types of the arrays that a call has."""
        return _working(self.input, self.output, elements.get("residual") or elements.get("norm_weight"))


def _working(input: ElementType, output: ElementType | None, of_operand: ElementType | None) -> ElementType:
    if of_operand in FLOATS:
        return of_operand
    if output is not None and output.size == 2:
        return output
    return input if input.category == "real" else F32


def operation_name(
    dtype: Any, output: ElementType | None, residual: Any, norm_weight: Any, rounding: Any, *variant: Any
) -> str:
    """The operation that `opforge.epilogue` runs. `residual` and `norm_weight` are their types, or None."""
    return chosen_formula(dtype, output, residual, norm_weight, rounding, *variant).name


def chosen_formula(
    dtype: Any,
    output: ElementType | None,
    residual: Any,
    norm_weight: Any,
    rounding: Any,
    activation: Any,
    norm: Any,
    block: Any,
) -> Formula:
    input = element_type(dtype, "x")
    if input not in INPUTS:
        raise ArgumentTypeError(f"x holds {input}; it must hold one of {', '.join(map(str, INPUTS))}")
    if output is None and block_length(block) == NVFP4:
        output = E2M1
    if output is None:
        name, of_operand = ("norm_weight", norm_weight) if residual is None else ("residual", residual)
        output = _working(input, None, None if of_operand is None else element_type(of_operand, name))
    if output not in OUTPUTS:
        raise ArgumentTypeError(f"the output type is {output}; it must be one of {', '.join(map(str, OUTPUTS))}")
    if rounding not in _ROUNDINGS:
        raise unknown_name("rounding", rounding, _ROUNDINGS)
    choices = {"activation": activation, "has_residual": residual is not None, "norm": norm, "block": block}
    return Formula(input, output, tuple(kind.chosen(input, output, **choices) for kind in STAGES), rounding == "each")


def formula_named(name: str, prefix: str = PREFIX) -> Formula | None:
    middle, *types = name.removeprefix(prefix).rsplit("_", 3)
    if not name.startswith(prefix) or len(types) < 3:
        return None
    input, _, output = map(ELEMENT_TYPES.get, types)
    if input not in INPUTS or output not in OUTPUTS:
        return None
    for stages in _stages_that_begin(middle, input, output, ()):
        for rounds_each in (False, True):
            formula = Formula(input, output, stages, rounds_each)
            if formula.name.removeprefix(PREFIX) == name.removeprefix(prefix):
                return formula
    return None


def _stages_that_begin(
    words: str, input: ElementType, output: ElementType, earlier: tuple[Stage, ...]
) -> Iterator[tuple[Stage, ...]]:
    if len(earlier) == len(STAGES):
        yield earlier
        return
    for stage in STAGES[len(earlier)].variants(input, output):
        own = f"_{stage.word}" if stage.word else ""
        if words.startswith(own):
            yield from _stages_that_begin(words.removeprefix(own), input, output, (*earlier, stage))
