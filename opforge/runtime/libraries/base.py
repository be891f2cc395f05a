"""What opforge needs of an array library.

A library says how to read its arrays in Python expressions. A first call evaluates them one by one, and later calls run
them pasted into one function, so the two cannot disagree on what they accept.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

from opforge.errors import ArgumentError, OpforgeError, TooLargeError
from opforge.generator import Tensor
from opforge.generator.elements import ElementType, array_element
from opforge.runtime.device import Device

Allocator = Callable[[Any, tuple[int, ...], int | None], Any]
"""Makes a dense array of a shape beside another, for use on a stream or, given None, on the current one."""
Sizes = Sequence[Sequence[int | None]]


class Array(NamedTuple):
    library: "Library"
    tensor: Tensor
    address: int
    ordinal: int | None
    """The GPU that holds it, or None for host memory."""
    writable: bool = True
    home: Device | None = None
    """The device that it stays on, even in a call whose other arrays are copied there from the host."""


class Refusal(NamedTuple):
    condition: str
    """An expression of the array {x} and its {address}."""
    error: type[OpforgeError]
    message: str
    """Of the argument's {name}, and of {x}."""
    is_fixed: bool = False
    """Later calls need not test it: such an array has another type or other traits, or no layout to read."""
    is_seen_by_likeness: bool = False
    """It cannot apply to arrays that pass the library's `likeness` test."""


class Library(ABC):
    address: ClassVar[str]
    shape: ClassVar[str] = "{x}.shape"
    strides: ClassVar[str] = "{x}.strides"
    strides_in_bytes: ClassVar[bool] = True
    scope: ClassVar[Mapping[str, Any]] = {}
    """What the expressions' other names stand for."""
    holdings: ClassVar[str | None] = None
    """If other arrays may lie within {x}: an expression for where those with these {addresses} do. See `holding`."""

    mark_written: Callable[[tuple[Any, ...]], None] | None = None
    """Tells the library that these arrays of its own have new contents."""
    before_launch: Callable[[Any, int], None] | None = None
    after_launch: Callable[[Any, int], None] | None = None
    """Each gets an array and the stream."""

    @abstractmethod
    def traits(self, array: Any) -> Sequence[str]:
        """Expressions for all that `describe` looks at, but for the address, the layout and the refusals."""

    def refusals(self, array: Any) -> Sequence[Refusal]:
        return ()

    @abstractmethod
    def describe(self, name: str, array: Any) -> Array:
        """Of an array that no refusal applies to."""

    @abstractmethod
    def allocator(self, name: str, element: ElementType) -> Allocator:
        """For the output of this name, or for "scratch"."""

    def strided_allocator(self, name: str, element: ElementType) -> Callable[..., Any]:
        """The same, with positive strides after the shape. The outermost axis keeps its padding to the end."""
        empty = self.allocator(name, element)

        def empty_strided(like: Any, shape: tuple[int, ...], strides: tuple[int, ...], stream: int | None) -> Any:
            length = max(extent * max(stride, 1) for extent, stride in zip(shape, strides, strict=True))
            return self.as_strided(empty(like, (length,), stream), shape, strides)

        return empty_strided

    def as_strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def likeness(self, arrays: Sequence[Any], shapes: Sizes, strides: Sizes) -> Callable[..., bool] | None:
        """A quick test of as many arrays, if the library has one. It may fail for no reason, but those that pass have
        the types and traits of these, and these extents and strides, where None stands for any.
        """
        return None

    def holding(self, value: Any, array: Array, addresses: Mapping[str, int]) -> Array:
        """The described array, in a call whose arrays have these addresses. It may depend on `holdings` alone."""
        return array

    def stream_getter(self) -> Callable[[Any], int] | None:
        """A function of a GPU's number that gives the library's current stream there, if it has one."""
        return None

    def evaluate(self, expression: str, array: Any) -> Any:
        return _compiled(type(self), expression)(array)

    def _array(self, name: str, array: Any, dtype: Any, ordinal: int | None, writable: bool = True) -> Array:
        element = array_element(dtype, name)
        address = self.evaluate(self.address, array)
        shape = tuple(self.evaluate(self.shape, array))
        unit = element.size if self.strides_in_bytes else 1
        axes = zip(shape, self.evaluate(self.strides, array), strict=True)
        strides = [stride if extent > 1 else 0 for extent, stride in axes]
        if address % element.size or any(stride % unit for stride in strides):
            raise ArgumentError(
                f"{name} is not aligned: its address and strides must be multiples of {element.size} bytes"
            )
        alignment = min(address & -address or 16, 16)
        tensor = Tensor(element, shape, tuple(stride // unit for stride in strides), alignment)
        return Array(self, tensor, address, ordinal, writable)


@cache
def _compiled(library: type[Library], expression: str) -> Callable[[Any], Any]:
    text = expression.format(x="x", address=library.address.format(x="x"))
    return eval(f"lambda x: {text}", dict(library.scope))


def no_memory(condition: str) -> Refusal:
    return Refusal(condition, ArgumentError, "{name} has no memory behind it, as after its storage has been freed")


def no_room(place: object, element: ElementType, shape: Sequence[int]) -> TooLargeError:
    return TooLargeError(f"{place} has no room for an output of {Tensor.dense(element, shape).nbytes:,} bytes")


class StreamHandle(NamedTuple):
    """A raw stream, under the protocol that CuPy and cuda.core take."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
