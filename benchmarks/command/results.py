"""The file that a run saves as it goes: a header, and then a line of JSON for each thing that a part reports."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from opforge.profiler.results import Row

FORMAT, VERSION = "opforge-benchmarks", 1


class Table(NamedTuple):
    heading: list[str]
    lines: list[list[Any]]
    """None stands for a figure that was not measured."""


class Target(NamedTuple):
    claim: str
    figure: str
    met: bool
    is_excusable: bool
    """True of speed and memory. A wrong result or a crash cannot be a known miss."""


@dataclass
class Outcome:
    """All that one part reported."""

    shown: list[Table | str] = field(default_factory=list)
    """Tables and notes, in their order."""
    targets: list[Target] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    seconds: float = 0
    why_unfinished: str | None = "the run ended before it did"

    @property
    def faults(self) -> list[str]:
        """The reasons not to trust its figures."""
        wrong = [f"{each.claim}: {each.figure}" for each in self.targets if not each.met and not each.is_excusable]
        return [*wrong, self.why_unfinished] if self.why_unfinished else wrong


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    outcomes: dict[str, Outcome]
    """For each part that the run set out to measure."""
    short_form_seconds: float | None = None
    """How long the run took, if it was the short form."""

    @property
    def setup(self) -> str:
        return ", ".join([self.card, *(f"{name} {version}" for name, version in self.versions.items())])


def create(path: Path, card: str, versions: dict[str, str], parts: Sequence[str], seed: int) -> None:
    header = {"format": FORMAT, "version": VERSION, "card": card, "versions": versions, "parts": parts, "seed": seed}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x") as file:
        file.write(json.dumps(header))


def append(path: Path, kind: str, part: str | None, **fields: Any) -> None:
    """The line break comes first, so that what a killed part left half written does not spoil the next record."""
    with path.open("a") as file:
        file.write("\n" + json.dumps({"kind": kind, "part": part, **fields}))


def read(path: Path) -> Results:
    first, *lines = path.read_text(errors="replace").split("\n")
    header = _parsed(first)
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} was not saved by python -m benchmarks")
    if header.get("version") != VERSION:
        raise ValueError(f"{path} has format version {header.get('version')!r}; this checkout reads {VERSION}")

    results = Results(header["card"], header["versions"], {name: Outcome() for name in header["parts"]})
    lost_a_record = False
    for line in filter(None, lines):
        record = _parsed(line)
        if not record:
            lost_a_record = True
        elif record["kind"] == "short_form":
            results.short_form_seconds = record["seconds"]
        elif record["kind"] == "end":
            outcome = results.outcomes[record["part"]]
            outcome.seconds = record["seconds"]
            outcome.why_unfinished = record["failure"] or ("a record of it is damaged" if lost_a_record else None)
            lost_a_record = False
        else:
            _add(results.outcomes[record["part"]], record)
    return results


def _add(outcome: Outcome, record: dict[str, Any]) -> None:
    match record["kind"]:
        case "table":
            outcome.shown.append(Table(record["heading"], record["lines"]))
        case "note":
            outcome.shown.append(record["text"])
        case "target":
            outcome.targets.append(Target(record["claim"], record["figure"], record["met"], record["is_excusable"]))
        case "rows":
            outcome.rows += [Row(**row) for row in record["rows"]]


def _parsed(line: str) -> dict[str, Any]:
    """Empty if the line is no record."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
