"""torch.compile at its best. Inductor's tuner is erratic: one shape can differ severalfold between two tunings."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.compile_fx  # It takes seconds, which pass here while the part awaits its turn.
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.autotune_cache import AutotuneCache

from benchmarks import harness
from benchmarks.ahead import Job
from opforge.profiler.results import Row

PEER = "torch_compile"
MOST_TUNINGS = 3
SUSPECT_RATIO = 1.3
"""Where torch.compile takes over this many times as long as opforge, it may only be badly tuned."""


@contextmanager
def fresh_tuning() -> Iterator[None]:
    """Kernels that first run in here are tuned anew, and their tuning is not saved. What is compiled stays cached."""

    def save(*arguments: Any, **keywords: Any) -> None:
        """Under this name, since compiled graphs pickle a reference to it."""

    torch.compiler.reset()
    PyCodeCache.cache_clear()  # Its modules hold the kernels that earlier tunings chose.
    with patch.object(AutotuneCache, "read_best", return_value=None), patch.object(AutotuneCache, "save", save):
        yield


def measure(rows: Sequence[Row], floor: bool = False, verify: bool = True) -> dict[str, Row]:
    """As `harness.measure`, but torch.compile has the best of several tunings if the first is suspect."""
    with fresh_tuning():
        result = harness.measure(rows, floor, verify)
    for _ in range(MOST_TUNINGS - 1):
        if result[PEER].microseconds > SUSPECT_RATIO * result["opforge"].microseconds:
            with fresh_tuning():
                again = harness.measure([row for row in rows if row.provider == PEER], verify=verify)[PEER]
            if again.microseconds < result[PEER].microseconds:
                result[PEER] = again
    return result


def jobs(problems: Iterable[Sequence[Row]]) -> list[Job]:
    """As `harness.jobs`, for rows that have torch.compile among them."""
    return [partial(_without_saving_tuning, job) for job in harness.jobs(problems)]


def _without_saving_tuning(job: Job) -> None:
    """Jobs share the GPU, so what they find fastest is worthless."""
    with fresh_tuning():
        job()
