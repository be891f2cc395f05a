"""Two sweeps, row against row, and default against default."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from math import hypot
from typing import NamedTuple

from opforge.profiler.repeats import conditions, pool
from opforge.profiler.results import BAD, GOOD, Row

_Repeats = list[Row]


class Comparison(NamedTuple):
    """Each side's repeats, pooled. Their configurations differ where the default has moved."""

    old: Row
    new: Row
    verdict: str

    @property
    def change(self) -> float:
        return _change(self.old, self.new)

    @property
    def noise(self) -> float:
        return _noise(self.old, self.new)


def compare(old: Sequence[Row], new: Sequence[Row], threshold: float) -> tuple[list[Comparison], list[Row]]:
    """The rows timed on both sides, and the good rows of `old` that `new` lacks, or has no time for."""
    comparisons = []
    missing = {}
    for before, after in _pairs(old, new):
        timed_before = [row for row in before if row.is_ranked]
        timed_after = [row for row in after if row.is_ranked]
        if timed_before and timed_after:
            verdict = _verdict_of_repeats(timed_before, timed_after, threshold)
            comparisons.append(Comparison(pool(timed_before), pool(timed_after), verdict))
        elif timed_before or (_any_good(before) and not after):
            missing[id(before)] = before[0]  # A default that has moved is in two pairs.
    return comparisons, list(missing.values())


def broken_rows(old: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """The rows of `new` that do not pass, where their counterparts in `old` did. One bad repeat is enough."""
    broken = {}
    for before, after in _pairs(old, new):
        faults = [row for row in after if row.disposition in BAD]
        has_stopped_passing = after and not _any_good(after)
        has_begun_to_fail = faults and not any(row.disposition in BAD for row in before)
        if _any_good(before) and (has_stopped_passing or has_begun_to_fail):
            broken[id(after)] = (faults or after)[0]
    return list(broken.values())


def _pairs(old: Sequence[Row], new: Sequence[Row]) -> Iterator[tuple[_Repeats, _Repeats]]:
    """Each measurement in `old`, and its counterpart in `new`, which may be empty."""
    # One device can be held against another, but several on a side are each held against themselves.
    per_device = any(len({row.device for row in side}) > 1 for side in (old, new))
    new_calls = _by_call(new, per_device)
    for call, old_rows in _by_call(old, per_device).items():
        for timed_as in dict.fromkeys(conditions(row) for row in old_rows):
            before = _by_configuration(old_rows, timed_as)
            after = _by_configuration(new_calls.get(call, []), timed_as)
            yield from _pairs_of_call(before, after)


def _pairs_of_call(before: dict[str, _Repeats], after: dict[str, _Repeats]) -> Iterator[tuple[_Repeats, _Repeats]]:
    was = _default(before)
    now = _default(after)
    if now is None:
        # A default that never ran is not marked as one.
        now = next((name for name, rows in after.items() if name not in before and _never_ran(rows[0])), None)
    if was is not None and now is not None and was != now:
        yield before[was], after[now]
        if was not in after and now not in before:
            # As in sweeps of the default alone: the row has another name, and is not missing.
            before = {name: rows for name, rows in before.items() if name != was}
    for name, rows in before.items():
        yield rows, after.get(name, [])


def _by_call(rows: Sequence[Row], per_device: bool) -> dict[Hashable, list[Row]]:
    grouped: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        grouped[row.problem_key, row.provider, row.cache, row.pdl, per_device and row.device].append(row)
    return grouped


def _by_configuration(rows: Sequence[Row], timed_as: str) -> dict[str, _Repeats]:
    """In the order of their last rows."""
    grouped: dict[str, _Repeats] = {}
    for row in rows:
        if conditions(row) == timed_as or _never_ran(row):
            repeats = grouped.pop(row.configuration, [])
            repeats.append(row)
            grouped[row.configuration] = repeats
    return grouped


def _default(configurations: dict[str, _Repeats]) -> str | None:
    marked = [name for name, rows in configurations.items() if any(row.is_default for row in rows)]
    return marked[-1] if marked else None


def _never_ran(row: Row) -> bool:
    """Its worker died, or its problem was refused. Such a row may lack the record of its conditions."""
    return row.disposition in ("failed", "invalid_problem") and not row.problem_class


def _any_good(repeats: _Repeats) -> bool:
    return any(row.disposition in GOOD for row in repeats)


def _verdict_of_repeats(before: _Repeats, after: _Repeats, threshold: float) -> str:
    if "host" in (before[0].device, after[0].device):
        return "unclear"
    # Where even the two closest runs differ, it does not matter how widely the others scatter.
    before = sorted(before, key=lambda row: row.microseconds)
    after = sorted(after, key=lambda row: row.microseconds)
    if _verdict(before[-1], after[0], threshold) == "slower":
        return "slower"
    if _verdict(before[0], after[-1], threshold) == "faster":
        return "faster"
    return _verdict(pool(before), pool(after), threshold)


def _verdict(old: Row, new: Row, threshold: float) -> str:
    change = _change(old, new)
    noise = _noise(old, new)
    if abs(change) > max(threshold, 3 * noise):
        return "slower" if change > 0 else "faster"
    return "same" if max(abs(change), noise) <= threshold else "unclear"


def _change(old: Row, new: Row) -> float:
    return new.microseconds / old.microseconds - 1


def _noise(old: Row, new: Row) -> float:
    return hypot(old.noise or 0, new.noise or 0)
