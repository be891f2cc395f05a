"""Runs operations' ragged and misaligned check calls under compute-sanitizer: python -m benchmarks.sanitize NAME..."""

import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import opforge
from benchmarks.record import check
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import open_device, view


def sanitize(names: Sequence[str], tools: Sequence[str] = ("memcheck", "racecheck")) -> bool:
    """Each is an operation's name, or a file whose GPU tests to run. Gives whether all are clean."""

    def run(tool: str, name: str) -> subprocess.CompletedProcess[str]:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        module = ["pytest", "-q", "-m", "gpu"] if name.endswith(".py") else ["benchmarks.sanitize", "--launch"]
        command += [sys.executable, "-m", *module, name]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    runs = list(product(tools, names))
    with ThreadPoolExecutor(loader.core_count()) as pool:
        finished = list(pool.map(lambda pair: run(*pair), runs))
    for (tool, name), done in zip(runs, finished, strict=True):
        said = (done.stdout + done.stderr)[-1500:] if done.returncode else " ".join(done.stdout.splitlines()[-2:])
        check(f"{tool} is clean on {name}", said.replace("========= ", ""), done.returncode == 0)
    return not any(done.returncode for done in finished)


def launch(name: str) -> None:
    """NumPy arrays each get a device allocation that ends where they do, so that any overrun shows."""
    op, launches = opforge.get(name), 0
    definition = definition_of(op)
    loader.load(open_device(0), Selection(definition, op.configurations).kernels)
    for call in definition.check_calls():
        host = Workspace(open_device(None), definition, call)
        arrays = {name: view(slots.tensor, slots.address(0)) for name, slots in host.slots.items()}
        if team := call.get("team"):
            arrays["team"] = opforge.Team.local(team.ranks, buffer_bytes=team.buffer_bytes)
        for configuration in op.configurations:
            if definition.refusal(configuration, host.problem) is None:
                op(**{**call, **arrays}, config=configuration)
                launches += 1
    print(f"{launches} calls,")


if __name__ == "__main__":
    if sys.argv[1] == "--launch":
        launch(sys.argv[2])
    else:
        sys.exit(0 if sanitize(sys.argv[1:]) else 1)
