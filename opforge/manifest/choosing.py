"""From a plain function's arguments to the operation that it calls."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from opforge.errors import ArgumentTypeError
from opforge.generator import element_type
from opforge.generator.elements import is_bytes
from opforge.manifest.operation import Operation
from opforge.manifest.registry import MANIFEST
from opforge.manifest.tracers import dynamo_is_tracing
from opforge.runtime.libraries.protocols import export
from opforge.runtime.loan import can_borrow

Function = TypeVar("Function", bound=Callable[..., Any])
Choices = tuple[Any, ...]
"""A family's function that names an operation; the input's type; the output's, or None; and its other arguments."""


def call_chosen(choices: Choices, args: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> Any:
    if dynamo_is_tracing():
        from opforge.torch import chosen_key, compiled_call

        return compiled_call(chosen_key(*choices), args, keywords, stream)
    return chosen_operation(choices)._dispatcher.call(args, keywords, stream)


def chosen_operation(choices: Choices) -> Operation:
    try:
        return _operation(*choices)
    except TypeError:  # Perhaps from the cache, on a value that it cannot hash.
        return _operation.__wrapped__(*choices)


@lru_cache(maxsize=None, typed=True)
def _operation(namer: Callable[..., str], dtype: Any, out_dtype: Any, *variant: Any) -> Operation:
    output = None if out_dtype is None else element_type(out_dtype, "out_dtype")
    return MANIFEST.get(namer(dtype, output, *variant))


def forget_choices() -> None:
    _operation.cache_clear()


def dtype_of(name: str, array: Any) -> Any:
    dtype = getattr(array, "dtype", None)
    if dtype is not None:
        return dtype
    if can_borrow(array):
        return export(name, array, -1).tensor.element
    raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; pass an array")


def optional_dtype(name: str, array: Any) -> Any:
    return None if array is None else dtype_of(name, array)


def output_dtype(out_dtype: Any, out: Any, *, may_be_packed: bool = False, name: str = "out") -> Any:
    if out_dtype is not None or out is None:
        return out_dtype
    dtype = dtype_of(name, out)
    return "e2m1" if may_be_packed and is_bytes(dtype) else dtype


def refuses_unknown_keywords(function: Function) -> Function:
    """Leaves `**unknown: Never` out of the signature that people see.

    A type checker refuses any such keyword. At run time it goes on to the operation, which raises an OpforgeError that
    lists the known ones, where Python would raise a bare TypeError.
    """
    signature = inspect.signature(function)
    known = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=known)
    return function
