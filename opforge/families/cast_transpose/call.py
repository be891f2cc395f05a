"""Checks a cast-transpose's call, and gives the outputs that it leaves out their shapes."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf, prod
from typing import Any

from opforge.errors import ArgumentError
from opforge.families.cast_transpose.formula import CURRENT, NVFP4, Formula
from opforge.families.cast_transpose.problem import CastProblem, Grouping, View, row_modes
from opforge.families.stages.scale_layouts import scale_layout
from opforge.families.switch import switch
from opforge.generator import Tensor
from opforge.generator.elements import ElementType
from opforge.generator.tensor import expect_shape


def per_tensor(formula: Formula, given: Mapping[str, Any]) -> CastProblem:
    call = _Call(formula, given)
    call.add_scale()
    if given["noop"] is not None:
        call.add_whole("noop", given["noop"])
    call.add_out()
    call.add_out_t()
    call.add_number("scale_inv")
    call.add_number("amax")
    return call.problem(gathers_maxima=formula.scaling is CURRENT or given["amax"] is None)


def blockwise(formula: Formula, given: Mapping[str, Any]) -> CastProblem:
    call = _Call(formula, given)
    rowwise, columnwise = switch("rowwise", given["rowwise"]), switch("columnwise", given["columnwise"])
    if not (rowwise or columnwise):
        raise ArgumentError("rowwise and columnwise are both off, which leaves nothing to compute")
    if formula.scaling is NVFP4:
        scale = given["scale"]
        if scale is not None and not isinstance(scale, Tensor) and not 0 < scale < inf:
            raise ArgumentError(f"scale is {scale:g}; it must be positive and finite")
        call.add_scale()
        call.add_number("tensor_scale_inv")
    if rowwise:
        call.add_out()
        call.add_scales("scale_inv", call.m, call.width)
    if columnwise:
        call.add_out_t()
        call.add_scales("scale_inv_t", call.width, call.m)
    for name in ("out", "scale_inv", "out_t", "scale_inv_t"):
        if given[name] is not None and name not in call.tensors:
            raise ArgumentError(f"{name} is given, but {'rowwise' if columnwise else 'columnwise'} is off")
    return call.problem(gathers_maxima=formula.measuring_rule is not None and given.get("scale") is None)


class _Call:
    def __init__(self, formula: Formula, given: Mapping[str, Any]) -> None:
        self.formula = formula
        self.given = given
        self.tensors: dict[str, Tensor] = {}
        self.views: dict[str, View] = {}
        self.scalars = {} if formula.rule is None else formula.rule.arguments(given)

        x, offsets = given["x"], given.get("offsets")
        self.grouping, self.groups = _groups(x, switch("grouped", given["grouped"]), offsets)
        self.is_stacked = self.grouping == "stacked"
        self.leading = x.shape[self.is_stacked : -1]
        self.m = prod(self.leading)
        if formula.is_gate and x.shape[-1] % 2:
            raise ArgumentError(f"x has width {x.shape[-1]}; {formula.activate.word} needs an even one, to halve")
        self.n = x.shape[-1] // formula.activate.halves
        """The width of v, or of each half of a gated gradient."""
        self.width = self.n * (1 + formula.gated)

        self._add_rows("x", x.element, x.shape[-1])
        if formula.backward:
            self._add_rows("act_input", x.element, self.width)
        if offsets is not None:
            self._add("offsets", Tensor.dense("s32", ()), per_group=True)

    def problem(self, *, gathers_maxima: bool) -> CastProblem:
        formula = self.formula
        if formula.dbias:
            self._add("dbias", Tensor.dense(formula.input, (self.width,)), per_group=bool(self.grouping))
        problem = CastProblem(
            self.tensors,
            self.views,
            self.m,
            self.width if formula.wraps else self.n,
            row_modes(self.views),
            self.grouping,
            self.groups,
            self.scalars,
            gathers_maxima,
            self.given.get("scale_layout", "te"),
        )
        # Offsets cut a matrix's rows, and a wrapping tile looks along its columns for the second half.
        if self.grouping == "offsets" or formula.wraps or not problem.reads_down_columns:
            return problem
        return problem.turned("out", "scale_inv") if formula.block else problem.turned("out")

    def add_whole(self, name: str, tensor: Tensor) -> None:
        """An array that the groups share."""
        self.tensors[name] = tensor
        self.views[name] = View(name, tensor)

    def add_scale(self) -> None:
        scale = self.given.get("scale")
        self.scalars["scale"] = 1 if scale is None or isinstance(scale, Tensor) else scale
        if isinstance(scale, Tensor) and scale.size == 1:
            self.add_whole("scale", scale)
        elif isinstance(scale, Tensor):
            self.add_number("scale")

    def add_number(self, name: str) -> None:
        """An array of one f32 for each group."""
        if self.grouping:
            self._add(name, Tensor.dense("f32", ()), per_group=True)
            return
        tensor = self.given[name] or Tensor.dense("f32", (1,))
        if tensor.size != 1:
            raise ArgumentError(f"{name} has shape {tensor.shape}; it must hold one element")
        self.add_whole(name, tensor)

    def add_out(self) -> None:
        self._add_rows("out", self.formula.output, self._packed(self.width, "out", "rowwise"))

    def add_out_t(self) -> None:
        shape = self.width, self._packed(self.m, "out_t", "columnwise")
        view = self._add("out_t", Tensor.dense(self.formula.output, shape), per_group=self.is_stacked)
        self._mark_half(view, axis=0)

    def add_scales(self, name: str, lines: int, length: int) -> None:
        """For a quantised matrix of this shape."""
        block, rule = self.formula.block, self.formula.rule
        assert rule
        if isinstance(block, tuple):
            layout = scale_layout(self.given["scale_layout"], block, of_out_t=name == "scale_inv_t")
            part = layout.tensor(rule.element, -(-lines // block[0]), -(-length // block[1]))
            self.views[name] = self._add(name, part, per_group=self.is_stacked)._replace(layout=layout)
        elif self.grouping == "offsets" and name == "scale_inv_t":
            view = self._add(name, Tensor.dense(rule.element, (lines,)), per_group=True)
            column = replace(view.tensor, shape=(lines, 1), strides=(*view.tensor.strides, 0))
            self.views[name] = view._replace(tensor=column)
        else:
            self._add(name, Tensor.dense(rule.element, (lines, 1)), per_group=self.is_stacked)

    def _packed(self, length: int, name: str, direction: str) -> int:
        output = self.formula.output
        if length % output.packed:
            raise ArgumentError(
                f"the rows of {name} have {length} values, and {output} has two to a byte; "
                f"pad x to an even number, or pass {direction}=False"
            )
        return length // output.packed

    def _add_rows(self, name: str, element: ElementType, width: int) -> None:
        """A matrix that has x's leading axes, or has them folded."""
        folded, unfolded = (self.m, width), (*self.leading, width)
        given = self.given[name]
        if given is not None and len(self.leading) != 1 and given.shape not in (folded, unfolded):
            raise ArgumentError(f"{name} has shape {given.shape}; it must be {folded} or {unfolded}")
        shape = folded if given is None or len(given.shape) == 2 else unfolded
        self._mark_half(self._add(name, Tensor.dense(element, shape), per_group=self.is_stacked), axis=-1)

    def _mark_half(self, view: View, axis: int) -> None:
        if self.formula.has_halves:
            self.views[view.name] = view._replace(half=self.n * view.tensor.strides[axis])

    def _add(self, name: str, part: Tensor, *, per_group: bool) -> View:
        """The caller's array, or else a new one, of one or many parts of this shape."""
        new = _stacked(part, self.groups) if per_group else part
        tensor = self.tensors[name] = expect_shape(name, self.given[name] or new, new.shape)
        if per_group:
            self.views[name] = View(
                name, replace(tensor, shape=part.shape, strides=tensor.strides[1:]), tensor.strides[0]
            )
        else:
            self.views[name] = View(name, tensor)
        return self.views[name]


def _groups(x: Tensor, grouped: bool, offsets: Tensor | None) -> tuple[Grouping, int]:
    if grouped and offsets is not None:
        raise ArgumentError("grouped=True is for (groups, m, n), and offsets for (rows, n); pass one of them")
    if grouped:
        if len(x.shape) != 3:
            raise ArgumentError(f"x has shape {x.shape}; with grouped=True it must be (groups, m, n)")
        return "stacked", x.shape[0]
    if offsets is not None:
        if len(x.shape) != 2:
            raise ArgumentError(f"x has shape {x.shape}; with offsets it must be (rows, n)")
        if len(offsets.shape) != 1:
            raise ArgumentError(f"offsets has shape {offsets.shape}; it must be (groups,), with each group's end")
        return "offsets", offsets.shape[0]
    if not x.shape:
        raise ArgumentError("x has shape (); it must be (m, n), or have more leading axes")
    return "", 1


def _stacked(part: Tensor, count: int) -> Tensor:
    pitch = max((extent * stride for extent, stride in zip(part.shape, part.strides, strict=True)), default=0)
    return Tensor(part.element, (count, *part.shape), (max(pitch, 1), *part.strides))
