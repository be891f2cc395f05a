"""Whether arrays share memory."""

import numpy as np

from opforge.generator import Tensor
from opforge.runtime.device import view

# Exact answers take exponential time in the worst case; past this much work, arrays count as overlapping.
_MOST_WORK = 100_000


def share_memory(first: Tensor, first_address: int, second: Tensor, second_address: int) -> bool:
    # NumPy looks at addresses and strides alone, so device memory can stand in for host memory.
    try:
        return bool(np.shares_memory(view(first, first_address), view(second, second_address), _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices name one element: they would first differ on some axis, one of them being 0 there."""
    if tensor.size == 0 or _is_nested(tensor):
        return False
    shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.strides))
    for axis, extent in enumerate(shape):
        head = Tensor(tensor.element, (1, *shape[axis + 1 :]), strides[axis:])
        tail = Tensor(tensor.element, (extent - 1, *shape[axis + 1 :]), strides[axis:])
        if share_memory(head, 1 << 60, tail, (1 << 60) + strides[axis] * tensor.element.size):
            return True
    return False


def _is_nested(tensor: Tensor) -> bool:
    """Whether each stride steps over all that the smaller ones reach, as in nearly every layout."""
    axes = [(abs(stride), extent) for stride, extent in zip(tensor.strides, tensor.shape, strict=True) if extent > 1]
    reach = 0
    for stride, extent in sorted(axes):
        if stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True
