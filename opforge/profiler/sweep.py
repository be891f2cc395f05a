"""Shares a sweep's jobs out among workers, one for each device."""

import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError, TooLargeError
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.request import Request
from opforge.profiler.results import Row
from opforge.profiler.space import why_invalid
from opforge.profiler.tune import is_stale
from opforge.profiler.worker import ThisProcess, Worker
from opforge.profiler.workspace import traffic
from opforge.runtime.emulator import Emulator


class Sweep:
    """A context manager that starts the workers, and refuses what cannot work before anything is launched."""

    def __init__(self, request: Request, ordinals: Sequence[int | None], in_process: bool) -> None:
        self.jobs = request.jobs
        self.candidates = request.candidates
        self.settings = request.settings
        self.row_seconds = request.row_seconds
        self.in_process = in_process
        self.workers = [(ThisProcess if in_process else Worker)(ordinal, self.settings) for ordinal in ordinals]
        try:
            for worker in self.workers:
                worker.await_ready()
                loader.uses_pdl(worker.target, any(self.candidates.pdl))
            self.target = self.workers[0].target
            self._refuse_too_large()
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "Sweep":
        return self

    def __exit__(self, *exception: Any) -> None:
        for worker in self.workers:
            worker.stop()

    def require_same_conditions(self, earlier: Sequence[Row], path: Path | None) -> None:
        """Rows can stand in for this sweep's only if they were measured as its own would be."""
        for row in earlier:
            changed = [
                f"--{name}"
                for name, value in self.settings.recorded().items()
                if row.settings.get(name, value) != value
            ]
            changed += ["--tags"] * (row.tags != self.candidates.tags)
            changed += ["device"] * all(row.device != worker.target.name for worker in self.workers)
            if row.provider == "opforge" and row.source_hash:
                changed += ["kernel source"] * is_stale(row.operation, row.configuration, row.source_hash)
            if changed:
                raise ArgumentError(f"{path} cannot be resumed, as it was measured with another {changed[0]}")

    def row_count(self) -> int:
        counts: dict[str, int] = {}
        for job in self.jobs:
            if job.operation.name not in counts:
                counts[job.operation.name] = len(self.candidates.rows(job, self.target))
        return sum(counts[job.operation.name] for job in self.jobs)

    def run(self, done: Collection[Hashable], announce: Callable[[Row], None]) -> Iterator[tuple[Row, bool]]:
        """Each row that is not yet done, and whether it is the last of its job. `announce` gets each as it starts."""
        waiting = deque(self.jobs)
        while True:
            for worker in self.workers:
                while waiting and not worker.pending:
                    rows = [
                        row for row in self.candidates.rows(waiting.popleft(), worker.target) if row.key not in done
                    ]
                    if rows:
                        announce(rows[0])
                        worker.submit(rows)
            busy = [worker for worker in self.workers if worker.pending]
            if not busy:
                return
            ready = self._ready(busy)
            for worker in busy:
                if worker in ready or time.monotonic() - worker.heard_at > self.row_seconds:
                    for row in worker.receive(hung=worker not in ready):
                        yield row, not worker.pending
                    if worker.pending:
                        announce(worker.pending[0])

    def _ready(self, busy: list[Worker]) -> list[Worker]:
        if self.in_process:
            return busy
        connections = wait([worker.connection for worker in busy], timeout=1)
        return [worker for worker in busy if worker.connection in connections]

    def _refuse_too_large(self) -> None:
        on_host = Emulator().free_bytes()
        on_device = min(worker.free_bytes for worker in self.workers)
        for job in self.jobs:
            read, written = (0, 0) if why_invalid(job) else traffic(definition_of(job.operation), job.checked())
            # The host holds the inputs twice; and for each output the result, its copy, the reference and two bounds.
            for needed, room in ((2 * read + 5 * written, on_host), (read + written, on_device)):
                if needed > room:
                    raise TooLargeError(f"{job} needs {needed / 1e9:,.1f} GB; there is memory for {room / 1e9:,.1f} GB")
