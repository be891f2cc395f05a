"""Python's values as C source. Whatever they hold, they stay values."""

import keyword
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

from opforge.errors import ArgumentError

# Of C and C++, and macros that the usual headers define.
_RESERVED = """
    alignas alignof asm auto bitand bitor bool case catch char compl concept const consteval constexpr constinit
    decltype default delete do double enum errno explicit export extern false float friend goto inline int linux long
    mutable namespace new noexcept nullptr operator private protected public register requires restrict short signed
    sizeof static struct switch template this throw true typedef typeid typename typeof union unix unsigned using
    virtual void volatile xor
"""
_WORDS_PER_LINE = 6


def identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ArgumentError(f"{name!r} cannot be a name in C; use ASCII letters, digits and underscores")
    return f"{name}_" if name in _RESERVED.split() or keyword.iskeyword(name) else name


def string(text: str | None) -> str:
    if text is None:
        return "NULL"
    plain = re.compile(rb"[\w .,:;=+<>()\[\]/-]")
    pieces = (
        chr(byte) if plain.fullmatch(bytes([byte])) else f"\\{byte:03o}" for byte in text.encode(errors="replace")
    )
    return f'"{"".join(pieces)}"'


def remark(text: str) -> str:
    """For the inside of a comment."""
    return re.sub(r"[^\w .,:;=+<>()\[\]\"'-]", "_", text, flags=re.ASCII)


def number(value: Any) -> str:
    if isinstance(value, int):
        if abs(value) >= 2**63:
            raise ArgumentError(f"{value} does not fit C's 64 bits")
        return str(int(value)) if abs(value) < 2**31 else f"INT64_C({value})"
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY"


def words(code: bytes) -> Iterator[str]:
    """Lines of 64-bit words, which keep a cubin aligned and its text short."""
    values = struct.unpack(f"<{-(-len(code) // 8)}Q", code + bytes(-len(code) % 8))
    for start in range(0, len(values), _WORDS_PER_LINE):
        yield "".join(f"{value:#x}," if value else "0," for value in values[start : start + _WORDS_PER_LINE])
