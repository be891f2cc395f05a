"""What a family knows of an array: its type and layout, never its data or address."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator.elements import BYTES, ElementType, element_type

WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Tensor:
    element: ElementType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements; any sign."""
    alignment: int = WIDEST_ACCESS
    """The largest power of two, up to 16, that divides the address of the first element."""

    def __post_init__(self) -> None:
        # Libraries differ on the stride of an axis of extent 1, which is never used.
        strides = tuple(stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(element: Any, shape: Sequence[int], alignment: int = WIDEST_ACCESS) -> "Tensor":
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Tensor(element_type(element), tuple(shape), strides, alignment)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.size == 0 or self.strides == Tensor.dense(self.element, self.shape).strides

    @property
    def nbytes(self) -> int:
        return self.size * self.element.size

    @property
    def span(self) -> tuple[int, int]:
        """The bytes [low, high) that hold the elements, counted from the first element."""
        if self.size == 0:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        high = sum(reach for reach in reaches if reach > 0) + 1
        return low * self.element.size, high * self.element.size

    def aligns(self, width: int, *steps: int) -> bool:
        """Whether runs of `width` elements are aligned for wide accesses, at the start and any of these steps on."""
        return self.alignment >= min(width * self.element.size, WIDEST_ACCESS) and all(
            step % width == 0 for step in steps
        )


def expect_tensor(name: str, value: object, *elements: ElementType, shape: tuple[int, ...] | None = None) -> Tensor:
    """`value`, if it is an array of one of these types and of this shape; else an error that names the argument."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; pass an array")
    if value.element is BYTES:
        value = replace(value, element=next((each for each in elements if each.is_tiny_float), BYTES))
    if value.element not in elements:
        expected = " or ".join(dict.fromkeys(element.name for element in elements))
        raise ArgumentTypeError(f"{name} holds {value.element}; this operation takes {expected}")
    return value if shape is None else expect_shape(name, value, shape)


def expect_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise ArgumentError(f"{name} has shape {tensor.shape}; it must be {shape}")
    return tensor


def expect_output(name: str, given: Tensor | None, element: ElementType, shape: tuple[int, ...]) -> Tensor:
    """A dense one, if the caller left it out."""
    return Tensor.dense(element, shape) if given is None else expect_shape(name, given, shape)


class Mode(NamedTuple):
    """One loop over several tensors at once: its extent, and each tensor's stride along it."""

    extent: int
    strides: dict[str, int]


def nearness(stride: int) -> tuple[bool, int]:
    """Sorts strides from the shortest, with 0, which does not move through memory, last."""
    return bool(stride == 0), abs(stride)


def coalesce(shape: Sequence[int], strides: Mapping[str, Sequence[int]], *, keep_order: bool = False) -> list[Mode]:
    """The fewest loops that visit `shape`, innermost first, in the first tensor's memory order or else row-major."""
    modes = [
        Mode(extent, {name: along[axis] for name, along in strides.items()})
        for axis, extent in enumerate(shape)
        if extent != 1
    ]
    if keep_order:
        modes.reverse()
    else:
        modes.sort(key=lambda mode: [nearness(stride) for stride in mode.strides.values()])
    merged: list[Mode] = []
    for mode in modes:
        if merged and all(mode.strides[name] == merged[-1].extent * merged[-1].strides[name] for name in strides):
            merged[-1] = Mode(merged[-1].extent * mode.extent, merged[-1].strides)
        else:
            merged.append(mode)
    return merged or [Mode(1, dict.fromkeys(strides, 1))]
