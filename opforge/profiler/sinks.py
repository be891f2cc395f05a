"""Writes rows as they arrive: JSON Lines, cutlass_profiler's CSV, and JUnit XML."""

import csv
import fcntl
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from opforge.errors import ArgumentError
from opforge.manifest.files import replace_file
from opforge.profiler.results import BAD, GOOD, HEADER, Row, read_lines

_LEADING = ("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status")
_TRAILING = (
    *("Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"),
    *("Configuration", "Device", "Cache", "Noise", "PercentOfFloor", "PDL"),
)


class GrowingFile:
    """Holds whole records only, even with several writers. Nothing is touched until the first record comes."""

    def __init__(self, path: Path, header: str, keep: bool) -> None:
        require_writable(path)
        self.path, self.header, self.replaces = path, header, not keep

    def add(self, record: str) -> None:
        if self.replaces and self.path.is_file():
            self.path.replace(f"{self.path}~")
        self.replaces = False
        with self.path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            end = file.seek(0, os.SEEK_END)
            if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                torn = self.torn_bytes()
                end, record = file.truncate(end - torn), record if torn else "\n" + record
            data = (record if end else self.header + record).encode(errors="backslashreplace")
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError as error:
                file.truncate(end)
                raise OSError(error.errno, error.strerror, str(self.path)) from None

    def torn_bytes(self) -> int:
        """How much to drop of a last line that has no line end."""
        return 0


def require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is not a regular file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"{path} cannot be written; does its folder exist?")


class JsonFile(GrowingFile):
    def __init__(self, path: Path, keep: bool) -> None:
        super().__init__(path, HEADER, keep)
        self.earlier = read_lines(path)[0] if path.is_file() and path.stat().st_size else []

    def torn_bytes(self) -> int:
        return len(read_lines(self.path)[1])


class CsvSink:
    def __init__(self, base: str, arguments: Mapping[str, Sequence[str]], tags: Sequence[str], append: bool) -> None:
        self.arguments, self.tags, self.files = arguments, tags, {}
        for kind, names in arguments.items():
            path, columns = Path(f"{base.removesuffix('.csv')}.{kind}.csv"), [*tags, *_LEADING, *names, *_TRAILING]
            for tag in tags:
                if columns.count(tag) > 1:
                    raise ArgumentError(f"the tag {tag!r} has the name of another column")
            if append and path.is_file() and path.stat().st_size:
                _require_header(path, [_as_text(column) for column in columns])
            self.files[kind] = GrowingFile(path, _csv_line(columns), append)

    def add(self, row: Row) -> None:
        rate = row.flops / row.runtime_ms / 1e6 if row.runtime_ms else None
        cells = [
            *(row.tags.get(tag) for tag in self.tags),
            *(row.problem, row.provider, row.kind, row.operation, row.disposition, row.status),
            *(str(row.arguments.get(name, "")) for name in self.arguments[row.kind]),
            *(row.bytes, row.flops, row.flops / row.bytes if row.bytes else None),
            *(row.runtime_ms, row.gigabytes_per_second, rate),
            *(row.configuration, row.device, row.cache, row.noise, row.percent_of_floor, str(row.pdl).lower()),
        ]
        self.files[row.kind].add(_csv_line(cells))


def _require_header(path: Path, columns: list[str]) -> None:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        found = next(csv.reader(io.StringIO(file.read(1 << 16), newline="")), [])
    if found != columns:
        differing = [name for name in (*columns, *found) if name not in columns or name not in found]
        cause = f"they differ in {', '.join(map(repr, differing[:4]))}" if differing else "their order differs"
        raise ArgumentError(f"cannot append to {path}: its header does not fit this run's columns; {cause}")


def _csv_line(cells: Sequence[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(
        f"{c:.6g}" if isinstance(c, float) else _as_text(c) if isinstance(c, str) else c for c in cells
    )
    return line.getvalue().removesuffix("\r\n") + "\n"


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?([-+][\d.]+(e[-+]?\d+)?j)?", cell)
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) and not is_number else cell


class JunitSink:
    def __init__(self, base: str, kinds: Sequence[str], tags: Mapping[str, str]) -> None:
        self.paths = {kind: Path(f"{base.removesuffix('.xml')}.{kind}.junit.xml") for kind in kinds}
        self.suites = {kind: ElementTree.Element("testsuite", name=kind) for kind in kinds}
        for kind, suite in self.suites.items():
            require_writable(self.paths[kind])
            properties = ElementTree.SubElement(suite, "properties")
            for name, value in tags.items():
                ElementTree.SubElement(properties, "property", name=_xml_text(name), value=_xml_text(value))

    def add(self, row: Row) -> None:
        name, seconds = f"{row.label} {row.problem_text} {row.cache}", f"{(row.runtime_ms or 0) / 1e3:.9f}"
        case = ElementTree.SubElement(
            self.suites[row.kind], "testcase", classname=row.operation, name=name, time=seconds
        )
        if row.disposition not in GOOD:
            outcome = {BAD[0]: "failure", BAD[1]: "error"}.get(row.disposition, "skipped")
            ElementTree.SubElement(case, outcome, type=row.disposition, message=_xml_text(row.status))

    def finish(self) -> None:
        for kind, suite in self.suites.items():
            counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
            suite.attrib |= {attribute: str(len(suite.findall(path))) for attribute, path in counted.items()}
            root = ElementTree.Element("testsuites")
            root.append(suite)
            ElementTree.indent(root)
            if suite.find("testcase") is not None:
                replace_file(self.paths[kind], ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _xml_text(text: str) -> str:
    """XML has no way to hold most control characters."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
