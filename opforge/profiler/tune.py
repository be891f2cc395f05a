"""Picks the winners among measured rows."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import geometric_mean

from opforge.errors import UnknownNameError
from opforge.generator import render
from opforge.manifest.operation import definition_of, named_configuration
from opforge.manifest.registry import MANIFEST
from opforge.manifest.tuning import Winner
from opforge.profiler.results import BAD, Row


def pick_winners(rows: Iterable[Row]) -> list[Winner]:
    """Per device, operation and class: the configuration with the best geometric mean over the class's problems."""
    classes: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.provider == "opforge" and row.device != "host" and row.problem_class:
            classes[row.device, row.operation, row.problem_class].append(row)
    winners = []
    for (device, operation, problem_class), members in classes.items():
        faulty = {row.configuration for row in members if row.disposition in BAD}
        times: dict[tuple[str, str], dict[object, float]] = defaultdict(dict)
        for row in members:
            if row.disposition == "passed" and row.is_ranked and row.configuration not in faulty:
                times[row.configuration, row.source_hash][row.problem_key, row.cache, row.pdl] = row.microseconds
        if times:
            # One that missed a problem would be judged on an easier mean.
            best = min(times, key=lambda name: (-len(times[name]), geometric_mean(times[name].values())))
            winners.append(
                Winner(device, operation, problem_class, *best, round(geometric_mean(times[best].values()), 3))
            )
    return winners


def is_superseded(held: Winner, rows: Iterable[Row]) -> bool:
    """An entry gives way once it is stale, or has been measured against the new winner."""
    measured = any((row.device, row.operation, row.problem_class, row.configuration) == held[:4] for row in rows)
    return measured or is_stale(held.operation, held.configuration, held.source_hash)


def is_stale(operation: str, configuration: str, source_hash: str) -> bool:
    try:
        found = MANIFEST.get(operation)
        return render.source_hash(definition_of(found), named_configuration(found, configuration)) != source_hash
    except UnknownNameError:
        return True
