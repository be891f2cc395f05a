"""JAX arrays outside `jit`. JAX shows no stream of its own, so events order the work in both directions."""

from dataclasses import dataclass
from typing import Any

import jax

from opforge.errors import ArgumentError, ArgumentTypeError, MissingToolError
from opforge.generator import Tensor, element_type
from opforge.runtime.libraries.base import no_room
from opforge.runtime.libraries.protocols import Export


def export(name: str, array: Any, stream: int) -> Export:
    if isinstance(array, jax.core.Tracer):
        raise ArgumentTypeError(f"{name} is being traced by JAX; call opforge outside jit, grad and vmap")
    if array.is_deleted() or len(array.devices()) != 1:
        raise ArgumentError(f"{name} is deleted, or spread over several devices; pass an array on one device")
    if not hasattr(array, "format") or not hasattr(array.format, "layout"):
        raise MissingToolError(f"opforge needs JAX 0.7 or later, and this is {jax.__version__}")
    strides, step = [0] * array.ndim, 1
    for axis in reversed(array.format.layout.major_to_minor):
        strides[axis] = step
        step *= array.shape[axis]
    tensor = Tensor(element_type(array.dtype, name), array.shape, tuple(strides))
    if array.device.platform != "gpu":
        return Export(tensor, array.unsafe_buffer_pointer(), None, False, array.block_until_ready())
    # The capsule keeps JAX from reusing the memory.
    capsule = array.__dlpack__(stream=stream or 1)
    return Export(tensor, array.unsafe_buffer_pointer(), array.device.local_hardware_id, False, capsule)


def empty(like: Any, tensor: Tensor) -> Any:
    if not tensor.is_dense:
        raise ArgumentTypeError(f"an output would have the strides {tensor.strides}, and JAX's arrays are dense")
    if jax.dtypes.canonicalize_dtype(tensor.element.dtype) != tensor.element.dtype:
        raise ArgumentTypeError(f"the output is {tensor.element}, which JAX holds only with jax_enable_x64")
    try:
        return jax.numpy.empty(tensor.shape, tensor.element.dtype, device=like.device)
    except (jax.errors.JaxRuntimeError, ValueError):
        raise no_room(like.device, tensor.element, tensor.shape) from None


def after(array: Any, event: Any) -> Any:
    """The array, such that JAX's later work on it waits for the event."""
    return jax.dlpack.from_dlpack(_Pending(array, event)) if array.size else array


@dataclass
class _Pending:
    array: Any
    event: Any

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int, **options: Any) -> Any:
        self.event.hold_back(stream)
        return self.array.__dlpack__(stream=stream, **options)
