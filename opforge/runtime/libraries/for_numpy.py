from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.generator.elements import ElementType
from opforge.runtime.libraries.base import Allocator, Array, Library, Refusal, no_room

_MASKED = Refusal(
    "hasattr({x}, 'mask')",
    ArgumentTypeError,
    "{name} is a masked array, whose mask would be ignored; pass {name}.filled()",
)


class Adapter(Library):
    address = "{x}.ctypes.data"

    def traits(self, array: np.ndarray) -> Sequence[str]:
        return "{x}.dtype", "{x}.flags.writeable"

    def refusals(self, array: np.ndarray) -> Sequence[Refusal]:
        return (_MASKED,)

    def describe(self, name: str, array: np.ndarray) -> Array:
        return self._array(name, array, array.dtype, None, array.flags.writeable)

    def allocator(self, name: str, element: ElementType) -> Allocator:
        def empty(like: Any, shape: tuple[int, ...], stream: int | None) -> np.ndarray:
            try:
                return np.empty(shape, element.dtype)
            except (MemoryError, ValueError):
                raise no_room("the host", element, shape) from None

        return empty

    def as_strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return np.lib.stride_tricks.as_strided(flat, shape, [stride * flat.itemsize for stride in strides])
