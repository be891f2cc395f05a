"""The values that verification accepts for an output."""

from typing import Any, NamedTuple

import numpy as np


class Interval(NamedTuple):
    """The least and the greatest value of each element, as arrays that broadcast to the output's shape."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    @np.errstate(all="ignore")
    def around(unrounded: Any, error: Any, dtype: Any) -> "Interval":
        """From round(unrounded - error) to round(unrounded + error), in a floating type. Complex goes by parts."""
        error = np.where(np.isfinite(unrounded), error, 0).astype(np.float64)
        if np.iscomplexobj(unrounded):
            error = error * (1 + 1j)
        return Interval(np.asarray(unrounded - error).astype(dtype), np.asarray(unrounded + error).astype(dtype))

    @staticmethod
    def between(one_end: np.ndarray, other_end: np.ndarray) -> "Interval":
        return Interval(np.minimum(one_end, other_end), np.maximum(one_end, other_end))


Tolerance = Interval | np.ndarray | float
