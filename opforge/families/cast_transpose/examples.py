"""The calls that the profiler makes from the family's flags, and those that `opforge check` tries."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from opforge.families.cast_transpose.formula import CURRENT, GIVEN, MX, NVFP4, ROW, Formula, Scaling
from opforge.families.cast_transpose.problem import CastProblem
from opforge.families.stages.scale_layouts import LAYOUTS
from opforge.generator import Flag, Tensor

FLAGS = (
    Flag("m", "256", "Rows: of each group if they are stacked, else of all."),
    Flag("n", "256", "Columns of x."),
    Flag("groups", "1", "Matrices with scales of their own, such as experts."),
    Flag("grouping", "stacked", "How they are given: stacked, or as uneven offsets.", ("stacked", "offsets")),
    Flag("order", "rows", "What is adjacent in x: rows, or columns for a transposed view.", ("rows", "columns")),
    Flag("scale_layout", "te", f"How blocks' scales are stored: {', '.join(LAYOUTS)}.", LAYOUTS),
    Flag("tensor_scale", "found", "NVFP4's scale for the tensor: found or given.", ("found", "given")),
)
_OTHER_SETTINGS: dict[Scaling, dict[str, Any]] = {MX: {"scale_rounding": "floor"}, NVFP4: {"scale": 90.0}}
_SETTLED = {"scale": 23.7, "amax": 0.25, "noop": 0}


def example(
    formula: Formula,
    m: int,
    n: int,
    groups: int = 1,
    grouping: str = "stacked",
    order: str = "rows",
    scale_layout: str = "te",
    tensor_scale: str = "found",
) -> dict[str, Any]:
    stack = (groups,) if grouping == "stacked" and groups != 1 else ()

    def matrix(width: int) -> Tensor:
        dense = Tensor.dense(formula.input, (*stack, m, width))
        return dense if order == "rows" else Tensor(formula.input, dense.shape, (*dense.strides[:-2], 1, m))

    call: dict[str, Any] = {"x": matrix(n)}
    if formula.backward:
        call["act_input"] = matrix(n * (1 + formula.gated))
    if stack:
        call["grouped"] = True
    if grouping == "offsets":
        call["offsets"] = Tensor.dense("s32", (groups,))
    numbers = Tensor.dense("f32", (groups,))
    if formula.scaling is GIVEN:
        call["amax"] = numbers
    if (formula.scaling is GIVEN and formula.output.size == 1) or (
        formula.scaling is NVFP4 and tensor_scale == "given"
    ):
        call["scale"] = numbers
    if isinstance(formula.block, tuple) and scale_layout != "te":
        call["scale_layout"] = scale_layout
    return call


def flag_values(formula: Formula, problem: CastProblem) -> dict[str, Any]:
    *leading, n = problem.tensors["x"].shape
    flags: dict[str, Any] = {"m": prod(leading[problem.grouping == "stacked" :]), "n": n}
    if problem.grouping:
        flags |= {"groups": problem.groups, "grouping": problem.grouping}
    if problem.is_turned or problem.reads_down_columns:
        flags["order"] = "columns"
    if isinstance(formula.block, tuple):
        flags["scale_layout"] = problem.scale_layout
    if formula.scaling is NVFP4:
        flags["tensor_scale"] = "found" if problem.gathers_maxima else "given"
    return flags


def condition(name: str, values: np.ndarray, problem: CastProblem) -> None:
    if name in _SETTLED:
        values[:] = _SETTLED[name] * (1 + np.arange(values.size) % 3)
    if name == "offsets" and values.size:
        # Sizes as uneven as a router's, with some empty. They end at m, so that every output is written.
        shares = np.cumsum(np.random.default_rng(values.size).exponential(size=values.size) ** 2)
        values[:] = np.rint(shares / shares[-1] * problem.m)


def check_calls(formula: Formula, *, has_halo: bool, covers_groups: bool) -> Iterator[dict[str, Any]]:
    def call(m: int, n: int, **flags: Any) -> dict[str, Any]:
        """For a v of about this size."""
        packed = formula.output.packed
        return example(formula, m + m % packed, (n + n % packed) * formula.activate.halves, **flags)

    for m, n in ((0, 128), (5, 0), (1, 1), (144, 136), (131, 40), (16, 133), (67, 35), (3, 705)):
        yield call(m, n)
    yield from (call(32, 24) | arrays for arrays in _awkward_arrays(formula))
    n = 24 * formula.activate.halves
    yield call(30, 24) | {"x": Tensor(formula.input, (2, 3, 5, n), (1, -800, 2, 11), formula.input.size)}
    if has_halo:
        # One tile has neighbours on all sides, and x is misaligned otherwise than out.
        yield call(163, 453) | {"x": Tensor(formula.input, (163, 453), (455, 1), formula.input.size)}

    if not formula.block:
        tall, one = call(2100, 8), Tensor.dense("f32", (1,))
        yield tall | {"amax": None, "noop": one, "scale": tall.get("scale") and 300.0}
    if formula.scaling is CURRENT:
        yield call(70, 72) | {"pow2": True}
    elif formula.block:
        # Powers of two would give uniform data the same scale everywhere.
        setting = _OTHER_SETTINGS.get(formula.scaling, {"pow2": False, "epsilon": 3.5})
        yield call(272, 264, scale_layout="torch") | setting
        yield call(130, 8, scale_layout="plain") | setting | {"columnwise": False}
        yield call(3, 136) | setting | {"rowwise": False}

    if covers_groups:
        yield call(136, 144, order="columns")
        yield call(160, 72, groups=3, tensor_scale="given")
        if not formula.block or formula.scaling is ROW:
            yield call(400, 72, groups=7, grouping="offsets")


def _awkward_arrays(formula: Formula) -> Iterator[dict[str, Tensor]]:
    """For 32 x 24: with padded rows, and with an out_t that has no adjacent elements."""
    output, width = formula.output, 24 * (1 + formula.gated)
    yield {
        "x": Tensor(formula.input, (32, 24 * formula.activate.halves), (56, 1)),
        "out": Tensor(output, (32, width // output.packed), (64, 1)),
        "out_t": Tensor(output, (width, 32 // output.packed), (48, 1)),
    }
    yield {"out_t": Tensor(output, (width, 32 // output.packed), (-1, 50), output.size)}
