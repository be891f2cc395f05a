from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.generator import Tensor
from opforge.runtime.device import host_is_forced
from opforge.runtime.libraries.base import Array, Library, no_room


class Adapter(Library):
    def read(self, array: np.ndarray, addresses: list[int]) -> object:
        addresses.append(address := array.ctypes.data)
        layout = array.shape, array.strides, array.dtype, address & 15
        return type(array), layout, array.flags.writeable, host_is_forced()

    def describe(self, name: str, array: np.ndarray) -> Array:
        if hasattr(array, "mask"):
            raise ArgumentTypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled()")
        return self._array(
            name, array.ctypes.data, array.dtype, array.shape, array.strides, None, array.flags.writeable
        )

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        try:
            return np.empty(tensor.shape, tensor.element.dtype)
        except (MemoryError, ValueError):
            raise no_room("the host", tensor) from None
