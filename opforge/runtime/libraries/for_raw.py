"""Memory that no library's array stands for: the profiler's, and what is borrowed through DLPack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.generator import Tensor
from opforge.generator.elements import ElementType
from opforge.runtime.device import Device
from opforge.runtime.libraries.base import Allocator, Array, Library, Refusal, no_memory


@dataclass(eq=False)
class RawArray:
    tensor: Tensor
    address: int
    ordinal: int | None
    allocate: Callable[[str, Tensor], "RawArray"]
    """Gives the memory for an output of this name, or for "scratch"."""
    writable: bool = True
    home: Device | None = None


class Adapter(Library):
    address = "{x}.address"
    shape = "{x}.tensor.shape"
    strides = "{x}.tensor.strides"
    strides_in_bytes = False

    def traits(self, array: RawArray) -> Sequence[str]:
        return "{x}.tensor.element", "{x}.ordinal", "{x}.writable", "{x}.home"

    def refusals(self, array: RawArray) -> Sequence[Refusal]:
        return (no_memory("not {address} and {x}.tensor.size"),)

    def describe(self, name: str, array: RawArray) -> Array:
        return self._array(name, array, array.tensor.element, array.ordinal, array.writable)._replace(home=array.home)

    def allocator(self, name: str, element: ElementType) -> Allocator:
        def empty(like: RawArray, shape: tuple[int, ...], stream: Any) -> RawArray:
            return like.allocate(name, Tensor.dense(element, shape))

        return empty

    def strided_allocator(self, name: str, element: ElementType) -> Callable[..., RawArray]:
        return lambda like, shape, strides, stream: like.allocate(name, Tensor(element, shape, strides))
