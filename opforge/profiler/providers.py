"""Who can run an operation in a sweep: opforge, the peers that it knows, and those that users register."""

import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError, MissingToolError, UnsupportedError, unknown_name
from opforge.manifest.plugins import note_registration
from opforge.manifest.registry import families

MODULES = {
    "opforge": "opforge",
    "cutlass": "cutlass_library",
    "torch": "torch",
    "torch_compile": "torch",
    "cupy": "cupy",
}
_registered: dict[str, dict[str, Callable[..., Any]]] = {}


def register_provider(name: str, kind: str, function: Callable[..., Any]) -> None:
    """Adds a peer to a family, for `--providers`. It is verified and timed as the others are.

    Args:
        name: What `--providers` and the rows will call it. One name may serve several kinds.
        kind: The family, such as "split_k".
        function: Gets an operation's name and the call's keywords, and writes the outputs among them. Arrays are
            torch tensors on a GPU, and NumPy's on the host. It raises NotImplementedError for what it cannot run.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)):
        raise ArgumentError(f"name is {name!r}; use up to 40 lower-case letters, digits and underscores")
    if name in MODULES:
        raise ArgumentError(f"the provider name {name!r} is already taken")
    if not isinstance(kind, str):
        raise ArgumentTypeError(f"kind is {kind!r}; pass a family's name, such as 'split_k'")
    if not callable(function):
        raise ArgumentTypeError(f"function is {function!r}; pass a function of an operation's name and keywords")
    # A plugin's own families are registered once it has run.
    if not note_registration(name) and kind not in families():
        raise unknown_name("kind", kind, families())
    _registered.setdefault(name, {})[kind] = function


def provider_names() -> list[str]:
    return [*MODULES, *_registered]


def is_registered(provider: str) -> bool:
    return provider in _registered


def require_provider(provider: str) -> None:
    for kind in _registered.get(provider, ()):
        if kind not in families():
            raise unknown_name("kind", kind, families())
    if provider in MODULES and find_spec(MODULES[provider]) is None:
        package = "opforge's [cutlass] extra" if provider == "cutlass" else MODULES[provider]
        raise MissingToolError(f"the {provider} provider needs {package}, which is not installed")


def registered_peer(provider: str, kind: str, operation: str) -> Callable[..., None]:
    if kind not in _registered[provider]:
        raise UnsupportedError(f"{provider} is not registered for {kind}")
    return partial(_call, _registered[provider][kind], operation)


def _call(function: Callable[..., Any], operation: str, /, **keywords: Any) -> None:
    try:
        function(operation, **keywords)
    except NotImplementedError as error:
        raise UnsupportedError(str(error) or f"it does not implement {operation}") from None
