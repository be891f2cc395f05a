"""Name patterns, as cutlass_profiler reads them."""

from collections.abc import Iterable, Iterator


def split_patterns(text: str) -> list[str]:
    return [pattern.strip() for pattern in text.split(",") if pattern.strip()]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether, for some pattern, the pieces between its stars occur in order anywhere in the name."""
    return any(_holds_in_order(name.lower(), _pieces(pattern)) for pattern in patterns)


def matching(names: Iterable[str], pattern: str) -> Iterator[str]:
    """Those of these lower-case names that match. Far quicker than asking `matches` of each."""
    pieces = _pieces(pattern)
    longest = max(pieces, key=len, default="")
    return (name for name in names if longest in name and _holds_in_order(name, pieces))


def _pieces(pattern: str) -> list[str]:
    return [piece for piece in pattern.lower().split("*") if piece]


def _holds_in_order(name: str, pieces: list[str]) -> bool:
    position = 0
    for piece in pieces:
        if (position := name.find(piece, position)) < 0:
            return False
        position += len(piece)
    return True
