"""Python numbers as a kernel gets them."""

import struct
from numbers import Complex
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator.elements import ElementType

# These round as NumPy does and refuse an overflow, in a tenth of its time.
_CODECS = {"f16": struct.Struct("<e"), "f32": struct.Struct("<f"), "f64": struct.Struct("<d")}


def number(name: str, value: Any, element: ElementType) -> Any:
    """`value` rounded to `element`, which must be able to hold it, as a Python number."""
    try:
        if type(value) in (float, int) and (codec := _CODECS.get(element.name)):
            return codec.unpack(codec.pack(value))[0]
        return _any_number(name, value, element)
    except (ArithmeticError, ValueError, struct.error):
        raise ArgumentError(f"{name} is {value}; it must be a number that {element} can hold") from None


def _any_number(name: str, value: Any, element: ElementType) -> Any:
    if not isinstance(value, Complex):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; pass a number")
    if element.category != "complex":
        if value.imag:
            raise ArgumentTypeError(f"{name} is {value}; it is used as {element}, so it must be real")
        value = value.real
    if element.category == "integer":
        if value != int(value):
            raise ValueError
        return element.dtype.type(int(value)).item()
    with np.errstate(over="raise"):
        return element.dtype.type(value).item()
