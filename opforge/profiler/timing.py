"""Times launches: on a GPU, as replays of a CUDA graph between events."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opforge.errors import OpforgeError
from opforge.profiler.runners import Runner, kernel_runner
from opforge.profiler.streaming import STREAM, load_streaming_kernels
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


class Trial(NamedTuple):
    """What one launch of a user's code showed."""

    launch_ms: float
    why_not_captured: str = ""


class NoWorkError(OpforgeError):
    """A graph with nothing in it, whose time would flatter."""


def launches_per_replay(nbytes: int, peak_bytes_per_second: float) -> int:
    transfer_ms = nbytes / (peak_bytes_per_second or _ASSUMED_BYTES_PER_SECOND) * 1e3
    return min(round(_REPLAY_MS / (_LAUNCH_MS + transfer_ms)), MOST_LAUNCHES)


class Timer:
    """Wall time. On the emulator it says nothing of a GPU."""

    stream = 0
    of_all_ranks: Callable[[Any], list[Any]] | None = None
    """Set where ranks are timed together: they must then agree on every count, and the slowest sets each sample."""

    def __init__(self, device: Any, schedule: Schedule) -> None:
        self.device = device
        self.schedule = schedule

    def copies(self, nbytes: int, trial: Trial | None = None, held_bytes: int = 0) -> int:
        """For cold launches that each touch `nbytes`, of arrays that take `held_bytes` if that is more."""
        return 1

    def try_out(self, run: Runner) -> Trial | None:
        """For code that may take any time, launch nothing, or refuse to be captured."""
        return None

    def time(self, run: Runner, copies: int, nbytes: int, cold: bool, trial: Trial | None = None) -> Timing:
        samples: list[float] = []
        while not samples or (sum(samples) < self.schedule.duration_ms and len(samples) != self.schedule.iterations):
            start = time.perf_counter()
            run([0], self.stream)
            samples.append(self._greatest((time.perf_counter() - start) * 1e3))
        return Timing.of(samples)

    @contextmanager
    def replayer(self, run: Runner, order: list[int], trial: Trial | None = None) -> Iterator[Callable[[], None]]:
        """Gives a function that makes these launches as they are made for timing."""
        yield lambda: run(order, self.stream)

    def keep_busy(self) -> None:
        """Holds the stream's later work back for some milliseconds."""

    def _greatest(self, value: Any) -> Any:
        return np.max(self.of_all_ranks(value), axis=0).tolist() if self.of_all_ranks else value


class GpuTimer(Timer):
    _idle_since: ClassVar[dict[Device, float]] = {}

    def __init__(self, device: Any, schedule: Schedule) -> None:
        from opforge.runtime.stopwatch import stopwatch

        super().__init__(device, schedule)
        self.stopwatch = stopwatch(device)
        self.stream = self.stopwatch.stream
        self.rotation_bytes = 3 * (schedule.llc_bytes or device.target.l2_bytes)

    def copies(self, nbytes: int, trial: Trial | None = None, held_bytes: int = 0) -> int:
        """Enough to fill L2 three times over. With fewer, L2 is still emptied before each pass through them."""
        wanted = self.schedule.workspace_count or max(2, -(-self.rotation_bytes // max(nbytes, 1)))
        room = self.device.free_bytes() * 3 // 4 // max(nbytes, held_bytes, 1)
        affordable = int(_LONGEST_REPLAY_MS / trial.launch_ms) if trial else wanted
        return max(1, min(wanted, MOST_LAUNCHES, room, affordable))

    def try_out(self, run: Runner) -> Trial:
        run([0], self.stream)  # Libraries make a workspace for each new stream, which they may not do under capture.
        self.device.synchronize()
        why_not_captured = "use_cuda_graphs is off"
        if self.schedule.use_graphs:
            try:
                return Trial(self._one_captured_launch_ms(run))
            except NoWorkError:
                raise
            except Exception as error:
                first_line, *_ = str(error).strip().splitlines() or [repr(error)]
                why_not_captured = f"it cannot be captured ({first_line})"
        with self.replayer(run, [0], Trial(0, why_not_captured)) as launch:
            return Trial(self._sample(launch, 2, False)[-1], why_not_captured)

    def _one_captured_launch_ms(self, run: Runner) -> float:
        with self.device.graph(self.stream, lambda: run([0], self.stream)) as graph:
            if graph.is_empty:
                raise NoWorkError("it put no work on the current stream: it does nothing, or works on another stream")
            return self._sample(graph, 2, False)[-1]

    def time(self, run: Runner, copies: int, nbytes: int, cold: bool, trial: Trial | None = None) -> Timing:
        schedule = self.schedule
        time.sleep(schedule.sleep_ms / 1e3)
        copies = copies if cold else 1
        launches = launches_per_replay(nbytes, self.device.peak_bytes_per_second)
        if self.of_all_ranks:
            # Processes that share a GPU take milliseconds a barrier.
            trial = Trial(self._sample(lambda: run([0], self.stream), 2, False)[-1])
        if trial:
            copies = -self._greatest(-min(copies, max(1, int(_LONGEST_REPLAY_MS / trial.launch_ms))))
            launches = self._greatest(min(launches, int(_REPLAY_MS / trial.launch_ms)))
        too_few = self._greatest(cold and copies * nbytes < self.rotation_bytes and not schedule.workspace_count)
        order = list(range(copies)) * (1 if too_few else max(1, launches // copies))
        with self.replayer(run, order, trial) as replay:
            if cold:
                # Streaming loads displace only one another, so lines left by an earlier kernel would stay for good.
                self._evict([0], self.stream)
            replay_ms = self._sample(replay, 2, too_few)[-1]
            # Clocks drop within a second or so of idling.
            was_idle = time.monotonic() - self._idle_since.get(self.device, 0) > 1
            warmup_ms = self._greatest(_FIRST_WARMUP_MS if was_idle else _WARMUP_MS)
            warmups = max(int(warmup_ms / replay_ms) - 2, schedule.warmup_iterations // len(order) - 2, 0)
            if schedule.iterations:
                replays = -(-schedule.iterations // len(order))
            else:
                replays = max(int(schedule.duration_ms / replay_ms), -(-schedule.min_iterations // len(order)))
            samples = self._sample(replay, warmups + max(replays, _LEAST_REPLAYS), too_few)[warmups:]
        self._idle_since[self.device] = time.monotonic()
        return Timing.of([sample / len(order) for sample in samples])

    @contextmanager
    def replayer(self, run: Runner, order: list[int], trial: Trial | None = None) -> Iterator[Callable[[], None]]:
        def on_every_stream() -> None:
            run(order, self.stream)
            self.device.synchronize()

        if trial and trial.why_not_captured:
            yield on_every_stream
        elif not self.schedule.use_graphs:
            yield lambda: run(order, self.stream)
        else:
            with self.device.graph(self.stream, lambda: run(order, self.stream)) as graph:
                yield graph

    def keep_busy(self) -> None:
        for _ in range(64):
            self.stopwatch.fill(self._filler.slots["data"].address(0), self.rotation_bytes)

    @cached_property
    def _filler(self) -> Workspace:
        return Workspace(self.device, STREAM, STREAM.example(self.rotation_bytes, 0), is_blank=True)

    @cached_property
    def _evict(self) -> Runner:
        load_streaming_kernels(self.device, STREAM.configurations[:1])
        return kernel_runner(self._filler, STREAM, STREAM.configurations[0], pdl=False)

    def _sample(self, replay: Callable[[], None], count: int, evicts: bool) -> list[float]:
        spans = []
        for _ in range(count):
            if evicts:
                self._evict([0], self.stream)
            start = self.stopwatch.mark()
            replay()
            spans.append((start, self.stopwatch.mark()))
        self.device.synchronize()
        return self._greatest([self.stopwatch.milliseconds(start, end) for start, end in spans])


def timer_for(device: Device, schedule: Schedule) -> Timer:
    return (Timer if device.is_host else GpuTimer)(device, schedule)
