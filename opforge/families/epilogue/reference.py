"""Runs the stages' NumPy twins, a box of rows at a time."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from opforge.families.epilogue.formula import Formula
from opforge.families.epilogue.problem import EpilogueProblem
from opforge.families.quantise import saturate
from opforge.families.stages.scale_layouts import ScaleLayout
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Interval
from opforge.generator.boxes import BOX_ELEMENTS, boxes


@np.errstate(all="ignore")
def bounds(
    formula: Formula, problem: EpilogueProblem, inputs: Mapping[str, Any], aim: Literal["reference", "kernel", "peer"]
) -> dict[str, Interval]:
    """Each output's least and greatest values, which for a reference are the same."""
    rows = problem.rows
    input_width = rows.width * formula.halves
    ends: dict[str, list[np.ndarray]] = {}
    for box in boxes(rows.leading, max(1, BOX_ELEMENTS // max(input_width, 1))):
        twin = Twin(inputs, rows.leading, box, rows.working, formula.rounds_each, aim, {})
        t = Values.of(twin.rows(np.zeros(input_width, np.float32)))
        for stage in formula.active:
            t = stage.twin(twin, t)
        for name, values in (twin.outputs | {"out": t}).items():
            if name not in problem.tensors:
                continue
            element = problem.tensors[name].element
            if name not in ends:
                shape = *rows.leading, values.low.shape[-1] // element.packed
                ends[name] = [np.empty(shape, element.dtype) for _ in range(1 if aim == "reference" else 2)]
            for whole, end in zip(ends[name], (values.low, values.high), strict=False):
                whole[box] = saturate(end, element) if element.size == 1 else end
    layout = formula.quantise.layout(inputs)
    finished = {name: [_finished(name, end, problem, inputs, layout) for end in both] for name, both in ends.items()}
    return {name: Interval(both[0], both[-1]) for name, both in finished.items()}


def _finished(
    name: str, by_row: np.ndarray, problem: EpilogueProblem, inputs: Mapping[str, Any], layout: ScaleLayout | None
) -> np.ndarray:
    if name == "amax":
        return np.maximum(inputs["amax"], by_row.max(initial=-np.inf) if problem.rows.width else -np.inf)
    if name == "scale_inv" and layout:
        return layout.laid_out(by_row.reshape(problem.rows.count, by_row.shape[-1]))
    return by_row.reshape(problem.tensors[name].shape)
