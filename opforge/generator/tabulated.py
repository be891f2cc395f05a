"""A rule that is too long to run on every call, as a table that is filled a page at a time."""

from collections.abc import Callable
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np

from opforge.generator.recording import is_recorded, pinned, shown

# NumPy takes about as long over this many values as over one.
_PAGE_LENGTH = 256
_MOST_PAGES = 2048
_PAGES_EACH_WAY = 8

Rule = Callable[..., np.ndarray]


def tabulated(rule: Rule, *sizes: Any) -> int:
    """`rule(*sizes)`, which is from 0 to 255. The rule takes NumPy arrays, and must last: it is a cache's key.

    For recorded sizes, the guard is one look-up, where recording the rule's every step would cost microseconds.
    """
    place = next((place for place, size in enumerate(sizes) if is_recorded(size)), None)
    if place is None:
        return int(rule(*(np.array([shown(size)]) for size in sizes))[0])
    size, others = sizes[place], sizes[:place] + sizes[place + 1 :]
    spacing = gcd(*size.terms.values())
    if size.recording.is_portable:
        return _within_its_run(rule, place, spacing, size // spacing, *map(pinned, others))
    page, position = divmod(size // spacing, _PAGE_LENGTH)
    arguments = rule, place, spacing, page, *others
    answer = _page(*map(shown, arguments))[shown(position)]
    recording = size.recording
    look_up = f"{recording.text(_page)}({', '.join(map(recording.text, arguments))})[{recording.text(position)}]"
    return pinned(recording.step(look_up, answer))


def _within_its_run(rule: Rule, place: int, spacing: int, index: Any, *others: int) -> int:
    """The answer, with a guard that keeps `index` among the neighbours that have the same one."""
    here = shown(index) // _PAGE_LENGTH
    pages = range(max(here - _PAGES_EACH_WAY, 0), here + _PAGES_EACH_WAY + 1)
    answers = b"".join(_page(rule, place, spacing, page, *others) for page in pages)
    start = pages[0] * _PAGE_LENGTH
    position = shown(index) - start
    answer = answers[position : position + 1]
    low = len(answers[:position].rstrip(answer))
    high = len(answers) - len(answers[position:].lstrip(answer)) - 1
    index.recording.bound(index.terms, start + low, start + high)
    return answer[0]


@lru_cache(maxsize=_MOST_PAGES)
def _page(rule: Rule, place: int, spacing: int, page: int, *others: int) -> bytes:
    sizes = [np.full(_PAGE_LENGTH, other) for other in others]
    sizes.insert(place, spacing * np.arange(page * _PAGE_LENGTH, (page + 1) * _PAGE_LENGTH))
    return rule(*sizes).astype(np.uint8).tobytes()
