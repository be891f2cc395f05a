"""A kernel's parameters, declared once: the C struct and the packed bytes both come from here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.generator.elements import ElementType, element_type
from opforge.generator.recording import is_recorded, shown

_UNSIGNED: dict[str, tuple[str, np.dtype]] = {
    "u32": ("unsigned", np.dtype(np.uint32)),
    "u64": ("unsigned long long", np.dtype(np.uint64)),
}


@dataclass(frozen=True)
class Field:
    name: str
    c_type: str
    dtype: np.dtype
    length: int | None = None
    is_pointer: bool = False

    @staticmethod
    def pointer(name: str, element: Any, *, writable: bool = False) -> "Field":
        """Its argument is the name of one of the problem's tensors, "scratch", or None for a null pointer."""
        pointee = "void" if element is None else element_type(element).cuda
        return Field(name, f"{'' if writable else 'const '}{pointee}*", np.dtype(np.uint64), is_pointer=True)

    @staticmethod
    def value(name: str, element: Any, length: int | None = None) -> "Field":
        """A number, or `length` of them, of an element type, "u32" or "u64"."""
        if element in _UNSIGNED:
            return Field(name, *_UNSIGNED[element], length)
        return Field(name, element_type(element).cuda, element_type(element).dtype, length)


class Parameters:
    """The one struct that a kernel takes by value. Its `traits` are booleans, ints and types for the template."""

    def __init__(self, name: str, fields: Iterable[Field], traits: Mapping[str, Any] | None = None) -> None:
        self.name, self.traits = name, traits or {}
        self.fields = tuple(fields)
        self.offsets: dict[str, int] = {}
        end = 0
        for field in self.fields:
            self.offsets[field.name] = _round_up(end, field.dtype.itemsize)
            end = self.offsets[field.name] + field.dtype.itemsize * (field.length or 1)
        self.size = _round_up(end, max(field.dtype.itemsize for field in self.fields))
        self.packed_size = _round_up(self.size, 8)

    def declaration(self) -> str:
        members = [f"  {_trait(name, value)};\n" for name, value in self.traits.items()]
        members += [f"  {f.c_type} {f.name}{f'[{f.length}]' if f.length else ''};\n" for f in self.fields]
        return (
            f"struct {self.name} {{\n{''.join(members)}}};\n"
            f'static_assert(sizeof({self.name}) == {self.size}, "the host packs this many bytes");'
        )

    def pack(self, arguments: Mapping[str, Any]) -> tuple[bytearray, list[tuple[int, str]]]:
        """The struct's bytes with null pointers, and the offset at which each named tensor's address belongs."""
        packed = bytearray(self.packed_size)
        pointers = []
        for field in self.fields:
            argument, offset = arguments[field.name], self.offsets[field.name]
            if not field.is_pointer:
                np.frombuffer(packed, field.dtype, field.length or 1, offset)[:] = argument
            elif argument is not None:
                pointers.append((offset, argument))
        return packed, pointers


def _trait(name: str, value: bool | int | ElementType) -> str:
    if isinstance(value, ElementType):
        return f"using {name} = {value.cuda}"
    return f"static constexpr {'int' if type(value) is int else 'bool'} {name} = {str(value).lower()}"


def reciprocal(divisor: Any, bits: int) -> tuple[int, int]:
    """The multiplier and shift with which common/numeric.cuh's `quotient` divides any number below 2^(bits - 1)."""
    multiplier = multiplier_of(shown(divisor), bits)
    if is_recorded(divisor) and divisor > 0:  # As one step, since its parts need more bits than C has.
        recording = divisor.recording
        multiplier = recording.step(f"{recording.constant(multiplier_of)}({divisor.expression}, {bits})", multiplier)
    return multiplier, (divisor - 1).bit_length()


def multiplier_of(divisor: int, bits: int) -> int:
    return -(-(1 << (bits - 1 + (divisor - 1).bit_length())) // divisor)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
