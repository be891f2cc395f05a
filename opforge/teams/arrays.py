"""`team.empty`: a block of the heap, as an array of torch, CuPy or NumPy."""

import operator
from importlib.util import find_spec
from math import prod
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError, MissingToolError, TooLargeError
from opforge.generator import Tensor
from opforge.generator.elements import array_element
from opforge.generator.team import TeamMemory
from opforge.runtime.heap import Heap
from opforge.runtime.libraries.wrapping import wrapped

_MOST_AXES, _MOST_ELEMENTS = 32, 1 << 56


def library_for(dtype: Any, *, is_on_gpu: bool) -> str:
    if type(dtype).__module__ == "torch":
        return "torch"
    if not is_on_gpu:
        return "numpy"
    return "torch" if isinstance(dtype, str) else "cupy"


def empty(heap: Heap, layout: TeamMemory, shape: Any, dtype: Any, library: str) -> Any:
    if dtype is None:  # NumPy would take it for f64.
        raise ArgumentTypeError("dtype is None; pass a name such as 'bf16', or a torch or NumPy dtype")
    element = array_element(dtype, "dtype")
    extents = _extents(shape)
    is_for_all_ranks = layout.rank is None
    if is_for_all_ranks and extents[:1] != (layout.ranks,):
        raise ArgumentError(f"shape is {extents}; a local team's arrays have a first axis of its {layout.ranks} ranks")
    if find_spec(library) is None:
        raise MissingToolError(
            f"{library} is not installed; on a GPU, a NumPy dtype gives a CuPy array, and any other a torch tensor"
        )

    tensor = Tensor.dense(element, extents[1:] if is_for_all_ranks else extents)
    block = heap.take(tensor.nbytes, layout.rank, f"empty {element} of shape {extents}")
    if is_for_all_ranks:
        tensor = Tensor(element, extents, (heap.nbytes // element.size, *tensor.strides))
    return wrapped(library, tensor, block.address, block.mapped.ordinal, owner=block)


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        raise ArgumentTypeError(f"shape is {shape!r:.100}; pass a whole number, or a tuple of them") from None
    if len(extents) > _MOST_AXES or any(extent < 0 for extent in extents):
        raise ArgumentError(f"shape is {extents!r:.100}; it may have up to {_MOST_AXES} extents, none of them negative")
    if prod(max(extent, 1) for extent in extents) > _MOST_ELEMENTS:
        raise TooLargeError(f"shape is {extents!r:.100}, which no heap has room for")
    return extents
