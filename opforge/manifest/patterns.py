"""Name patterns, as cutlass_profiler reads them."""

from collections.abc import Iterable


def split_patterns(text: str) -> list[str]:
    return [pattern.strip() for pattern in text.split(",") if pattern.strip()]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether, for some pattern, the pieces between its stars occur in order anywhere in the name."""
    return any(_holds_in_order(name.lower(), pattern.lower().split("*")) for pattern in patterns)


def _holds_in_order(name: str, pieces: list[str]) -> bool:
    position = 0
    for piece in pieces:
        if (position := name.find(piece, position)) < 0:
            return False
        position += len(piece)
    return True
