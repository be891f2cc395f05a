"""Python files that register users' own activations and families."""

import sys
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from opforge.errors import ArgumentError
from opforge.generator import Family
from opforge.manifest.registry import MANIFEST, families

_loaded: list[Path] = []
_is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)
_outside_plugins: set[str] = set()


def loaded_plugins() -> list[Path]:
    return [path for path in _loaded if path.is_file()]


def note_registration(name: str) -> bool:
    """Of an activation or a provider. Gives whether a plugin is making it."""
    (_outside_plugins.discard if _is_loading.get() else _outside_plugins.add)(name)
    return _is_loading.get()


def names_outside_plugins() -> set[str]:
    return set(_outside_plugins)


def load_plugins(paths: Iterable[Path]) -> None:
    """Runs each file once, and registers every Family among its global names."""
    for path in paths:
        if not path.is_file():
            raise ArgumentError(f"the plugin {path} does not exist")
        if path.resolve() in _loaded:
            continue
        module = ModuleType(f"opforge_plugin_{len(_loaded)}")
        module.__file__, sys.modules[module.__name__] = str(path.resolve()), module
        token = _is_loading.set(True)
        try:
            SourceFileLoader(module.__name__, module.__file__).exec_module(module)
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
            ]
            raise ArgumentError(
                f"the plugin {path} failed{f' at line {lines[-1]}' if lines else ''}: {error}"
            ) from None
        finally:
            _is_loading.reset(token)
        _loaded.append(path.resolve())
        for value in vars(module).values():
            if isinstance(value, Family) and value not in families().values():
                MANIFEST.register(value)
