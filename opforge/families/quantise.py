"""NumPy twins of common/quantise.cuh."""

import ml_dtypes
import numpy as np

from opforge.generator.elements import E2M1, ELEMENT_TYPES, ElementType
from opforge.generator.interval import Interval

# A table, since torch.compile cannot trace the look-up of a type's limits.
_LARGEST = {"s8": 127.0, "e2m1": 6.0} | {
    name: float(ml_dtypes.finfo(element.dtype).max)
    for name, element in ELEMENT_TYPES.items()
    if element.category == "real" and element.packed == 1
}


def largest(element: ElementType) -> float:
    return _LARGEST[element.name]


def saturate(values: np.ndarray, element: ElementType) -> np.ndarray:
    if element.category == "integer":
        return np.rint(np.clip(np.nan_to_num(values), -128, 127)).astype(element.dtype)
    if element is E2M1:
        return _packed_e2m1(values)
    # ml_dtypes overflows to NaN or infinity.
    return np.clip(values, -largest(element), largest(element)).astype(element.dtype)


def _packed_e2m1(values: np.ndarray) -> np.ndarray:
    """The type has no NaN, and CUDA's conversion gives the largest value for it."""
    limit = np.float32(largest(E2M1))
    finite = np.where(np.isnan(values), limit, np.clip(values, -limit, limit))
    codes = finite.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for NaN. np.fmax would not do, as it passes a signalling NaN on."""
    return np.where(np.isnan(values), np.float32(0), abs(values))


def raised_amax(held: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.maximum(held, magnitudes(values).max(initial=-np.inf)).astype(np.float32)


def raised_amax_interval(held: Interval, values: Interval) -> Interval:
    nearest_zero = np.clip(0, values.low, values.high)
    return Interval(raised_amax(held.low, nearest_zero), raised_amax(raised_amax(held.high, values.low), values.high))
