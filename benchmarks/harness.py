"""What the benchmarks share: measuring through the profiler, and keeping score."""

import argparse
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import opforge
from opforge.manifest.call import device_for_host_arrays
from opforge.manifest.loader import core_count
from opforge.profiler.bench import Bench, Settings, call_of
from opforge.profiler.results import BAD, HEADER, Row
from opforge.profiler.runners import library_runner
from opforge.profiler.space import Job
from opforge.profiler.sweep import Candidates
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import open_device

OPTIONS = argparse.Namespace(seed=1, json=None)
_missed: list[str] = []


def target(claim: str, figure: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {figure}", flush=True)
    _missed.extend([] if met else [claim])


def finish() -> None:
    print(f"\nOn {device_for_host_arrays().target.name}: {len(_missed)} targets missed.")
    sys.exit(1 if _missed else 0)


def main(description: str | None, parts: Mapping[str, Callable[[], None]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default=",".join(parts), help="the parts to run; all are %(default)s")
    parser.add_argument("--seed", type=int, default=OPTIONS.seed, help="for random shapes")
    parser.add_argument("--json", type=Path, help="a file to keep every measured row in, for `opforge report`")
    parser.parse_args(namespace=OPTIONS)
    if unknown := set(OPTIONS.only.split(",")) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    if OPTIONS.json:
        OPTIONS.json.write_text(HEADER)
    for name in OPTIONS.only.split(","):
        parts[name]()
    finish()


def table(heading: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    print()
    for line in (heading, ["--:"] * len(heading), *lines):
        cells = (("-" if cell != cell else f"{cell:.2f}") if isinstance(cell, float) else str(cell) for cell in line)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


@cache
def bench(floor: bool, verify: bool = True) -> Bench:
    return Bench(open_device(0), Settings(floor=floor, verify=verify))


def rows_for(name: str, arguments: dict[str, Any], peers: Sequence[str] = (), pdl: Sequence[bool] = ()) -> list[Row]:
    """The default configuration and the peers; arguments that are left out take their flags' defaults."""
    from opforge.manifest.registry import families
    from opforge.profiler.space import parse_values

    operation = opforge.get(name)
    defaults = {flag.name: parse_values(flag, flag.default)[0] for flag in families()[operation.kind].flags}
    candidates = Candidates(("opforge", *peers), ["default"], pdl=pdl)
    return candidates.rows(Job(0, operation, defaults | arguments), open_device(0).target)


def measure(rows: Sequence[Row], floor: bool = False, verify: bool = True) -> dict[str, Row]:
    """By provider; opforge with pdl off is "no_pdl"."""
    measured = {}
    for row in bench(floor, verify).measure(rows):
        if row.disposition in (*BAD, "invalid_problem"):
            target(f"{row.label} is right at {row.problem_text}", row.status[:500], False)
        measured["no_pdl" if row.provider == "opforge" and not row.pdl else row.provider] = row
    if OPTIONS.json:
        with OPTIONS.json.open("a") as file:
            file.writelines(row.line() for row in measured.values())
    return measured


def never_behind(what: str, results: list[dict[str, Row]], peers: Sequence[str]) -> None:
    ratios = {
        r["opforge"].problem_text: min(r[p].microseconds for p in peers if p in r and r[p].is_ranked)
        / r["opforge"].microseconds
        for r in results
    }
    worst = min(ratios, key=ratios.__getitem__)
    figure = f"least {ratios[worst]:.3f}x at {worst}; geometric mean {geometric_mean(ratios.values()):.2f}x"
    target(f"{what}: never under 0.95x the fastest peer", figure, ratios[worst] >= 0.95)


def floor_microseconds(read: int, written: int) -> float:
    return 1e3 * (bench(True)._floor(read, written, "cold", pdl=True) or math.nan)


def free_device_bytes() -> int:
    return open_device(0).free_bytes()


def beside_the_floor(row: Row) -> list[Any]:
    return [row.microseconds, (row.floor_ms or math.nan) * 1e3, f"{row.percent_of_floor or 0:.0f}%"]


def reaches_the_floor(what: str, rows: Iterable[Row], percent: int) -> None:
    least = min(rows, key=lambda row: row.percent_of_floor or 0)
    share = least.percent_of_floor or 0
    target(f"{what}: {percent}% of the floor", f"least {share:.1f}% at {least.problem_text}", share >= percent)


def host_microseconds(*calls: Callable[[], Any]) -> list[float]:
    """Each call's median host time, in bursts that take turns and are too short to fill the launch queue."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(41):
        for call, taken in zip(calls, samples, strict=True):
            open_device(0).synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            taken.append((time.perf_counter() - start) / 200 * 1e6)
    return [sorted(taken)[20] for taken in samples]


def extra_device_bytes(call: Callable[[], Any]) -> int:
    """What a call takes from torch's allocator and from the driver, beyond what it returns."""
    import torch

    call()
    torch.cuda.reset_peak_memory_stats()
    free, returned = open_device(0).free_bytes(), call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del returned
    return extra + free - open_device(0).free_bytes()


def fill_torch_compile_cache(rows: Iterable[Row]) -> None:
    """Compiles Triton kernels in parallel. Their tuning is dropped, to be done again with the GPU to itself."""
    wanted = [row for row in rows if row.provider == "torch_compile"]
    if not wanted:
        return
    with multiprocessing.get_context("spawn").Pool(max(1, min(core_count() - 2, len(wanted))), forget_tuning) as pool:
        pool.map(_compile, wanted, chunksize=1)


def forget_tuning() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    def save(*arguments: Any, **keywords: Any) -> None:
        """Under this name, since compiled graphs pickle a reference to it."""

    AutotuneCache.save = save


def _compile(row: Row) -> None:
    import torch

    definition, call = call_of(row)
    workspace = Workspace(open_device(0), definition, call)
    library_runner(workspace, row.provider, definition.peer(row.provider))([0], torch.cuda.Stream().cuda_stream)
    torch.cuda.synchronize()
