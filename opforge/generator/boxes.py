"""Cuts an array into boxes, so that a reference's temporaries stay small whatever the problem's size."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

BOX_ELEMENTS = 1 << 18

Box = tuple[Any, ...]
"""A slice for each axis, then `...`, which keeps a 0-d array an array."""


def boxes(shape: Sequence[int], most_elements: int = BOX_ELEMENTS) -> Iterator[Box]:
    """Consecutive runs of the elements in row-major order. An empty array is one box."""
    if 0 in shape:
        yield (*(slice(None) for _ in shape), ...)
        return
    cuts: list[list[slice]] = []
    room = most_elements
    for extent in reversed(shape):
        step = max(room, 1)
        cuts.insert(0, [slice(start, start + step) for start in range(0, extent, step)])
        room //= extent
    for box in product(*cuts):
        yield (*box, ...)
