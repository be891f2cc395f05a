"""Measuring through the profiler, and the targets that several modules share."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import opforge
from benchmarks import record
from benchmarks.ahead import Job
from benchmarks.record import check, target
from opforge.generator.team import TeamMemory
from opforge.profiler.bench import call_of
from opforge.profiler.floor import Floors
from opforge.profiler.results import BAD, Row
from opforge.profiler.timing import Schedule, timer_for
from opforge.runtime.device import open_device

# NumPy takes seconds over each array that is this large, so only the long form verifies such problems.
SLOW_TO_VERIFY_ELEMENTS = 1 << 25


def rows_for(name: str, arguments: dict[str, Any], peers: Sequence[str] = (), pdl: Sequence[bool] = ()) -> list[Row]:
    """The default configuration and the peers, not yet measured. Arguments that are left out take their defaults."""
    flags = {"configs": "default", "providers": ("opforge", *peers), "pdl": pdl or None}
    return [Row(**row) for row in opforge.profile(name, **arguments, **flags, mode="dry_run")]


def profiled(name: str, arguments: Mapping[str, Any], **flags: Any) -> list[Row]:
    """In this process, since a worker for each problem would take longer to start than to measure it."""
    rows = [Row(**row) for row in opforge.profile(name, **arguments, **flags, in_process=True)]
    for row in rows:
        if row.disposition in (*BAD, "invalid_problem"):
            check(f"{row.label} is right at {row.problem_text}", row.status[:500], False)
    record.keep(rows)
    return rows


def microseconds(
    candidates: Mapping[str, Callable[..., Any]],
    inputs: Callable[..., Any],
    problem: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, float]:
    """By `opforge.benchmark`. One that is wrong or fails is a failed check, and takes NaN."""
    rows = [Row(**row) for row in opforge.benchmark(candidates, inputs, [problem or {}], floor=False, **settings)]
    for row in rows:
        if not row.is_ranked or (row.status != "success" and settings.get("use_cuda_graphs", True)):
            check(f"{row.provider} is right and timed at {row.problem_text}", row.status[:500], False)
    return {row.provider: row.microseconds for row in rows}


def measure(rows: Sequence[Row], floor: bool = False, verify: bool = True) -> dict[str, Row]:
    """By provider; opforge with pdl off is "no_pdl". The long form verifies, whatever `verify` and the size are."""
    verify = record.OPTIONS.verifies_all or (verify and _is_quick_to_verify(rows[0]))
    measured = _profiled_as_listed(rows, floor=floor, verification_enabled=verify)
    for row in measured:
        if row.is_ours and row.disposition == "not_supported":  # Else its NaN could pass for a known miss.
            check(f"{row.label} runs at {row.problem_text}", row.status[:500], False)
    return {"no_pdl" if row.is_ours and not row.pdl else row.provider: row for row in measured}


def jobs(problems: Iterable[Sequence[Row]]) -> list[Job]:
    """Each launches one problem's rows once, which compiles just what `measure` will run."""
    return [
        partial(_profiled_as_listed, rows, profiling_enabled=False, verification_enabled=False) for rows in problems
    ]


def _profiled_as_listed(rows: Sequence[Row], **flags: Any) -> list[Row]:
    return profiled(
        rows[0].operation,
        rows[0].arguments,
        configs=[row.configuration for row in rows if row.is_ours] or None,
        providers=[row.provider for row in rows],
        pdl=[row.pdl for row in rows if row.is_ours] or None,
        **flags,
    )


def _is_quick_to_verify(row: Row) -> bool:
    definition, call = call_of(row)
    arrays = [tensor for tensor in definition.problem(**call).tensors.values() if not isinstance(tensor, TeamMemory)]
    return all(array.size < SLOW_TO_VERIFY_ELEMENTS for array in arrays)


def speedups(results: Iterable[dict[str, Row]], peers: Sequence[str], ours: str = "opforge") -> list[float]:
    """On each problem, over the fastest of these peers that can run it."""
    ratios = []
    for result in results:
        times = [result[peer].microseconds for peer in peers if result[peer].is_ranked]
        ratios.append(min(times) / result[ours].microseconds)
    return ratios


def never_behind(what: str, results: Sequence[dict[str, Row]], peers: Sequence[str]) -> tuple[str, str]:
    """Gives the speed-up over the fastest peer, in the geometric mean and at worst."""
    ratios = speedups(results, peers)
    least = min(ratios)
    where = results[ratios.index(least)]["opforge"].problem_text
    target(f"{what}: never under 0.95x the fastest peer", f"least {least:.3f}x at {where}", least >= 0.95)
    return f"{geometric_mean(ratios):.2f}x", f"{least:.2f}x"


def is_on_h200() -> bool:
    """The card that other libraries' recorded times are from."""
    return "H200" in open_device(0).target.name


def floor_microseconds(read: int, written: int) -> float:
    floors = Floors(timer_for(open_device(0), Schedule()))
    return 1e3 * (floors.milliseconds(read, written, cold=True, pdl=True) or math.nan)


def free_device_bytes() -> int:
    return open_device(0).free_bytes()


def floor_of(row: Row) -> float:
    return (row.floor_ms or math.nan) * 1e3


def beside_the_floor(row: Row) -> list[Any]:
    return [row.microseconds, floor_of(row), f"{row.percent_of_floor or 0:.0f}%"]


def time_and_share(row: Row) -> str:
    return f"{row.microseconds:.2f} ({row.percent_of_floor or 0:.0f}%)"


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))


def reaches_the_floor(what: str, rows: Iterable[Row], percent: int) -> float:
    """Gives the least share."""
    shares = [row.percent_of_floor or 0 for row in rows]
    least = min(shares)
    figure = f"{least:.1f}%" if len(shares) == 1 else f"{least:.1f}% to {max(shares):.1f}%"
    target(f"{what}: {percent}% of the floor", figure, least >= percent)
    return least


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
