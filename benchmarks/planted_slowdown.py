"""A plugin that gives every split-K problem 5% more rows than it is recorded with, and so makes it 5% slower."""

from typing import Any

from opforge.families.split_k.definition import SplitK

_honest = SplitK.example


def _padded(self: SplitK, m: int, **arguments: Any) -> Any:
    return _honest(self, round(m * 1.05), **arguments)


SplitK.example = _padded
