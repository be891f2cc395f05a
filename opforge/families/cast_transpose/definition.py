"""The cast-transposes, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opforge.families.cast_transpose import choice, libraries, operands, plan, problem, reference
from opforge.families.cast_transpose.configurations import Configuration, configurations
from opforge.families.cast_transpose.formula import Formula, formulas
from opforge.families.cast_transpose.problem import CastProblem
from opforge.families.quantise import largest
from opforge.generator import Choice, Definition, Entry, Operands, Plan, Target, Tensor, TVTiler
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
    example: Callable[..., dict[str, Any]]

    def __init__(self, formula: Formula, sampled: bool) -> None:
        self.formula, self.name, self.sampled = formula, formula.name, sampled
        self.core = self.name in _CORE
        self.elements = (formula.input, formula.output)
        self.configurations = configurations(formula)

    def entries(self, configuration: Configuration) -> Sequence[Entry]:
        return tuple(plan.entries(self.formula, configuration).values())

    def tilers(self, configuration: Configuration) -> Mapping[str, TVTiler]:
        return configuration.tilers

    def refusal(self, configuration: Configuration, problem: CastProblem) -> str | None:
        if configuration.halo:
            return "it needs rows of adjacent elements, at one stride from each other" if problem.is_strided else None
        if configuration.vector > 1 and not problem.packs_rows(configuration.vector):
            return f"it loads {configuration.vector} elements at once, which the address, width or strides do not allow"
        return None

    def choose(self, problem: CastProblem, target: Target) -> Choice:
        return choice.choose(
            self.formula, [c for c in self.configurations if not self.refusal(c, problem)], problem, target
        )

    def plan(self, configuration: Configuration, problem: CastProblem, target: Target) -> Plan:
        return plan.plan(self.formula, configuration, problem, target)

    def problem_class(self, problem: CastProblem) -> str:
        widest = max(c.vector for c in self.configurations if not c.halo and not self.refusal(c, problem))
        outputs = "+".join(name for name in ("out", "out_t") if name in problem.tensors)
        return f"{problem.entry} v{widest} {outputs} m<={size_class(problem.m)} n<={size_class(problem.n)}"

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        return reference.tolerance(self.formula, inputs, peer)

    def flops(self, problem: CastProblem) -> int:
        """The multiplications by a scale."""
        return problem.m * problem.n * (2 if self.formula.gated or self.formula.block == "vector" else 1)

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        formula = self.formula
        for m, n in ((0, 128), (5, 0), (1, 1), (144, 136), (131, 40), (16, 133), (67, 35), (3, 705)):
            yield self.example(m, n)
        width = 24 * (1 + formula.gated)
        padded = {"x": Tensor(formula.input, (32, 24), (40, 1)), "out": Tensor(formula.output, (32, width), (64, 1))}
        yield self.example(32, 24) | padded | {"out_t": Tensor(formula.output, (width, 32), (48, 1))}
        yield self.example(32, 24) | {"out_t": Tensor(formula.output, (width, 32), (-1, 50), formula.output.size)}
        yield self.example(30, 24) | {"x": Tensor(formula.input, (2, 3, 5, 24), (1, -400, 2, 11), formula.input.size)}

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if not provider.startswith("torch"):
            return super().peer(provider)
        return (libraries.blockwise if self.formula.block else libraries.per_tensor)(self.formula)


class PerTensor(CastTranspose):
    band, finish_tile = plan.BAND, plan.FINISH_TILE

    def __init__(self, formula: Formula, sampled: bool) -> None:
        super().__init__(formula, sampled)
        self.reference = partial(reference.per_tensor, formula)
        f = formula.activation and formula.activation.name
        forms = f"{f}(x)" if f else "x", f"x * {f}'(act_input)", f"[{f}'(a) * x * b, x * {f}(a)] of act_input = [a, b]"
        scaled, summed = " * scale" * (formula.output.size == 1), "; dbias = v.sum(0)" * formula.dbias
        self.description = (
            f"out = out_t.T = {formula.output}(v{scaled}), with v = {forms[formula.operands - 1]}{summed}"
        )

    @cached_property
    def operands(self) -> Operands:
        return operands.per_tensor(self.formula)

    def make_problem(self, **given: Any) -> CastProblem:
        return problem.per_tensor(self.formula, **given)

    def example(self, m: int, n: int) -> dict[str, Any]:
        formula, one = self.formula, Tensor.dense("f32", (1,))
        call = {"x": Tensor.dense(formula.input, (m, n)), "amax": one}
        if formula.backward:
            call["act_input"] = Tensor.dense(formula.input, (m, n * (1 + formula.gated)))
        return call | ({"scale": one} if formula.output.size == 1 else {})

    def condition(self, name: str, values: np.ndarray, problem: CastProblem) -> None:
        if name in ("scale", "amax", "noop"):
            values[:] = {"scale": 23.7, "amax": 0.25, "noop": 0}[name]

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        yield from super().check_calls()
        if any(c.halo for c in self.configurations):
            # One tile has neighbours on all sides, and x is misaligned otherwise than out.
            yield self.example(163, 453) | {
                "x": Tensor(self.formula.input, (163, 453), (455, 1), self.formula.input.size)
            }
        call = self.example(2100, 8)
        yield call | {"amax": None, "noop": call["amax"], "scale": call.get("scale") and 300.0}


class Blockwise(CastTranspose):
    largest = staticmethod(largest)

    def __init__(self, formula: Formula, sampled: bool) -> None:
        super().__init__(formula, sampled)
        self.reference = partial(reference.blockwise, formula)
        blocks = "128 x 128" if formula.block == "square" else "1 x 128 for out and 128 x 1 for out_t"
        self.description = f"{formula.output}(x * s) and its transpose, with an s for each block of {blocks}"

    @cached_property
    def operands(self) -> Operands:
        return operands.blockwise(self.formula)

    def make_problem(self, **given: Any) -> CastProblem:
        return problem.blockwise(self.formula, **given)

    def example(self, m: int, n: int) -> dict[str, Any]:
        return {"x": Tensor.dense(self.formula.input, (m, n))}

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        yield from super().check_calls()
        # Powers of two would give uniform data the same scale everywhere.
        yield self.example(272, 264) | {"pow2": False}
        yield self.example(130, 8) | {"pow2": False, "columnwise": False, "epsilon": 3.5}
        yield self.example(3, 136) | {"pow2": False, "rowwise": False}


@cache
def _definition(formula: Formula, sampled: bool) -> CastTranspose:
    return (Blockwise if formula.block else PerTensor)(formula, sampled)


def definitions() -> Sequence[CastTranspose]:
    return [_definition(*listed) for listed in formulas().values()]
