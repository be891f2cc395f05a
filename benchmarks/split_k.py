"""Split-K against CUTLASS, torch and torch.compile: bits, speed, memory and the sanitizer."""

import os
import subprocess
import sys
import tempfile
from statistics import geometric_mean
from typing import Any

import torch

import opforge
from benchmarks import harness, inductor
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import beside_the_floor, rows_for, shape_text
from benchmarks.record import OPTIONS, check, note, print_table, table, target
from benchmarks.sanitize import sanitize
from benchmarks.shapes import SUITE, random_shapes
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, compile_all
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

PLAIN = "reduce_add_linear_combination_"
EXTENTS = ("m", "n", "partitions")
PEERS = ("cutlass", "torch", "torch_compile")
TITLES = {"cutlass": "CUTLASS", "torch": "torch", "torch_compile": "torch.compile"}
OTHER_TYPES = ("f32_f32_f32", "f32_f32_bf16", "f16_f16_f16", "f64_f64_f64", "cf32_cf32_cf32")
SHALLOW_PROBLEMS = (
    ("bf16_f32_bf16", 4096, 4096, 1),
    ("bf16_f32_bf16", 2752, 4096, 2),
    ("bf16_f32_bf16", 8192, 7168, 2),
    ("f16_f32_f32", 2752, 4096, 1),
    ("f32_f32_bf16", 2752, 4096, 1),
    ("swiglu_bf16_f32_bf16", 2752, 8192, 1),
    ("swiglu_f16_f32_f16", 1664, 8192, 2),
    ("swiglu_bf16_f32_bf16", 8192, 28672, 1),
)
FIRST_CALL = """
import time, torch
w = torch.ones(8, 16, 384, device="cuda"); torch.cuda.synchronize(); start = time.perf_counter()
import opforge
opforge.split_k_reduce(w, out_dtype="f16"); torch.cuda.synchronize(); print(time.perf_counter() - start)
"""


def bits() -> None:
    tests = ["tests/test_cutlass.py", "tests/test_split_k.py", "-k", "every_configuration", "-m", "gpu", "-n", "6"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], capture_output=True, text=True, check=False)
    summary = done.stdout.splitlines()[-1]
    check(
        "every configuration gives CUTLASS's and NumPy's bits", summary, not done.returncode and "skip" not in summary
    )


def _suite_problems() -> list[list[Row]]:
    return [rows_for(PLAIN + "f32_f32_f16", shape, PEERS, pdl=(True, False)) for shape in SUITE]


@compiles_ahead(lambda: inductor.jobs(_suite_problems()))
def suite() -> None:
    results = [inductor.measure(rows, floor=True) for rows in _suite_problems()]
    table(*_table_of(results, TITLES | {"no_pdl": "opforge, no pdl", "opforge": "opforge"}))
    lines = []
    for ours, pdl, least in (("opforge", "on", 2.0), ("no_pdl", "off", 1.8)):
        ratios = harness.speedups(results, ["cutlass"], ours)
        mean = geometric_mean(ratios)
        target(f"at least {least}x CUTLASS, pdl {pdl}", f"{mean:.3f}x", mean >= least)
        lines.append([f"CUTLASS, with pdl {pdl}", f"{mean:.2f}x", f"{min(ratios):.2f}x"])
    lines.append(["the fastest peer on each shape", *harness.never_behind("the suite", results, PEERS)])
    table(["against", "geometric mean", "worst shape"], lines)


def _random_problems() -> list[list[Row]]:
    return [rows_for(PLAIN + "f32_f32_f16", shape, PEERS) for shape in random_shapes(20, OPTIONS.seed)]


@compiles_ahead(lambda: inductor.jobs(_random_problems()))
def random() -> None:
    results = [inductor.measure(rows, floor=True) for rows in _random_problems()]
    print_table(*_table_of(results, TITLES | {"opforge": "opforge"}))
    mean, worst = harness.never_behind("random shapes", results, PEERS)
    note(f"On 20 random shapes with odd partition counts, it is {mean} the fastest peer, and {worst} at worst.")


def _table_of(results: list[dict[str, Row]], titles: dict[str, str]) -> tuple[list[str], list[list[Any]]]:
    lines = []
    for result in results:
        ours = result["opforge"]
        times = [result[column].microseconds for column in titles]
        lines.append([*(ours.arguments[extent] for extent in EXTENTS), *times, harness.floor_of(ours)])
    return [*EXTENTS, *titles.values(), "floor"], lines


def _other_problems(types: str) -> list[list[Row]]:
    return [rows_for(PLAIN + types, shape, ["cutlass"]) for shape in SUITE]


@compiles_ahead(lambda: harness.jobs(rows for types in OTHER_TYPES for rows in _other_problems(types)))
def others() -> None:
    lines = []
    for types in OTHER_TYPES:
        results = [harness.measure(rows) for rows in _other_problems(types)]
        lines.append([types, *harness.never_behind(types, results, ["cutlass"])])
    table(["against CUTLASS, in", "geometric mean", "worst shape"], lines)


def shallow() -> None:
    """One or two partitions, from 64 MB of traffic. The tests verify these kernels; here NumPy would take minutes."""
    lines, defaults = [], []
    for name, m, n, partitions in SHALLOW_PROBLEMS:
        problem, rivals = {"m": m, "n": n, "partitions": partitions}, "default,shallow,registers*_r1_d4"
        rows = harness.profiled(PLAIN + name, problem, configs=rivals, verification_enabled=False)
        default = next(row for row in rows if row.is_default)
        best = min((row for row in rows if row.is_ranked), key=lambda row: row.microseconds)
        defaults.append(default)
        lines.append([name, m, n, partitions, *beside_the_floor(default), best.configuration, best.microseconds])
    print_table(["operation", *EXTENTS, "default", "floor", "share", "best configuration", "its time"], lines)
    least = harness.reaches_the_floor("one or two partitions", defaults, 90)
    swiglu = defaults[-1]
    note(
        f"With one or two partitions, from 64 MB, it reaches at least {least:.0f}% of the floor: `swiglu` on one bf16 "
        f"partition of {shape_text(SHALLOW_PROBLEMS[-1][1:3])} takes {swiglu.microseconds:.1f}, and the floor "
        f"{harness.floor_of(swiglu):.1f}."
    )


def costs() -> None:
    op, gpu = opforge.get(PLAIN + "f32_f32_f32"), open_device(0)
    w = torch.randn(8, 4096, 4096, device="cuda")
    extra = harness.extra_device_bytes(lambda: op(w))
    target("no device memory beyond the output", f"{extra} bytes", extra == 0)

    with tempfile.TemporaryDirectory() as folder:
        seconds = float(
            subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=os.environ | {"OPFORGE_CACHE_DIR": folder})
        )
    target("import and first call with an empty cache under 2 s", f"{seconds:.2f} s", seconds < 2)
    note(f"Importing opforge and making a first call with an empty cache takes {seconds:.1f} s.")

    definitions = [definition_of(op) for op in opforge.find(PLAIN) if op.kind == "split_k" and definition_of(op).core]
    kernels = [kernel for d in definitions for kernel in Selection(d, d.configurations).kernels]
    faults = [outcome for (outcome,) in compile_all([(k, gpu.target.arch) for k in kernels]) if outcome.faults]
    target("no register spills", f"{len(faults)} of {len(kernels)} kernels spill", not faults)


def sanitizer() -> None:
    sanitize([PLAIN + types for types in ("f32_f32_f16", "bf16_f32_f32", "cf64_cf64_cf64")])


if __name__ == "__main__":
    main("split_k")
