"""Kernels that are loaded on a device, compiled on first use."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import Definition, Plan, Target, render
from opforge.generator.render import Kernel
from opforge.manifest.compilers import cached_for_host, compile_for_gpu, compile_for_host
from opforge.runtime.device import Device, Launcher
from opforge.runtime.locks import freed_on_fork

_Binaries = list[tuple[bytes, list[Kernel]]]

_loaded: dict[tuple[Device, Kernel], Any] = {}
_loading = freed_on_fork(threading.Lock())
# A library has a fixed cost of about one kernel's. More than this are shared out among the cores.
_MOST_KERNELS_IN_A_LIBRARY = 16


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def load(device: Device, kernels: Iterable[Kernel]) -> None:
    """Asking for several kernels at once is quicker than asking for each."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if (device, kernel) not in _loaded]
    if not missing:
        return
    binaries = host_libraries(missing) if device.is_host else _cubins(missing, device.target.arch)
    with _loading:
        for binary, held in binaries:
            if any((device, kernel) not in _loaded for kernel in held):
                functions = device.load(binary, [kernel.symbol for kernel in held])
                _loaded.update({(device, kernel): function for kernel, function in zip(held, functions, strict=True)})


def host_libraries(kernels: Sequence[Kernel]) -> _Binaries:
    found: dict[bytes | None, list[Kernel]] = {}
    for kernel in kernels:
        found.setdefault(cached_for_host(kernel), []).append(kernel)
    cached = [(library, held) for library, held in found.items() if library]
    groups = _even_groups(found[None], _MOST_KERNELS_IN_A_LIBRARY) if None in found else []
    return cached + _built(compile_for_host, groups)


def _cubins(kernels: Sequence[Kernel], arch: int) -> _Binaries:
    return _built(lambda group: compile_for_gpu(group[0], arch).code, [[kernel] for kernel in kernels])


def _built(compile_group: Callable[[list[Kernel]], bytes], groups: list[list[Kernel]]) -> _Binaries:
    def build(group: list[Kernel]) -> tuple[bytes, list[Kernel]]:
        with _compiler_slots(os.getpid()):
            return compile_group(group), group

    if len(groups) <= 1:  # A pool takes no work once the main thread has ended.
        return list(map(build, groups))
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(build, groups))


@cache
def _compiler_slots(process: int) -> threading.Semaphore:
    """A compiler to a core, however many threads are loading. A forked child starts with every slot free."""
    return threading.Semaphore(core_count())


def _even_groups(kernels: list[Kernel], most: int) -> list[list[Kernel]]:
    count = math.ceil(len(kernels) / most)
    size = math.ceil(len(kernels) / count)
    return [kernels[start : start + size] for start in range(0, len(kernels), size)]


def plan_kernels(definition: Definition, configuration: Any, plan: Plan) -> list[Kernel]:
    return [render.kernel(definition, configuration, launch.entry) for launch in plan.launches]


def uses_pdl(target: Target, pdl: bool | None) -> bool:
    if pdl and target.arch < 90:
        raise ArgumentError(f"pdl=True needs sm_90 or later, and {target.name} is sm_{target.arch}")
    return target.arch >= 90 if pdl is None else pdl


def launchers(device: Device, definition: Definition, configuration: Any, plan: Plan, pdl: bool) -> list[Launcher]:
    """One for each of the plan's launches."""
    kernels = plan_kernels(definition, configuration, plan)
    load(device, kernels)
    return [
        device.launcher(_loaded[device, kernel], launch, pdl and launch.entry.waits)
        for kernel, launch in zip(kernels, plan.launches, strict=True)
    ]
