"""The numerical contract, in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opforge.families.exact import multiply, multiply_add
from opforge.families.quantise import raised_amax, raised_amax_interval
from opforge.families.split_k.formula import Formula
from opforge.families.stages.total import add_partition
from opforge.families.stages.twin import given_scalar
from opforge.generator.boxes import Box, boxes
from opforge.generator.interval import Interval


class _Linear:
    """alpha * sum + beta * source + bias, in some columns of the workspace, for any box of them."""

    def __init__(self, formula: Formula, inputs: Mapping[str, Any], columns: slice) -> None:
        self.dtype = formula.accumulator.dtype
        self.alpha = given_scalar(inputs, "alpha", 1, self.dtype)
        self.beta = given_scalar(inputs, "beta", 0, self.dtype)
        workspace, axis = inputs["workspace"], inputs.get("axis", 0)
        whole = np.moveaxis(workspace, axis, 0)
        self.partitions = whole[..., columns]
        self.shape = self.partitions.shape[1:]
        self.weights = self.source = self.bias = None
        if inputs.get("weights") is not None:
            weights = np.moveaxis(inputs["weights"][..., None], axis, 0)
            self.weights = np.broadcast_to(weights, self.partitions.shape)
        if self.beta != 0:
            self.source = inputs["source"][..., columns]
        if inputs.get("bias") is not None:
            self.bias = np.broadcast_to(inputs["bias"], whole.shape[1:])[..., columns]

    def value(self, box: Box) -> np.ndarray:
        partitions = self.partitions[:, *box]
        total = np.zeros(partitions.shape[1:], self.dtype)
        for k, partition in enumerate(partitions):
            total = add_partition(total, partition, None if self.weights is None else self.weights[k][box])
        addend = (
            np.zeros_like(total) if self.source is None else multiply(self.beta, self.source[box].astype(self.dtype))
        )
        total = multiply_add(self.alpha, total, addend)
        return total if self.bias is None else total + self.bias[box].astype(self.dtype)

    def reordering_error(self, box: Box) -> np.ndarray:
        """A bound on the gap between two orders of the sum, each of which rounds once per term."""
        partitions = self.partitions[:, *box]
        magnitude = np.zeros(partitions.shape[1:])
        for k, partition in enumerate(partitions):
            magnitude += abs(partition if self.weights is None else partition * self.weights[k][box])
        magnitude *= abs(self.alpha)
        for factor, addend in ((self.beta, self.source), (1, self.bias)):
            if addend is not None:
                magnitude += abs(factor) * abs(addend[box]).astype(np.float64)
        limits = np.finfo(self.dtype)
        return (len(partitions) + 4) * (float(limits.eps) * magnitude + float(limits.smallest_subnormal))


class _Result:
    """What is computed before the conversion to the output type, for any box of the output."""

    def __init__(self, formula: Formula, inputs: Mapping[str, Any]) -> None:
        self.formula, self.inputs = formula, inputs
        width = np.moveaxis(inputs["workspace"], inputs.get("axis", 0), 0).shape[-1] // (1 + formula.gated)
        self.left = _Linear(formula, inputs, slice(width))
        self.right = _Linear(formula, inputs, slice(width, None)) if formula.gated else None
        self.shape = self.left.shape
        self.dtype = formula.activate.real.dtype if formula.activation else formula.accumulator.dtype

    def value(self, box: Box) -> np.ndarray:
        value = self._activated(box)
        if self.right:
            value = value * self.right.value(box)
        return value.astype(self.dtype)

    def interval(self, box: Box, peer: bool) -> Interval:
        value = self._activated(box)
        error = self.left.reordering_error(box) if peer else 0.0
        if activation := self.formula.activation:
            if peer:
                error = error * activation.steepest(abs(self.left.value(box)) + error)
            error = error + self.formula.activate.error(value)
        if self.right:
            right = self.right.value(box)
            right_error = self.right.reordering_error(box) if peer else 0.0
            error = error * abs(right) + (abs(value) + error) * right_error
            value = value * right
        return Interval.around(value, error, self.dtype)

    def _activated(self, box: Box) -> np.ndarray:
        """A smooth activation's value stays in float64."""
        linear = self.left.value(box)
        return self.formula.activate.true_value(linear, self.inputs) if self.formula.activation else linear


@np.errstate(all="ignore")
def reference(formula: Formula, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    result, amax = _Result(formula, inputs), inputs.get("amax")
    scale = given_scalar(inputs, "scale", 1)
    out = np.empty(result.shape, formula.output.dtype)
    for box in boxes(out.shape):
        value = result.value(box)
        out[box] = formula.given_scale.converted(value, scale)
        if amax is not None:
            amax = raised_amax(amax, value)
    return {"out": out} | ({} if amax is None else {"amax": amax})


@np.errstate(all="ignore")
def tolerance(formula: Formula, inputs: Mapping[str, Any], peer: bool) -> dict[str, Interval]:
    if formula.accumulator.category == "integer" or (formula.activate.is_exact and not peer):
        return {}
    result, held = _Result(formula, inputs), inputs.get("amax")
    scale = given_scalar(inputs, "scale", 1)
    low, high = (np.empty(result.shape, formula.output.dtype) for _ in range(2))
    amax = None if held is None else Interval(held, held)
    for box in boxes(result.shape):
        values = result.interval(box, peer)
        low[box], high[box] = (formula.given_scale.converted(end, scale) for end in values)
        if amax is not None:
            amax = raised_amax_interval(amax, values)
    out = Interval(high, low) if scale < 0 else Interval(low, high)
    return {"out": out} | ({} if amax is None else {"amax": amax})
