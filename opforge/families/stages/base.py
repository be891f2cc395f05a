"""What a stage is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import Twin, Values
from opforge.generator import Field
from opforge.generator.elements import ELEMENT_TYPES, ElementType
from opforge.generator.operands import Operand

F32 = ELEMENT_TYPES["f32"]
FLOATS = tuple(ELEMENT_TYPES[name] for name in ("f32", "f16", "bf16"))


@dataclass(frozen=True)
class Stage(ABC):
    """Its fields are what an operation's name fixes. An operation has every stage, and some are off."""

    input: ElementType
    output: ElementType
    """The whole operation's."""

    template: ClassVar[str]
    """Its macros are `apply`, and perhaps others that templates/epilogue/body.j2 calls."""
    headers: ClassVar[Sequence[str]] = ()

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        """From the arguments of `opforge.epilogue` that pick an operation."""
        return cls(input, output)

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return [cls(input, output)]

    @property
    def is_on(self) -> bool:
        return True

    @property
    def word(self) -> str:
        """Its part of the operation's name, if it has one."""
        return ""

    @property
    def halves(self) -> int:
        """The inputs of each of its outputs."""
        return 1

    @property
    def statistics(self) -> int:
        """How many sums or maxima over the whole row it needs."""
        return 0

    @property
    def is_exact(self) -> bool:
        """Whether its twin gives the kernel's very bits."""
        return True

    @property
    def fetched(self) -> Sequence[str]:
        """Its inputs that lie along the row. The skeleton loads them, as early as it can."""
        return ()

    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def operands(self) -> Iterator[Operand]:
        """If it is off, they are `Unused`."""

    def fields(self) -> Sequence[Field]:
        """Its kernel parameters, but for those of the arrays that it places among the rows."""
        return ()

    @abstractmethod
    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        """Checks its operands, and gives `rows` its arrays and its fields' values."""

    @abstractmethod
    def twin(self, twin: Twin, t: Values) -> Values:
        """Its numerical contract, in NumPy."""

    @abstractmethod
    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        """As a user would write it, for the profiler's peers."""

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Its keywords, in the call that the profiler makes."""
        return {}


def headers_of(stages: Iterable[Stage]) -> list[str]:
    return [header for stage in stages if stage.is_on for header in stage.headers]
