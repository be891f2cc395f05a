"""The attention merges, under the family contract."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from opforge.families.attention import choice, plan, reference
from opforge.families.attention.configurations import Configuration, configurations
from opforge.families.attention.formula import FORMULAS, Formula
from opforge.families.attention.problem import MergeProblem, make_problem, operands
from opforge.generator import Choice, Definition, Entry, Operands, Plan, Target, Tensor, TVTiler, element_type
from opforge.generator.contract import size_class
from opforge.generator.interval import Tolerance

_CORE = ("attention_merge_bf16_f32_bf16", "attention_merge_f32_f32_f16")


class AttentionMerge(Definition):
    template = "attention_merge.cu.j2"

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.name = formula.name
        self.core = formula.name in _CORE
        self.description = f"out = sum(softmax(lse) * values) over splits, in f32, as {formula.output}; and their lse"
        self.elements = (formula.values, formula.output)
        self.configurations = configurations(formula.values.size)

    @cached_property
    def operands(self) -> Operands:
        return operands(self.formula)

    def make_problem(self, **operands: Any) -> MergeProblem:
        return make_problem(self.formula, **operands)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(plan.entries(self.formula, configuration).values())

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return configuration.tilers

    def refusal(self, configuration: Configuration, problem: MergeProblem) -> str | None:
        for name, vector in (("values", configuration.vector), ("out", configuration.output_vector)):
            if not problem.aligns(name, vector):
                return f"it takes {vector} elements of {name} at once, which its width, strides or address rule out"
        return None

    def choose(self, problem: MergeProblem, target: Target) -> Choice:
        return choice.choose(self.configurations, problem, target)

    def plan(self, configuration: Configuration, problem: MergeProblem, target: Target) -> Plan:
        return plan.plan(self.formula, configuration, problem)

    def problem_class(self, problem: MergeProblem) -> str:
        layout = f"{'lean' if plan.has_lean_layout(problem) else 'strided'} v{problem.widest_access}"
        sizes = {"rows": problem.rows, "splits": problem.splits.extent, "width": problem.columns.extent}
        return " ".join([layout, *(f"{name}<={size_class(extent)}" for name, extent in sizes.items())])

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        return reference.reference(self.formula.output.dtype, inputs)

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(inputs, expected, peer)

    def flops(self, problem: MergeProblem) -> int:
        return 2 * problem.tensors["values"].size

    def example(
        self, tokens: int, splits: int, heads: int, head_dim: int, base: str = "e", outermost: str = "splits"
    ) -> Mapping[str, Any]:
        shape = (splits, tokens, heads) if outermost == "splits" else (tokens, splits, heads)
        return {
            "values": Tensor.dense(self.formula.values, (*shape, head_dim)),
            "lse": Tensor.dense("f32", shape),
            "axis": 0 if outermost == "splits" else 1,
            "base": 2 if base == "2" else base,
        }

    def flag_values(self, problem: MergeProblem) -> Mapping[str, Any]:
        *tokens, heads = (1, *problem.tensors["lse_out"].shape)
        is_outermost = problem.splits.strides["values"] in (0, max(problem.tensors["values"].strides))
        return {
            "tokens": math.prod(tokens),
            "splits": problem.splits.extent,
            "heads": heads,
            "head_dim": problem.columns.extent,
            "base": "2" if problem.log2_of_base == 1 else "e",
            "outermost": "splits" if is_outermost else "tokens",
        }

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        for sizes in ((0, 2, 2, 8), (2, 0, 2, 8), (2, 3, 1, 0), (1, 1, 1, 1), (3, 5, 2, 13), (1, 300, 2, 24)):
            yield self.example(*sizes)
        yield self.example(3, 7, 3, 136, "2", "tokens")
        values, output = self.formula.values, self.formula.output
        # Three axes of rows that do not merge: with whole runs, and with none.
        lse = Tensor(element_type("f32"), (3, 2, 3, 2), (1, 3, -20, 7))
        yield {"values": Tensor(values, (3, 2, 3, 2, 16), (-400, 160, 48, 16, 1)), "lse": lse}
        yield {
            "values": Tensor(values, (3, 2, 3, 2, 5), (1, 0, 3, 100, -10), values.size),
            "lse": lse,
            "axis": 2,
            "out": Tensor(output, (3, 2, 2, 5), (1, 3, 6, 13)),
            "lse_out": Tensor(lse.element, (3, 2, 2), (2, 1, -7)),
        }

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        return _with_torch if provider.startswith("torch") else super().peer(provider)


def _with_torch(values: Any, lse: Any, axis: int, base: Any, out: Any, lse_out: Any) -> None:
    """As users write it, with no care for empty splits."""
    natural = lse if base == "e" else lse * math.log(2)
    out.copy_((values * natural.softmax(axis)[..., None]).sum(axis))
    merged = natural.logsumexp(axis)
    lse_out.copy_(merged if base == "e" else merged / math.log(2))


@cache
def definitions() -> Sequence[AttentionMerge]:
    return [AttentionMerge(formula) for formula in FORMULAS]
