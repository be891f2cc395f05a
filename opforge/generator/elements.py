"""Element types: one name, one CUDA type and one NumPy type each."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from opforge.errors import ArgumentTypeError


@dataclass(frozen=True, eq=False)
class ElementType:
    name: str
    cuda: str
    dtype: np.dtype
    category: Literal["real", "complex", "integer", "bool"]
    header: str | None = None
    packed: int = 1
    """The values in one element. An element of e2m1 is a byte, with the even value in its low half."""

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def is_tiny_float(self) -> bool:
        """Not every library has such types, so an array of bytes may stand for one."""
        return self.category == "real" and self.size == 1

    def values(self, array: np.ndarray) -> np.ndarray:
        """An array of this type, with one value in each element."""
        if self.packed == 1:
            return array
        halves = np.stack([array & 15, array >> 4], axis=-1)
        return halves.reshape(*array.shape[:-1], 2 * array.shape[-1]).view(_UNPACKED_E2M1)

    def __repr__(self) -> str:
        return self.name


ELEMENT_TYPES = {
    element.name: element
    for element in (
        ElementType("f16", "__half", np.dtype(np.float16), "real", "cuda_fp16.h"),
        ElementType("bf16", "__nv_bfloat16", np.dtype(ml_dtypes.bfloat16), "real", "cuda_bf16.h"),
        ElementType("f32", "float", np.dtype(np.float32), "real"),
        ElementType("f64", "double", np.dtype(np.float64), "real"),
        ElementType("cf32", "opforge::Complex<float>", np.dtype(np.complex64), "complex"),
        ElementType("cf64", "opforge::Complex<double>", np.dtype(np.complex128), "complex"),
        ElementType("e4m3", "__nv_fp8_e4m3", np.dtype(ml_dtypes.float8_e4m3fn), "real", "cuda_fp8.h"),
        ElementType("e5m2", "__nv_fp8_e5m2", np.dtype(ml_dtypes.float8_e5m2), "real", "cuda_fp8.h"),
        ElementType("e2m1", "unsigned char", np.dtype(np.uint8), "real", packed=2),
        ElementType("e8m0", "unsigned char", np.dtype(ml_dtypes.float8_e8m0fnu), "real"),
        ElementType("s8", "signed char", np.dtype(np.int8), "integer"),
        ElementType("s32", "int", np.dtype(np.int32), "integer"),
        ElementType("s64", "long long", np.dtype(np.int64), "integer"),
        ElementType("bool", "bool", np.dtype(np.bool_), "bool"),
    )
}
E2M1 = ELEMENT_TYPES["e2m1"]
E8M0 = ELEMENT_TYPES["e8m0"]
BYTES = ElementType("uint8", "unsigned char", np.dtype(np.uint8), "integer")
"""No operation takes it. An array of bytes has it until it is given where a tiny float is expected."""
HELD_AS_BYTES = (E2M1, E8M0)

_BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES.values() if element.packed == 1}
_UNPACKED_E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)


def element_type(spelling: Any, argument: str = "element type") -> ElementType:
    """The type that one of our names, a NumPy dtype or a torch dtype stands for."""
    if isinstance(spelling, ElementType):
        return spelling
    if isinstance(spelling, str) and spelling in ELEMENT_TYPES:
        return ELEMENT_TYPES[spelling]
    # torch names its types as NumPy and ml_dtypes do, but for the suffix of a packed one.
    is_torch_type = type(spelling).__module__ == "torch"
    numpy_spelling = str(spelling).removeprefix("torch.").removesuffix("_x2") if is_torch_type else spelling
    try:
        dtype = np.dtype(numpy_spelling)
        return E2M1 if dtype == _UNPACKED_E2M1 else _BY_DTYPE[dtype]
    except (KeyError, TypeError, ValueError):
        offered = [each for each in ELEMENT_TYPES.values() if not (is_bytes(spelling) and each in HELD_AS_BYTES)]
        raise ArgumentTypeError(
            f"{argument}: {spelling} is not a supported element type; use one of {', '.join(map(str, offered))}"
        ) from None


def array_element(dtype: Any, argument: str) -> ElementType:
    """The same for an array's dtype, which may be bytes."""
    if is_bytes(dtype):
        return BYTES
    if isinstance(dtype, np.dtype) and dtype == _UNPACKED_E2M1:
        raise ArgumentTypeError(f"{argument} holds {dtype}, one to a byte; pass uint8, with two values in each")
    return element_type(dtype, argument)


def is_bytes(dtype: Any) -> bool:
    return str(dtype) in ("uint8", "torch.uint8")
