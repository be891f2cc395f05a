"""JAX arrays outside `jit`. JAX shows no stream of its own, so events order the work in both directions."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator import Tensor
from opforge.runtime.device import host_is_forced, open_device
from opforge.runtime.libraries.base import Array, Library, no_room

_RELEASER = ThreadPoolExecutor(1, "opforge-jax")


def _ordinal(array: Any) -> int | None:
    return array.device.local_hardware_id if array.device.platform == "gpu" else None


def _is_addressable(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and not array.is_deleted() and len(array.devices()) == 1


@dataclass
class _Pending:
    """An array that is being written, for JAX to import on a stream that then waits for `event`."""

    array: Any
    event: Any

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int, **options: Any) -> Any:
        self.event.hold_back(stream)
        return self.array.__dlpack__(stream=stream, **options)


class Adapter(Library):
    has_current_stream = False

    def read(self, array: Any, addresses: list[int]) -> object:
        if not _is_addressable(array):
            return "refused by describe"
        addresses.append(address := array.unsafe_buffer_pointer())
        layout = array.shape, array.format.layout.major_to_minor, array.dtype, address & 15
        return "jax", layout, array.device, host_is_forced()

    def describe(self, name: str, array: Any) -> Array:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(f"{name} is being traced by JAX; call opforge outside jit, grad and vmap")
        if not _is_addressable(array):
            raise ArgumentError(f"{name} is deleted, or spread over several devices; pass an array on one device")
        strides, step = [0] * array.ndim, array.dtype.itemsize
        for axis in reversed(array.format.layout.major_to_minor):
            strides[axis], step = step, step * array.shape[axis]
        return self._array(
            name, array.unsafe_buffer_pointer(), array.dtype, array.shape, strides, _ordinal(array), False
        )

    def empty(self, like: Any, tensor: Tensor, stream: int | None) -> Any:
        if jax.dtypes.canonicalize_dtype(tensor.element.dtype) != tensor.element.dtype:
            raise ArgumentTypeError(f"the output is {tensor.element}, which JAX holds only with jax_enable_x64")
        try:
            return jax.numpy.empty(tensor.shape, tensor.element.dtype, device=like.device)
        except (jax.errors.JaxRuntimeError, ValueError):
            raise no_room(like.device, tensor) from None

    def acquire(self, array: Any, stream: int) -> Any:
        return array.block_until_ready() if _ordinal(array) is None else array.__dlpack__(stream=stream or 1)

    def publish(self, acquired: Any, array: Any, stream: int, *, is_new: bool) -> Any:
        if (ordinal := _ordinal(array)) is None:
            return array
        gpu: Any = open_device(ordinal)
        event = gpu.record(stream)
        # The capsule keeps JAX from reusing the memory, so it is held until the launch has finished.
        _RELEASER.submit(lambda capsule: event.wait(), acquired)
        return jax.dlpack.from_dlpack(_Pending(array, event)) if is_new and array.size else array
