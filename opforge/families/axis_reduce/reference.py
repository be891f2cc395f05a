"""NumPy's results, and how far a floating-point order may stray from them."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from opforge.families.axis_reduce.formula import Formula
from opforge.generator.boxes import BOX_ELEMENTS, Box, boxes
from opforge.generator.interval import Interval

_ROUNDING_OPERATORS = ("sum", "prod", "mean")
# With this many outputs or more, a piece is wide enough both ways to read whole cache lines.
_FEWEST_OUTPUTS_AT_ONCE = 1024


class _Terms:
    """The inputs of some outputs. The kept axes come first, and the last `reduced` axes are reduced."""

    def __init__(self, x: np.ndarray, reduced: int) -> None:
        self.x = x
        self.kept_shape, self.reduced_shape = x.shape[: x.ndim - reduced], x.shape[x.ndim - reduced :]
        self.length = prod(self.reduced_shape)

    @property
    def repeats(self) -> int:
        """How often each input is taken, through reduced axes that have a stride of 0."""
        strides = self.x.strides[len(self.kept_shape) :]
        return prod(extent for extent, stride in zip(self.reduced_shape, strides, strict=True) if stride == 0)

    def groups(self) -> Iterator[tuple[Box, "_Terms"]]:
        """A few outputs at a time."""
        for box in boxes(self.kept_shape, max(_FEWEST_OUTPUTS_AT_ONCE, BOX_ELEMENTS // max(self.length, 1))):
            yield box, _Terms(self.x[box], len(self.reduced_shape))

    def pieces(self) -> Iterator[np.ndarray]:
        """In row-major order, each with one reduced axis, and real types in float64."""
        for box in boxes(self.reduced_shape, BOX_ELEMENTS // max(prod(self.kept_shape), 1)):
            piece = self.x[(slice(None),) * len(self.kept_shape) + box]
            piece = piece if piece.dtype.kind in "ib" else piece.astype(np.float64)
            yield piece.reshape(*self.kept_shape, prod(piece.shape[len(self.kept_shape) :]))

    def fold(self, function: Callable[..., Any], term: Callable[..., Any] = np.asarray, **keywords: Any) -> np.ndarray:
        partial_results = [function(term(piece), axis=-1, **keywords) for piece in self.pieces()]
        return np.asarray(function(np.stack(partial_results), axis=0, **keywords))


@np.errstate(all="ignore")
def reference(formula: Formula, x: np.ndarray, axis: Any = None, keepdims: bool = False) -> np.ndarray:
    terms, shape = _arranged(x, axis, keepdims)
    out = np.empty(terms.kept_shape, formula.output.dtype)
    for box, group in terms.groups():
        out[box] = _unrounded(formula, group)
    return out.reshape(shape)


@np.errstate(all="ignore")
def tolerance(formula: Formula, x: np.ndarray, axis: Any = None, keepdims: bool = False) -> dict[str, Interval]:
    if formula.operator not in _ROUNDING_OPERATORS or formula.input.category != "real":
        return {}
    terms, shape = _arranged(x, axis, keepdims)
    low, high = (np.empty(terms.kept_shape, formula.output.dtype) for _ in range(2))
    error = _product_error if formula.operator == "prod" else _sum_error
    for box, group in terms.groups():
        exact = _unrounded(formula, group)
        low[box], high[box] = Interval.around(exact, error(formula, group, abs(exact)), formula.accumulator.dtype)
    return {"out": Interval(low.reshape(shape), high.reshape(shape))}


def _arranged(x: np.ndarray, axis: Any, keepdims: bool) -> tuple[_Terms, tuple[int, ...]]:
    """The terms, and the output's shape."""
    everything = axis is None or x.ndim == 0
    axes = sorted(range(x.ndim) if everything else (int(each) % x.ndim for each in np.ravel(axis)))
    shape = tuple(1 if a in axes else extent for a, extent in enumerate(x.shape) if keepdims or a not in axes)
    return _Terms(np.moveaxis(x, axes, range(-len(axes), 0)), len(axes)), shape


def _unrounded(formula: Formula, terms: _Terms) -> np.ndarray:
    """Integers are summed in 64 bits, and wrap when they are narrowed."""
    if formula.gives_index:
        return _first_index(getattr(np, formula.operator), terms)
    if formula.operator == "mean":
        return terms.fold(np.sum) / np.float64(terms.length)
    if formula.operator == "absmax":
        return terms.fold(np.max, lambda piece: _magnitude(piece, formula.accumulator.dtype))
    return terms.fold(getattr(np, formula.operator))


def _first_index(find: Callable[..., Any], terms: _Terms) -> np.ndarray:
    values, indices, start = [], [], 0
    for piece in terms.pieces():
        index = find(piece, axis=-1, keepdims=True)
        values.append(np.take_along_axis(piece, index, -1))
        indices.append(start + index)
        start += piece.shape[-1]
    best_piece = find(np.concatenate(values, -1), axis=-1, keepdims=True)
    return np.take_along_axis(np.concatenate(indices, -1), best_piece, -1)[..., 0]


def _magnitude(values: np.ndarray, accumulator: np.dtype) -> np.ndarray:
    if accumulator.kind == "i":
        return abs(np.maximum(values.astype(accumulator), -np.iinfo(accumulator).max))
    return abs(values)


def _sum_error(formula: Formula, terms: _Terms, magnitude: np.ndarray) -> np.ndarray:
    """Rounding errors add up like a random walk. The worst case would excuse any result on a long axis."""
    norm = np.sqrt(terms.fold(np.sum, np.square))
    if formula.operator == "mean":
        norm = norm / max(terms.length, 1)
    # Along a broadcast axis the same term rounds the same way again and again, so those errors do not cancel.
    roundings = (8 + terms.length**0.5 / 4) * terms.repeats**0.5
    return roundings * float(np.finfo(formula.accumulator.dtype).eps) * (2 * norm + magnitude)


def _product_error(formula: Formula, terms: _Terms, magnitude: np.ndarray) -> np.ndarray:
    limits, length = np.finfo(formula.accumulator.dtype), terms.length
    # After tiny factors the product may be subnormal, where rounding is absolute. Later factors scale that error.
    all_but_the_least = magnitude / terms.fold(np.min, abs, initial=1)
    large_factors = terms.fold(np.prod, lambda piece: np.where(abs(piece) > 2, abs(piece), 1))
    underflow = 8 * length * np.fmax(all_but_the_least, large_factors) * float(limits.smallest_subnormal)
    return min(length, 8 * length**0.5) * float(limits.eps) * magnitude + underflow


def condition(formula: Formula, values: np.ndarray, length: int) -> None:
    """Random inputs would make every product 0 or infinite, every `all` false and every `any` true."""
    rng = np.random.default_rng(length)
    for box in boxes(values.shape):
        some = values[box]
        if formula.input.category == "bool":
            rare = rng.random(some.size, np.float32) < 1 / (length + 1)
            some[:] = (some & rare) ^ (formula.operator == "all")
        elif formula.operator == "prod" and formula.input.category == "integer":
            some |= 1
        elif formula.operator == "prod":
            wide = some.astype(np.float32) if some.itemsize == 2 else some
            some[:] = np.copysign(np.exp(np.sin(8 * abs(wide)) / (length + 1) ** 0.5 / 2), wide)
