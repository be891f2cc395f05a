"""What the stages' NumPy twins compute with.

A smooth activation is known only to within a bound, so values are intervals. A rounded f32 operation is monotonic, so
the kernel's own operations on the ends of an interval enclose its result. Where the ends are one, so are the bits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from opforge.generator.boxes import Box
from opforge.generator.elements import ElementType

EPSILON = float(np.finfo(np.float32).eps)
GROUP, TILE = 8, 32768
"""These fix the order of a row's sums: see templates/epilogue/statistics.j2."""


@dataclass(frozen=True)
class Values:
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(values: Any) -> "Values":
        if isinstance(values, Values):
            return values
        exact = np.asarray(values).astype(np.float32)
        return Values(exact, exact)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    def rising(self, function: Callable[[np.ndarray], np.ndarray]) -> "Values":
        low = function(self.low)
        return Values(low, low if self.is_exact else function(self.high))

    def falling(self, function: Callable[[np.ndarray], np.ndarray]) -> "Values":
        risen = self.rising(function)
        return Values(risen.high, risen.low)

    def widened(self, error: Any) -> "Values":
        error = np.where(np.isfinite(error), error, 0)
        return Values((self.low - error).astype(np.float32), (self.high + error).astype(np.float32))

    def __getitem__(self, index: Any) -> "Values":
        return self.rising(lambda end: end[index])

    def __add__(self, other: Any) -> "Values":
        other = Values.of(other)
        low = self.low + other.low
        return Values(low, low if self.is_exact and other.is_exact else self.high + other.high)

    def __sub__(self, other: "Values") -> "Values":
        return self + other.falling(np.negative)

    def __mul__(self, other: Any) -> "Values":
        other = Values.of(other)
        if self.is_exact and other.is_exact:
            return Values.of(self.low * other.low)
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Values(reduce(np.fmin, corners), reduce(np.fmax, corners))

    def __abs__(self) -> "Values":
        if self.is_exact:
            return self.rising(np.abs)
        return Values(
            abs(np.clip(np.zeros_like(self.low), self.low, self.high)), np.maximum(abs(self.low), abs(self.high))
        )


@dataclass
class Twin:
    """One run of the twins, over a box of rows."""

    inputs: Mapping[str, Any]
    leading: tuple[int, ...]
    box: Box
    working: ElementType
    rounds_each: bool
    aim: Literal["reference", "kernel", "peer"]
    """The one right value; all that our kernels may give; or all that another library may."""
    outputs: dict[str, Values]

    def has(self, name: str) -> bool:
        return self.inputs.get(name) is not None

    def scalar(self, name: str, default: float) -> np.float32:
        return given_scalar(self.inputs, name, default)

    def rows(self, array: np.ndarray) -> np.ndarray:
        """This box, of an array whose last axis is not one of the rows'."""
        return np.broadcast_to(array, (*self.leading, array.shape[-1]))[self.box]

    def matrix(self, name: str) -> Values:
        array = self.inputs[name]
        is_vector = array.ndim == 2 and len(array) == 1
        return Values.of(self.rows(array[0] if is_vector else array))

    def rounded(self, t: Values) -> Values:
        """To the working type. A peer may keep more precision, as torch.compile does."""
        result = t.rising(lambda end: end.astype(self.working.dtype).astype(np.float32))
        return Values(np.fmin(t.low, result.low), np.fmax(t.high, result.high)) if self.aim == "peer" else result

    def rounded_if_each(self, t: Values) -> Values:
        return self.rounded(t) if self.rounds_each else t

    def loosened(self, t: Values, steps: float = 4) -> Values:
        """A peer may fuse, reorder or approximate the last few operations."""
        return t.widened(steps * EPSILON * abs(t).high) if self.aim == "peer" else t

    def row_sum(self, t: Values) -> Values:
        total = t.rising(ordered_sum)
        if self.aim != "peer":
            return total
        return total.widened((8 + t.low.shape[-1] ** 0.5) * EPSILON * abs(t).high.sum(-1, keepdims=True))


def given_scalar(inputs: Mapping[str, Any], name: str, default: float, dtype: Any = np.float32) -> Any:
    """A number or a one-element array, as the kernel reads it."""
    return np.asarray(default if inputs.get(name) is None else inputs[name]).astype(dtype).flat[0]


def ordered_sum(terms: np.ndarray) -> np.ndarray:
    total = np.zeros((*terms.shape[:-1], 1), np.float32)
    for start in range(0, terms.shape[-1], TILE):
        tile = terms[..., start : start + TILE]
        length = max(GROUP, 1 << (tile.shape[-1] - 1).bit_length())
        sums = padded_to(tile, length)
        while sums.shape[-1] > length // GROUP:
            sums = sums[..., 0::2] + sums[..., 1::2]
        while sums.shape[-1] > 1:
            left, right = np.split(sums, 2, axis=-1)
            sums = left + right
        total += sums
    return total


def padded_to(rows: np.ndarray, length: int) -> np.ndarray:
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, length - rows.shape[-1])])
