"""What an operation takes, declared once. Its signature, first checks, overlap rules and result follow from this."""

import inspect
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

from opforge.errors import ArgumentError, ArgumentTypeError, OpforgeError
from opforge.generator.elements import ElementType, element_type
from opforge.generator.recording import Recorded
from opforge.generator.scalars import number
from opforge.generator.team import expect_team
from opforge.generator.tensor import Tensor, expect_tensor

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class _Array:
    reads: ClassVar[bool]
    writes: ClassVar[bool]
    name: str
    element: Any
    """Its type, or a tuple of the types that it may have."""
    shape: tuple[str | int, ...] | None = None
    """Numbers, and names that stand for the same extent in every operand. Left out, the family checks the shape."""
    _: KW_ONLY
    single: bool = False
    """It holds one element, in any shape."""
    contiguous: bool = False

    @property
    def elements(self) -> tuple[ElementType, ...]:
        return tuple(map(element_type, self.element if isinstance(self.element, tuple) else (self.element,)))

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        tensor = expect_tensor(self.name, value, *self.elements)
        if self.single and tensor.size != 1:
            raise ArgumentError(f"{self.name} has shape {tensor.shape}; it must hold one element")
        if self.shape is not None:
            if len(tensor.shape) == len(self.shape):
                for axis, extent in zip(self.shape, tensor.shape, strict=True):
                    if isinstance(axis, str):
                        extents.setdefault(axis, extent)
            expected = self._shape(extents)
            if tensor.shape != expected:
                spelled = str(expected).replace("'", "")
                raise ArgumentError(f"{self.name} has shape {tensor.shape}; it must be {spelled}")
        if self.contiguous and not tensor.is_dense:
            raise ArgumentError(f"{self.name} has strides {tensor.strides}; it must be contiguous")
        return tensor

    def _shape(self, extents: Mapping[Any, Any]) -> tuple[Any, ...]:
        return tuple(extents.get(axis, axis) for axis in self.shape or ())


@dataclass(frozen=True, kw_only=True)
class Input(_Array):
    """An array that is read. It may be passed by position, unless it is optional or `by_keyword`."""

    reads, writes = True, False
    optional: bool = False
    by_keyword: bool = False
    per_rank: bool = False
    """In a call with a local team, it has a first axis of ranks."""


@dataclass(frozen=True, kw_only=True)
class Output(_Array):
    """An array that is written and returned. If the caller leaves it out, it is allocated."""

    reads, writes = False, True
    may_be: str | None = None
    """The input that may be the very same array. No other overlap is allowed."""
    on_request: bool = False
    """It is written only if it is passed, or if True is."""

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        return value if self.on_request and isinstance(value, bool) else super().check(value, extents)


@dataclass(frozen=True, kw_only=True)
class Updated(_Array):
    """An optional array that is read, then written."""

    reads, writes = True, True
    returned: bool = False
    """If so, and the caller leaves it out, it is allocated and counts as 0."""


@dataclass(frozen=True)
class Scalar:
    """A number that the kernel reads at run time, so that a new value needs no new plan."""

    name: str
    element: Any
    default: Any = REQUIRED
    _: KW_ONLY
    or_array: bool = False
    """It may also come as a one-element array, which the kernel reads on the device."""
    stand_in: Any = 1
    """A value that any call may have. torch.compile checks a call with it, since the real one is not yet known."""

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        if self.or_array and isinstance(value, Tensor):
            return Input(self.name, self.element, single=True).check(value, extents)
        return value if isinstance(value, Recorded) else number(self.name, value, element_type(self.element))


@dataclass(frozen=True)
class Option:
    """Anything else, such as an axis. Each value has its own plans, and the family checks it."""

    name: str
    default: Any = REQUIRED
    _: KW_ONLY
    positional: bool = False

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        return value


@dataclass(frozen=True)
class Unused:
    """A keyword of the family that this operation has no use for. Any value but None or `default` gets this error."""

    name: str
    message: str
    error: type[OpforgeError] = ArgumentError
    default: Any = None

    def check(self, value: Any) -> None:
        if value is not None and not (isinstance(value, int | float | str) and value == self.default):
            raise self.error(self.message)


@dataclass(frozen=True)
class TeamOperand:
    """The ranks that run the call together."""

    name: str = "team"

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        return expect_team(value)


Operand = Input | Output | Updated | Scalar | Option | Unused | TeamOperand


class Operands:
    """An operation's arguments. Several outputs come back in a named tuple: `result`, or one made in their order.

    `outputs` are the keywords of the result's fields, if they have other names.
    """

    def __init__(self, *operands: Operand, result: Any = None, outputs: Sequence[str] = ()) -> None:
        self._outputs = outputs
        self._operands = {operand.name: operand for operand in operands}
        self.result = result

    def __iter__(self) -> Iterator[Operand]:
        return iter(self._operands.values())

    def get(self, name: str) -> Operand | None:
        return self._operands.get(name)

    @cached_property
    def signature(self) -> inspect.Signature:
        parameters = [inspect.Parameter(each.name, _kind(each), default=_default(each)) for each in self]
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    @property
    def outputs(self) -> Sequence[str]:
        if self.result:
            return self._outputs or self.result._fields
        return [each.name for each in self if isinstance(each, Output) or (isinstance(each, Updated) and each.returned)]

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every operand but the unused ones, checked, and with its default if it was left out."""
        checked: dict[str, Any] = {}
        extents: dict[str, int] = {}
        for operand in self:
            default = _default(operand)
            value = given.get(operand.name, default)
            if value is REQUIRED:
                raise ArgumentTypeError(f"{operand.name} is missing")
            if isinstance(operand, Unused):
                operand.check(value)
            elif value is not None or default is not None:
                checked[operand.name] = operand.check(value, extents)
            elif isinstance(operand, Output) and operand.shape is not None:
                checked[operand.name] = Tensor.dense(operand.element, operand._shape(extents))
            else:
                checked[operand.name] = None
        return checked


def _kind(operand: Operand) -> Any:
    is_positional_input = isinstance(operand, Input) and not operand.optional and not operand.by_keyword
    if is_positional_input or (isinstance(operand, Option) and operand.positional):
        return inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter.KEYWORD_ONLY


def _default(operand: Operand) -> Any:
    if isinstance(operand, Scalar | Option):
        return operand.default
    if isinstance(operand, TeamOperand) or (isinstance(operand, Input) and not operand.optional):
        return REQUIRED
    return None


@cache
def result_type(outputs: tuple[str, ...]) -> Any:
    """A named tuple that pickles, though no module holds it by name."""

    def reduce(result: Any) -> Any:
        return _unpickled_result, (outputs, tuple(result))

    return type("Result", (namedtuple("Result", outputs),), {"__slots__": (), "__reduce__": reduce})


def _unpickled_result(outputs: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return result_type(outputs)(*values)
