"""Anything with DLPack or the CUDA array interface."""

from typing import Any

from cuda.core.utils import StridedMemoryView

from opforge.errors import ArgumentTypeError
from opforge.generator import Tensor, element_type
from opforge.runtime.device import host_is_forced
from opforge.runtime.libraries.base import Array, Library


def _view(array: Any, stream: int = -1) -> Any:
    try:
        return StridedMemoryView.from_any_interface(array, stream)
    except (BufferError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"an array of type {type(array).__name__} cannot be read: {error}") from None


def _ordinal(seen: Any) -> int | None:
    return seen.device_id if seen.is_device_accessible and seen.device_id >= 0 else None


class Adapter(Library):
    has_current_stream = False

    def read(self, array: Any, addresses: list[int]) -> object:
        seen = _view(array)
        addresses.append(seen.ptr)
        layout = seen.shape, seen.strides, seen.dtype, seen.ptr & 15
        return type(array), layout, _ordinal(seen), seen.readonly, host_is_forced()

    def describe(self, name: str, array: Any) -> Array:
        seen = _view(array)
        strides = seen.strides or Tensor.dense(element_type(seen.dtype, name), seen.shape).strides
        byte_strides = [stride * seen.dtype.itemsize for stride in strides]
        return self._array(name, seen.ptr, seen.dtype, seen.shape, byte_strides, _ordinal(seen), not seen.readonly)

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        raise ArgumentTypeError(
            f"this call needs an output or scratch memory, which opforge cannot make for a {type(like).__name__}; "
            "pass the outputs in, or a torch, CuPy or JAX array"
        )

    def acquire(self, array: Any, stream: int) -> Any:
        # Both protocols call the default stream 1.
        return None if _ordinal(_view(array)) is None else _view(array, stream or 1)
