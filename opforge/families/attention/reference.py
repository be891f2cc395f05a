"""The merge in float64, and how far from it f32 arithmetic can land."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opforge.families.attention.problem import log2_of
from opforge.generator import Interval
from opforge.generator.boxes import BOX_ELEMENTS, Box, boxes

_F32 = np.finfo(np.float32)
_ROUNDING = 2.0**-24
# The errors of a GPU's approximate exp2, reciprocal and log2, in roundings. log2's is absolute under 1.
_APPROXIMATION = 4
# A weight's exponent takes a subtraction and a product with a rounded constant.
_EXPONENT_ROUNDINGS = 3


class _Rows:
    """Some rows' merge, from arrays that have their splits first."""

    def __init__(self, values: np.ndarray, lse: np.ndarray, log2_of_base: float) -> None:
        lse = np.where(np.isinf(lse), -np.inf, lse)
        self.log2_of_base = log2_of_base
        self.greatest = np.fmax.reduce(lse, axis=0, initial=_F32.min)
        # In f32, so that the very splits are skipped that the kernel skips.
        is_skipped = (lse - self.greatest) * np.float32(log2_of_base) < _F32.minexp
        self.exponents = np.where(is_skipped, 0, (lse.astype(np.float64) - self.greatest) * log2_of_base)
        self.values = values.astype(np.float64)
        self.values[is_skipped] = 0

        weights = np.where(is_skipped, 0, np.exp2(self.exponents))
        total = weights.sum(axis=0)
        self.shares = weights / np.maximum(total, 1)
        self.log2_of_total = np.log2(total)
        self.results = {
            "out": _weighted_sum(self.shares, self.values),
            "lse_out": self.greatest + self.log2_of_total / log2_of_base,
        }

    def errors(self, peer: bool) -> dict[str, np.ndarray]:
        """Counts each term's roundings, to first order: its weight's, and one for each step of the sum."""
        splits = len(self.values)
        of_term = _EXPONENT_ROUNDINGS * math.log(2) * abs(self.exponents) + _APPROXIMATION + splits
        if peer:
            # It may change the base first, which rounds the lse itself and not just its distance from the greatest.
            of_term = 2 * of_term + _EXPONENT_ROUNDINGS * abs(self.greatest.astype(np.float64))
        of_total = (self.shares * of_term).sum(axis=0)
        of_quotient = of_term + of_total + _APPROXIMATION + 1
        of_log2 = of_total / math.log(2) + (_APPROXIMATION + 1) * np.maximum(self.log2_of_total, 1)
        underflow = (splits + 1) * float(_F32.smallest_subnormal)
        return {
            "out": _weighted_sum(_ROUNDING * of_quotient * self.shares, abs(self.values)) + underflow,
            "lse_out": _ROUNDING * of_log2 / self.log2_of_base,
        }


@np.errstate(all="ignore")
def reference(output: np.dtype, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    shape = _splits_first(**inputs)[0].shape[1:]
    expected = {"out": np.empty(shape, output), "lse_out": np.empty(shape[:-1], np.float32)}
    for box, rows in _in_boxes(inputs):
        for name, result in rows.results.items():
            expected[name][box] = result
    return expected


@np.errstate(all="ignore")
def tolerance(inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], peer: bool) -> dict[str, Interval]:
    allowed = {name: Interval(np.empty_like(array), np.empty_like(array)) for name, array in expected.items()}
    for box, rows in _in_boxes(inputs):
        for name, error in rows.errors(peer).items():
            low, high = allowed[name]
            low[box], high[box] = Interval.around(rows.results[name], error, low.dtype)
    return allowed


def _splits_first(values: np.ndarray, lse: np.ndarray, axis: int = 0, **_: Any) -> tuple[np.ndarray, np.ndarray]:
    axis %= values.ndim
    return np.moveaxis(values, axis, 0), np.moveaxis(lse, axis, 0)


def _in_boxes(inputs: Mapping[str, Any]) -> Iterator[tuple[Box, _Rows]]:
    values, lse = _splits_first(**inputs)
    log2_of_base = log2_of(inputs.get("base", "e"))
    elements_per_row = max(len(values) * values.shape[-1], 1)
    for box in boxes(lse.shape[1:], BOX_ELEMENTS // elements_per_row):
        yield box, _Rows(values[:, *box], lse[:, *box], log2_of_base)


def _weighted_sum(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("k...,k...d->...d", weights, values)
