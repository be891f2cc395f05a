"""The axis reductions, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opforge.families.axis_reduce import choice, plan, reference
from opforge.families.axis_reduce.configurations import Configuration, configurations
from opforge.families.axis_reduce.formula import FORMULAS, Formula
from opforge.families.axis_reduce.problem import ReduceProblem, make_problem, operands
from opforge.generator import Choice, Definition, Entry, Operands, Plan, Target, Tensor, TVTiler
from opforge.generator.contract import size_class
from opforge.generator.interval import Tolerance

_CORE = ("axis_reduce_sum_bf16_f32_bf16", "axis_reduce_sum_f32_f32_f32", "axis_reduce_max_bf16_f32_bf16")


class AxisReduce(Definition):
    template = "axis_reduce.cu.j2"
    finish_threads = plan.FINISH_THREADS

    def __init__(self, formula: Formula) -> None:
        self.formula, self.name, self.core = formula, formula.name, formula.name in _CORE
        self.description = f"out = {formula.operator}(x, axis), in {formula.accumulator}, as {formula.output}"
        self.elements = (formula.input, formula.accumulator, formula.output)
        self.configurations = configurations(formula.input.size)

    @cached_property
    def operands(self) -> Operands:
        return operands(self.formula)

    def make_problem(self, **operands: Any) -> ReduceProblem:
        return make_problem(self.formula, **operands)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(plan.entries(self.formula, configuration).values())

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return {"load": configuration.tiler}

    def choose(self, problem: ReduceProblem, target: Target) -> Choice:
        return choice.choose(self.formula, problem, target)

    def plan(self, configuration: Configuration, problem: ReduceProblem, target: Target) -> Plan:
        return plan.plan(self.formula, configuration, problem, target)

    def problem_class(self, problem: ReduceProblem) -> str:
        inner = f" inner<={size_class(problem.kept[0].extent)}" if problem.form == "columns" else ""
        sizes = f"length<={size_class(problem.length)} outputs<={size_class(problem.outputs)}"
        return f"{problem.form} {problem.entry(problem.form, problem.vector)} {sizes}{inner}"

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        return {"out": reference.reference(self.formula, **inputs)}

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(self.formula, **inputs)

    def condition(self, name: str, values: np.ndarray, problem: ReduceProblem) -> None:
        reference.condition(self.formula, values, problem.length)

    def example(self, outer: int, length: int, inner: int) -> Mapping[str, Any]:
        before, after = (outer,) * (outer != 1), (inner,) * (inner != 1)
        return {"x": Tensor.dense(self.formula.input, (*before, length, *after)), "axis": len(before)}

    def flag_values(self, problem: ReduceProblem) -> Mapping[str, Any]:
        inner = problem.kept[0].extent if problem.form == "columns" else 1
        return {"outer": problem.outputs // max(inner, 1), "length": problem.length, "inner": inner}

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        element, output = self.formula.input, self.formula.output
        for sizes in (
            (0, 4, 1),
            (1, 1, 1),
            (37, 5, 1),
            (9, 160, 1),
            (3, 4099, 1),
            (3, 7, 32),
            (2, 70, 13),
            (1, 8300, 3),
        ):
            yield self.example(*sizes)
        yield {"x": Tensor.dense(element, (2 * 2048 * 16 // element.size + 3,), element.size)}
        yield {"x": Tensor(element, (5, 6, 33), (-300, 40, 1), element.size), "axis": 2, "keepdims": True}
        yield {
            "x": Tensor(element, (3, 4, 5, 6), (2, 400, 0, -7)),
            "axis": 1,
            "out": Tensor(output, (3, 5, 6), (1, 3, 20)),
        }
        yield {"x": Tensor(element, (4, 9, 5), (1, 30, 5)), "axis": None if self.formula.gives_index else (0, 2)}
        if not self.formula.operator.endswith(("max", "min")):
            yield self.example(3, 0, 5)

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if provider == "cupy":
            return partial(_with_cupy, self.formula.operator)
        return _with_torch(self.formula) if provider.startswith("torch") else super().peer(provider)


def _with_cupy(operator: str, x: Any, axis: int, out: Any) -> None:
    widened = {"dtype": out.dtype} if operator in ("sum", "prod", "mean") and x.dtype != out.dtype else {}
    if operator == "absmax":
        abs(x).max(axis=axis, out=out)
    else:
        getattr(x, operator)(axis=axis, out=out, **widened)


def _with_torch(formula: Formula) -> Callable[..., None]:
    import torch

    def absmax(x: Any, axis: int, out: Any = None) -> Any:
        if x.is_floating_point():
            return torch.linalg.vector_norm(x, torch.inf, axis, out=out)
        return torch.amax(x.abs(), axis, out=out)

    renamed = {"max": torch.amax, "min": torch.amin, "absmax": absmax}
    function = renamed.get(formula.operator) or getattr(torch, formula.operator)
    typed = {"dtype": getattr(torch, formula.output.dtype.name)} if formula.operator in ("sum", "prod", "mean") else {}
    direct = bool(typed) or formula.gives_index or formula.input is formula.output

    def reduce(x: Any, axis: int, out: Any) -> None:
        if direct and not torch.compiler.is_compiling():
            function(x, axis, **typed, out=out)
        else:
            out.copy_(function(x, axis, **typed))

    return reduce


@cache
def definitions() -> Sequence[AxisReduce]:
    return [AxisReduce(formula) for formula in FORMULAS]
