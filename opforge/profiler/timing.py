"""Times launches: on a GPU, as replays of a CUDA graph between events."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opforge.profiler.floor import STREAM
from opforge.profiler.runners import Runner, kernel_runner
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import Device

# A longer graph would take more time to build than to measure.
MOST_LAUNCHES = 4096
# Long enough to hide the microseconds that a replay takes to start.
_REPLAY_MS, _LONGEST_REPLAY_MS = 1.5, 20.0
_LAUNCH_MS = 0.0015
# For a driver that reports no memory clock. It only sets a graph's length, so a rough figure serves.
_ASSUMED_BYTES_PER_SECOND = 500e9
_LEAST_REPLAYS = 5
_WARMUP_MS, _FIRST_WARMUP_MS = 3.0, 200.0


@dataclass(frozen=True)
class Schedule:
    warmup_iterations: int = 10
    iterations: int = 0
    """0 times for `duration_ms` instead."""
    duration_ms: float = 10.0
    min_iterations: int = 10
    sleep_ms: float = 0.0
    workspace_count: int = 0
    llc_bytes: int = 0
    use_graphs: bool = True


class Timing(NamedTuple):
    runtime_ms: float
    noise: float
    """The samples' standard deviation, estimated from their median deviation, over their median."""
    samples: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        median = statistics.median(samples)
        deviation = 1.4826 * statistics.median(abs(sample - median) for sample in samples)
        return Timing(median, deviation / median if median else 0.0, len(samples))


def launches_per_replay(nbytes: int, peak_bytes_per_second: float) -> int:
    transfer_ms = nbytes / (peak_bytes_per_second or _ASSUMED_BYTES_PER_SECOND) * 1e3
    return min(round(_REPLAY_MS / (_LAUNCH_MS + transfer_ms)), MOST_LAUNCHES)


class Timer:
    of_all_ranks: Callable[[Any], list[Any]] | None = None
    """Set where ranks are timed together: they must then agree on every count, and the slowest sets each sample."""

    def _greatest(self, value: Any) -> Any:
        return np.max(self.of_all_ranks(value), axis=0).tolist() if self.of_all_ranks else value


class HostTimer(Timer):
    """Wall time. On the emulator it says nothing of a GPU."""

    stream = 0

    def __init__(self, device: Device, schedule: Schedule) -> None:
        self.device, self.schedule = device, schedule

    def copies(self, nbytes: int) -> int:
        return 1

    def time(self, run: Runner, copies: int, nbytes: int, cold: bool) -> Timing:
        samples: list[float] = []
        while not samples or (sum(samples) < self.schedule.duration_ms and len(samples) != self.schedule.iterations):
            start = time.perf_counter()
            run([0], self.stream)
            samples.append(self._greatest((time.perf_counter() - start) * 1e3))
        return Timing.of(samples)


class GpuTimer(Timer):
    def __init__(self, device: Any, schedule: Schedule) -> None:
        from cuda.core import Device as CoreDevice
        from cuda.core import EventOptions

        self.device, self.schedule = device, schedule
        core_device = CoreDevice(device.ordinal)
        core_device.set_current()
        self.core_stream, self.timed = core_device.create_stream(), EventOptions(timing_enabled=True)
        self.stream = int(self.core_stream.handle)
        self.rotation_bytes = 3 * (schedule.llc_bytes or device.target.l2_bytes)
        filler = Workspace(device, STREAM, STREAM.example(self.rotation_bytes, 0))
        self.evict = kernel_runner(filler, STREAM, STREAM.configurations[0], pdl=False)
        self.idle_since = 0.0

    def copies(self, nbytes: int) -> int:
        """Enough to fill L2 three times over. With fewer, L2 is still emptied before each pass through them."""
        wanted = self.schedule.workspace_count or max(2, -(-self.rotation_bytes // max(nbytes, 1)))
        return max(1, min(wanted, MOST_LAUNCHES, self.device.free_bytes() * 3 // 4 // max(nbytes, 1)))

    def time(self, run: Runner, copies: int, nbytes: int, cold: bool) -> Timing:
        schedule = self.schedule
        time.sleep(schedule.sleep_ms / 1e3)
        copies = copies if cold else 1
        launches = launches_per_replay(nbytes, self.device.peak_bytes_per_second)
        if self.of_all_ranks:
            # Processes that share a GPU take milliseconds a barrier, so here the graph goes by a measured launch.
            launch_ms = self._sample(lambda: run([0], self.stream), 2, False)[-1]
            copies = -self._greatest(-min(copies, max(1, int(_LONGEST_REPLAY_MS / launch_ms))))
            launches = self._greatest(min(launches, int(_REPLAY_MS / launch_ms)))
        too_few = self._greatest(cold and copies * nbytes < self.rotation_bytes and not schedule.workspace_count)
        order = list(range(copies)) * (1 if too_few else max(1, launches // copies))
        with self._replayer(run, order) as replay:
            if cold:
                # Streaming loads displace only one another, so lines left by an earlier kernel would stay for good.
                self.evict([0], self.stream)
            replay_ms = self._sample(replay, 2, too_few)[-1]
            # Clocks drop within a second or so of idling.
            warmup_ms = self._greatest(_FIRST_WARMUP_MS if time.monotonic() - self.idle_since > 1 else _WARMUP_MS)
            warmups = max(int(warmup_ms / replay_ms) - 2, schedule.warmup_iterations // len(order) - 2, 0)
            if schedule.iterations:
                replays = -(-schedule.iterations // len(order))
            else:
                replays = max(int(schedule.duration_ms / replay_ms), -(-schedule.min_iterations // len(order)))
            samples = self._sample(replay, warmups + max(replays, _LEAST_REPLAYS), too_few)[warmups:]
        self.idle_since = time.monotonic()
        return Timing.of([sample / len(order) for sample in samples])

    @contextmanager
    def _replayer(self, run: Runner, order: list[int]) -> Iterator[Callable[[], None]]:
        if not self.schedule.use_graphs:
            yield lambda: run(order, self.stream)
            return
        with self.device.graph(self.stream, lambda: run(order, self.stream)) as replay:
            yield replay

    def _sample(self, replay: Callable[[], None], count: int, evicts: bool) -> list[float]:
        spans = []
        for _ in range(count):
            if evicts:
                self.evict([0], self.stream)
            start = self.core_stream.record(options=self.timed)
            replay()
            spans.append((start, self.core_stream.record(options=self.timed)))
        self.device.synchronize()
        return self._greatest([end - start for start, end in spans])
