"""Checks an axis reduction's call, and reduces its axes to the fewest loops."""

from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families.axis_reduce.formula import Formula
from opforge.families.modes import MOST_MODES
from opforge.families.switch import switch
from opforge.generator import Input, Operands, Option, Output, Problem, Tensor
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce, expect_output, nearness


@dataclass(frozen=True)
class ReduceProblem(Problem):
    kept: list[Mode]
    reduced: list[Mode]
    """Both innermost first."""

    @property
    def outputs(self) -> int:
        return self.tensors["out"].size

    @property
    def length(self) -> int:
        """Inputs per output."""
        return prod(mode.extent for mode in self.reduced)

    @property
    def vector(self) -> int:
        return WIDEST_ACCESS // self.tensors["x"].element.size

    def runs(self, vector: int) -> tuple[int, int]:
        """Runs of `vector` adjacent outputs: along the innermost kept mode, and in all."""
        across = -(-self.kept[0].extent // vector)
        return across, across * prod(mode.extent for mode in self.kept[1:])

    @property
    def form(self) -> str:
        """Rows if memory runs along what is reduced, columns if along what is kept."""
        kept, reduced = (nearness(modes[0].strides["x"]) for modes in (self.kept, self.reduced))
        return "columns" if self.outputs > 1 and (kept < reduced or self.length <= 1) else "rows"

    def entry(self, form: str, vector: int) -> str:
        """The leanest kernel of this form that is right."""
        along, *others = (*self.reduced, *self.kept) if form == "rows" else (*self.kept, *self.reduced)
        fits_32_bits = self.outputs < 2**30 and all(abs(s) < 2**31 for mode in self.kept for s in mode.strides.values())
        few_modes = len(self.reduced) == 1 and len(self.kept) <= (1 if form == "rows" else 2)
        if not (fits_32_bits and few_modes and along.strides["x"] == 1):
            return "strided"
        steps = [along.extent, *(mode.strides["x"] for mode in others if mode.extent > 1)]
        return "aligned" if self.tensors["x"].aligns(vector, *steps) else "ragged"


def operands(formula: Formula) -> Operands:
    return Operands(
        Input("x", formula.input),
        Option("axis", None, positional=True),
        Option("keepdims", False),
        Output("out", formula.output),
    )


def make_problem(formula: Formula, x: Tensor, axis: Any, keepdims: Any, out: Tensor | None) -> ReduceProblem:
    axes = _axes(formula, x, axis)
    keepdims = switch("keepdims", keepdims)
    if formula.operator.endswith(("max", "min")) and any(x.shape[a] == 0 for a in axes):
        raise ArgumentError(f"x has shape {x.shape}, and {formula.operator} of an empty axis has no value")
    others = [a for a in range(len(x.shape)) if a not in axes]
    shape = tuple(1 if a in axes else extent for a, extent in enumerate(x.shape) if keepdims or a not in axes)
    out = expect_output("out", out, formula.output, shape)

    out_strides = [out.strides[a] for a in others] if keepdims else out.strides
    kept = coalesce([x.shape[a] for a in others], {"x": [x.strides[a] for a in others], "out": out_strides})
    # An index counts in row-major order, whatever the memory's.
    reduced = coalesce([x.shape[a] for a in axes], {"x": [x.strides[a] for a in axes]}, keep_order=formula.gives_index)
    if max(len(kept), len(reduced)) > MOST_MODES:
        raise ArgumentError(f"x has more than {MOST_MODES} kept or reduced axes that do not merge; make it contiguous")
    return ReduceProblem({"x": x, "out": out}, kept, reduced)


def _axes(formula: Formula, x: Tensor, axis: Any) -> list[int]:
    rank = len(x.shape)
    if axis is None:
        return list(range(rank))
    nameable = max(rank, 1)  # As in torch and NumPy, a 0-d array answers to axis 0 and -1.
    listed = axis if isinstance(axis, tuple | list) and not formula.gives_index else [axis]
    for each in listed:
        if not isinstance(each, Integral) or isinstance(each, bool):
            allowed = "None or an int" if formula.gives_index else "None, an int or a tuple of ints"
            raise ArgumentTypeError(f"axis is {axis!r}; {formula.operator} takes {allowed}")
        if not -nameable <= int(each) < nameable:
            raise ArgumentError(f"axis {each} is out of range, as x has shape {x.shape}")
    axes = sorted({int(each) % nameable for each in listed})
    if len(axes) < len(listed):
        raise ArgumentError(f"axis is {axis}, which repeats an axis")
    return axes if rank else []
