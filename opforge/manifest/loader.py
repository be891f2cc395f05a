"""Kernels that are loaded on a device, compiled on first use."""

import math
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import Definition, Plan, Target, render
from opforge.generator.render import Kernel
from opforge.manifest.compilers import compile_for_gpu, compile_for_host
from opforge.runtime.device import Device, Launcher, Operand
from opforge.runtime.locks import freed_on_fork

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

    def build(group: list[Kernel]) -> bytes:
        with _compiler_slots(os.getpid()):
            return compile_for_host(group) if device.is_host else compile_for_gpu(group[0], device.target.arch).code

    groups = _even_groups(missing, _MOST_KERNELS_IN_A_LIBRARY if device.is_host else 1)
    if len(groups) == 1:  # A pool takes no work once the main thread has ended.
        binaries = [build(groups[0])]
    else:
        with ThreadPoolExecutor(core_count()) as pool:
            binaries = list(pool.map(build, groups))
    with _loading:
        for binary, held in zip(binaries, groups, strict=True):
            if any((device, kernel) not in _loaded for kernel in held):
                functions = device.load(binary, [kernel.symbol for kernel in held])
                _loaded.update({(device, kernel): function for kernel, function in zip(held, functions, strict=True)})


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


def launcher(
    device: Device,
    definition: Definition,
    configuration: Any,
    plan: Plan,
    operands: Sequence[Operand],
    pdl: bool | None,
) -> Launcher:
    """One function that runs the whole plan."""
    pdl = uses_pdl(device.target, pdl)
    kernels = plan_kernels(definition, configuration, plan)
    load(device, kernels)
    steps = [
        device.launcher(_loaded[device, kernel], launch, operands, pdl and launch.entry.waits)
        for kernel, launch in zip(kernels, plan.launches, strict=True)
    ]

    def run(addresses: Sequence[int], stream: int) -> None:
        for step in steps:
            step(addresses, stream)

    return steps[0] if len(steps) == 1 else run
