"""Building and checking with no GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from opforge.errors import CompileError, DeviceError
from opforge.generator import Definition, render
from opforge.generator.render import Kernel
from opforge.manifest import loader
from opforge.manifest.compilers import compile_for_gpu
from opforge.profiler.runners import kernel_runner
from opforge.profiler.verify import find_fault
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import Device


class Selection(NamedTuple):
    definition: Definition
    configurations: Sequence[Any]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for c in self.configurations for kernel in render.kernels(self.definition, c)]

    def kernels_of_entry(self, name: str) -> list[Kernel]:
        entries = [(c, self.definition.entry_named(c, name)) for c in self.configurations]
        return [render.kernel(self.definition, c, entry) for c, entry in entries if entry]


def compile_all(kernels: Sequence[Kernel], archs: Sequence[int]) -> Iterator[list[str]]:
    """The faults of each kernel on each architecture, compiled in parallel."""

    def faults(kernel: Kernel, arch: int) -> list[str]:
        try:
            spilled = compile_for_gpu(kernel, arch).spilled_bytes
        except CompileError as error:
            return [str(error)]
        return [f"{kernel.symbol} spills {spilled} bytes on sm_{arch}"] if spilled else []

    yield from _in_parallel(faults, [(kernel, arch) for arch in archs for kernel in kernels])


def run_all(device: Device, selections: Sequence[Selection]) -> Iterator[list[str]]:
    """The faults of each selection on its family's check calls."""
    yield from _in_parallel(run_checks, [(device, selection) for selection in selections])


def run_checks(device: Device, selection: Selection) -> list[str]:
    definition, configurations = selection
    try:
        loader.load(device, selection.kernels)
    except CompileError as error:
        return [str(error)]
    faults, runs = [], Counter[Any]()
    for number, call in enumerate(definition.check_calls(), 1):
        workspace = Workspace(device, definition, call)
        for configuration in configurations:
            if definition.refusal(configuration, workspace.problem) is None:
                runs[configuration] += 1
                try:
                    workspace.reset_outputs()
                    kernel_runner(workspace, definition, configuration, None)([0], 0)
                    device.synchronize()
                    fault = find_fault(workspace)
                except DeviceError as error:
                    fault = str(error)
                faults += [f"{definition.name} {configuration}, check call {number}: {fault}"] if fault else []
    return faults + [f"{definition.name} {c} can run none of the check calls" for c in configurations if not runs[c]]


def _in_parallel(function: Any, calls: list[tuple[Any, ...]]) -> Iterator[list[str]]:
    pool = ThreadPoolExecutor(loader.core_count())
    try:
        yield from pool.map(lambda arguments: function(*arguments), calls)
    finally:
        pool.shutdown(cancel_futures=True)
