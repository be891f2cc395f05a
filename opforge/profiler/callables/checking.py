"""Holds what a callable returned against the reference's result."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import ml_dtypes
import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.generator.interval import Interval
from opforge.profiler.callables import arrays
from opforge.profiler.verify import first_difference, mismatches

# Sums in these types lose more than their own rounding. Narrower results are mostly rounded once, from f32.
_RTOL_BY_BITS = {32: 1e-5, 64: 1e-12}
_SAMPLE = 1 << 16


def parts_of(result: Any) -> list[Any]:
    """Its arrays and numbers. A None in a tuple stands for an output that was not asked for."""
    parts = [part for part in (result if isinstance(result, tuple | list) else [result]) if part is not None]
    if not parts:
        raise ArgumentTypeError(f"it returned {result!r}; it must return the array that it makes or writes")
    for part in parts:
        if not (arrays.handler(part) or isinstance(part, Number | np.generic)):
            raise ArgumentTypeError(f"it returned a {type(part).__name__}; it must return an array, or a tuple of them")
    return parts


def on_host(result: Any) -> list[np.ndarray]:
    return [kind.to_numpy(part) if (kind := arrays.handler(part)) else np.array(part) for part in parts_of(result)]


def have_same_bits(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return [array.tobytes() for array in first] == [array.tobytes() for array in second]


@dataclass(frozen=True)
class Closeness:
    rtol: float | None
    atol: float | None

    def fault(self, got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
        if len(got) != len(expected):
            return f"its result has {len(got)} arrays, and the reference's has {len(expected)}"
        for number, (ours, right) in enumerate(zip(got, expected, strict=True)):
            name = "result" if len(got) == 1 else f"result[{number}]"
            if ours.shape != right.shape:
                return f"{name} has shape {ours.shape}, and the reference's has {right.shape}"
            if right.dtype.kind == "c" and ours.dtype.kind != "c":
                return f"{name} holds {ours.dtype}, and the reference's is complex"
            ours, right = np.atleast_1d(ours, right)
            if fault := first_difference(name, ours, right, self._wrong(ours, right)):
                return fault
        return None

    @np.errstate(all="ignore")
    def _wrong(self, got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        rtol = _default_rtol(got.dtype, expected.dtype) if self.rtol is None else self.rtol
        if got.dtype.kind in "biu" and not (rtol or self.atol):
            return (got != expected).ravel()
        is_complex = got.dtype.kind == "c"
        exact = expected.astype(np.complex128 if is_complex else np.float64)
        atol = rtol * _typical_magnitude(exact) if self.atol is None else self.atol
        reach = (atol + rtol * np.abs(exact)) * (1 + 1j if is_complex else 1)
        if got.dtype.kind in "biu":
            got = got.astype(np.float64)
        return mismatches(got, exact.astype(got.dtype), Interval(exact - reach, exact + reach))


def _default_rtol(got: np.dtype, expected: np.dtype) -> float:
    """That of the coarser type."""
    return 0 if got.kind in "biu" else max(_rtol_of(got), _rtol_of(expected))


def _rtol_of(dtype: np.dtype) -> float:
    if dtype.kind in "biu" or dtype == ml_dtypes.float8_e8m0fnu:  # One step of e8m0 is a factor of 2.
        return 0
    limits = ml_dtypes.finfo(dtype)
    return _RTOL_BY_BITS.get(limits.bits) or float(limits.eps) * (2 if limits.bits == 16 else 1)


def _typical_magnitude(values: np.ndarray) -> float:
    """An element near 0 is often the difference of terms of this size, and has their error."""
    magnitudes = abs(values.ravel()[:: values.size // _SAMPLE | 1])
    telling = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not telling.size:
        return 0.0
    lesser = telling[telling < telling.max()]
    is_mostly_a_mask = 0 < lesser.size <= telling.size // 2  # Such as -1e9, which says nothing of the rest.
    return float(np.median(lesser if is_mostly_a_mask else telling))
