"""A stream of the profiler's own, and the time between points on it."""

from functools import cache
from typing import Any

from cuda.bindings import driver

from opforge.runtime.gpu import Gpu, checked


class Stopwatch:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._spare_events: list[Any] = []
        with gpu.current():
            self.stream = int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def mark(self) -> Any:
        with self.gpu.current():
            event = self._spare_events.pop() if self._spare_events else checked(driver.cuEventCreate(0))
            checked(driver.cuEventRecord(event, self.stream))
        return event

    def fill(self, address: int, nbytes: int) -> None:
        with self.gpu.current():
            checked(driver.cuMemsetD8Async(address, 0, nbytes, self.stream))

    def milliseconds(self, start: Any, end: Any) -> float:
        """Between two marks that the stream has passed. It takes them back."""
        with self.gpu.current():
            elapsed = checked(driver.cuEventElapsedTime(start, end))
        self._spare_events += start, end
        return float(elapsed)


@cache
def stopwatch(gpu: Gpu) -> Stopwatch:
    """One for the process, since torch and CuPy keep memory for every stream that they have seen."""
    return Stopwatch(gpu)
