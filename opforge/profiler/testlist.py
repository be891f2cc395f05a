"""Lists of operations and problems that users keep in files."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from opforge.errors import ArgumentError, ArgumentTypeError, UnknownNameError, nearest, unknown_name
from opforge.generator import Flag
from opforge.manifest import workload
from opforge.manifest.call_text import call_from_text
from opforge.manifest.operation import Operation, definition_of
from opforge.manifest.registry import MANIFEST, families
from opforge.profiler import gemm
from opforge.profiler.space import MOST_JOBS, RECORDED_CALL, Case, Values, default_arguments, parse_range

_MOST_BYTES = 16 << 20
_MOST_TITLE_LINES = 1000
_SEPARATORS = ",;\t|"
_NAME_HEADINGS = ("operation", "operation_name", "op", "kernel", "kernel_name", "kernels", "name")
# Only these are skipped: any other unknown heading may be a misspelt argument.
_REMARK_HEADINGS = ("note", "notes", "remark", "remarks", "comment", "comments", "description", workload.CLASS)
# The second is what pandas calls its own index after reading it back.
_INDEX_HEADING = re.compile(r"index|unnamed:_[\d.]+")

# What a column holds, if not an argument.
_NAME, _REMARK, _SKIPPED, _NO_HEADING = "(name)", "(remark)", "(skipped)", "(no heading)"
_KERNELS, _CALL = "(kernels)", "(call)"


def read_patterns(path: Path) -> list[str]:
    patterns = re.findall(r"[^\s,;\"]+", re.sub("#.*", "", _read(path)))
    if not patterns:
        raise ArgumentError(f"{path} holds no pattern")
    return patterns


def read_testlist(path: Path, notice: Callable[[str], None]) -> list[Case]:
    """A header, then a row per problem: an operation's name, and arguments. Titles above the header are skipped."""
    try:
        return _Testlist(path, notice).cases()
    except csv.Error as error:
        raise ArgumentError(f"{path} is not a CSV file, or a quote in it is not closed: {error}") from None


def _read(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise ArgumentError(f"{path} is larger than the limit of {_MOST_BYTES >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None


class _Testlist:
    def __init__(self, path: Path, notice: Callable[[str], None]) -> None:
        self.path = path
        self.notice = notice
        self.lines = io.StringIO(_read(path)).readlines()
        self.operations = {operation.name: operation for operation in MANIFEST.find()}
        self.reductions = gemm.Reductions(self.operations.values())
        self.arguments = {
            _heading(name): flag.name
            for family in families().values()
            for flag in family.flags
            for name in (flag.name, *flag.aliases)
        }
        self.header_line, self.separator = self._find_header()
        self.header = [_heading(cell) for cell in _split(self.lines[self.header_line - 1], self.separator)]
        self.columns = self._columns()

    def cases(self) -> list[Case]:
        rows = list(self._rows())
        if not rows:
            raise ArgumentError(f"{self.path} has a header and no rows")
        cases = []
        for line, cells in rows:
            try:
                cases.append(self._case(cells))
            except (ArgumentError, ArgumentTypeError) as error:
                raise self._error(line, str(error)) from None
        names = (cells[self.columns.index(_NAME)].lower() for _, cells in rows)
        if gemms := sum(name not in self.operations for name in names):
            self.notice(f"{self.path}: GEMM kernels stand for their split-K reductions, in {gemms} of {len(rows)} rows")
        return cases

    def _error(self, line: int, cause: str) -> ArgumentError:
        return ArgumentError(f"{self.path}, line {line}: {cause}")

    def _find_header(self) -> tuple[int, str]:
        """Its line's number, and its separator."""
        for number, line in enumerate(self.lines[:_MOST_TITLE_LINES], 1):
            for separator in _SEPARATORS:
                cells = _split(line, separator)
                if len(cells) < 2 or cells[0].startswith("#"):
                    continue
                if any(_heading(cell) in (*self.arguments, workload.CALL) for cell in cells):
                    return number, separator
                if self._looks_like_row(cells):
                    raise self._error(number, "this row has no header above it, such as: operation,m,n,partitions")
        raise ArgumentError(f"{self.path} has no header; it needs a line such as: operation,m,n,partitions")

    def _looks_like_row(self, cells: list[str]) -> bool:
        has_name = any(cell.lower() in self.operations or ("_" in cell and gemm.is_gemm_name(cell)) for cell in cells)
        return has_name and any(cell[:1].isdecimal() for cell in cells)

    def _columns(self) -> list[str]:
        """Each column's argument, or else what it holds."""
        columns = [self._column(heading) for heading in self.header]
        if workload.KERNELS in self.header and columns.count(_NAME) > 1:  # Alone, it holds the operations' names.
            columns[self.header.index(workload.KERNELS)] = _KERNELS
        unknown = [index for index, column in enumerate(columns) if column == _NAME]
        unknown.sort(key=lambda index: self.header[index] not in _NAME_HEADINGS)
        if len(unknown) > 1:
            heading = self.header[unknown[1]]
            raise ArgumentError(
                f"{self.path} has a column {heading!r}, which is no argument; "
                f"nearest: {nearest(heading, self.arguments)}"
            )
        if not unknown and self.header[0] and not _INDEX_HEADING.fullmatch(self.header[0]):
            raise ArgumentError(f"{self.path} has no column for the operation's name; put it first")
        if not unknown:
            columns[0] = _NAME
        elif columns[0] == _NO_HEADING:
            columns[0] = _SKIPPED  # The index that pandas writes.
        for argument in set(self.arguments.values()):
            if columns.count(argument) > 1:
                raise ArgumentError(f"{self.path} has two columns for {argument}")
        return columns

    def _column(self, heading: str) -> str:
        if heading in self.arguments:
            return self.arguments[heading]
        if not heading:
            return _NO_HEADING
        if heading == workload.CALL:
            return _CALL
        if heading in _REMARK_HEADINGS:
            return _REMARK
        if _INDEX_HEADING.fullmatch(heading):
            return _SKIPPED
        if heading in _IDLE_HEADINGS:
            self.notice(f"{self.path}: the column {heading} is ignored: {_IDLE_HEADINGS[heading]}")
            return _SKIPPED
        return _NAME

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and its cells."""
        reader = csv.reader(self.lines[self.header_line :], delimiter=self.separator, skipinitialspace=True)
        last_line = self.header_line
        count = 0
        for record in reader:
            first_line = last_line + 1
            last_line = self.header_line + reader.line_num
            if last_line > first_line:
                self._require_one_row(first_line, last_line)
            cells = [cell.strip() for cell in record]
            if any(cells) and not self._is_comment(cells) and not self._repeats_header(cells):
                count += 1
                if count > MOST_JOBS:
                    raise ArgumentError(f"{self.path} has more than {MOST_JOBS:,} rows, which is the limit")
                yield first_line, cells

    def _require_one_row(self, first_line: int, last_line: int) -> None:
        """A quoted note may run over several lines, but a stray quote takes in the rows below it in the same way."""
        lines = self.lines[first_line - 1 : last_line]
        unclosed = self._error(first_line, "a quote is not closed, and would hide the lines below it")
        try:
            next(csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise unclosed from None
        for line in lines[1:]:
            cells = _split(line.replace('"', ""), self.separator)
            if self._looks_like_row(cells) or self._has_name_in_its_column(cells):
                raise unclosed

    def _has_name_in_its_column(self, cells: list[str]) -> bool:
        column = self.columns.index(_NAME)
        return len(cells) > max(column, 1) and cells[column].lower() in self.operations

    def _is_comment(self, cells: list[str]) -> bool:
        is_row_with_note = self.columns[0] == _REMARK and self._looks_like_row(cells[1:])
        return cells[0].startswith("#") and not is_row_with_note

    def _repeats_header(self, cells: list[str]) -> bool:
        """As in lists that were joined end to end."""
        return all(_heading(cell) == heading for cell, heading in zip(cells, self.header, strict=False))

    def _case(self, cells: list[str]) -> Case:
        filled = {column: cell for column, cell in zip(self.columns, cells, strict=False) if cell}
        if _NO_HEADING in filled or any(cells[len(self.columns) :]):
            raise ArgumentError("a cell stands under no heading")
        operations = self._operations_named(filled.pop(_NAME, "").lower())
        kernels = workload.kernels_from_text(filled.pop(_KERNELS, ""))
        call = filled.pop(_CALL, "")
        flags = {flag.name: flag for flag in families()[operations[0].kind].flags}
        fixed: dict[str, Values] = {}
        for column, cell in filled.items():
            if column in flags:
                fixed[column] = _parse_cell(flags[column], cell, self.separator)
            elif column not in (_REMARK, _SKIPPED):
                raise ArgumentError(f"{column} is not an argument of {operations[0].name}")
        if call and _describes(fixed, operations[0], call):
            defaults = {name: (value,) for name, value in default_arguments(operations[0].kind).items()}
            fixed = {**defaults, **fixed, RECORDED_CALL: (call,)}
        return Case(operations, fixed, kernels)

    def _operations_named(self, name: str) -> list[Operation]:
        if name not in self.operations:
            with suppress(UnknownNameError):
                self.operations[name] = MANIFEST.get(name)  # A family may have more than it lists.
        if name in self.operations:
            return [self.operations[name]]
        if not gemm.is_gemm_name(name):
            raise unknown_name("operation", name, self.operations)
        if reductions := self.reductions.of(name):
            return reductions
        raise ArgumentError(f"{name} is a GEMM, and no reduction has its types")


def _describes(fixed: dict[str, Values], operation: Operation, call: str) -> bool:
    """Whether a row's arguments are still those of its recorded call. If the user has edited them, they count."""
    definition = definition_of(operation)
    recorded = definition.flag_values(definition.problem(**call_from_text(call)))
    flags = [flag for flag in families()[operation.kind].flags if flag.name in recorded]
    return fixed == {flag.name: parse_range(flag, str(recorded[flag.name])) for flag in flags}


def _heading(cell: str) -> str:
    return cell.lower().lstrip("\ufeff-").replace(" ", "_").replace("-", "_")


_IDLE_HEADINGS = {
    **{_heading(name): reason for name, reason in gemm.IDLE_ARGUMENTS.items()},
    **dict.fromkeys(("c", "d", "accum", "accumulator_type"), "a row's name gives its types"),
    "use_pdl": "--pdl sets it for the whole sweep",
}


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _parse_cell(flag: Flag, cell: str, separator: str) -> Values:
    # Spreadsheets group thousands with either mark, and write decimals with a comma where they separate with `;`.
    grouped = re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", cell)
    if "," in cell and separator != "," and not grouped and flag.values in (float, complex):
        cell = cell.replace(",", ".")
    if "," in cell or (grouped and flag.values is int):
        raise ArgumentError(
            f"{flag.name} is {cell!r}, which is ambiguous; write one number, with no thousands separator"
        )
    return parse_range(flag, cell)
