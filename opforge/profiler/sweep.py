"""Runs jobs in one worker process per device, so that a kernel that takes its process down costs only its own row."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError, DeviceError, OpforgeError, TooLargeError
from opforge.generator import Problem, Target
from opforge.manifest import loader
from opforge.manifest.compilers import host_compiler
from opforge.manifest.operation import definition_of
from opforge.manifest.plugins import load_plugins
from opforge.profiler.bench import Bench, Settings, example_call
from opforge.profiler.ranks import RanksBench
from opforge.profiler.results import Row
from opforge.profiler.space import Job, select_configurations
from opforge.profiler.tune import is_stale
from opforge.profiler.workspace import traffic
from opforge.runtime.device import open_device
from opforge.runtime.emulator import Emulator

DEFAULT = "default"
"""The --configs pattern for the configuration that a call from Python runs when nothing is tuned."""

_ENDED = "its process ended with status {}"
# What users, schedulers and the out-of-memory killer send. A faulty kernel raises others, such as SIGSEGV.
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_KILLED = {_ENDED.format(-signal.Signals[name]) for name in _OUTSIDE_SIGNALS}


@dataclass(frozen=True)
class Candidates:
    """What is measured on each job."""

    providers: Sequence[str] = ("opforge",)
    configurations: Sequence[str] = ()
    caches: Sequence[str] = ("cold",)
    pdl: Sequence[bool] = ()
    tags: dict[str, str] = field(default_factory=dict)

    def rows(self, job: Job, target: Target) -> list[Row]:
        operation = job.operation
        blank = replace(blank_row(job), tags=self.tags)
        patterns = [pattern for pattern in self.configurations if pattern != DEFAULT]
        names = (
            list(map(str, select_configurations(operation, patterns))) if patterns or not self.configurations else []
        )
        if DEFAULT in self.configurations:
            chosen = (
                DEFAULT if why_invalid(job) else definition_of(operation).choose(_problem(job), target).configuration
            )
            names.append(str(chosen))
        ours = [(name, pdl) for name in dict.fromkeys(names) for pdl in self.pdl or [target.arch >= 90]]
        return [
            replace(blank, provider=provider, configuration=name, cache=cache, pdl=pdl)
            for cache in self.caches
            for provider in self.providers
            for name, pdl in (ours if provider == "opforge" else [("", False)])
        ]


def blank_row(job: Job) -> Row:
    return Row(job.problem, "opforge", job.operation.kind, job.operation.name, job.arguments, "", "", False)


def was_killed(row: Row) -> bool:
    """Whether the row's worker was ended from outside, so that the row says nothing of its kernel."""
    return row.disposition == "failed" and row.status in _KILLED


def why_invalid(job: Job) -> str | None:
    try:
        _problem(job)
    except (ArgumentError, ArgumentTypeError) as error:
        return str(error)
    return None


def _problem(job: Job) -> Problem:
    definition = definition_of(job.operation)
    return definition.problem(**example_call(definition, job.arguments))


class Worker:
    def __init__(self, ordinal: int | None, settings: Settings, plugins: Sequence[Path]) -> None:
        self.arguments = ordinal, settings, plugins
        self.pending: deque[Row] = deque()
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, *self.arguments))
        self.process.start()
        other_end.close()

    def await_ready(self) -> None:
        try:
            message = self.connection.recv()
        except EOFError:
            raise DeviceError("the profiler's worker process ended as it started") from None
        if isinstance(message, Exception):
            raise message
        self.target, self.free_bytes = message

    def submit(self, rows: Sequence[Row]) -> None:
        self.pending, self.heard_at = deque(rows), time.monotonic()
        with suppress(ConnectionError):  # receive() finds that it has died.
            self.connection.send(rows)

    def receive(self, *, hung: bool) -> Iterator[Row]:
        try:
            if hung:
                self.process.kill()
            row, survived = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            status = "it ran past --row-timeout" if hung else _ENDED.format(self.process.exitcode)
            row, survived = (
                replace(self.pending[0], device=self.target.name, disposition="failed", status=status),
                False,
            )
        self.heard_at = time.monotonic()
        self.pending.popleft()
        yield row
        if hung or not survived:
            if self.arguments[1].on_real_ranks:
                raise DeviceError(
                    f"this rank's worker is lost, and the other ranks cannot go on without it: {row.status}"
                )
            self.stop()
            self.start()
            self.await_ready()
            if self.pending:
                self.submit(list(self.pending))

    def stop(self) -> None:
        """An idle worker exits by itself, which lets a tool such as Nsight finish with it."""
        self.connection.close()
        self.process.join(0 if self.pending else 30)
        self.process.kill()
        self.process.join()


def _serve(connection: Connection, ordinal: int | None, settings: Settings, plugins: Sequence[Path]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        try:
            load_plugins(plugins)
            device = open_device(ordinal)
            if device.is_host:
                host_compiler()
            bench = (RanksBench if settings.on_real_ranks else Bench)(device, settings)
        except OpforgeError as error:
            connection.send(error)
            return
        connection.send((device.target, device.free_bytes()))
        while True:
            for row in _measure(bench, connection.recv()):
                survived = row.disposition != "failed" or _context_is_alive(bench)
                connection.send((row, survived))
                if not survived:
                    return


def _measure(bench: Bench, rows: list[Row]) -> Iterator[Row]:
    done = 0
    try:
        for row in bench.measure(rows):
            done += 1
            yield row
    except Exception as error:  # Such as no memory, or a fault in a plugin's own code.
        for row in rows[done:]:
            yield replace(row, device=bench.device.target.name, disposition="failed", status=str(error) or repr(error))


def _context_is_alive(bench: Bench) -> bool:
    try:
        bench.device.synchronize()
    except DeviceError:
        return False
    return True


class Sweep:
    """A context manager that starts the workers, and refuses what cannot work before anything is launched."""

    def __init__(
        self,
        jobs: Sequence[Job],
        candidates: Candidates,
        settings: Settings,
        ordinals: Sequence[int | None],
        plugins: Sequence[Path],
        row_seconds: float,
    ) -> None:
        self.jobs, self.candidates, self.settings, self.row_seconds = jobs, candidates, settings, row_seconds
        self.workers = [Worker(ordinal, settings, plugins) for ordinal in ordinals]
        try:
            for worker in self.workers:
                worker.await_ready()
                loader.uses_pdl(worker.target, any(candidates.pdl))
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

    def require_same_conditions(self, earlier: Sequence[Row], path: Path) -> None:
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
            busy = {worker.connection: worker for worker in self.workers if worker.pending}
            if not busy:
                return
            ready = wait(busy, timeout=1)
            for connection, worker in busy.items():
                if connection in ready or time.monotonic() - worker.heard_at > self.row_seconds:
                    for row in worker.receive(hung=connection not in ready):
                        yield row, not worker.pending
                    if worker.pending:
                        announce(worker.pending[0])

    def _refuse_too_large(self) -> None:
        on_host = Emulator().free_bytes()
        on_device = min(worker.free_bytes for worker in self.workers)
        for job in self.jobs:
            read, written = (0, 0) if why_invalid(job) else traffic(definition_of(job.operation), _problem(job))
            # The host holds the inputs twice; and for each output the result, its copy, the reference and two bounds.
            for needed, room in ((2 * read + 5 * written, on_host), (read + written, on_device)):
                if needed > room:
                    raise TooLargeError(f"{job} needs {needed / 1e9:,.1f} GB; there is memory for {room / 1e9:,.1f} GB")
