"""Every error that opforge raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class OpforgeError(Exception):
    """The base of all of opforge's errors."""


class ArgumentError(OpforgeError, ValueError):
    """A wrong value, shape, layout or file."""


class ArgumentTypeError(OpforgeError, TypeError):
    """A wrong kind of object or element type."""


class UnknownNameError(ArgumentError, KeyError):
    """A name that nothing has; the message offers the nearest ones."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(ArgumentError):
    """A valid problem that this configuration or provider cannot run."""


class TooLargeError(ArgumentError, MemoryError):
    """A problem that does not fit in memory."""


class CompileError(OpforgeError, RuntimeError):
    """Source that does not compile."""

    def __init__(self, summary: str, log: str = "") -> None:
        super().__init__(f"{summary}:\n{log}" if log else summary)
        self.log = log


class MissingToolError(OpforgeError, RuntimeError):
    """No driver, compiler or optional package."""


class DeviceError(OpforgeError, RuntimeError):
    """A failed driver call, or a fault that the emulator caught."""


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(get_close_matches(name, list(known), n=3, cutoff=0))


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    return UnknownNameError(f"no {what} is named {name!r}; nearest: {nearest(str(name)[:200], known)}")
