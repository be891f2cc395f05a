"""Writes saved results into docs/performance.md, where each part owns what lies between its two marks."""

import re
from collections.abc import Mapping

from benchmarks.command import markdown
from benchmarks.command.results import Outcome, Results, Table, Target
from benchmarks.command.score import KnownMisses
from benchmarks.known_misses import UNKNOWN

DURATION = "duration"
"""The name of the one block that is no part's. It says how long the short form took."""

_BLOCK = re.compile(r"<!-- begin (?P<name>\S+) -->\n(?P<text>.*?)<!-- end (?P=name) -->", re.DOTALL)
_USUAL_SETUP = re.compile(r"<!-- usual setup -->(.*?)<!-- end -->", re.DOTALL)


def blocks(page: str) -> dict[str, str]:
    return {block["name"]: block["text"] for block in _BLOCK.finditer(page)}


def updated(page: str, results: Results, known_misses: KnownMisses) -> str:
    """A part that has a fault, or that the run left out, keeps its old text."""
    usual = _USUAL_SETUP.search(page)
    is_usual = usual is not None and usual[1].split() == results.setup.split()
    caption = [] if is_usual else [markdown.paragraph(f"Measured on: {results.setup}.")]
    fresh = {
        part: [*_figures(outcome), *_misses(outcome.targets, known_misses.get(part, {})), *caption]
        for part, outcome in results.outcomes.items()
        if not outcome.faults
    }
    if results.short_form_seconds is not None:
        fresh[DURATION] = [_duration(results)]

    def replacement(block: re.Match[str]) -> str:
        name = block["name"]
        if name not in fresh:
            return block[0]
        return "\n\n".join([f"<!-- begin {name} -->", *fresh[name], f"<!-- end {name} -->"])

    return _BLOCK.sub(replacement, page)


def _figures(outcome: Outcome) -> list[str]:
    """A part with no table and no note shows the targets that it met."""
    if outcome.shown:
        return [markdown.table(each) if isinstance(each, Table) else markdown.paragraph(each) for each in outcome.shown]
    met = [target for target in outcome.targets if target.met]
    return [_bullets(met)] if met else []


def _misses(targets: list[Target], causes: Mapping[str, str]) -> list[str]:
    by_cause: dict[str, list[Target]] = {}
    for target in targets:
        if not target.met:
            by_cause.setdefault(causes.get(target.claim, UNKNOWN), []).append(target)
    paragraphs = []
    for cause, missed in by_cause.items():
        paragraphs += [markdown.paragraph(f"**Missed.** {cause}"), _bullets(missed)]
    return paragraphs


def _bullets(targets: list[Target]) -> str:
    return "\n".join(markdown.paragraph(f"- {target.claim}: {target.figure}", indent="  ") for target in targets)


def _duration(results: Results) -> str:
    text = f"The short form last took {results.short_form_seconds:.0f} s, on an {results.card}."
    if stale := [f"`{part}`" for part, outcome in results.outcomes.items() if outcome.faults]:
        text += f" These parts failed or did not finish, and keep their older figures: {', '.join(stale)}."
    return markdown.paragraph(text)
