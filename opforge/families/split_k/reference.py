"""The numerical contract, in NumPy."""

from typing import Any

import ml_dtypes
import numpy as np

from opforge.families.exact import multiply, multiply_add
from opforge.families.split_k.problem import Types


def reference(
    types: Types, workspace: np.ndarray, source: Any = None, alpha: Any = 1, beta: Any = 0, axis: int = 0
) -> np.ndarray:
    accumulator = types.accumulator.dtype
    alpha, beta = (np.asarray(scalar).astype(accumulator).flat[0] for scalar in (alpha, beta))
    partitions = np.moveaxis(workspace, axis, 0)
    with np.errstate(all="ignore"):
        total = np.zeros(partitions.shape[1:], accumulator)
        for partition in partitions:
            total += partition.astype(accumulator, copy=False)
        addend = multiply(beta, source.astype(accumulator)) if beta != 0 else np.zeros_like(total)
        return multiply_add(alpha, total, addend).astype(types.output.dtype)


def reordering_error(
    types: Types, workspace: np.ndarray, source: Any = None, alpha: Any = 1, beta: Any = 0, axis: int = 0
) -> np.ndarray | float:
    """A bound on the gap between two orders of the sum, each of which rounds once per term."""
    if types.accumulator.category == "integer":
        return 0.0
    partitions = np.moveaxis(workspace, axis, 0)
    magnitude = np.zeros(partitions.shape[1:], np.float32)
    for partition in partitions:
        magnitude += abs(partition)
    magnitude = abs(alpha) * magnitude + (0 if source is None else abs(beta) * abs(source).astype(np.float32))
    return (len(partitions) + 4) * float(ml_dtypes.finfo(types.accumulator.dtype).eps) * magnitude
