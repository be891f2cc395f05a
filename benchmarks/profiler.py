"""The profiler itself: repeatability, agreement with CUPTI, and its own cost."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import opforge
from benchmarks import harness
from benchmarks.command.cli import main
from benchmarks.record import target
from benchmarks.shapes import SUITE
from opforge.profiler.compare import compare
from opforge.profiler.results import Row, read_results

NAME = "reduce_add_linear_combination_f32_f32_f16"


class Sweeps:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)

    def run(self, label: str, shapes: Sequence[dict[str, int]], *flags: str, cache: str = "") -> list[Row]:
        """Runs the real command, and notes its seconds and the peak memory of its largest process."""
        testlist, results = self.folder / f"{label}.csv", self.folder / f"{label}.jsonl"
        testlist.write_text(
            "operation,m,n,partitions\n" + "".join(f"{NAME},{s['m']},{s['n']},{s['partitions']}\n" for s in shapes)
        )
        command = [sys.executable, "-m", "opforge", "profile", f"--testlist-file={testlist}", f"--json={results}"]
        start = time.monotonic()
        process = subprocess.Popen(
            [*command, "--verbose=false", *flags], env=os.environ | ({"OPFORGE_CACHE_DIR": cache} if cache else {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        self.seconds, self.peak_bytes = time.monotonic() - start, usage.ru_maxrss << 10
        testlist.unlink()
        if status:
            raise RuntimeError(f"the sweep {label} failed")
        return read_results([results])


def repeatability() -> None:
    sweeps = Sweeps()
    with tempfile.TemporaryDirectory() as empty:
        first = sweeps.run("first", SUITE, cache=empty)
    passed = sum(row.disposition == "passed" for row in first)
    target(
        "the suite in every configuration, from an empty cache, under 60 s",
        f"{passed} rows in {sweeps.seconds:.0f} s",
        sweeps.seconds < 60,
    )
    largest = max(row.bytes for row in first)
    target(
        "host memory within 3 times the largest problem",
        f"{sweeps.peak_bytes / largest:.1f} times",
        sweeps.peak_bytes < 3 * largest,
    )

    comparisons, _ = compare(first, sweeps.run("second", SUITE), 0.03)
    differences = sorted(abs(comparison.change) for comparison in comparisons)
    target(
        "the same sweep twice differs by under 1%",
        f"median {median(differences):.2%}, most {differences[-1]:.1%}",
        median(differences) < 0.01,
    )
    slower = sum(comparison.verdict == "slower" for comparison in comparisons)
    target("compare finds no regression between them", f"{slower} of {len(comparisons)} rows", not slower)

    large = [shape for shape in SUITE if shape["m"] * shape["n"] * shape["partitions"] > 2**24]
    planted = sweeps.run(
        "planted", large, "--configs=default", f"--plugin={Path(__file__).with_name('planted_slowdown.py')}"
    )
    comparisons, _ = compare(first, planted, 0.03)
    found = ", ".join(f"{comparison.change:+.1%} {comparison.verdict}" for comparison in comparisons)
    target(
        "compare finds a planted 5% slowdown", found, all(comparison.verdict == "slower" for comparison in comparisons)
    )

    fastest = max(
        row.bytes / min(row.runtime_ms, row.floor_ms) / 1e6 for row in first if row.runtime_ms and row.floor_ms
    )
    peak = first[0].environment["peak_gb_per_s"]
    target("no cold figure passes the memory's peak rate", f"{fastest:.0f} GB/s of {peak}", fastest < peak)


def cupti() -> None:
    import torch
    from torch.profiler import ProfilerActivity, profile

    for shape in ({"m": 1024, "n": 4096, "partitions": 6}, *SUITE[-2:]):
        row = harness.measure(harness.rows_for(NAME, shape, pdl=[False]))["no_pdl"]
        inputs = [torch.randn(shape["partitions"], shape["m"], shape["n"], device="cuda") for _ in range(2)]
        launches = [opforge.get(NAME).bind(w, pdl=False) for w in inputs]
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for launch in launches * 50:
                launch()
            torch.cuda.synchronize()
        theirs = median(event.device_time for event in trace.events() if event.name.startswith(NAME))
        gap = row.microseconds / theirs - 1
        target(
            f"within 5% of CUPTI at {harness.shape_text(shape.values())}",
            f"{row.microseconds:.2f} us against {theirs:.2f}",
            abs(gap) < 0.05,
        )


def scaling() -> None:
    sweeps = Sweeps()
    sweeps.run("gigabyte", [{"m": 4096, "n": 4096, "partitions": 15}], "--configs=default", "--profiling-enabled=false")
    target("verifying 1 GB takes seconds", f"{sweeps.seconds:.1f} s, start-up included", sweeps.seconds < 15)
    seconds = []
    for count in (1, 3, 21):
        sweeps.run("scaling", [{"m": 500 + m, "n": 1024, "partitions": 8} for m in range(count)])
        seconds.append(sweeps.seconds)
    ratio = (seconds[2] - seconds[0]) / (seconds[1] - seconds[0])
    target("ten times the rows take about ten times as long", f"{ratio:.1f} times, start-up apart", ratio < 15)


if __name__ == "__main__":
    main("profiler")
