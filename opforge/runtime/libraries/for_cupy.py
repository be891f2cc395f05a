from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import cupy

from opforge.generator import Tensor
from opforge.runtime.libraries.base import Array, Library, StreamHandle, no_room


def cupy_stream(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(StreamHandle(stream))
    return cupy.cuda.ExternalStream(stream)


class Adapter(Library):
    def read(self, array: Any, addresses: list[int]) -> object:
        addresses.append(address := array.data.ptr)
        return "cupy", array.shape, array.strides, array.dtype, address & 15, array.data.device_id

    def describe(self, name: str, array: Any) -> Array:
        return self._array(name, array.data.ptr, array.dtype, array.shape, array.strides, array.device.id)

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        try:
            with like.device, nullcontext() if stream is None else cupy_stream(stream):
                return cupy.empty(tensor.shape, tensor.element.dtype)
        except MemoryError:
            raise no_room(like.device, tensor) from None

    def stream_getter(self) -> Callable[[Any], int]:
        return lambda ordinal: cupy.cuda.get_current_stream(ordinal).ptr
