"""The split-K operations, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.families.split_k import choice, peers, plan, reference
from opforge.families.split_k.configurations import Configuration, configurations
from opforge.families.split_k.problem import SplitKProblem, Types, check_call
from opforge.generator import Choice, Definition, Entry, Plan, Target, Tensor, TVTiler, element_type
from opforge.generator.contract import size_class
from opforge.generator.elements import ElementType

# Where two have the same workspace and output, `split_k_reduce` takes the first.
TYPES = tuple(
    Types(*map(element_type, names.split("_")))
    for names in (
        *("f32_f32_f16", "f32_f32_f32", "f32_f32_bf16", "f16_f32_f16", "f16_f32_f32", "f16_f16_f16"),
        *("bf16_f32_bf16", "bf16_f32_f32", "f64_f64_f64", "cf32_cf32_cf32", "cf64_cf64_cf64", "s32_s32_s32"),
    )
)


class SplitK(Definition):
    template = "split_k.cu.j2"
    in_place = (("source", "out"),)

    def __init__(self, types: Types) -> None:
        self.types = types
        self.name = f"reduce_add_linear_combination_{types}"
        self.description = (
            f"out = {types.output}(alpha * sum_k workspace[k] + beta * source), "
            f"with {types.workspace} partitions added in index order in {types.accumulator}"
        )
        self.elements = (types.workspace, types.accumulator, types.output)
        self.configurations = configurations(types.workspace.size)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(plan.entries(self.types, configuration.threads).values())

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return configuration.tilers

    def problem(
        self, workspace: Any, *, source: Any = None, alpha: Any = 1, beta: Any = 0, out: Any = None, axis: Any = 0
    ) -> SplitKProblem:
        return check_call(self.types, workspace, source, alpha, beta, out, axis)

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
        return plan.plan(self.types, configuration, problem)

    def problem_class(self, problem: SplitKProblem) -> str:
        return (
            f"{problem.addressing(problem.widest_load)} v{problem.widest_load} "
            f"elements<={size_class(problem.elements)} partitions<={size_class(problem.partitions)}"
        )

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        return {"out": reference.reference(self.types, **inputs)}

    def tolerance(self, inputs: Mapping[str, Any], *, peer: bool) -> Mapping[str, np.ndarray | float]:
        return {"out": reference.reordering_error(self.types, **inputs)} if peer else {}

    def example(self, m: int, n: int, partitions: int, alpha: complex, beta: complex) -> Mapping[str, Any]:
        call = {"workspace": Tensor.dense(self.types.workspace, (partitions, m, n)), "alpha": alpha, "beta": beta}
        return call | ({"source": Tensor.dense(self.types.output, (m, n))} if beta else {})

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        workspace, accumulator, output = self.elements
        alpha, beta = {"integer": (3, -7), "complex": (1.3 - 0.4j, 0.7 + 0.2j)}.get(accumulator.category, (1.3, 0.7))
        yield self.example(0, 8, 4, 1, 0)
        yield self.example(2, 8, 0, 1, beta)
        yield self.example(33, 136, 5, alpha, beta)
        yield self.example(3, 24, 611, 1, 0)
        yield self.example(3, 705, 37, alpha, 0)
        padded = Tensor(workspace, (9, 7, 40), (7 * 48, 48, 1))
        scalar = Tensor.dense(accumulator, (1,))
        yield {"workspace": padded, "source": Tensor(output, (7, 40), (56, 1)), "alpha": scalar, "beta": scalar}
        yield {"workspace": padded, "out": Tensor(output, (7, 40), (1, 9), output.size)}
        yield {"workspace": replace(padded, alignment=workspace.size), "axis": 1}
        yield {
            "workspace": Tensor(workspace, (3, 2, 5, 16), (24, -800, 80, 1)),
            "source": Tensor(output, (2, 5, 16), (0, -1, 5)),
            "beta": beta,
        }

    def flops(self, problem: SplitKProblem) -> int:
        add, multiply = (2, 6) if self.types.accumulator.category == "complex" else (1, 1)
        return problem.elements * ((problem.partitions + 1) * add + (1 + ("source" in problem.tensors)) * multiply)

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if provider == "cutlass":
            return self._cutlass
        return peers.with_cupy(self.types) if provider == "cupy" else peers.with_torch(self.types)

    @cached_property
    def _cutlass(self) -> Definition:
        return peers.Cutlass(self, self.types)


@cache
def definitions() -> Sequence[SplitK]:
    return [SplitK(types) for types in TYPES]


def operation_name(workspace: ElementType, output: ElementType) -> str:
    """The operation that `split_k_reduce` runs for these types."""
    offered = [types for types in TYPES if types.workspace is workspace]
    if not offered:
        known = ", ".join(dict.fromkeys(types.workspace.name for types in TYPES))
        raise ArgumentTypeError(f"workspace holds {workspace}; split_k_reduce takes {known}")
    for types in offered:
        if types.output is output:
            return f"reduce_add_linear_combination_{types}"
    known = ", ".join(dict.fromkeys(types.output.name for types in offered))
    raise ArgumentTypeError(f"the output type is {output}; a workspace of {workspace} gives {known}")
