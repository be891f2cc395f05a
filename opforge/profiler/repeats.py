"""Which rows are repeats of one measurement, and what they say together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import sqrt
from statistics import median

from opforge.profiler.bench import Settings
from opforge.profiler.results import Row

_DEFAULT_SETTINGS = Settings().recorded()
# Runs that differ only in these time the same thing. Any other setting keeps them apart.
_NO_BEARING_ON_TIME = ("verification-enabled", "profiling-enabled", "epsilon", "seed")


def conditions(row: Row) -> str:
    """How the row was timed. Times compare only under equal conditions.

    Defaults are left out, so a row from before a setting existed equals one that has it at its default.
    """
    departures = [
        f"--{name}={str(value).lower()}"
        for name, value in sorted(row.settings.items())
        if name not in _NO_BEARING_ON_TIME and value != _DEFAULT_SETTINGS.get(name)
    ]
    if ranks := row.environment.get("ranks"):
        departures.append(f"(the ranks are {ranks})")
    return " ".join(departures)


def on_last_source(rows: Sequence[Row]) -> list[Row]:
    """Runs of an edited kernel are no repeats of the earlier ones, so only the source that comes last counts."""
    last = {(row.key, row.device, conditions(row)): row.source_hash for row in rows if row.source_hash}
    return [row for row in rows if row.source_hash in ("", last.get((row.key, row.device, conditions(row))))]


def pool(repeats: Sequence[Row]) -> Row:
    """One row for timed repeats: their median time, and the noise of that median, which falls with their number."""
    times = [row.runtime_ms or 0 for row in repeats]
    middle = median(times)
    # The distance that three runs in four stay within. Outliers do not move it, but two clusters of runs do.
    distances = sorted(abs(time - middle) for time in times)
    between_runs = distances[3 * (len(times) - 1) // 4] / middle
    within_a_run = median(row.noise or 0 for row in repeats)
    noise = max(between_runs, within_a_run) / sqrt(len(times))
    floors = [row.floor_ms for row in repeats if row.floor_ms]
    return replace(repeats[-1], runtime_ms=middle, noise=noise, floor_ms=median(floors) if floors else None)


def pool_all(rows: Iterable[Row]) -> list[Row]:
    """One row for each measurement that has a time."""
    repeats: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        if row.is_ranked:
            repeats[row.key, row.device, row.problem_class, row.source_hash, conditions(row)].append(row)
    return [pool(group) for group in repeats.values()]
