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
    for axis, extent in enumerate(tensor.shape):
        inner, strides = tensor.shape[axis + 1 :], tensor.strides[axis:]
        head = Tensor(tensor.element, (1, *inner), strides)
        tail = Tensor(tensor.element, (max(extent - 1, 0), *inner), strides)
        if tensor.size and share_memory(head, 1 << 60, tail, (1 << 60) + strides[0] * tensor.element.size):
            return True
    return False
