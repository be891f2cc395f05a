"""Two sweeps, row against row."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import hypot
from statistics import median
from typing import NamedTuple

from opforge.profiler.results import Row


class Comparison(NamedTuple):
    row: Row
    old_us: float
    new_us: float
    noise: float
    verdict: str

    @property
    def change(self) -> float:
        return self.new_us / self.old_us - 1


def compare(old: Sequence[Row], new: Sequence[Row], threshold: float) -> tuple[list[Comparison], list[Row]]:
    """The rows timed on both sides, and those timed in `old` alone."""
    # One device can be held against another, but several on a side are each held against themselves.
    per_device = any(len({row.device for row in side}) > 1 for side in (old, new))
    before, after = _by_key(old, per_device), _by_key(new, per_device)
    comparisons = []
    for key, rows in after.items():
        if key in before:
            (old_us, old_noise), (new_us, new_noise) = _summary(before[key]), _summary(rows)
            noise = hypot(old_noise, new_noise)
            on_host = "host" in (rows[0].device, before[key][0].device)
            verdict = "unclear" if on_host else _verdict(new_us / old_us - 1, noise, threshold)
            comparisons.append(Comparison(rows[0], old_us, new_us, noise, verdict))
    return comparisons, [rows[0] for key, rows in before.items() if key not in after]


def _verdict(change: float, noise: float, threshold: float) -> str:
    if abs(change) > max(threshold, 3 * noise):
        return "slower" if change > 0 else "faster"
    return "same" if max(abs(change), noise) <= threshold else "unclear"


def _by_key(rows: Sequence[Row], per_device: bool) -> dict[Hashable, list[Row]]:
    grouped: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        if row.is_ranked:
            grouped[row.key, per_device and row.device].append(row)
    return grouped


def _summary(repeats: list[Row]) -> tuple[float, float]:
    """The time, and its noise: within one measurement or between repeats of it, whichever is larger."""
    times = [row.microseconds for row in repeats]
    middle = median(times)
    return middle, max(median(row.noise or 0 for row in repeats), (max(times) - min(times)) / middle / 2)
