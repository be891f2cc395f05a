"""Lists of operations and problems that users keep in files."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError, nearest
from opforge.generator import Flag
from opforge.manifest.operation import Operation
from opforge.manifest.registry import MANIFEST, families
from opforge.profiler.space import parse_values

_MOST_BYTES = 16 << 20
# Only these are skipped: any other unknown heading may be a misspelt argument.
_REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments", "description")


def read_patterns(path: Path) -> list[str]:
    patterns = re.findall(r"[^\s,;\"]+", re.sub("#.*", "", _read(path)))
    if not patterns:
        raise ArgumentError(f"{path} holds no pattern")
    return patterns


def read_testlist(path: Path) -> list[tuple[list[Operation], dict[str, list[Any]]]]:
    """A header, then a row per problem: an operation's name, and arguments. Lines above the header are skipped."""
    flags = {
        name: flag.name
        for family in families().values()
        for flag in family.flags
        for name in (flag.name, *flag.aliases)
    }
    text = _read(path)
    try:
        for separator in ",;\t|":
            rows = _rows(text, separator)
            for _, cells in rows:
                header = [re.sub(r"[ -]", "_", cell.lower().lstrip("-")) for cell in cells]
                if len(header) > 1 and any(name in flags for name in header):
                    return _read_rows(path, rows, _columns(path, header, flags), separator)
    except csv.Error as error:
        raise ArgumentError(f"{path} is not a CSV file: {error}") from None
    raise ArgumentError(f"{path} has no header; it needs a line such as: operation,m,n,partitions")


def _read(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise ArgumentError(f"{path} is larger than the limit of {_MOST_BYTES >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def _columns(path: Path, header: list[str], flags: dict[str, str]) -> list[str | None]:
    """Each column's argument, "" for the operation's name, or None for a column with no heading."""
    others = [index for index, name in enumerate(header) if name and name not in flags and name not in _REMARKS]
    if len(others) > 1:
        name = header[others[1]]
        raise ArgumentError(f"{path} has a column {name!r}, which is no argument; nearest: {nearest(name, flags)}")
    columns: list[str | None] = [_REMARKS[0] if name in _REMARKS else flags.get(name) for name in header]
    if not others and header[0]:
        raise ArgumentError(f"{path} has no column for the operation's name; put it first")
    columns[others[0] if others else 0] = ""
    for argument in columns:
        if argument in flags and columns.count(argument) > 1:
            raise ArgumentError(f"{path} has two columns for {argument}")
    return columns


def _read_rows(
    path: Path, rows: Iterator[tuple[int, list[str]]], columns: list[str | None], separator: str
) -> list[tuple[list[Operation], dict[str, list[Any]]]]:
    cases = []
    for line, cells in rows:
        try:
            named = {name: cell for name, cell in zip(columns, cells, strict=False) if cell and name not in _REMARKS}
            if None in named or any(cells[len(columns) :]):
                raise ArgumentError("a cell stands under no heading")
            operation = MANIFEST.get(named.pop("", "").lower())
            flags: dict[str | None, Flag] = {flag.name: flag for flag in families()[operation.kind].flags}
            for name in named.keys() - flags.keys():
                raise ArgumentError(f"{name} is not an argument of {operation.name}")
            cases.append(([operation], {flags[n].name: _parse_cell(flags[n], c, separator) for n, c in named.items()}))
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {line}: {error}") from None
    if not cases:
        raise ArgumentError(f"{path} has a header and no rows")
    return cases


def _parse_cell(flag: Flag, cell: str, separator: str) -> list[Any]:
    # Spreadsheets group thousands with either mark, and write decimals with a comma where they separate with `;`.
    grouped = re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", cell)
    if "," in cell and separator != "," and not grouped and flag.values in (float, complex):
        cell = cell.replace(",", ".")
    if "," in cell or (grouped and flag.values is int):
        raise ArgumentError(
            f"{flag.name} is {cell!r}, which is ambiguous; write one number, with no thousands separator"
        )
    return parse_values(flag, cell)
