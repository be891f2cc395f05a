"""Compiles ahead, then gives the GPU to one part at a time, each in a process of its own."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks import ROOT
from benchmarks.command import results
from benchmarks.command.worker import GO
from benchmarks.parts import Part

# Importing torch takes longer than many a part does, so this many processes import while an earlier one measures.
WAITING_PROCESSES = 3
COMPILING_SHARE_OF_DEADLINE = 0.25
# Under a deadline, a part that hangs must leave time for the rest.
MOST_OF_ESTIMATE, LEAST_LIMIT_SECONDS = 3, 60

ENVIRONMENT = {
    # Compiling is shared out among processes here, so Inductor needs no workers of its own.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Left to itself, Inductor moves Triton's cache to where the jobs that only ran Triton would not have filled it.
    "TRITON_CACHE_DIR": str(Path.home() / ".triton" / "cache"),
}


@dataclass(frozen=True)
class Run:
    parts: Sequence[Part]
    results: Path
    seed: int
    verifies_all: bool
    deadline_seconds: float
    """Infinite if there is none."""


def measure(run: Run) -> float:
    """Saves each part's records and its end. Gives the seconds that compiling ahead took."""
    start = time.monotonic()
    end = start + run.deadline_seconds
    with ExitStack() as processes:
        workers: list[subprocess.Popen[bytes]] = []

        def start_workers(count: int) -> None:
            for part in run.parts[len(workers) : count]:
                arguments = part.name, run.results, run.seed, run.verifies_all
                workers.append(_start(processes, "benchmarks.command.worker", *arguments))

        start_workers(WAITING_PROCESSES)
        compiler = _start(processes, "benchmarks.ahead", run.seed, *(part.name for part in run.parts))
        if failure := _finish(compiler, COMPILING_SHARE_OF_DEADLINE * run.deadline_seconds):
            print(f"Compiling ahead is incomplete, so the parts will compile the rest: {failure}.", flush=True)
        compiling_seconds = time.monotonic() - start
        print(f"Compiling ahead took {compiling_seconds:.0f} s.", flush=True)

        for place, part in enumerate(run.parts):
            seconds_left = end - time.monotonic()
            if seconds_left <= 0:
                results.append(run.results, "end", part.name, seconds=0, failure="the deadline came before its turn")
                continue
            start_workers(place + 1 + WAITING_PROCESSES)
            _take_turn(run, part, workers[place], seconds_left)
    return compiling_seconds


def _take_turn(run: Run, part: Part, worker: subprocess.Popen[bytes], seconds_left: float) -> None:
    print(f"\n## {part.name}", flush=True)
    own_limit = max(MOST_OF_ESTIMATE * part.seconds, LEAST_LIMIT_SECONDS)
    limit = math.inf if math.isinf(seconds_left) else min(own_limit, seconds_left)
    start = time.monotonic()
    failure = _finish(worker, limit, GO)
    seconds = time.monotonic() - start
    results.append(run.results, "end", part.name, seconds=seconds, failure=failure)
    print(f"{part.name} took {seconds:.0f} s{f': {failure}' if failure else ''}.", flush=True)


def _start(processes: ExitStack, module: str, *arguments: object) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that whatever it starts can be ended with it."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, env=ENVIRONMENT | os.environ, process_group=0)
    processes.enter_context(process)
    processes.callback(_stop_if_running, process)
    return process


def _finish(process: subprocess.Popen[bytes], seconds: float, message: bytes = b"") -> str | None:
    """Waits for it to end, and says what went wrong, if anything did."""
    try:
        process.communicate(message, None if math.isinf(seconds) else seconds)
    except subprocess.TimeoutExpired:
        return f"it was stopped after {seconds:.0f} s"
    finally:
        _stop(process)
    return f"its process ended with status {process.returncode}" if process.returncode else None


def _stop_if_running(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
