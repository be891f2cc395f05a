"""What a part reports. Each thing is printed, and saved at once, so that it outlives the part's process."""

import math
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.command import markdown, results
from benchmarks.command.results import Table, Target
from opforge.profiler.results import Row


@dataclass
class Options:
    """Those of the part that this process runs."""

    part: str = ""
    results: Path | None = None
    seed: int = 1
    verifies_all: bool = False


OPTIONS = Options()


def table(heading: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    _save("table", **print_table(heading, lines)._asdict())


def print_table(heading: Sequence[str], lines: Iterable[Sequence[Any]]) -> Table:
    """For detail that the page has no room for."""
    data = Table(list(heading), [[None if _is_nan(cell) else cell for cell in line] for line in lines])
    print(f"\n{markdown.table(data)}\n", flush=True)
    return data


def note(text: str) -> None:
    """A paragraph of the page, for figures that are in no table."""
    print(markdown.paragraph(text), flush=True)
    _save("note", text=text)


def target(claim: str, figure: str, met: bool) -> None:
    """Of speed or memory. known_misses.py names a target by its claim, so keep measured figures out of that."""
    _report(Target(claim, figure, bool(met), is_excusable=True))


def check(claim: str, figure: str, holds: bool) -> None:
    """That a result is right. If it is not, the run fails and the part's figures stay off the page."""
    _report(Target(claim, figure, bool(holds), is_excusable=False))


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """An exception is a failed check, and the rest goes on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-4)
        check(f"{what} runs", repr(error)[:200], False)


def keep(rows: Sequence[Row]) -> None:
    _save("rows", rows=[asdict(row) for row in rows])


def _report(result: Target) -> None:
    print(f"{'met   ' if result.met else 'MISSED'}  {result.claim}: {result.figure}", flush=True)
    _save("target", **result._asdict())


def _save(kind: str, **fields: Any) -> None:
    if OPTIONS.results:
        results.append(OPTIONS.results, kind, OPTIONS.part, **fields)


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)
