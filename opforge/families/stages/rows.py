"""A call's arrays as rows, gathered from one stage after another."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from opforge.errors import ArgumentError
from opforge.generator import Tensor
from opforge.generator.elements import ElementType
from opforge.generator.tensor import expect_output


class Placed(NamedTuple):
    strides: tuple[int, ...]
    """Along the leading axes."""
    step: int = 0
    is_along_row: bool = False
    """If so, the step is from one column to the next. If not, its stage knows what it is."""


@dataclass
class Rows:
    working: ElementType
    leading: tuple[int, ...] = ()
    width: int = 0
    """So far: a gate halves it."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    placed: dict[str, Placed] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """The values of the stages' fields."""
    input_name: str = "x"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.leading, self.width

    @property
    def count(self) -> int:
        return prod(self.leading)

    def add(self, name: str, tensor: Tensor, placed: Placed) -> None:
        self.tensors[name] = tensor
        self.placed[name] = placed

    def add_matrix(self, name: str, given: Tensor | None, element: ElementType) -> None:
        """An array of the rows' shape. An output that is left out is dense."""
        tensor = expect_output(name, given, element, (*self.leading, self.width // element.packed))
        self.add(name, tensor, Placed(tensor.strides[:-1], tensor.strides[-1], is_along_row=True))

    def add_vector(self, name: str, tensor: Tensor | None, *, may_be_by_row: bool = False) -> None:
        """An optional input that is the same for every row, or perhaps for every column."""
        if tensor is None:
            return
        shapes = [(self.width,), (1, self.width), *([(*self.leading, 1)] if may_be_by_row else [])]
        if tensor.shape not in shapes:
            raise ArgumentError(f"{name} has shape {tensor.shape}; it must be {' or '.join(map(str, shapes))}")
        strides = (0,) * len(self.leading) if tensor.shape in shapes[:2] else tensor.strides[:-1]
        self.add(name, tensor, Placed(strides, tensor.strides[-1], is_along_row=True))

    def add_number_for_each_row(self, name: str, tensor: Tensor) -> None:
        if tensor.shape not in (self.leading, (*self.leading, 1)):
            raise ArgumentError(f"{name} has shape {tensor.shape}; it must be {self.leading} or {(*self.leading, 1)}")
        self.add(name, tensor, Placed(tensor.strides[: len(self.leading)]))

    def add_scalar(self, name: str, value: Any) -> None:
        """A number or a one-element array, for the fields `name` and `name_pointer`."""
        is_array = isinstance(value, Tensor)
        if is_array:
            self.tensors[name] = value
        self.arguments[name] = 0 if is_array else value
        self.arguments[f"{name}_pointer"] = name if is_array else None
