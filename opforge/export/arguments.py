"""A family's arguments as a C struct, from its operations' declarations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opforge.errors import ArgumentError
from opforge.export import c_text
from opforge.generator import Definition, Input, Option, Output, Scalar, Updated, element_type
from opforge.generator.contract import declared_operands
from opforge.generator.operands import REQUIRED, TeamOperand, Unused
from opforge.manifest.registry import families

if TYPE_CHECKING:
    from opforge.export.covering import Exported

MOST_RANK = 8
Operand = Input | Output | Updated | Scalar | Option


def operands_of(definition: Definition) -> list[Operand]:
    declared = declared_operands(definition)
    if declared is None:
        raise ArgumentError(f"{definition.name} cannot be exported, as its family declares no operands")
    if any(isinstance(operand, TeamOperand) for operand in declared):
        raise ArgumentError(f"{definition.name} cannot be exported, as a collective needs its team from Python")
    return [operand for operand in declared if not isinstance(operand, Unused | TeamOperand)]


def default_of(operand: Scalar | Option) -> Any:
    return None if operand.default is REQUIRED else operand.default


class Spelling(NamedTuple):
    """An option's value in C. A field holds either a number or a text."""

    number: int | float | None = None
    text: str | None = None

    @staticmethod
    def of(option: Option, value: Any) -> "Spelling":
        if value is None:
            return Spelling()
        if isinstance(value, int | float) and not takes_text(option):
            return Spelling(number=value + 0)
        parts = value if isinstance(value, tuple | list) else [value]
        if not all(isinstance(part, str | int | float) for part in parts):
            raise ArgumentError(f"{option.name} is {value!r}, which has no form in C")
        return Spelling(text=",".join(map(str, parts)))


def takes_text(option: Option) -> bool:
    return isinstance(option.default, str | tuple | list)


class Member(NamedTuple):
    """`role` is what it holds of its operand: the array, the number, its imaginary part, or the text."""

    operand: str
    role: str
    name: str
    c_type: str
    default: str | None = None
    """None for an array, and for what starts unset."""

    @property
    def start(self) -> str:
        return self.default or {"double": "UNSET", "int64_t": "NONE"}.get(self.c_type, "NULL")


class Struct(NamedTuple):
    members: list[Member]

    def member(self, operand: str, role: str) -> Member | None:
        return next((member for member in self.members if member[:2] == (operand, role)), None)


def struct_of(kind: str, exported: Sequence["Exported"]) -> Struct:
    """It serves all the family's listed operations, so a program compiles whichever of them are exported."""
    own = [operation for operation in exported if operation.kind == kind]
    definitions = [*families()[kind].definitions(), *(operation.definition for operation in own)]
    texts = {name for each in own for form in each.forms for name, value in form.options.items() if value.text}
    operands = [operand for each in definitions if declared_operands(each) for operand in operands_of(each)]
    members: dict[tuple[str, str], Member] = {}
    for member in _members(operands, texts):
        earlier = members.setdefault(member[:2], member)
        if earlier.default != member.default:  # Each operation then has its own.
            members[member[:2]] = earlier._replace(default=None)
    names = ["kind", "config", "pdl", *(member.name for member in members.values())]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"two arguments of {kind} would both be named {repeated[0]} in C")
    return Struct(list(members.values()))


def _members(operands: Iterable[Operand], options_with_text: set[str]) -> Iterator[Member]:
    for operand in operands:
        name = c_text.identifier(operand.name)
        if isinstance(operand, Scalar):
            default = default_of(operand)
            yield Member(operand.name, "number", name, "double", None if default is None else _real(default))
            if element_type(operand.element).category == "complex":
                yield Member(operand.name, "imaginary", f"{name}_imaginary", "double", "0")
            if operand.or_array:
                yield Member(operand.name, "array", f"{name}_array", "tensor")
        elif isinstance(operand, Option):
            number, text = Spelling.of(operand, default_of(operand))
            if takes_text(operand):
                yield Member(operand.name, "text", name, "const char*", c_text.string(text))
                continue
            c_type = "double" if isinstance(number, float) else "int64_t"
            yield Member(operand.name, "number", name, c_type, None if number is None else c_text.number(number))
            if operand.name in options_with_text:
                yield Member(operand.name, "text", f"{name}_text", "const char*")
        else:
            yield Member(operand.name, "array", name, "tensor")


def _real(value: Any) -> str | None:
    return None if value.imag else c_text.number(float(value.real))
