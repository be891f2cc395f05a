"""Holds a run's targets against the list of known misses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.command.results import Results

KnownMisses = Mapping[str, Mapping[str, str]]
"""The cause of each, by its part and then its claim."""


@dataclass
class Score:
    met: int = 0
    known: list[str] = field(default_factory=list)
    now_met: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sections = {
            "Known misses": self.known,
            "Now met, so take them off benchmarks/known_misses.py": self.now_met,
            "FAILED": self.failures,
        }
        lists = ["\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
        counts = f"Met: {self.met}. Known misses: {len(self.known)}. Failures: {len(self.failures)}."
        return "\n\n".join([*lists, counts])


def score(results: Results, known_misses: KnownMisses) -> Score:
    total = Score()
    for part, outcome in results.outcomes.items():
        total.failures += [f"{part}: {fault}" for fault in outcome.faults]
        for target in outcome.targets:
            line = f"{part}: {target.claim}: {target.figure}"
            is_listed = target.claim in known_misses.get(part, {})
            if target.met:
                total.met += 1
                if is_listed:
                    total.now_met.append(line)
            elif target.is_excusable:
                (total.known if is_listed else total.failures).append(line)
    return total
