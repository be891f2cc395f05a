"""A call's arguments as one line of JSON, with each array's type and layout in place of the array."""

import json
from collections.abc import Mapping
from numbers import Complex
from typing import Any

import numpy as np

from opforge.errors import ArgumentError
from opforge.generator import Tensor, element_type
from opforge.generator.elements import BYTES
from opforge.generator.tensor import WIDEST_ACCESS

VERSION = 1
_ALIGNMENTS = (1, 2, 4, 8, 16)


def call_text(call: Mapping[str, Any]) -> str:
    """Empty if an argument has no such form, as a team has none."""
    given = {name: value for name, value in call.items() if value is not None}
    try:
        return json.dumps({"version": VERSION, "arguments": given}, default=_written, separators=(",", ":"))
    except TypeError:
        return ""


def call_from_text(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']}, and this opforge reads {VERSION}")
        return {name: _read(value) for name, value in content["arguments"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(
            f"the recorded call cannot be read, so empty its cell to go by the flags: {cause}"
        ) from None


def _written(value: Any) -> Any:
    if type(value) is Tensor:
        fields: dict[str, Any] = {"type": value.element.name, "shape": value.shape}
        if not value.is_dense:
            fields["strides"] = value.strides
        if value.alignment != WIDEST_ACCESS:
            fields["alignment"] = value.alignment
        return fields
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Complex):
        return {"real": value.real, "imaginary": value.imag}
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_read, value))
    if not isinstance(value, dict):
        return value
    if "real" in value:
        return complex(value["real"], value["imaginary"])
    element = BYTES if value["type"] == BYTES.name else element_type(value["type"])
    shape = _sizes(value["shape"], least=0)
    strides = _sizes(value["strides"], least=-(2**62)) if "strides" in value else Tensor.dense(element, shape).strides
    alignment = value.get("alignment", WIDEST_ACCESS)
    if alignment not in _ALIGNMENTS:
        raise ValueError(f"an alignment is {alignment!r}")
    return Tensor(element, shape, strides, int(alignment))


def _sizes(values: Any, least: int) -> tuple[int, ...]:
    if not all(type(value) is int and least <= value <= 2**62 for value in values):
        raise ValueError(f"{values!r:.60} is not a shape or its strides")
    return tuple(values)
