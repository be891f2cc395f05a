"""Lines of CSV whose text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any


def csv_line(cells: Sequence[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(
        f"{c:.6g}" if isinstance(c, float) else as_text(c) if isinstance(c, str) else c for c in cells
    )
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?([-+][\d.]+(e[-+]?\d+)?j)?", cell)
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) and not is_number else cell
