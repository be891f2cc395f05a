"""Checks a split-K call, and reduces its layouts to the fewest loops."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Complex, Integral
from typing import Any, Literal

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator import Problem, Tensor, expect_tensor
from opforge.generator.elements import ElementType
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce

MOST_PARTITIONS = 2**30


@dataclass(frozen=True)
class Types:
    workspace: ElementType
    accumulator: ElementType
    output: ElementType

    def __str__(self) -> str:
        return f"{self.workspace}_{self.accumulator}_{self.output}"


@dataclass(frozen=True)
class SplitKProblem(Problem):
    partitions: int
    partition_stride: int
    modes: list[Mode]
    """The loops over the output, innermost first."""
    scalars: dict[str, Any]
    """alpha and beta in the accumulator type; 0 where an array gives the value."""

    @property
    def elements(self) -> int:
        return self.tensors["out"].size

    @cached_property
    def widest_load(self) -> int:
        """The most elements of the workspace that one aligned access can take."""
        width = WIDEST_ACCESS // self.tensors["workspace"].element.size
        while width > 1 and (self.partition_stride % width or not self._packs("workspace", width)):
            width //= 2
        return width

    def addressing(self, width: int) -> Literal["plain", "rows", "strided"]:
        """The leanest kernel that is right when a thread finishes `width` adjacent outputs."""
        inner, *outer = self.modes
        if len(outer) > 1 or not all(self._packs(name, width) for name in inner.strides):
            return "strided"
        if not outer and self.tensors.keys() == {"workspace", "out"}:
            return "plain"
        strides_fit = all(0 <= stride < 2**32 for mode in outer for stride in mode.strides.values())
        return "rows" if strides_fit and self.elements < 2**31 else "strided"

    def _packs(self, name: str, width: int) -> bool:
        tensor, (inner, *outer) = self.tensors[name], self.modes
        return (
            inner.strides[name] == 1
            and inner.extent % width == 0
            and tensor.alignment >= min(width * tensor.element.size, WIDEST_ACCESS)
            and all(mode.strides[name] % width == 0 for mode in outer)
        )


def check_call(types: Types, workspace: Any, source: Any, alpha: Any, beta: Any, out: Any, axis: Any) -> SplitKProblem:
    workspace = expect_tensor("workspace", workspace, types.workspace)
    axis = _summed_axis(workspace, axis)
    shape, strides = _without(workspace.shape, axis), _without(workspace.strides, axis)
    out = Tensor.dense(types.output, shape) if out is None else expect_tensor("out", out, types.output, shape=shape)
    tensors = {"workspace": workspace, "out": out}
    tiled = {"workspace": strides, "out": out.strides}

    scalars = {}
    for name, value in (("alpha", alpha), ("beta", beta)):
        if isinstance(value, Tensor):
            tensors[name] = expect_tensor(name, value, types.accumulator)
            if value.size != 1:
                raise ArgumentError(f"{name} has shape {value.shape}; it must hold one element")
        scalars[name] = number(name, 0 if name in tensors else value, types.accumulator)

    if source is not None:
        expect_tensor("source", source, types.output, shape=shape)
    if "beta" in tensors or scalars["beta"] != 0:
        if source is None:
            given = "an array" if "beta" in tensors else beta
            raise ArgumentError(f"beta is {given}, but there is no source; pass source=, or leave beta at 0")
        tensors["source"], tiled["source"] = source, source.strides

    partitions = workspace.shape[axis]
    partition_stride = workspace.strides[axis] if partitions > 1 else 0
    return SplitKProblem(tensors, partitions, partition_stride, coalesce(shape, tiled), scalars)


def number(name: str, value: Any, element: ElementType) -> Any:
    """A Python number rounded to `element`, which must be able to hold it."""
    if not isinstance(value, Complex):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; pass a number or a one-element array")
    if element.category != "complex":
        if value.imag:
            raise ArgumentTypeError(f"{name} is {value}; the accumulator is {element}, so it must be real")
        value = value.real
    try:
        with np.errstate(over="raise"):
            if element.category != "integer":
                return element.dtype.type(value)
            if value == int(value):
                return element.dtype.type(int(value))
    except (ArithmeticError, ValueError):
        pass
    raise ArgumentError(f"{name} is {value}; it must be a number that {element} can hold")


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


def _without(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]
