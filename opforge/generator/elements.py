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

    @property
    def size(self) -> int:
        return self.dtype.itemsize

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
        ElementType("s8", "signed char", np.dtype(np.int8), "integer"),
        ElementType("s32", "int", np.dtype(np.int32), "integer"),
        ElementType("s64", "long long", np.dtype(np.int64), "integer"),
        ElementType("bool", "bool", np.dtype(np.bool_), "bool"),
    )
}
_BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES.values()}


def element_type(spelling: Any, argument: str = "element type") -> ElementType:
    """The type that one of our names, a NumPy dtype or a torch dtype stands for."""
    if isinstance(spelling, ElementType):
        return spelling
    if isinstance(spelling, str) and spelling in ELEMENT_TYPES:
        return ELEMENT_TYPES[spelling]
    # torch names its types as NumPy and ml_dtypes do.
    numpy_spelling = str(spelling).removeprefix("torch.") if type(spelling).__module__ == "torch" else spelling
    try:
        return _BY_DTYPE[np.dtype(numpy_spelling)]
    except (KeyError, TypeError, ValueError):
        raise ArgumentTypeError(
            f"{argument}: {spelling} is not a supported element type; use one of {', '.join(ELEMENT_TYPES)}"
        ) from None
