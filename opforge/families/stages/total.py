"""Takes x as it is, adds its partitions, or gathers and adds rows of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families.exact import multiply_add
from opforge.families.stages.base import FLOATS, Stage
from opforge.families.stages.rows import Placed, Rows
from opforge.families.stages.twin import EPSILON, Twin, Values
from opforge.generator import Field, Input, Option, Tensor
from opforge.generator.operands import Operand
from opforge.generator.tensor import expect_shape

MOST_PARTITIONS = 2**30


@dataclass(frozen=True)
class Total(Stage):
    template = "stages/total.j2"
    headers = ("stages/total.cuh",)

    def description(self) -> str:
        return "x, or its sum over axis or index"

    def operands(self) -> Iterator[Operand]:
        yield Input("x", self.input)
        yield Option("axis", None)
        yield Input("index", ("s32", "s64"), optional=True)
        yield Input("weights", FLOATS, optional=True)

    def fields(self) -> Sequence[Field]:
        return Field.value("partitions", "s32"), Field.value("partition_stride", "s64"), Field.value("x_rows", "u64")

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        x, axis, index, weights = (given[name] for name in ("x", "axis", "index", "weights"))
        if axis is not None and index is not None:
            raise ArgumentError("axis and index are both given; pass axis to add partitions, or index to gather rows")
        if weights is not None and axis is None and index is None:
            raise ArgumentError("weights is given, but nothing is added; pass axis or index with it")
        if weights is not None and self.input.category == "integer":
            raise ArgumentTypeError(f"weights need floating-point partitions, and x holds {self.input}")
        if index is not None:
            _place_gathered(rows, x, index, weights)
        elif axis is not None:
            _place_partitions(rows, x, _checked_axis(x, axis), weights)
        elif x.shape:
            *leading, rows.width = x.shape
            rows.leading = tuple(leading)
            rows.add_matrix("x", x, self.input)
        else:
            raise ArgumentError("x has shape (); it needs an axis for its rows to lie along")
        if rows.arguments.get("partitions", 0) > MOST_PARTITIONS:
            raise ArgumentError(f"x has {rows.arguments['partitions']} partitions; the limit is {MOST_PARTITIONS}")

    def twin(self, twin: Twin, t: Values) -> Values:
        if not twin.has("axis") and not twin.has("index"):
            return Values.of(twin.rows(twin.inputs["x"]))
        total = np.zeros(t.low.shape, np.int32 if self.input.category == "integer" else np.float32)
        magnitude, count = np.zeros(total.shape, np.float32), 0
        for partition, weight in _partitions(twin):
            total = add_partition(total, partition, weight)
            if twin.aim == "peer":
                magnitude += abs(partition.astype(np.float32) * (1 if weight is None else weight))
                count += 1
        return Values.of(total).widened(count * EPSILON * magnitude) if count else Values.of(total)

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        x, axis = given["x"], given.get("axis")
        if "index" in given:
            x, axis = x[given["index"]], -2
        if "weights" in given:
            x = x * given["weights"][..., None]
        if axis is None:
            return x.float()
        return x.float().sum(axis) if x.is_floating_point() else x.sum(axis, dtype=x.dtype).float()

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        (m,), partitions = rows.leading, flags["partitions"]
        weights = {"weights": Tensor.dense("f32", (m, partitions))} if self.input.category == "real" else {}
        if flags["combine"] == "gather":
            x = Tensor.dense(self.input, (m * partitions, rows.width))
            return {"x": x, "index": Tensor.dense("s32", (m, partitions)), **weights}
        if flags["combine"] == "weighted":
            return {"x": Tensor.dense(self.input, (m, partitions, rows.width)), "axis": 1, **weights}
        if partitions == 1:
            return {"x": Tensor.dense(self.input, rows.shape)}
        return {"x": Tensor.dense(self.input, (partitions, *rows.shape)), "axis": 0}


def add_partition(total: np.ndarray, partition: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    """In the total's type. A weight of 0 skips its element."""
    if weight is None:
        return total + partition.astype(total.dtype, copy=False)
    weight = np.broadcast_to(weight, total.shape).astype(total.dtype)
    return np.where(weight == 0, total, multiply_add(weight, partition.astype(total.dtype), total))


def _partitions(twin: Twin) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Each partition of this box of rows, and its weights."""
    x, weights = twin.inputs["x"], twin.inputs.get("weights")
    if not twin.has("index"):
        axis = twin.inputs["axis"] % x.ndim
        for k, partition in enumerate(np.moveaxis(x, axis, 0)):
            yield twin.rows(partition), None if weights is None else twin.rows(np.take(weights[..., None], k, axis))
        return
    index = twin.rows(twin.inputs["index"])
    for k in range(index.shape[-1] if len(x) else 0):
        exists = (index[..., k] >= 0) & (index[..., k] < len(x))
        gathered = np.where(exists[..., None], x[np.where(exists, index[..., k], 0)], x.dtype.type(0))
        yield gathered, None if weights is None else np.where(exists, twin.rows(weights)[..., k], 0)[..., None]


def _checked_axis(x: Tensor, axis: Any) -> int:
    rank = len(x.shape)
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        raise ArgumentTypeError(f"axis is {axis!r}; pass an int or None")
    if rank < 2:
        raise ArgumentError(f"x has shape {x.shape}; with an axis to add over, it needs another for its rows")
    if not -rank <= int(axis) < rank:
        raise ArgumentError(f"axis is {axis}; an x of shape {x.shape} has axes {-rank} to {rank - 1}")
    return int(axis) % rank


def _place_partitions(rows: Rows, x: Tensor, axis: int, weights: Tensor | None) -> None:
    *leading, rows.width = _without(x.shape, axis)
    rows.leading = tuple(leading)
    *strides, step = _without(x.strides, axis)
    rows.add("x", x, Placed(tuple(strides), step, is_along_row=True))
    rows.arguments |= {"partitions": x.shape[axis], "partition_stride": x.strides[axis]}
    if weights is not None:
        if axis == len(x.shape) - 1:
            raise ArgumentError(f"weights are per row of x, so axis must not be the last, {axis}")
        expect_shape("weights", weights, x.shape[:-1])
        rows.add("weights", weights, Placed(_without(weights.strides, axis), weights.strides[axis]))


def _place_gathered(rows: Rows, x: Tensor, index: Tensor, weights: Tensor | None) -> None:
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {x.shape}; with index, it must be (rows, n)")
    if len(index.shape) < 2:
        raise ArgumentError(f"index has shape {index.shape}; it must be (tokens, topk)")
    rows.leading, rows.width = index.shape[:-1], x.shape[1]
    rows.add("x", x, Placed((0,) * len(rows.leading), x.strides[1], is_along_row=True))
    rows.arguments |= {"partitions": index.shape[-1], "partition_stride": x.strides[0], "x_rows": x.shape[0]}
    rows.add("index", index, Placed(index.strides[:-1], index.strides[-1]))
    if weights is not None:
        expect_shape("weights", weights, index.shape)
        rows.add("weights", weights, Placed(weights.strides[:-1], weights.strides[-1]))


def _without(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]
