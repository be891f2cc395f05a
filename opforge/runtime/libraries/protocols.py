"""Reads DLPack and the CUDA array interface. cuda.core's view would do for both, but it knows no FP8 type."""

import ctypes
from typing import Any, NamedTuple

from opforge.errors import ArgumentTypeError
from opforge.generator import Tensor
from opforge.generator.elements import array_element

# DLPack's numbers for them.
HOST_DEVICES = (1, 3)
_GPU_DEVICES = (2, 13)
_TYPE_PREFIXES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_TYPE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_FLOAT4_E2M1 = 17
_READ_ONLY = 1

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    tensor: Tensor
    address: int
    ordinal: int | None
    writable: bool
    owner: Any
    """The memory is ours for as long as this lives."""


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedDLTensor(ctypes.Structure):
    _fields_ = (("version_and_deleter", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _DLTensor))


def export(name: str, array: Any, stream: int) -> Export:
    """With `stream` made to wait for the producer's work; -1 asks for no wait."""
    try:
        # Both protocols call the default stream 1.
        read = _from_dlpack if hasattr(array, "__dlpack__") else _from_interface
        return read(name, array, stream or 1)
    except ArgumentTypeError:
        raise
    except (BufferError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ArgumentTypeError(f"{name}, of type {type(array).__name__}, cannot be read: {error}") from None


def _from_dlpack(name: str, array: Any, stream: int) -> Export:
    device_type, _ = array.__dlpack_device__()
    if device_type not in HOST_DEVICES + _GPU_DEVICES:
        raise ValueError(f"it is on a device of DLPack's type {int(device_type)}, neither a CUDA GPU nor the host")
    on_gpu = device_type in _GPU_DEVICES
    try:
        capsule = array.__dlpack__(stream=stream if on_gpu else None, max_version=(1, 1))
    except TypeError:  # The producer is older than DLPack 1.0.
        capsule = array.__dlpack__(stream=stream if on_gpu else None)
    # The capsule is left unconsumed, so that it releases the memory when it is dropped.
    if _is_capsule(capsule, b"dltensor_versioned"):
        versioned = _VersionedDLTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        seen, writable = versioned.tensor, not versioned.flags & _READ_ONLY
    else:
        seen, writable = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), True
    strides = seen.strides[: seen.rank] if seen.strides else None
    tensor = _tensor(name, _type_name(seen), seen.shape[: seen.rank], strides)
    return Export(tensor, seen.data + seen.byte_offset, seen.device_id if on_gpu else None, writable, capsule)


def address_in(capsule: Any) -> int:
    """Of the first element, for a capsule of the form before DLPack 1.0."""
    seen = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return seen.data + seen.byte_offset


def _type_name(seen: _DLTensor) -> str:
    if seen.lanes == 1 and seen.type_code in _TYPE_PREFIXES:
        return f"{_TYPE_PREFIXES[seen.type_code]}{seen.bits}"
    if seen.lanes == 1 and seen.type_code in _TYPE_NAMES:
        return _TYPE_NAMES[seen.type_code]
    if seen.lanes == 2 and seen.type_code == _FLOAT4_E2M1:
        return "e2m1"
    return f"DLPack's type {seen.type_code} of {seen.lanes} x {seen.bits} bits"


def _from_interface(name: str, array: Any, stream: int) -> Export:
    from cuda.core.utils import StridedMemoryView

    seen = StridedMemoryView.from_cuda_array_interface(array, stream)
    return Export(
        _tensor(name, seen.dtype, seen.shape, seen.strides), seen.ptr, seen.device_id, not seen.readonly, seen
    )


def _tensor(name: str, dtype: Any, shape: Any, strides: Any) -> Tensor:
    element = array_element(dtype, name)
    return Tensor.dense(element, shape) if strides is None else Tensor(element, tuple(shape), tuple(strides))
