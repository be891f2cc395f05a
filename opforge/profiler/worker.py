"""Measures rows in a process of its own, so that a kernel that takes its process down costs only its own row."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from opforge.errors import DeviceError, OpforgeError
from opforge.manifest.compilers import host_compiler
from opforge.manifest.plugins import load_plugins, loaded_plugins
from opforge.profiler.bench import Bench, Settings
from opforge.profiler.ranks import RanksBench
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

_ENDED = "its process ended with status {}"
# What users, schedulers and the out-of-memory killer send. A faulty kernel raises others, such as SIGSEGV.
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_KILLED = {_ENDED.format(-signal.Signals[name]) for name in _OUTSIDE_SIGNALS}


def was_killed(row: Row) -> bool:
    """Whether the row's worker was ended from outside, so that the row says nothing of its kernel."""
    return row.disposition == "failed" and row.status in _KILLED


class Worker:
    def __init__(self, ordinal: int | None, settings: Settings) -> None:
        self.ordinal = ordinal
        self.settings = settings
        self.pending: deque[Row] = deque()
        self.start()

    def start(self) -> None:
        """Not through multiprocessing, whose children would run the user's script again."""
        self.connection, other_end = Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(other_end.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with other_end:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[other_end.fileno()], env=environment
            )
        self.connection.send((self.ordinal, self.settings, loaded_plugins()))

    def await_ready(self) -> None:
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            raise DeviceError("the profiler's worker process ended as it started") from None
        if isinstance(message, Exception):
            raise message
        self.target, self.free_bytes = message

    def submit(self, rows: Sequence[Row]) -> None:
        self.pending = deque(rows)
        self.heard_at = time.monotonic()
        with suppress(ConnectionError):  # receive() finds that it has died.
            self.connection.send(rows)

    def receive(self, *, hung: bool) -> Iterator[Row]:
        try:
            if hung:
                self.process.kill()
            row, survived = self.connection.recv()
        except (EOFError, ConnectionError):
            ending = _ENDED.format(self.process.wait())
            status = "it ran past --row-timeout" if hung else ending
            row = replace(self.pending[0], device=self.target.name, disposition="failed", status=status)
            survived = False
        self.heard_at = time.monotonic()
        self.pending.popleft()
        yield row
        if hung or not survived:
            if self.settings.on_real_ranks:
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
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self.pending else 30)
        self.process.kill()
        self.process.wait()


class ThisProcess(Worker):
    """It sees all that the program has registered, but cannot outlive a fault or give up on a hung kernel."""

    def start(self) -> None:
        self.bench = _bench(self.ordinal, self.settings)

    def await_ready(self) -> None:
        self.target, self.free_bytes = self.bench.device.target, self.bench.device.free_bytes()

    def submit(self, rows: Sequence[Row]) -> None:
        self.pending = deque(rows)
        self._measured = _measure(self.bench, rows)

    def receive(self, *, hung: bool) -> Iterator[Row]:
        row = next(self._measured)
        self.pending.popleft()
        yield row
        if row.disposition == "failed" and not self.bench.device.is_alive():
            raise DeviceError(f"{row.label} broke this process's CUDA context, so nothing more can run: {row.status}")

    def stop(self) -> None:
        """There is no process to end."""


def _bench(ordinal: int | None, settings: Settings) -> Bench:
    device = open_device(ordinal)
    if device.is_host:
        host_compiler()
    return (RanksBench if settings.on_real_ranks else Bench)(device, settings)


def _measure(bench: Bench, rows: Sequence[Row]) -> Iterator[Row]:
    done = 0
    try:
        for row in bench.measure(rows):
            done += 1
            yield row
    except Exception as error:  # Such as no memory, or a fault in a plugin's own code.
        for row in rows[done:]:
            yield replace(row, device=bench.device.target.name, disposition="failed", status=str(error) or repr(error))


def _serve(connection: Connection) -> None:
    ordinal, settings, plugins = connection.recv()
    try:
        load_plugins(plugins)
        bench = _bench(ordinal, settings)
    except OpforgeError as error:
        connection.send(error)
        return
    connection.send((bench.device.target, bench.device.free_bytes()))
    while True:
        for row in _measure(bench, connection.recv()):
            survived = row.disposition != "failed" or bench.device.is_alive()
            connection.send((row, survived))
            if not survived:
                return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
