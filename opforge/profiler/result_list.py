"""Rows as Python users get them."""

import os
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError
from opforge.manifest.files import replace_file
from opforge.profiler import report, text
from opforge.profiler.files import claim, require_writable, set_aside
from opforge.profiler.results import HEADER, Row

_KEYS = [field.name for field in fields(Row)]


class Results(list[dict[str, Any]]):
    """A list of dicts with the keys of the JSON Lines file. It prints as the command's tables."""

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Results":
        return cls(map(asdict, rows))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON Lines, for `opforge compare`, `report` and `tune`. An existing file is kept as FILE~."""
        path = Path(path)
        if path.suffix.lower() in (".csv", ".html"):
            raise ArgumentError(
                f"save writes JSON Lines, and {path} is named otherwise; pandas and `opforge report` convert"
            )
        content = HEADER + "".join(row.line() for row in self._rows())
        require_writable(path)
        with claim(path, shared=False):
            set_aside(path)
            replace_file(path, content.encode())

    def __add__(self, other: Any) -> Any:
        return Results([*self, *other])

    def __repr__(self) -> str:
        return text.as_text(self._rows())

    def _repr_html_(self) -> str:
        return report.fragment(self._rows())

    def _rows(self) -> list[Row]:
        return [Row(**{key: row[key] for key in _KEYS}) for row in self]
