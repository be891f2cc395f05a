"""NumPy twins of common/quantise.cuh."""

import ml_dtypes
import numpy as np

from opforge.generator.elements import ElementType


def saturate(values: np.ndarray, element: ElementType) -> np.ndarray:
    if element.category == "integer":
        return np.rint(np.clip(np.nan_to_num(values), -128, 127)).astype(element.dtype)
    # ml_dtypes overflows to NaN or infinity.
    largest = float(ml_dtypes.finfo(element.dtype).max)
    return np.clip(values, -largest, largest).astype(element.dtype)


def raised_amax(held: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.maximum(held, np.fmax.reduce(abs(values), axis=None, initial=-np.inf)).astype(np.float32)
