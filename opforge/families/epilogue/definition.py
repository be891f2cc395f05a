"""The epilogues, under the family contract."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import UnsupportedError
from opforge.families.epilogue import choice, examples, plan, reference, variant
from opforge.families.epilogue.configurations import Tiling, configurations
from opforge.families.epilogue.formula import PREFIX, Formula, formula_named
from opforge.families.epilogue.problem import EpilogueProblem, make_problem
from opforge.families.stages.base import headers_of
from opforge.families.stages.twin import GROUP
from opforge.generator import Choice, Definition, Entry, Operands, Option, Plan, Target, Tensor, TVTiler, element_type
from opforge.generator.contract import size_class
from opforge.generator.interval import Tolerance
from opforge.generator.operands import Operand


class EpilogueResult(NamedTuple):
    out: Any
    residual: Any
    normed: Any
    scale_inv: Any


class Epilogue(Definition):
    template = "epilogue.cu.j2"
    trait = staticmethod(variant.trait)

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.name = formula.name
        self.core = formula.name == f"{PREFIX}_{examples.CORE}"
        self.description = "; ".join(stage.description() for stage in formula.active)
        self.elements = (element_type("f16"), element_type("bf16"), *formula.quantise.elements)
        self.example = partial(examples.example, formula)
        # The groups that share a found scale must lie in one warp.
        block = formula.quantise.block
        fewest_lanes = block // GROUP if isinstance(block, int) else 1
        self.configurations = configurations(formula.statistics > 0, fewest_lanes, formula.halves > 1)

    @cached_property
    def operands(self) -> Operands:
        outputs = "out", "residual_out", "normed", "scale_inv"
        return Operands(*self._operands(), result=EpilogueResult, outputs=outputs)

    def _operands(self) -> Iterator[Operand]:
        for stage in self.formula.stages:
            yield from stage.operands()
        yield Option("constant", ())

    def make_problem(self, **given: Any) -> EpilogueProblem:
        inputs = [name for name, value in given.items() if isinstance(value, Tensor) and not self.writes(name)]
        return make_problem(self.formula, given, inputs)

    def in_place_for(self, problem: EpilogueProblem) -> Sequence[tuple[str, str]]:
        """A gathered row may be one that another block has overwritten."""
        return [pair for pair in self.in_place if "x" not in pair or problem.partitions is None]

    def device_headers(self, tiling: Tiling) -> list[str]:
        own = ["common/convert.cuh", "common/scheduling.cuh", *["common/cluster.cuh"] * (tiling.blocks > 1)]
        return own + headers_of(self.formula.stages)

    @cache  # noqa: B019  Definitions last as long as the process.
    def entries(self, tiling: Tiling) -> Sequence[Entry]:
        calls = list(examples.typical_calls(self.formula, 2 * GROUP))
        # With the norm's vectors, the looping kernel spills a few registers.
        if tiling.loops:
            calls = [
                {name: value for name, value in call.items() if not name.startswith("norm_")} for call in calls[:2]
            ]
        problems = [self.problem(**call) for call in calls]
        # In these, the strided kernel with every operand spills a few registers.
        if tiling.groups > 2 or (tiling.groups == 2 and tiling.lanes == 1024):
            problems = [problem for problem in problems if problem.is_packed]
        variants = [variant.variant_for(self.formula, tiling, problem, None) for problem in problems]
        return [variant.entry_for(self.formula, tiling, each) for each in variants]

    def entry_named(self, tiling: Tiling, name: str) -> Entry | None:
        named = variant.Variant.named(name)
        return None if named is None else variant.entry_for(self.formula, tiling, named)

    def tilers(self, tiling: Tiling) -> Mapping[str, TVTiler]:
        return {"row": tiling.tiler}

    def refusal(self, tiling: Tiling, problem: EpilogueProblem) -> str | None:
        if tiling.owns_row and not tiling.loops and problem.rows.width > tiling.columns:
            return f"it holds rows of up to {tiling.columns} elements"
        return None

    def choose(self, problem: EpilogueProblem, target: Target) -> Choice:
        return choice.choose(self.formula, self.configurations, problem, target)

    def plan(self, tiling: Tiling, problem: EpilogueProblem, target: Target) -> Plan:
        return plan.plan(self.formula, tiling, problem, target)

    def problem_class(self, problem: EpilogueProblem) -> str:
        summed = "" if problem.partitions is None else f" partitions<={size_class(problem.partitions)}"
        return (
            f"{problem.layout} rows<={size_class(problem.rows.count)} width<={size_class(problem.rows.width)}{summed}"
        )

    def reference(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        found = reference.bounds(self.formula, self._problem_of(inputs), inputs, "reference")
        return {name: interval.low for name, interval in found.items()}

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        if not peer and all(stage.is_exact for stage in self.formula.active):
            return {}
        return reference.bounds(self.formula, self._problem_of(inputs), inputs, "peer" if peer else "kernel")

    def _problem_of(self, inputs: Mapping[str, Any]) -> EpilogueProblem:
        arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        return self.problem(**{**inputs, **{name: Tensor.dense(a.dtype, a.shape) for name, a in arrays.items()}})

    def condition(self, name: str, values: np.ndarray, problem: EpilogueProblem) -> None:
        if name == "index" and values.size:
            values[:] = np.random.default_rng(0).permutation(values.size) % max(problem.tensors["x"].shape[0], 1)

    def flag_values(self, problem: EpilogueProblem) -> Mapping[str, Any]:
        return examples.flag_values(self.formula, problem)

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        return examples.check_calls(self.formula)

    def peer(self, provider: str) -> Definition | Callable[..., None]:
        if not provider.startswith("torch"):
            return super().peer(provider)
        if self.formula.rounds_each:
            raise UnsupportedError("torch.compile drops the roundings between stages")
        stages = self.formula.active

        def run(**given: Any) -> None:
            t = None
            for stage in stages:
                t = stage.with_torch(t, given)
            given["out"].copy_(t)

        return run


_definition = cache(Epilogue)


def find_definition(name: str) -> Epilogue | None:
    formula = formula_named(name)
    return None if formula is None else _definition(formula)


def definitions() -> Sequence[Epilogue]:
    return [definition for name in examples.LISTED if (definition := find_definition(f"{PREFIX}_{name}"))]
