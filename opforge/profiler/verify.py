"""Holds a launch's outputs against the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from opforge.errors import OpforgeError
from opforge.generator.boxes import Box, boxes
from opforge.generator.interval import Interval, Tolerance
from opforge.profiler.workspace import Workspace


@dataclass(frozen=True)
class Leniency:
    """cutlass_profiler's relative test, as a user's addition to what the family allows."""

    epsilon: float = 0.0
    nonzero_floor: float = 1 / 256


def find_fault(workspace: Workspace, *, peer: bool = False, leniency: Leniency | None = None) -> str | None:
    """What is wrong with the first copy's outputs, if anything."""
    try:
        for peers in workspace.teams.values():
            peers.check()
    except OpforgeError as error:
        return str(error)
    tolerance = workspace.peer_tolerance if peer else workspace.own_tolerance
    for name, slots in workspace.outputs.items():
        got, guards_intact = slots.download()
        if not guards_intact:
            return f"bytes outside {name} were written"
        expected = np.asarray(workspace.expected[name], got.dtype)
        allowed = tolerance.get(name)
        values = slots.tensor.element.values
        got, expected = values(got), values(expected)
        if isinstance(allowed, Interval):
            allowed = Interval(values(allowed.low), values(allowed.high))
        if fault := first_difference(name, got, expected, mismatches(got, expected, allowed, leniency)):
            return fault
    return None


def first_difference(name: str, got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str | None:
    if not wrong.any():
        return None
    first = wrong.argmax()
    where = f"{name}{list(map(int, np.unravel_index(first, got.shape)))}"
    return f"{wrong.sum()} of {got.size} elements differ; {where} is {got.flat[first]!s}, not {expected.flat[first]!s}"


def mismatches(
    got: np.ndarray, expected: np.ndarray, allowed: Tolerance | None = None, leniency: Leniency | None = None
) -> np.ndarray:
    """A flat mask. With no allowance the bits must be equal, but any NaN equals any NaN."""
    if got.dtype.kind == "c":
        parts = (np.real, np.imag)
        real, imaginary = (mismatches(part(got), part(expected), _part_of(allowed, part), leniency) for part in parts)
        return real | imaginary
    expected = expected.reshape(got.shape)
    wrong = np.empty(got.shape, bool)
    for box in boxes(got.shape):
        wrong[box] = _bits(got[box]) != _bits(expected[box])
        if got.dtype != bool and wrong[box].any():
            wrong[box] &= ~_excused(got, expected, allowed, leniency, box)
    return wrong.ravel()


@np.errstate(all="ignore")
def _excused(
    got: np.ndarray, expected: np.ndarray, allowed: Tolerance | None, leniency: Leniency | None, box: Box
) -> np.ndarray:
    def in_box(values: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(values, got.shape)[box].astype(np.float64)

    ours, theirs = in_box(got), in_box(expected)
    gap = abs(ours - theirs)
    excused = np.isnan(ours) & np.isnan(theirs)
    if isinstance(allowed, Interval):
        excused |= (in_box(allowed.low) <= ours) & (ours <= in_box(allowed.high)) & ~np.isnan(theirs)
    elif allowed is not None:
        excused |= np.isfinite(gap) & (gap <= in_box(allowed) + _step(theirs, got.dtype))
    if leniency and leniency.epsilon:
        excused |= gap < leniency.epsilon * np.maximum(abs(ours) + abs(theirs), leniency.nonzero_floor)
    return excused


def _part_of(allowed: Tolerance | None, part: Callable[[np.ndarray], np.ndarray]) -> Tolerance | None:
    return Interval(part(allowed.low), part(allowed.high)) if isinstance(allowed, Interval) else allowed


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _step(values: np.ndarray, dtype: np.dtype) -> np.ndarray | float:
    """The distance from each value to the next one of this type, away from zero."""
    if dtype.kind == "i":
        return 0.0
    limits = ml_dtypes.finfo(dtype)
    return np.exp2(np.floor(np.log2(np.maximum(abs(values), float(limits.tiny))))) * float(limits.eps)
