"""Reads other libraries' arrays and streams, with no copy and without importing a library that the caller has not."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, TooLargeError
from opforge.generator import Tensor, element_type
from opforge.runtime.device import host_is_forced

Reader = Callable[[Any, list[int]], object]
"""Gives all that a plan may depend on in one argument, and appends an array's address to the list.

Readers run on every call, so they do nothing else.
"""


class Array(NamedTuple):
    tensor: Tensor
    ordinal: int | None
    """The GPU that holds it, or None for host memory."""
    writable: bool
    library: "Library"


class Library(ABC):
    read: Reader

    @abstractmethod
    def describe(self, name: str, array: Any) -> Array: ...

    @abstractmethod
    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        """A dense array beside `like`, for use on `stream` or, given None, on the current one."""

    def stream_getter(self, ordinal: int) -> Callable[[int], int]:
        """A function of the GPU's number that gives the library's current stream."""
        return lambda ordinal: 0

    orders_itself = True
    """False if work on an array may be pending on a stream that only its DLPack or CUDA array interface knows."""

    def make_wait(self, array: Any, stream: int) -> None:
        raise NotImplementedError

    def _array(
        self, name: str, address: int, dtype: Any, shape: Any, byte_strides: Any, ordinal: int | None, writable: bool
    ) -> Array:
        element = element_type(dtype, name)
        strides = [stride if extent > 1 else 0 for extent, stride in zip(shape, byte_strides, strict=True)]
        if address % element.size or any(stride % element.size for stride in strides):
            raise ArgumentError(
                f"{name} is not aligned: its address and strides must be multiples of {element.size} bytes"
            )
        alignment = min(address & -address or 16, 16)
        tensor = Tensor(element, tuple(shape), tuple(stride // element.size for stride in strides), alignment)
        return Array(tensor, ordinal, writable, self)


class NumPy(Library):
    @staticmethod
    def read(array: np.ndarray, addresses: list[int]) -> object:
        addresses.append(address := array.ctypes.data)
        layout = array.shape, array.strides, array.dtype, address & 15
        return type(array), layout, array.flags.writeable, host_is_forced()

    def describe(self, name: str, array: np.ndarray) -> Array:
        if isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled()")
        return self._array(
            name, array.ctypes.data, array.dtype, array.shape, array.strides, None, array.flags.writeable
        )

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        try:
            return np.empty(tensor.shape, tensor.element.dtype)
        except MemoryError:
            raise TooLargeError(f"the host has no room for an output of {tensor.nbytes:,} bytes") from None


class Torch(Library):
    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        grad_enabled = torch.is_grad_enabled

        def read(array: Any, addresses: list[int]) -> object:
            addresses.append(address := array.data_ptr())
            ordinal = array.get_device()
            return (
                array.shape,
                array.stride(),
                array.dtype,
                address & 15,
                ordinal if ordinal >= 0 else (array.device, host_is_forced()),
                array.requires_grad and grad_enabled(),
                array.is_conj() or array.is_neg(),
            )

        self.read = read

    def describe(self, name: str, array: Any) -> Array:
        if array.device.type not in ("cuda", "cpu") or array.layout != self.torch.strided:
            raise ArgumentError(
                f"{name} is a {array.layout} tensor on {array.device}; pass a strided cuda or cpu tensor"
            )
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, and opforge records none; pass {name}.detach(), or call under no_grad()"
            )
        if array.is_conj() or array.is_neg():
            raise ArgumentError(
                f"{name} is a lazily conjugated or negated view; pass {name}.resolve_conj().resolve_neg()"
            )
        strides = [stride * array.element_size() for stride in array.stride()]
        return self._array(name, array.data_ptr(), array.dtype, array.shape, strides, array.device.index, True)

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        cuda = self.torch.cuda
        dtype = _TORCH_DTYPES.get(tensor.element) or _TORCH_DTYPES.setdefault(
            tensor.element, getattr(self.torch, tensor.element.dtype.name)
        )
        try:
            if stream is None or not like.is_cuda:
                return like.new_empty(tensor.shape, dtype=dtype)
            # torch's allocator reuses a block in the order of the stream that it was allocated on.
            with cuda.stream(cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)):
                return like.new_empty(tensor.shape, dtype=dtype)
        except self.torch.OutOfMemoryError:
            raise TooLargeError(f"{like.device} has no room for an output of {tensor.nbytes:,} bytes") from None

    def stream_getter(self, ordinal: int) -> Callable[[int], int]:
        # What torch's own generated code calls: the public current_stream() costs more than a launch.
        return self.torch._C._cuda_getCurrentRawStream


_TORCH_DTYPES: dict[Any, Any] = {}


class CuPy(Library):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    @staticmethod
    def read(array: Any, addresses: list[int]) -> object:
        addresses.append(address := array.data.ptr)
        return "cupy", array.shape, array.strides, array.dtype, address & 15, array.data.device_id

    def describe(self, name: str, array: Any) -> Array:
        return self._array(name, array.data.ptr, array.dtype, array.shape, array.strides, array.device.id, True)

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        try:
            with like.device, nullcontext() if stream is None else cupy_stream(stream):
                return self.cupy.empty(tensor.shape, tensor.element.dtype)
        except MemoryError:
            raise TooLargeError(f"{like.device} has no room for an output of {tensor.nbytes:,} bytes") from None

    def stream_getter(self, ordinal: int) -> Callable[[int], int]:
        current_stream = self.cupy.cuda.get_current_stream
        return lambda ordinal: current_stream(ordinal).ptr


def cupy_stream(stream: int) -> Any:
    cuda = sys.modules["cupy"].cuda
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(_Stream(stream))
    return cuda.ExternalStream(stream)


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Foreign(Library):
    """Anything with DLPack or the CUDA array interface."""

    orders_itself = False

    @staticmethod
    def _view(array: Any, stream: int = -1) -> Any:
        from cuda.core.utils import StridedMemoryView

        try:
            return StridedMemoryView.from_any_interface(array, stream)
        except (BufferError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"an array of type {type(array).__name__} cannot be read: {error}") from None

    def read(self, array: Any, addresses: list[int]) -> object:
        seen = self._view(array)
        addresses.append(seen.ptr)
        place = seen.device_id if seen.is_device_accessible else (host_is_forced(),)
        return type(array), seen.shape, seen.strides, seen.dtype, seen.ptr & 15, place, seen.readonly

    def describe(self, name: str, array: Any) -> Array:
        seen = self._view(array)
        strides = seen.strides or Tensor.dense(element_type(seen.dtype, name), seen.shape).strides
        byte_strides = [stride * seen.dtype.itemsize for stride in strides]
        ordinal = seen.device_id if seen.is_device_accessible and seen.device_id >= 0 else None
        writable = not seen.readonly and not type(array).__module__.startswith("jax")
        return self._array(name, seen.ptr, seen.dtype, seen.shape, byte_strides, ordinal, writable)

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        raise ArgumentTypeError(f"opforge cannot allocate arrays of type {type(like).__name__}; pass the outputs in")

    def make_wait(self, array: Any, stream: int) -> None:
        self._view(array, stream or 1)  # Both protocols call the default stream 1.


def _library_of(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NumPy()
    for module, array_class, library in (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], array_class, ())):
            return library()
    return None if issubclass(kind, (Number, np.generic, str, type(None))) else Foreign()


def describe(name: str, value: Any) -> Array | None:
    """None if the value is not an array."""
    library = _library_of(type(value))
    if library is None or (isinstance(library, Foreign) and not _is_foreign_array(value)):
        return None
    return library.describe(name, value)


def _is_foreign_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _read_plain(value: Any, addresses: list[int]) -> object:
    # 1 and True, or 0.0 and -0.0, are equal but not interchangeable.
    return (type(value), value) if value and not isinstance(value, complex) else repr(value)


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        library = _library_of(kind)
        if isinstance(library, Foreign):
            # The CUDA array interface may be an attribute of the instance alone.
            self[kind] = lambda value, addresses: (
                library.read(value, addresses) if _is_foreign_array(value) else (kind, str(value))
            )
        else:
            self[kind] = _read_plain if library is None else library.read
        return self[kind]


READERS = _Readers()


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is int and handle >= 0:
        return handle
    raise ArgumentTypeError(f"stream is {stream!r}; pass a torch, CuPy or cuda.core stream, or its handle as an int")
