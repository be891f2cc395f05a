"""The cast-transposes, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opforge.families.cast_transpose import call, choice, entries, examples, names, operands, plan, reference
from opforge.families.cast_transpose.configurations import Configuration, configurations
from opforge.families.cast_transpose.formula import GIVEN, SQUARE, VECTOR, Formula
from opforge.families.cast_transpose.problem import CastProblem
from opforge.generator import Choice, Definition, Entry, Operands, Plan, Target, TVTiler
from opforge.generator.contract import size_class
from opforge.generator.interval import Tolerance

_CORE = (
    "cast_transpose_bf16_e4m3",
    "cast_transpose_dbias_dgelu_tanh_bf16_e4m3",
    "quantize_transpose_square_blockwise_bf16_e4m3",
    "quantize_transpose_vector_blockwise_bf16_e4m3",
)


class CastTranspose(Definition):
    template = "cast_transpose.cu.j2"
    band = entries.BAND
    finish_tile = entries.FINISH_TILE
    sweep_threads = entries.SWEEP_THREADS

    def __init__(self, formula: Formula, sampled: bool) -> None:
        self.formula = formula
        self.name = formula.name
        self.description = formula.description
        self.sampled = sampled
        self.core = self.name in _CORE
        self.elements = (formula.input, formula.output, *([formula.rule.element] if formula.rule else []))
        self.configurations = configurations(formula)
        self.example = partial(examples.example, formula)
        self.reference = partial(reference.reference, formula)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(entries.entries(self.formula, configuration).values())

    def entry_named(self, configuration: Configuration, name: str) -> Entry | None:
        return entries.entry_named(self.formula, configuration, name)

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return configuration.tilers

    def refusal(self, configuration: Configuration, problem: CastProblem) -> str | None:
        if configuration.halo and problem.grouping:
            return "it takes one matrix, not groups"
        if configuration.halo:
            return "it needs rows of adjacent elements, at one stride from each other" if problem.is_strided else None
        if configuration.vector > 1 and not problem.packs_rows(configuration.vector):
            return f"it loads {configuration.vector} elements at once, which the address, width or strides do not allow"
        if problem.is_turned and self.formula.dbias and configuration.columns < entries.BAND:
            return f"dbias of a transposed x needs tiles of {entries.BAND} columns"
        return None

    def choose(self, problem: CastProblem, target: Target) -> Choice:
        able = [each for each in self.configurations if not self.refusal(each, problem)]
        return choice.choose(self.formula, able, problem, target)

    def plan(self, configuration: Configuration, problem: CastProblem, target: Target) -> Plan:
        return plan.plan(self.formula, configuration, problem, target)

    def problem_class(self, problem: CastProblem) -> str:
        widest = max(c.vector for c in self.configurations if not c.halo and not self.refusal(c, problem))
        outputs = "+".join(name for name in ("out", "out_t") if name in problem.views)
        name = f"{problem.layout} v{widest} {outputs} m<={size_class(problem.m)} n<={size_class(problem.n)}"
        if problem.grouping:
            name += f" {problem.grouping}<={size_class(problem.groups)}"
        return f"{name} turned" if problem.is_turned and self.formula.dbias else name

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(self.formula, inputs, peer)

    def flops(self, problem: CastProblem) -> int:
        """The multiplications by a scale."""
        scales_twice = self.formula.block and self.formula.scaling is not SQUARE
        return problem.elements * self.formula.tiles_per_block * (2 if scales_twice else 1)

    def condition(self, name: str, values: np.ndarray, problem: CastProblem) -> None:
        examples.condition(name, values, problem)

    def flag_values(self, problem: CastProblem) -> Mapping[str, Any]:
        return examples.flag_values(self.formula, problem)

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        # Groups have kernels of their own, which differ little between the many forms that these scalings have.
        has_many_forms = self.formula.scaling in (GIVEN, SQUARE, VECTOR) and not self.formula.is_gate
        has_halo = any(each.halo for each in self.configurations)
        return examples.check_calls(self.formula, has_halo=has_halo, covers_groups=self.core or not has_many_forms)

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if not provider.startswith("torch"):
            return super().peer(provider)
        from opforge.families.cast_transpose import libraries  # It imports torch.

        return (libraries.blockwise if self.formula.block else libraries.per_tensor)(self.formula)


class PerTensor(CastTranspose):
    @cached_property
    def operands(self) -> Operands:
        return operands.per_tensor(self.formula)

    def make_problem(self, **given: Any) -> CastProblem:
        return call.per_tensor(self.formula, given)


class Blockwise(CastTranspose):
    @cached_property
    def operands(self) -> Operands:
        return operands.blockwise(self.formula)

    def make_problem(self, **given: Any) -> CastProblem:
        return call.blockwise(self.formula, given)


@cache
def _definition(formula: Formula, sampled: bool) -> CastTranspose:
    return (Blockwise if formula.block else PerTensor)(formula, sampled)


def definitions() -> Sequence[CastTranspose]:
    return [_definition(formula, sampled) for formula, sampled in names.listed().items()]


def find_definition(name: str) -> CastTranspose | None:
    formula = names.formula_named(name)
    return None if formula is None else _definition(formula, True)
