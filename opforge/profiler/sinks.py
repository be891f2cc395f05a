"""Writes rows as they arrive: JSON Lines, cutlass_profiler's CSV, and JUnit XML."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from opforge.errors import ArgumentError
from opforge.manifest.cells import as_text, csv_line
from opforge.manifest.files import open_locked, replace_file
from opforge.profiler.files import GrowingFile, set_aside
from opforge.profiler.results import GOOD, HEADER, Row, read_lines
from opforge.profiler.space import Job, default_arguments

_LEADING = ("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status")
_FIGURES = ("Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs")
_CONDITIONS = ("Configuration", "Device", "Cache", "Noise", "PercentOfFloor", "PDL")


class JsonFile(GrowingFile):
    def __init__(self, path: Path, keep: bool) -> None:
        super().__init__(path, HEADER, keep)
        self.earlier = read_lines(path)[0] if path.is_file() and path.stat().st_size else []

    def torn_bytes(self) -> int:
        return len(read_lines(self.path)[1])

    def remove(self, unwanted: Sequence[Row]) -> None:
        with open_locked(self.path):
            kept = [row.line() for row in read_lines(self.path)[0] if row not in unwanted]
            replace_file(self.path, (HEADER + "".join(kept)).encode())


class CsvLayout:
    """The columns of one kind's rows: tags, cutlass_profiler's leading ones, the arguments, then `trailing`."""

    def __init__(self, kind: str, tags: Sequence[str], trailing: Sequence[str]) -> None:
        self.defaults = default_arguments(kind)
        self.columns = [*tags, *_LEADING, *self.defaults, *trailing]
        for tag in tags:
            if self.columns.count(tag) > 1:
                raise ArgumentError(f"the tag {tag!r} has the name of another column")

    def header(self) -> str:
        return csv_line(self.columns)

    def line(self, row: Row) -> str:
        leading = (row.problem, row.provider, row.kind, row.operation, row.disposition, row.status)
        figures = (row.bytes, row.flops, _flops_per_byte(row), row.runtime_ms, row.gigabytes_per_second, _gflops(row))
        conditions = (row.configuration, row.device, row.cache, row.noise, row.percent_of_floor, str(row.pdl).lower())
        cells: dict[str, Any] = {name: str(value) for name, value in (self.defaults | row.arguments).items()}
        cells.update(zip(_LEADING + _FIGURES + _CONDITIONS, leading + figures + conditions, strict=True))
        cells.update(row.tags)
        return csv_line([cells.get(column) for column in self.columns])


def _flops_per_byte(row: Row) -> float | None:
    return row.flops / row.bytes if row.bytes else None


def _gflops(row: Row) -> float | None:
    return row.flops / row.runtime_ms / 1e6 if row.runtime_ms else None


class CsvFile:
    def __init__(self, path: Path, jobs: Sequence[Job], tags: Sequence[str], append: bool) -> None:
        """The jobs are all of one kind."""
        self.layout = CsvLayout(jobs[0].operation.kind, tags, _FIGURES + _CONDITIONS)
        if append and path.is_file() and path.stat().st_size:
            self._adopt_header(path, jobs)
        self.file = GrowingFile(path, self.layout.header(), append)

    def add(self, row: Row) -> None:
        self.file.add(self.layout.line(row))

    def _adopt_header(self, path: Path, jobs: Sequence[Job]) -> None:
        """A file from before an argument existed lacks its column, which is no loss while it stays at its default."""
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            found = next(csv.reader(io.StringIO(file.read(1 << 16), newline="")), [])
        for name, default in self.layout.defaults.items():
            if name not in found and all(job.arguments[name] == default for job in jobs):
                self.layout.columns.remove(name)
        wanted = [as_text(column) for column in self.layout.columns]
        if found != wanted:
            differing = [name for name in (*wanted, *found) if name not in wanted or name not in found]
            cause = f"they differ in {', '.join(map(repr, differing[:4]))}" if differing else "their order differs"
            raise ArgumentError(f"cannot append to {path}: its header does not fit this run's columns; {cause}")


class CsvBlock:
    """What cutlass_profiler ends its output with. Scripts count its columns from the right, so the figures are last."""

    def __init__(self, kinds: Sequence[str], tags: Sequence[str], *, by_rate: bool, by_intensity: bool) -> None:
        self.layouts = {kind: CsvLayout(kind, tags, _CONDITIONS + _FIGURES) for kind in kinds}
        self.by_rate = by_rate
        self.by_intensity = by_intensity
        self.lines: dict[str, list[tuple[tuple[float, float], str]]] = {}

    def add(self, row: Row) -> None:
        # As in cutlass_profiler, the rate falls down the table, and the flops per byte rise.
        rate = _gflops(row) if self.by_rate else None
        intensity = _flops_per_byte(row) if self.by_intensity else None
        place = (-(rate or 0), intensity or 0)
        self.lines.setdefault(row.kind, []).append((place, self.layouts[row.kind].line(row)))

    def text(self) -> str:
        parts = []
        for kind, lines in self.lines.items():
            parts += [f"\n\n{'=' * 29}\n\nCSV Results:\n\n", self.layouts[kind].header()]
            parts += [line for _, line in sorted(lines, key=lambda entry: entry[0])]
        return "".join(parts)


def junit_path(base: str, kind: str) -> Path:
    return Path(f"{base.removesuffix('.xml')}.{kind}.junit.xml")


class JunitFile:
    def __init__(self, path: Path, kind: str, tags: Mapping[str, str]) -> None:
        self.path = path
        self.suite = ElementTree.Element("testsuite", name=kind)
        properties = ElementTree.SubElement(self.suite, "properties")
        for name, value in tags.items():
            ElementTree.SubElement(properties, "property", name=_xml_text(name), value=_xml_text(value))

    def add(self, row: Row) -> None:
        name = f"{row.label} {row.problem_text} {row.cache}"
        self.add_case(row.operation, name, row.disposition, row.status, (row.runtime_ms or 0) / 1e3)

    def add_case(self, operation: str, name: str, disposition: str, status: str, seconds: float = 0) -> None:
        attributes = {"classname": operation, "name": _xml_text(name), "time": f"{seconds:.9f}"}
        case = ElementTree.SubElement(self.suite, "testcase", attributes)
        if disposition not in GOOD:
            outcome = {"incorrect": "failure", "failed": "error"}.get(disposition, "skipped")
            ElementTree.SubElement(case, outcome, type=disposition, message=_xml_text(status))

    def finish(self) -> None:
        if self.suite.find("testcase") is None:
            return
        counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
        self.suite.attrib |= {attribute: str(len(self.suite.findall(path))) for attribute, path in counted.items()}
        root = ElementTree.Element("testsuites")
        root.append(self.suite)
        ElementTree.indent(root)
        set_aside(self.path)
        replace_file(self.path, ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _xml_text(text: str) -> str:
    """XML has no way to hold most control characters."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
