"""NumPy twins of common/quantise.cuh."""

import ml_dtypes
import numpy as np

from opforge.generator.elements import ElementType
from opforge.generator.interval import Interval


def largest(element: ElementType) -> float:
    return float(ml_dtypes.finfo(element.dtype).max)


def saturate(values: np.ndarray, element: ElementType) -> np.ndarray:
    if element.category == "integer":
        return np.rint(np.clip(np.nan_to_num(values), -128, 127)).astype(element.dtype)
    # ml_dtypes overflows to NaN or infinity.
    return np.clip(values, -largest(element), largest(element)).astype(element.dtype)


def magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for NaN. np.fmax would not do, as it passes a signalling NaN on."""
    return np.where(np.isnan(values), np.float32(0), abs(values))


def raised_amax(held: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.maximum(held, magnitudes(values).max(initial=-np.inf)).astype(np.float32)


def raised_amax_interval(held: Interval, values: Interval) -> Interval:
    nearest_zero = np.clip(0, values.low, values.high)
    return Interval(raised_amax(held.low, nearest_zero), raised_amax(raised_amax(held.high, values.low), values.high))
