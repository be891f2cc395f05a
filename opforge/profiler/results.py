"""One measurement, and the versioned JSON Lines file that holds them."""

import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from opforge.errors import ArgumentError

FORMAT, VERSION = "opforge-results", 1
HEADER = json.dumps({"format": FORMAT, "version": VERSION}) + "\n"
BAD = ("incorrect", "failed")
GOOD = ("passed", "not_verified")
DISPOSITIONS = (*GOOD, *BAD, "not_supported", "not_run", "invalid_problem")


def arguments_text(arguments: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in arguments.items() if value != "none")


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
        return self.operation, tuple(sorted(self.arguments.items()))

    @property
    def key(self) -> Hashable:
        """Equal for the same measurement in two sweeps."""
        return self.problem_key, self.provider, self.configuration, self.cache, self.pdl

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
        ours = self.provider == "opforge"
        return f"{self.configuration}{' +pdl' * self.pdl}" if ours else self.provider

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


_FIELD_TYPES = {name: dict if get_origin(hint) is dict else hint for name, hint in get_type_hints(Row).items()}


def read_results(paths: Iterable[Path]) -> list[Row]:
    rows = []
    for path in paths:
        whole, torn = read_lines(path)
        if torn:
            raise ArgumentError(f"{path} ends in a torn row; finish its sweep with --resume, or delete its last line")
        rows += whole
    return rows


def read_lines(path: Path) -> tuple[list[Row], bytes]:
    """The whole rows, and what a killed sweep left of the next one."""
    rows: list[Row] = []
    with path.open("rb") as file:
        _check_header(path, file.readline(1000))
        for number, line in enumerate(file, 2):
            try:
                if line.strip():
                    rows.append(_parse_row(line))
            except (TypeError, ValueError) as error:
                if line.endswith(b"\n"):
                    raise ArgumentError(f"{path}, line {number}, is not a result row: {error}") from None
                return rows, line
    return rows, b""


def _check_header(path: Path, line: bytes) -> None:
    try:
        header = json.loads(line)
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ArgumentError(f"{path} is not an opforge result file; --json writes those")
    if header.get("version") != VERSION:
        raise ArgumentError(f"{path} has format version {header.get('version')}; this opforge reads {VERSION}")


def _parse_row(line: bytes) -> Row:
    row = Row(**json.loads(line))
    for name, kind in _FIELD_TYPES.items():
        value = getattr(row, name)
        if not isinstance(value, kind) and not (type(value) is int and isinstance(0.0, kind)):
            raise TypeError(f"{name} is {value!r}")
    if row.disposition not in DISPOSITIONS or not 0 <= (row.runtime_ms or 0) < math.inf:
        raise ValueError(f"its disposition is {row.disposition!r} and its runtime_ms {row.runtime_ms}")
    hash(row.key)
    return row
