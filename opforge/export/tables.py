"""The rows of the tables that templates/export/types.c declares, for one operation."""

import zlib
from collections.abc import Iterator

from opforge.errors import UnsupportedError
from opforge.export import c_text
from opforge.export.arguments import Operand, Spelling, Struct, default_of
from opforge.export.covering import Exported, Form
from opforge.generator import Option, Scalar, Tensor, element_type
from opforge.generator.elements import ELEMENT_TYPES, ElementType

_ROLES = ("array", "number", "imaginary", "text")
_ROUNDINGS = {"f16": "F16", "bf16": "BF16", "f32": "F32", "cf32": "F32", "f64": "F64", "cf64": "F64"}


def operand_rows(operation: Exported, struct: Struct, struct_name: str) -> Iterator[str]:
    for operand in operation.operands:
        members = [struct.member(operand.name, role) for role in _ROLES]
        offsets = [f"offsetof({struct_name}, {member.name})" if member else "0" for member in members]
        is_integer = bool(members[1] and members[1].c_type == "int64_t")
        is_complex = isinstance(operand, Scalar) and element_type(operand.element).category == "complex"
        is_written = operation.definition.writes(operand.name)
        first = next((form.arrays[operand.name] for form in operation.forms if operand.name in form.arrays), None)
        cells = [
            c_text.string(operand.name),
            *offsets,
            int(is_integer),
            int(is_complex),
            int(is_written),
            _type_number(first),
        ]
        yield _row([*cells, *_as_a_value(operand)])


def _as_a_value(operand: Operand) -> list[object]:
    """What kind it is, the greatest whole number that it holds, and its default."""
    if isinstance(operand, Option):
        return ["OPTION", 0, _setting(Spelling.of(operand, default_of(operand))), 0]
    if not isinstance(operand, Scalar):
        return ["ARRAY", 0, _setting(Spelling()), 0]
    element, default = element_type(operand.element), default_of(operand)
    if element.category != "integer" and element.name not in _ROUNDINGS:
        raise UnsupportedError(f"{operand.name} is a scalar in {element}, which has no form in C")
    greatest = min(2 ** (8 * element.size - 1) - 1, 2**53) if element.category == "integer" else 0
    setting = _setting(Spelling(None if default is None else default.real))
    return [
        _ROUNDINGS.get(element.name, "WHOLE"),
        greatest,
        setting,
        c_text.number(float(default.imag if default else 0)),
    ]


def strays(operation: Exported, struct: Struct) -> Iterator[tuple[str, str]]:
    """Each field that only the family's other operations have, and a test of whether it is set."""
    own = {operand.name: operand for operand in operation.operands}
    for member in struct.members:
        field, operand = f"given->{member.name}", own.get(member.operand)
        if operand and (member.role != "array" or _takes_array(operand)):
            continue
        if member.role == "array":
            yield member.name, f"{field}.data"
        elif member.role == "text":
            yield member.name, f"{field} && !are_same_texts({field}, {member.start})"
        else:
            yield member.name, f"{field} != {member.start}"


def _takes_array(operand: Operand) -> bool:
    return operand.or_array if isinstance(operand, Scalar) else not isinstance(operand, Option)


def tag(kind: str) -> int:
    return zlib.crc32(kind.encode()) >> 1


def slot_rows(operation: Exported, form: Form) -> Iterator[str]:
    for operand in operation.operands:
        array = form.arrays.get(operand.name)
        setting = _setting(form.options.get(operand.name, Spelling()))
        yield _row([_type_number(array), len(array.shape) if array else 0, int(operand.name in form.numbers), setting])


def descriptions(operation: Exported) -> list[str]:
    """Of its forms, for the header."""
    return list(dict.fromkeys(map(_description, operation.forms)))


def _description(form: Form) -> str:
    arrays = [f"{name} {tensor.element}{list(tensor.shape)}" for name, tensor in form.arrays.items()]
    settings = {**form.options, "config": Spelling(text=form.config)}
    options = [
        f"{name}={value.text or value.number}"
        for name, value in settings.items()
        if value.text or value.number is not None
    ]
    return ", ".join([*arrays, *form.numbers, *options])


def _setting(value: Spelling) -> str:
    number = "UNSET" if value.number is None else c_text.number(float(value.number))
    return _row([number, c_text.string(value.text)])


def _type_number(tensor: Tensor | None) -> int:
    """From 1, in the order of the header's enum. Bytes that stand for a type have become it by now."""
    elements: list[ElementType] = list(ELEMENT_TYPES.values())
    return 1 + elements.index(tensor.element) if tensor else 0


def _row(cells: list[object]) -> str:
    return f"{{{', '.join(map(str, cells))}}}"
