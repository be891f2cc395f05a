"""The table of measured winners, and the choice of a configuration that consults it."""

import fcntl
import json
import os
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from opforge.errors import ArgumentError
from opforge.generator import Choice, Definition, Problem, Target, render
from opforge.manifest.cache import cache_folder
from opforge.manifest.files import replace_file

FORMAT, VERSION = "opforge-tuning", 1


class Winner(NamedTuple):
    device: str
    operation: str
    problem_class: str
    configuration: str
    source_hash: str
    microseconds: float


Table = dict[tuple[str, str, str], Winner]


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
        return {winner[:3]: winner for winner in (Winner(**entry) for entry in content["entries"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path} is not a tuning table that opforge can read: {error}") from None


def add_winners(
    path: Path, winners: Sequence[Winner], is_superseded: Callable[[Winner], bool] = lambda held: True
) -> list[Winner]:
    """Gives the entries that the table then holds for these classes."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    # The lock is on the folder, since the file itself is replaced, and a lock file would litter a repository.
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        table = read_table(path)
        table |= {new[:3]: new for new in winners if new[:3] not in table or is_superseded(table[new[:3]])}
        entries = ",\n".join(json.dumps(winner._asdict()) for winner in sorted(table.values()))
        replace_file(path, f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{entries}\n]}}\n'.encode())
    finally:
        os.close(lock)
    return [table[winner[:3]] for winner in winners]


def choose(definition: Definition, problem: Problem, target: Target) -> Choice:
    """The tuned configuration if one applies, else the family's default."""
    path, problem_class = table_path(), definition.problem_class(problem)
    winner = _table_in_use(path).get((target.name, definition.name, problem_class))
    if winner is None:
        obstacle = f"nothing is tuned for [{problem_class}] on {target.name}"
    else:
        tuned = next((c for c in definition.configurations if str(c) == winner.configuration), None)
        if tuned is None or render.source_hash(definition, tuned) != winner.source_hash:
            obstacle = f"the entry in {path} is stale, as the kernel's source has changed"
        elif refusal := definition.refusal(tuned, problem):
            obstacle = f"the tuned {tuned} cannot run this problem: {refusal}"
        else:
            return Choice(tuned, f"tuned: it won [{problem_class}] on {target.name}, by {path}")
    default = definition.choose(problem, target)
    return Choice(default.configuration, f"default: {default.reason}; {obstacle}")


def _table_in_use(path: Path) -> Table:
    try:
        status = path.stat()
    except OSError:
        return _read_once(path, None) if os.environ.get("OPFORGE_TUNING") else {}
    return _read_once(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=4)
def _read_once(path: Path, stamp: object) -> Table:
    """A bad table costs speed alone, so it is no reason to stop a program."""
    try:
        if stamp is None:
            raise ArgumentError(f"OPFORGE_TUNING names {path}, which does not exist")
        return read_table(path)
    except (ArgumentError, OSError) as error:
        warnings.warn(f"{error}; opforge uses its default configurations", stacklevel=1)
        return {}
