from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import cupy

from opforge.generator.elements import BYTES, ElementType
from opforge.runtime.libraries.base import Allocator, Array, Library, Refusal, StreamHandle, no_memory, no_room


def cupy_stream(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(StreamHandle(stream))
    return cupy.cuda.ExternalStream(stream)


class Adapter(Library):
    address = "{x}.data.ptr"

    def traits(self, array: Any) -> Sequence[str]:
        return "{x}.dtype", "{x}.data.device_id"

    def refusals(self, array: Any) -> Sequence[Refusal]:
        return (no_memory("not {address} and {x}.size"),)

    def describe(self, name: str, array: Any) -> Array:
        return self._array(name, array, array.dtype, array.device.id)

    def allocator(self, name: str, element: ElementType) -> Allocator:
        dtype = (BYTES if element.is_tiny_float else element).dtype  # CuPy has no FP8.

        def empty(like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
            try:
                with like.device, nullcontext() if stream is None else cupy_stream(stream):
                    return cupy.empty(shape, dtype)
            except MemoryError:
                raise no_room(like.device, element, shape) from None

        return empty

    def as_strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return cupy.lib.stride_tricks.as_strided(flat, shape, [stride * flat.itemsize for stride in strides])

    def stream_getter(self) -> Callable[[Any], int]:
        return lambda ordinal: cupy.cuda.get_current_stream(ordinal).ptr
