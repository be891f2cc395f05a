"""Reads other libraries' arrays and streams, with no copy and without importing a library that the caller has not."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.runtime.libraries.base import Array, Library

_ARRAY_CLASSES = (
    ("numpy", "ndarray", "for_numpy"),
    ("torch", "Tensor", "for_torch"),
    ("cupy", "ndarray", "for_cupy"),
    ("opforge.teams", "Team", "for_teams"),
    ("opforge.runtime.libraries.for_raw", "RawArray", "for_raw"),
)
_LEGACY_STREAM = 1


@cache
def _adapter(name: str) -> Library:
    return import_module(f"opforge.runtime.libraries.{name}").Adapter()


def library_of(value: Any) -> Library | None:
    """None if the value is no array, or one that must be borrowed."""
    for module, array_class, adapter in _ARRAY_CLASSES:
        if isinstance(value, getattr(sys.modules.get(module), array_class, ())):
            return _adapter(adapter)
    return None


def describe(name: str, value: Any) -> Array | None:
    library = library_of(value)
    if library is None:
        return None
    for refusal in library.refusals(value):
        if library.evaluate(refusal.condition, value):
            raise refusal.error(refusal.message.format(name=name, x=value))
    return library.describe(name, value)


def describe_all(values: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays among a call's arguments."""
    arrays = {name: array for name, value in values.items() if (array := describe(name, value))}
    addresses = {name: array.address for name, array in arrays.items()}
    return {name: array.library.holding(values[name], array, addresses) for name, array in arrays.items()}


def stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", None)
    if handle is None:
        handle = _other_handle(stream)
    if type(handle) is not int or handle < 0:
        raise ArgumentTypeError(
            f"stream is {stream!r}; pass a torch, CuPy or cuda.core stream, or its handle as an int"
        )
    # The driver has two handles for the default stream, and torch knows only 0.
    return 0 if handle == _LEGACY_STREAM else handle


def _other_handle(stream: Any) -> Any:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**identity).cuda_stream
    return getattr(stream, "ptr", stream)


def stream_getter(arrays: Mapping[str, Array]) -> Callable[[Any], int]:
    """A function of a GPU's number that gives the stream which these arrays' libraries are on."""
    names = {array.library: name for name, array in arrays.items() if array.ordinal is not None}
    getters = {name: getter for library, name in names.items() if (getter := library.stream_getter())}

    def common_stream(ordinal: int) -> int:
        first, *others = {stream_handle(getter(ordinal)) for getter in getters.values()} or {0}
        if others:
            raise ArgumentError(f"the libraries of {' and '.join(getters)} are on different streams; pass stream=")
        return first

    return next(iter(getters.values())) if len(getters) == 1 else common_stream
