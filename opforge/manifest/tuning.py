"""The table of measured winners, and the choice of a configuration that consults it."""

import fcntl
import json
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from opforge.errors import ArgumentError
from opforge.generator import Choice, Definition, Problem, Target, render
from opforge.manifest.cache import cache_folder
from opforge.manifest.files import replace_file
from opforge.manifest.records import read_record

FORMAT, VERSION = "opforge-tuning", 1


class Winner(NamedTuple):
    device: str
    operation: str
    problem_class: str
    configuration: str
    source_hash: str
    microseconds: float

    @property
    def key(self) -> tuple[str, str, str]:
        return self.device, self.operation, self.problem_class


Table = dict[tuple[str, str, str], Winner]
_ByOperation = dict[tuple[str, str], dict[str, Winner]]
"""Entries by device and operation, then by class."""


def table_path() -> Path:
    return Path(os.environ.get("OPFORGE_TUNING") or cache_folder() / "tuning.json")


def read_table(path: Path) -> Table:
    """Empty if there is no such file."""
    if not path.is_file() or not (text := path.read_bytes()):
        return {}
    try:
        content = json.loads(text)
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']}, and this opforge reads {VERSION}")
        if not isinstance(content["entries"], list):
            raise ValueError("its entries are not a list")
        winners = [_read_entry(number, entry) for number, entry in enumerate(content["entries"], 1)]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{path} is not a tuning table that opforge can read: {cause}") from None
    return {winner.key: winner for winner in winners}


def _read_entry(number: int, entry: Any) -> Winner:
    try:
        return read_record(Winner, entry)
    except (ValueError, TypeError) as error:
        raise ValueError(f"in entry {number}, {error}") from None


def add_winners(
    path: Path,
    winners: Sequence[Winner],
    keeps: Callable[[Winner, Winner | None], bool] = lambda held, rival: rival is None,
) -> tuple[Table, Table]:
    """Gives the table before and after. `keeps` is asked of every entry, along with its class's winner, if any."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    rivals = {winner.key: winner for winner in winners}
    # The lock is on the folder, since the file itself is replaced, and a lock file would litter a repository.
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = read_table(path)
        after = rivals | {key: held for key, held in before.items() if keeps(held, rivals.get(key))}
        if after != before:
            _write_table(path, after)
    finally:
        os.close(lock)
    return before, after


def _write_table(path: Path, table: Table) -> None:
    entries = ",\n".join(json.dumps(winner._asdict()) for winner in sorted(table.values()))
    replace_file(path, f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{entries}\n]}}\n'.encode())


def tuned_or_default(definition: Definition, problem: Problem, target: Target) -> Any:
    """The configuration that a call runs. The problem's class is asked for only if its operation has been tuned."""
    entries = _entries(definition, target)
    winner = entries.get(definition.problem_class(problem)) if entries else None
    tuned = None if winner is None else find_configuration(definition, winner.configuration)
    if tuned is not None and not definition.refusal(tuned, problem):
        return tuned
    return definition.choose(problem, target).configuration


def choose(definition: Definition, problem: Problem, target: Target) -> Choice:
    """The same configuration, and the reason for it."""
    configuration = tuned_or_default(definition, problem, target)
    problem_class = definition.problem_class(problem)
    winner = _entries(definition, target).get(problem_class)
    if winner is None:
        obstacle = f"nothing is tuned for [{problem_class}] on {target.name}"
    elif str(configuration) == winner.configuration:
        reason = f"tuned: it won [{problem_class}] on {target.name}, by {table_path()}"
        if winner.source_hash != render.source_hash(definition, configuration):
            reason += "; it was measured on older source, so tune again to be sure of it"
        return Choice(configuration, reason)
    elif (tuned := find_configuration(definition, winner.configuration)) is None:
        obstacle = f"the tuned {winner.configuration}, in {table_path()}, no longer exists"
    else:
        obstacle = f"the tuned {tuned} cannot run this problem: {definition.refusal(tuned, problem)}"
    return Choice(configuration, f"default: {definition.choose(problem, target).reason}; {obstacle}")


def find_configuration(definition: Definition, name: str) -> Any:
    """None if the operation has none by that name."""
    return next((configuration for configuration in definition.configurations if str(configuration) == name), None)


def _entries(definition: Definition, target: Target) -> dict[str, Winner]:
    return _table_in_use(table_path()).get((target.name, definition.name), {})


def table_stamp() -> Hashable:
    """Changes whenever the table that calls go by does."""
    return os.environ.get("OPFORGE_TUNING"), _file_stamp(table_path())


def _file_stamp(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _table_in_use(path: Path) -> _ByOperation:
    stamp = _file_stamp(path)
    return _read_once(path, stamp) if stamp or os.environ.get("OPFORGE_TUNING") else {}


@lru_cache(maxsize=4)
def _read_once(path: Path, stamp: object) -> _ByOperation:
    """A bad table costs speed alone, so it is no reason to stop a program."""
    entries: _ByOperation = {}
    try:
        if stamp is None:
            raise ArgumentError(f"OPFORGE_TUNING names {path}, which does not exist")
        for winner in read_table(path).values():
            entries.setdefault((winner.device, winner.operation), {})[winner.problem_class] = winner
    except (ArgumentError, OSError) as error:
        warnings.warn(f"{error}; opforge uses its default configurations", stacklevel=1)
    return entries
