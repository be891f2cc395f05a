"""The arguments of a split-K call, and their checks."""

import warnings
from collections.abc import Iterator
from functools import cache
from numbers import Integral
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families.split_k.formula import F32, Formula
from opforge.families.split_k.problem import SplitKProblem
from opforge.families.stages.rows import Rows
from opforge.families.stages.total import MOST_PARTITIONS
from opforge.generator import Input, Option, Output, Scalar, Tensor
from opforge.generator.operands import Operand, Unused
from opforge.generator.tensor import expect_output, expect_shape


def operands(formula: Formula, *, per_rank: bool = False) -> Iterator[Operand]:
    yield Input("workspace", formula.workspace, per_rank=per_rank)
    yield Input("source", formula.output, optional=True)
    yield Scalar("alpha", formula.accumulator, 1, or_array=True)
    yield Scalar("beta", formula.accumulator, None, or_array=True, stand_in=0)
    yield Output("out", formula.output, may_be="source")
    yield Option("axis", 0)
    yield Input("bias", (formula.output, formula.accumulator), optional=True)
    if formula.takes_weights:
        yield Input("weights", F32, optional=True, per_rank=per_rank)
    else:
        reason = f"weights need an f32 or f64 accumulator, and this one is {formula.accumulator}"
        yield Unused("weights", reason, ArgumentTypeError)
    for stage in formula.stages:
        yield from stage.operands()


def make_problem(
    formula: Formula,
    workspace: Tensor,
    source: Tensor | None,
    alpha: Any,
    beta: Any,
    out: Tensor | None,
    axis: Any,
    bias: Tensor | None,
    weights: Tensor | None = None,
    **of_stages: Any,
) -> SplitKProblem:
    axis = _summed_axis(workspace, axis)
    summed = _without(workspace.shape, axis)
    rows = Rows(formula.output, summed[:-1], summed[-1], input_name="workspace")
    for stage in formula.stages:
        stage.place(rows, of_stages)
    shape = rows.shape
    out = expect_output("out", out, formula.output, shape)
    tensors = {"workspace": workspace, "out": out}
    strides = {"workspace": _without(workspace.strides, axis), "out": out.strides}
    partition_strides = {"workspace": workspace.strides[axis]}

    scalars = dict(rows.arguments)
    for name, value in {"alpha": alpha, "beta": 0 if beta is None else beta}.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        scalars[name] = 0 if name in tensors else value
    tensors |= rows.tensors

    if source is not None:
        expect_shape("source", source, summed)
        if beta is None:
            _warn_of_ignored_source()
    if "beta" in tensors or scalars["beta"] != 0:
        if source is None:
            given = "an array" if "beta" in tensors else f"{beta:g}"
            raise ArgumentError(f"beta is {given}, but there is no source; pass source=, or leave beta at 0")
        tensors["source"], strides["source"] = source, source.strides
    if bias is not None:
        tensors["bias"], strides["bias"] = bias, _bias_strides(bias, summed)
    if weights is not None:
        along = _weight_strides(weights, workspace.shape, axis)
        tensors["weights"] = weights
        strides["weights"] = _without(along, axis)
        partition_strides["weights"] = along[axis]

    halves = {name: along[-1] * shape[-1] for name, along in strides.items() if name != "out"} if formula.gated else {}
    return SplitKProblem(tensors, workspace.shape[axis], partition_strides, strides, halves, scalars)


def _summed_axis(workspace: Tensor, axis: Any) -> int:
    rank = len(workspace.shape)
    if not 2 <= rank <= 4:
        raise ArgumentError(
            f"workspace has shape {workspace.shape}; "
            "it must be (partitions, n), (partitions, m, n) or (partitions, batch, m, n)"
        )
    if not isinstance(axis, Integral):
        raise ArgumentTypeError(f"axis is {axis!r}; pass an int")
    if not -rank <= int(axis) < rank:
        raise ArgumentError(f"axis is {axis}; a workspace of shape {workspace.shape} has axes {-rank} to {rank - 1}")
    if workspace.shape[axis] > MOST_PARTITIONS:
        raise ArgumentError(f"workspace has {workspace.shape[axis]} partitions; the limit is {MOST_PARTITIONS}")
    return int(axis) % rank


def _bias_strides(bias: Tensor, summed: tuple[int, ...]) -> tuple[int, ...]:
    shapes = [summed[-1:], *([(summed[-2], 1)] if len(summed) > 1 else [])]
    if bias.shape not in shapes:
        raise ArgumentError(f"bias has shape {bias.shape}; it must be {' or '.join(map(str, shapes))}")
    return (0,) * (len(summed) - len(bias.shape)) + bias.strides


def _weight_strides(weights: Tensor, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if axis == len(shape) - 1:
        raise ArgumentError(f"weights are per row of the workspace, so axis must not be the last, {axis}")
    return (*expect_shape("weights", weights, shape[:-1]).strides, 0)


@cache
def _warn_of_ignored_source() -> None:
    warnings.warn(
        "source is ignored, as there is no beta; pass beta=1 to add it, or beta=0 if this is meant", stacklevel=1
    )


def _without(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]
