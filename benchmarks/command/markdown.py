"""Tables and paragraphs, as the screen and the page both show them."""

import textwrap
from collections.abc import Sequence
from typing import Any

from benchmarks.command.results import Table

WIDTH = 120


def table(data: Table) -> str:
    rules = ["---" if _holds_words(data, column) else "--:" for column in range(len(data.heading))]
    return "\n".join([_line(data.heading), f"|{'|'.join(rules)}|", *map(_line, data.lines)])


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _holds_words(data: Table, column: int) -> bool:
    return any(isinstance(line[column], str) and line[column][:1].isalpha() for line in data.lines)


def _line(cells: Sequence[Any]) -> str:
    return f"| {' | '.join(map(_cell, cells))} |"


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
