"""Records from stored JSON, which anyone may have edited."""

from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")

# Far past any count or time, and small enough that arithmetic on it stays finite.
_LARGEST = 1e30

_field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def read_record(kind: type[Record], fields: Any) -> Record:
    """Raises ValueError or TypeError unless each field has the type that `kind` declares. Numbers are amounts."""
    if not isinstance(fields, dict):
        raise ValueError(f"{fields!r:.40} is not a JSON object")
    types = _field_types(kind)
    for name, value in fields.items():
        if name not in types:
            raise ValueError(f"it has the unknown field {name!r:.40}")
        if not _fits(value, types[name]):
            raise ValueError(f"{name} is {value!r:.40}")
    return kind(**fields)


def _fits(value: Any, declared: Any) -> bool:
    if isinstance(declared, UnionType):
        return any(_fits(value, member) for member in get_args(declared))
    if get_origin(declared) is dict:
        _, item_type = get_args(declared)
        return isinstance(value, dict) and all(_fits(item, item_type) for item in value.values())
    if declared in (int, float):
        return type(value) in (int, declared) and 0 <= value < _LARGEST
    return declared is Any or type(value) is declared
