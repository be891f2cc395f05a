"""The split-K operations, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opforge.families.split_k import arguments, choice, examples, libraries, plan, reference
from opforge.families.split_k.configurations import Configuration, configurations
from opforge.families.split_k.cutlass import Cutlass
from opforge.families.split_k.formula import Formula, formulas
from opforge.families.split_k.problem import SplitKProblem
from opforge.generator import Choice, Definition, Entry, Operands, Plan, Target, TVTiler
from opforge.generator.contract import size_class
from opforge.generator.interval import Tolerance


class SplitK(Definition):
    template = "split_k.cu.j2"

    def __init__(self, formula: Formula, sampled: bool) -> None:
        self.sampled = sampled
        self.formula, self.name = formula, formula.name
        self.elements = (formula.workspace, formula.accumulator, formula.output)
        self.configurations = configurations(formula.workspace.size, formula.output.size, formula.gated)
        self.core = not (formula.epilogue or formula.saturates)
        self.example = partial(examples.example, formula)
        value = "alpha * sum_k workspace[k] + beta * source + bias"
        value = f"{formula.epilogue}({value})" if formula.epilogue else value
        self.description = (
            f"out = {formula.output}({f'scale * ({value})' if formula.saturates else value}), "
            f"with {formula.workspace} partitions added in index order in {formula.accumulator}"
        )

    @cached_property
    def operands(self) -> Operands:
        return Operands(*arguments.operands(self.formula))

    def make_problem(self, **operands: Any) -> SplitKProblem:
        return arguments.make_problem(self.formula, **operands)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(plan.entries_of(self.formula, configuration).values())

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return configuration.tilers

    def refusal(self, configuration: Configuration, problem: SplitKProblem) -> str | None:
        if problem.elements and configuration.vector > problem.widest_load:
            return (
                f"it loads {configuration.vector} elements at once, "
                f"and the address, width and strides of these arrays allow {problem.widest_load}"
            )
        return None

    def choose(self, problem: SplitKProblem, target: Target) -> Choice:
        return choice.choose(self.configurations, problem, target)

    def plan(self, configuration: Configuration, problem: SplitKProblem, target: Target) -> Plan:
        return plan.plan(self.formula, configuration, problem)

    def problem_class(self, problem: SplitKProblem) -> str:
        return (
            f"{problem.entry(problem.widest_load)} v{problem.widest_load} "
            f"elements<={size_class(problem.elements)} partitions<={size_class(problem.partitions)}"
        )

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        return reference.reference(self.formula, inputs)

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(self.formula, inputs, peer)

    def flag_values(self, problem: SplitKProblem) -> Mapping[str, Any]:
        return examples.flag_values(self.formula, problem)

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        return examples.check_calls(self.formula)

    def flops(self, problem: SplitKProblem) -> int:
        """Of the linear part."""
        add, multiply = (2, 6) if self.formula.accumulator.category == "complex" else (1, 1)
        adds = problem.partitions + 1 + ("bias" in problem.tensors)
        multiplies = 1 + ("source" in problem.tensors) + problem.partitions * ("weights" in problem.tensors)
        return problem.elements * (1 + self.formula.gated) * (adds * add + multiplies * multiply)

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if provider == "cutlass":
            return self._cutlass
        return libraries.with_cupy(self.formula) if provider == "cupy" else libraries.with_torch(self.formula)

    @cached_property
    def _cutlass(self) -> Definition:
        return Cutlass(self, self.formula)


_definition = cache(SplitK)


def definitions() -> Sequence[SplitK]:
    return [_definition(formula, _is_sampled(number, formula)) for number, formula in enumerate(formulas())]


def _is_sampled(number: int, formula: Formula) -> bool:
    """The first activations meet every triple of types, which leaves two triples enough for each further one."""
    return not (formula.activation and formula.activation.replaceable) or number % 10 == 0
