"""Checks a merge's call, and reduces the axes of its rows to the fewest loops."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families.attention.formula import Formula
from opforge.families.modes import MOST_MODES
from opforge.generator import Input, Operands, Option, Output, Problem, Tensor, element_type
from opforge.generator.recording import shown
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce, expect_output, expect_shape

# Kernels count splits in 32 bits, and look some way past the last.
_MOST_SPLITS = 2**30


class MergeResult(NamedTuple):
    out: Any
    lse: Any


@dataclass(frozen=True)
class MergeProblem(Problem):
    log2_of_base: float
    splits: Mode
    columns: Mode
    row_modes: list[Mode]
    """Innermost first."""

    @property
    def rows(self) -> int:
        return self.tensors["lse_out"].size

    def aligns(self, name: str, vector: int) -> bool:
        """Whether the rows of `values` or `out` can be cut into aligned runs of this many adjacent elements."""
        if vector == 1:
            return True
        steps = [mode.strides.get(name, 0) for mode in (self.splits, *self.row_modes) if mode.extent > 1]
        return self.columns.strides[name] == 1 and self.tensors[name].aligns(vector, self.columns.extent, *steps)

    @property
    def widest_access(self) -> int:
        """In elements, to both `values` and `out`."""
        vector = WIDEST_ACCESS // self.tensors["values"].element.size
        while not (self.aligns("values", vector) and self.aligns("out", vector)):
            vector //= 2
        return vector


def operands(formula: Formula) -> Operands:
    return Operands(
        Input("values", formula.values),
        Input("lse", "f32"),
        Option("axis", 0),
        Option("base", "e"),
        Output("out", formula.output),
        Output("lse_out", "f32"),
        result=MergeResult,
        outputs=("out", "lse_out"),
    )


def make_problem(
    formula: Formula, values: Tensor, lse: Tensor, axis: Any, base: Any, out: Tensor | None, lse_out: Tensor | None
) -> MergeProblem:
    axis = _split_axis(values, axis)
    expect_shape("lse", lse, values.shape[:-1])
    row_shape = _without(lse.shape, axis)
    out = expect_output("out", out, formula.output, (*row_shape, values.shape[-1]))
    lse_out = expect_output("lse_out", lse_out, element_type("f32"), row_shape)

    splits = Mode(values.shape[axis], {"values": values.strides[axis], "lse": lse.strides[axis]})
    if splits.extent > _MOST_SPLITS:
        raise ArgumentError(f"values has {shown(splits.extent)} splits, and the limit is {_MOST_SPLITS}")
    columns = Mode(values.shape[-1], {"values": values.strides[-1], "out": out.strides[-1]})
    row_strides = {
        "values": _without(values.strides[:-1], axis),
        "lse": _without(lse.strides, axis),
        "out": out.strides[:-1],
        "lse_out": lse_out.strides,
    }
    row_modes = coalesce(row_shape, row_strides)
    if len(row_modes) > MOST_MODES:
        raise ArgumentError(f"the rows have more than {MOST_MODES} axes that do not merge; make the arrays contiguous")
    tensors = {"values": values, "lse": lse, "out": out, "lse_out": lse_out}
    return MergeProblem(tensors, log2_of(base), splits, columns, row_modes)


def log2_of(base: Any) -> float:
    if base in ("e", math.e):
        return math.log2(math.e)
    if base == 2:
        return 1.0
    raise ArgumentError(f'base is {base!r}; pass "e" or 2')


def _split_axis(values: Tensor, axis: Any) -> int:
    rank = len(values.shape)
    if rank < 2:
        raise ArgumentError(f"values has shape {values.shape}; it needs an axis of splits and a last axis")
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        raise ArgumentTypeError(f"axis is {axis!r}; pass an int")
    if not -rank <= int(axis) < rank:
        raise ArgumentError(f"axis {axis} is out of range, as values has shape {values.shape}")
    if int(axis) % rank == rank - 1:
        raise ArgumentError(
            f"axis {axis} is the last of values, which holds a head's values and cannot hold the splits"
        )
    return int(axis) % rank


def _without(sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return sizes[:axis] + sizes[axis + 1 :]
