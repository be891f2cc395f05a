"""One measurement, and the versioned JSON Lines file that holds them."""

import codecs
import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError
from opforge.manifest.records import read_record
from opforge.manifest.registry import families
from opforge.profiler.space import arguments_text, default_arguments

FORMAT, VERSION = "opforge-results", 1
HEADER = json.dumps({"format": FORMAT, "version": VERSION}) + "\n"
BAD = ("incorrect", "failed")
GOOD = ("passed", "not_verified")
DISPOSITIONS = (*GOOD, *BAD, "not_supported", "not_run", "invalid_problem")
BENCHMARK = "benchmark()"
"""The kind of the rows that `opforge.benchmark` makes. No family can have this name."""
_LONGEST_HEADER = 500


@dataclass
class Row:
    problem: int
    provider: str
    kind: str
    operation: str
    arguments: dict[str, Any]
    configuration: str
    cache: str
    pdl: bool
    device: str = ""
    disposition: str = "not_run"
    status: str = "success"
    is_default: bool = False
    """Whether a call from Python, with no tuning table, runs this configuration."""
    bytes: int = 0
    bytes_written: int = 0
    flops: int = 0
    runtime_ms: float | None = None
    noise: float | None = None
    samples: int = 0
    floor_ms: float | None = None
    problem_class: str = ""
    source_hash: str = ""
    registers: int | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The flags that decide what a row means."""

    @property
    def problem_key(self) -> tuple[str, tuple[tuple[str, Any], ...]]:
        """An argument that the family gained after the row was written counts at its default."""
        defaults = default_arguments(self.kind) if self.kind in families() else {}
        return self.operation, tuple(sorted((defaults | self.arguments).items()))

    @property
    def key(self) -> Hashable:
        """Equal for the same measurement in two sweeps."""
        return self.problem_key, self.provider, self.configuration, self.cache, self.pdl

    @property
    def is_ours(self) -> bool:
        """A candidate of `benchmark` may be called opforge too, but it has no configuration."""
        return self.provider == "opforge" and self.kind != BENCHMARK

    @property
    def is_called(self) -> bool:
        """Whether a call would have run this configuration, given the tuning table that was in force."""
        tuned = self.environment.get("tuned")
        return self.is_ours and self.configuration == tuned if tuned else self.is_default

    @property
    def is_ranked(self) -> bool:
        return self.disposition in GOOD and bool(self.runtime_ms)

    @property
    def microseconds(self) -> float:
        return (self.runtime_ms or math.nan) * 1e3

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.bytes / self.runtime_ms / 1e6 if self.runtime_ms else None

    @property
    def percent_of_floor(self) -> float | None:
        return 100 * self.floor_ms / self.runtime_ms if self.runtime_ms and self.floor_ms else None

    @property
    def problem_text(self) -> str:
        return arguments_text(self.arguments)

    @property
    def label(self) -> str:
        return f"{self.configuration}{' +pdl' * self.pdl}" if self.is_ours else self.provider

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def read_results(paths: Iterable[Path]) -> list[Row]:
    rows = []
    for path in paths:
        whole, torn = read_lines(path)
        if torn:
            raise ArgumentError(f"{path} ends in a torn row; finish its sweep with --resume, or delete its last line")
        rows += whole
    return rows


def read_lines(path: Path) -> tuple[list[Row], bytes]:
    """The whole rows, and what a killed sweep left of the next one. The file may be several, joined end to end."""
    rows: list[Row] = []
    with path.open("rb") as file:
        header = _header(file.readline(_LONGEST_HEADER))
        if header is None:
            raise ArgumentError(f"{path} is not an opforge result file; --json writes those")
        _check_version(path, header)
        for number, line in enumerate(file, 2):
            # Where a joined file lacked its last line end, the next one's header shares that line.
            text = line.replace(codecs.BOM_UTF8, b"").replace(HEADER.strip().encode(), b"").strip()
            if not text:
                continue
            try:
                fields = json.loads(text)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n"):
                    return rows, line
                raise ArgumentError(f"{path}, line {number}, is torn, or is not JSON; mend or delete it") from None
            if _is_header(fields):
                _check_version(path, fields)
                continue
            try:
                rows.append(_read_row(fields))
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"{path}, line {number}, is not a result row: {error}") from None
    return rows, b""


def is_result_file(path: Path) -> bool:
    with path.open("rb") as file:
        return _header(file.readline(_LONGEST_HEADER)) is not None


def _header(line: bytes) -> dict[str, Any] | None:
    try:
        fields = json.loads(line)
    except ValueError:
        return None
    return fields if _is_header(fields) else None


def _is_header(fields: Any) -> bool:
    return isinstance(fields, dict) and fields.get("format") == FORMAT


def _check_version(path: Path, header: dict[str, Any]) -> None:
    if header.get("version") != VERSION:
        raise ArgumentError(f"{path} has format version {header.get('version')!r}; this opforge reads {VERSION}")


def _read_row(fields: Any) -> Row:
    row = read_record(Row, fields)
    if row.disposition not in DISPOSITIONS:
        raise ValueError(f"disposition is {row.disposition!r}")
    for name, value in row.arguments.items():
        if not isinstance(value, str | int | float):
            raise ValueError(f"the argument {name} is {value!r}")
    return row
