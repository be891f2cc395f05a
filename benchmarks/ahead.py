"""Fills the compilers' caches on every core, before anything is timed: python -m benchmarks.ahead SEED PART...

This only saves time. A part compiles for itself whatever a job did not, and meets any error again.
"""

import io
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from typing import Any, TypeVar

from benchmarks.parts import function_of
from benchmarks.record import OPTIONS
from opforge.manifest.loader import core_count

Job = Callable[[], Any]
"""It goes to another process, so it must pickle. What it measures or prints is dropped."""
PartFunction = TypeVar("PartFunction", bound=Callable[[], None])


def compiles_ahead(jobs: Callable[[], Iterable[Job]]) -> Callable[[PartFunction], PartFunction]:
    """Gives a part the jobs that compile its kernels."""

    def attach(part: PartFunction) -> PartFunction:
        vars(part)["jobs_ahead"] = jobs
        return part

    return attach


def jobs_of(part: str) -> Iterable[Job]:
    return getattr(function_of(part), "jobs_ahead", list)()


def main(seed: int, parts: Sequence[str]) -> None:
    OPTIONS.seed = seed
    with ProcessPoolExecutor(core_count(), multiprocessing.get_context("spawn")) as pool:
        futures = [(part, pool.submit(_run, job, seed)) for part, job in _all_jobs(parts)]
        for part, future in futures:
            if error := future.exception():
                print(f"A job of {part} failed: {error!r:.200}", flush=True)


def _all_jobs(parts: Sequence[str]) -> Iterator[tuple[str, Job]]:
    for part in reversed(parts):  # The slowest jobs are the last parts', and should start first.
        try:
            yield from ((part, job) for job in jobs_of(part))
        except Exception as error:
            print(f"The jobs of {part} cannot be listed: {error!r:.200}", flush=True)


def _run(job: Job, seed: int) -> None:
    OPTIONS.seed = seed
    with redirect_stdout(io.StringIO()):
        job()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # The other processes need the room.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
