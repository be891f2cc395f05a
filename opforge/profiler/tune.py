"""Picks the winners among measured rows, and says which entries of a table they displace."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

from opforge.errors import UnknownNameError
from opforge.generator import Definition, render
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import MANIFEST
from opforge.manifest.tuning import Winner, find_configuration
from opforge.profiler.repeats import conditions, pool_all
from opforge.profiler.results import BAD, Row


class Age(IntEnum):
    """Of the source that a row or an entry was measured on."""

    CURRENT = 0
    OLDER = 1
    GONE = 2
    """The operation no longer has that configuration."""


def age(measured: Row | Winner) -> Age:
    """With no hash, or for a plugin that is not loaded, nothing shows that the source has changed."""
    if not measured.source_hash:
        return Age.CURRENT
    try:
        definition = definition_of(MANIFEST.get(measured.operation))
    except UnknownNameError:
        return Age.CURRENT
    current = _current_hash(definition, measured.configuration)
    if current is None:
        return Age.GONE
    return Age.CURRENT if measured.source_hash == current else Age.OLDER


@cache
def _current_hash(definition: Definition, name: str) -> str | None:
    configuration = find_configuration(definition, name)
    return None if configuration is None else render.source_hash(definition, configuration)


class Evidence:
    """What rows from GPUs say for and against an entry. Older source never speaks against newer."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._faults: dict[Hashable, list[Row]] = defaultdict(list)
        self._by_problem: dict[Hashable, list[Row]] = defaultdict(list)
        self._by_class: dict[Hashable, list[Row]] = defaultdict(list)
        for row in filter(is_ours_on_a_gpu, rows):
            self._by_problem[row.device, row.problem_key, row.configuration].append(row)
            self._by_class[row.device, row.operation, row.problem_class, row.configuration].append(row)
            if row.disposition in BAD:
                self._faults[row.device, row.operation, row.configuration].append(row)

    def fault(self, entry: Winner) -> Row | None:
        """A wrong result counts in every class. A failure may be a lack of memory, so it counts only in its own."""
        for row in self._faults[entry.device, entry.operation, entry.configuration]:
            applies = row.disposition == "incorrect" or row.problem_class == entry.problem_class
            if applies and age(row) <= age(entry):
                return row
        return None

    def keeps(self, held: Winner, rival: Winner | None) -> bool:
        """Whether an entry stays in the table, given the new winner of its class, if there is one."""
        if self.fault(held):
            return False
        if rival is None:
            return True
        if age(held) != age(rival):
            return age(held) < age(rival)
        return not self._have_met(held, rival)

    def _have_met(self, held: Winner, rival: Winner) -> bool:
        for theirs in self._by_class[*rival.key, rival.configuration]:
            for row in self._by_problem[held.device, theirs.problem_key, held.configuration]:
                is_fair = conditions(row) == conditions(theirs) or row.disposition in BAD
                if is_fair and age(row) <= age(held):
                    return True
        return False


class _Standing(NamedTuple):
    """The least wins its class."""

    age: Age
    conditions: str
    """Times compare only under equal conditions. The default ones, which are the empty text, come first."""
    problems_missed: int
    """One that missed a problem would be judged on an easier mean."""
    microseconds: float


def pick_winners(rows: Sequence[Row]) -> list[Winner]:
    """Per device, operation and class: the configuration with the best geometric mean over the class's problems."""
    verified = [row for row in rows if is_ours_on_a_gpu(row) and row.disposition == "passed" and row.problem_class]
    classes: dict[Hashable, list[Row]] = defaultdict(list)
    for row in pool_all(verified):
        classes[row.device, row.operation, row.problem_class].append(row)
    evidence = Evidence(rows)
    winners = []
    for members in classes.values():
        standings = [(standing, entry) for standing, entry in _standings(members) if not evidence.fault(entry)]
        if standings:
            _, winner = min(standings)
            winners.append(winner)
    return winners


def _standings(members: Sequence[Row]) -> Iterator[tuple[_Standing, Winner]]:
    problems = len({(row.problem_key, row.cache, row.pdl) for row in members})
    times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for row in members:
        times[row.configuration, row.source_hash, conditions(row)].append(row.microseconds)
    first = members[0]
    for (configuration, source_hash, timed_as), microseconds in times.items():
        mean = geometric_mean(microseconds)
        entry = Winner(first.device, first.operation, first.problem_class, configuration, source_hash, round(mean, 3))
        yield _Standing(age(entry), timed_as, problems - len(microseconds), mean), entry


def is_ours_on_a_gpu(row: Row) -> bool:
    return row.is_ours and row.device != "host"


def is_stale(operation: str, configuration: str, source_hash: str) -> bool:
    try:
        return _current_hash(definition_of(MANIFEST.get(operation)), configuration) != source_hash
    except UnknownNameError:
        return True
