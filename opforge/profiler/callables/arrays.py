"""What a benchmark does with its user's arrays. They may have any type, where an operation's have one of ours."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError

# A copy keeps its original's address modulo this, so that a kernel takes the same path on both.
_ALIGNMENT = 256
Change = Callable[[Any], Any]
"""Of floating values. Integers may be indices or addresses, and are left as they are."""


class _NumPy:
    """CuPy's arrays work alike."""

    def ordinal(self, x: Any) -> int | None:
        return None

    def address(self, x: Any) -> int:
        return int(x.ctypes.data)

    def strides(self, x: Any) -> tuple[int, ...]:
        """In bytes."""
        return tuple(x.strides)

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.array(x)

    def empty_like(self, x: Any) -> Any:
        low, high = self._span(x)
        memory = self._bytes(x, _ALIGNMENT + high - low)
        start = (self.address(x) + low - self.address(memory)) % _ALIGNMENT - low
        return self._view(memory, start, x)

    def assign(self, to: Any, source: Any, change: Change | None) -> None:
        if getattr(to.flags, "writeable", True):
            to[...] = change(source) if change and source.dtype.kind not in "biu" else source

    def invert_bits(self, x: Any) -> None:
        if getattr(x.flags, "writeable", True):
            bits = x.real.view(f"u{x.real.itemsize}")
            bits ^= 1 if x.dtype == bool else np.iinfo(bits.dtype).max

    def distinct_bytes(self, x: Any) -> int:
        """A broadcast array has fewer than its size."""
        low, high = self._span(x)
        return min(x.nbytes, high - low)

    def _span(self, x: Any) -> tuple[int, int]:
        reaches = [(extent - 1) * stride for extent, stride in zip(x.shape, self.strides(x), strict=True) if x.nbytes]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + x.itemsize

    def _bytes(self, like: Any, count: int) -> Any:
        return np.empty(count, np.uint8)

    def _view(self, memory: Any, start: int, like: Any) -> Any:
        return np.ndarray(like.shape, like.dtype, memory, start, like.strides)


class _CuPy(_NumPy):
    def ordinal(self, x: Any) -> int:
        return int(x.device.id)

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def to_numpy(self, x: Any) -> np.ndarray:
        return x.get()

    def _bytes(self, like: Any, count: int) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(count, np.uint8)

    def _view(self, memory: Any, start: int, like: Any) -> Any:
        return sys.modules["cupy"].ndarray(like.shape, like.dtype, memory.data + start, like.strides)


class _Torch(_NumPy):
    def ordinal(self, x: Any) -> int | None:
        return x.device.index if x.is_cuda else None

    def address(self, x: Any) -> int:
        return int(x.data_ptr())

    def strides(self, x: Any) -> tuple[int, ...]:
        return tuple(stride * x.itemsize for stride in x.stride())

    def to_numpy(self, x: Any) -> np.ndarray:
        """Through bytes, since torch gives NumPy none of ml_dtypes' types."""
        flat = x.new_empty(x.numel(), device="cpu")
        flat.view(x.shape).copy_(x.detach())
        name = str(x.dtype).removeprefix("torch.")
        dtype = np.uint8 if name.endswith("_x2") else np.dtype(name)
        return flat.view(sys.modules["torch"].uint8).numpy().view(dtype).reshape(x.shape)

    def empty_like(self, x: Any) -> Any:
        start = self.address(x) % _ALIGNMENT // x.itemsize
        memory = x.new_empty(start + self._span(x)[1] // x.itemsize)
        return memory.as_strided(x.shape, x.stride(), start).detach().requires_grad_(x.requires_grad)

    def assign(self, to: Any, source: Any, change: Change | None) -> None:
        values = self._flat(source)
        if change and (source.is_floating_point() or source.is_complex()):
            values = change(values.float() if source.itemsize == 1 else values)
        with sys.modules["torch"].inference_mode():
            self._flat(to).copy_(values)

    def invert_bits(self, x: Any) -> None:
        torch = sys.modules["torch"]
        plain = x.detach()[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
        with torch.inference_mode():
            real = torch.view_as_real(plain.resolve_conj()) if x.is_complex() else plain
            bits = real if x.dtype is torch.bool else real.view(getattr(torch, f"int{8 * real.itemsize}"))
            bits.bitwise_not_()

    def _flat(self, x: Any) -> Any:
        """All the memory that it spans, since torch refuses to copy into an array whose elements overlap."""
        return x.detach().as_strided((self._span(x)[1] // x.itemsize if x.numel() else 0,), (1,))


def handler(value: Any) -> _NumPy | None:
    """None for what is no array."""
    for module, name, kind in (("numpy", "ndarray", _NumPy), ("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return kind()
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        raise ArgumentTypeError(f"a benchmark takes torch, CuPy and NumPy arrays, and not {type(value).__name__}")
    return None


def of(array: Any) -> _NumPy:
    found = handler(array)
    assert found
    return found


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """With each array replaced, in tuples, lists and dicts too."""
    if handler(value):
        return function(value)
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(mapped(function, each) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, each) for each in value)
    return value


def arrays_in(value: Any) -> list[Any]:
    """Each once."""
    found: dict[int, Any] = {}
    mapped(lambda array: found.setdefault(id(array), array), value)
    return list(found.values())


def copied(value: Any, change: Change | None = None) -> Any:
    """With the same strides and alignment. An array that occurs twice is copied once."""
    copies = {id(array): of(array).empty_like(array) for array in arrays_in(value)}
    copy = mapped(lambda array: copies[id(array)], value)
    refill(copy, value, change)
    return copy


def refill(to: Any, source: Any, change: Change | None = None) -> None:
    for target, array in zip(arrays_in(to), arrays_in(source), strict=True):
        of(array).assign(target, array, change)


def outline(value: Any) -> Any:
    """Equal for two values if one can be refilled from the other."""
    places = {id(array): place for place, array in enumerate(arrays_in(value))}
    return mapped(lambda x: (places[id(x)], x.dtype, tuple(x.shape), of(x).strides(x), of(x).ordinal(x)), value)


def gpu_of(value: Any) -> int | None:
    return next((gpu for array in arrays_in(value) if (gpu := of(array).ordinal(array)) is not None), None)
