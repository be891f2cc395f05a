"""A problem's floor: the best time of plain kernels that read and write as many bytes."""

from opforge.profiler.inputs import Distribution
from opforge.profiler.runners import kernel_runner
from opforge.profiler.streaming import STREAM, load_streaming_kernels
from opforge.profiler.timing import Timer
from opforge.profiler.workspace import Workspace

# Wide, so that these kernels move bits as varied as real data's.
_DATA = Distribution("uniform", {"min": -2e9, "max": 2e9})


class Floors:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self._measured: dict[tuple[int, int, bool, bool], float] = {}

    def milliseconds(self, read: int, written: int, cold: bool, pdl: bool) -> float | None:
        if self.timer.device.is_host or not written:
            return None
        key = read, written, cold, pdl
        if key not in self._measured:
            self._measured[key] = self._measure(*key)
        return self._measured[key]

    def _measure(self, read: int, written: int, cold: bool, pdl: bool) -> float:
        device, nbytes = self.timer.device, read + written
        load_streaming_kernels(device, STREAM.configurations)
        copies = self.timer.copies(nbytes) if cold else 1
        workspace = Workspace(device, STREAM, STREAM.example(read, written), copies, _DATA)
        runners = [kernel_runner(workspace, STREAM, each, pdl) for each in STREAM.configurations]
        return min(self.timer.time(run, copies, nbytes, cold).runtime_ms for run in runners)
