"""Building and checking with no GPU."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from opforge.errors import CompileError, DeviceError
from opforge.generator import Definition, render
from opforge.generator.render import Kernel
from opforge.manifest import loader
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.registry import MANIFEST
from opforge.profiler.runners import kernel_runner
from opforge.profiler.sinks import JunitFile, junit_path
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


class Outcome(NamedTuple):
    """Of one step, for one configuration."""

    operation: str
    configuration: str
    step: str
    faults: list[str]


def compile_all(kernels: Sequence[tuple[Kernel, int]], *, allows_spills: bool = False) -> Iterator[list[Outcome]]:
    """Each kernel for its architecture, in parallel."""

    def outcome(kernel: Kernel, arch: int) -> list[Outcome]:
        try:
            spilled = compile_for_gpu(kernel, arch).spilled_bytes
            faults = [f"{kernel.symbol} spills {spilled} bytes on sm_{arch}"] if spilled and not allows_spills else []
        except CompileError as error:
            faults = [str(error)]
        return [Outcome(kernel.operation, kernel.configuration, f"compiles for sm_{arch}", faults)]

    yield from _in_parallel(outcome, list(kernels))


def run_all(device: Device, selections: Sequence[Selection]) -> Iterator[list[Outcome]]:
    """Each selection on its family's check calls."""
    yield from _in_parallel(_run_each, [(device, selection) for selection in selections])


def run_checks(device: Device, selection: Selection) -> list[str]:
    return list(dict.fromkeys(fault for outcome in _run_each(device, selection) for fault in outcome.faults))


def _run_each(device: Device, selection: Selection) -> list[Outcome]:
    definition, configurations = selection
    outcomes = {c: Outcome(definition.name, str(c), "matches NumPy on the emulator", []) for c in configurations}
    try:
        loader.load(device, selection.kernels)
    except CompileError as error:
        return [outcome._replace(faults=[str(error)]) for outcome in outcomes.values()]
    never_ran = set(configurations)
    for number, call in enumerate(definition.check_calls(), 1):
        workspace = Workspace(device, definition, call)
        for configuration in configurations:
            if definition.refusal(configuration, workspace.problem) is None:
                never_ran.discard(configuration)
                if fault := _fault(workspace, configuration):
                    outcomes[configuration].faults.append(
                        f"{definition.name} {configuration}, check call {number}: {fault}"
                    )
    for configuration in never_ran:
        outcomes[configuration].faults.append(f"{definition.name} {configuration} can run none of the check calls")
    return list(outcomes.values())


def _fault(workspace: Workspace, configuration: Any) -> str | None:
    try:
        workspace.reset_outputs()
        kernel_runner(workspace, workspace.definition, configuration, None)([0], 0)
        workspace.device.synchronize()
        return find_fault(workspace)
    except DeviceError as error:
        return str(error)


def write_junit(base: str, outcomes: Iterable[Outcome]) -> None:
    """A file for each family, with a test case for each configuration and step."""
    faults: dict[tuple[str, str, str], list[str]] = {}
    for operation, configuration, step, found in outcomes:
        faults.setdefault((operation, configuration, step), []).extend(found)
    files: dict[str, JunitFile] = {}
    for (operation, configuration, step), found in faults.items():
        kind = MANIFEST.get(operation).kind
        file = files.get(kind) or files.setdefault(kind, JunitFile(junit_path(base, kind), kind, {}))
        file.add_case(operation, f"{configuration} {step}", "incorrect" if found else "passed", "\n".join(found))
    for file in files.values():
        file.finish()


def _in_parallel(function: Any, calls: list[tuple[Any, ...]]) -> Iterator[list[Outcome]]:
    pool = ThreadPoolExecutor(loader.core_count())
    try:
        yield from pool.map(lambda arguments: function(*arguments), calls)
    finally:
        pool.shutdown(cancel_futures=True)
