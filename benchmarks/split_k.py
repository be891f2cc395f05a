"""Split-K against CUTLASS, torch and torch.compile: bits, speed, memory and the sanitizer."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from statistics import geometric_mean

import opforge
from benchmarks import harness
from benchmarks.harness import beside_the_floor, measure, rows_for, table, target
from benchmarks.shapes import SUITE, random_shapes
from opforge.manifest.operation import definition_of
from opforge.profiler.bench import Bench, Settings
from opforge.profiler.check import Selection, compile_all
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

PLAIN = "reduce_add_linear_combination_"
PEERS = ("cutlass", "torch", "torch_compile")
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
    target(
        "every configuration gives CUTLASS's and NumPy's bits", summary, not done.returncode and "skip" not in summary
    )


def against_peers() -> None:
    name = PLAIN + "f32_f32_f16"
    suite = [rows_for(name, shape, PEERS, pdl=(True, False)) for shape in SUITE]
    others = [rows_for(name, shape, PEERS) for shape in random_shapes(20, harness.OPTIONS.seed)]
    harness.fill_torch_compile_cache(row for rows in suite + others for row in rows)
    results = [measure(rows, floor=True) for rows in suite]
    _print(results, (*PEERS, "no_pdl", "opforge"))
    for key, least in (("no_pdl", 1.8), ("opforge", 2.0)):
        mean = geometric_mean(r["cutlass"].microseconds / r[key].microseconds for r in results)
        target(f"at least {least}x CUTLASS, pdl {'off' if key == 'no_pdl' else 'on'}", f"{mean:.3f}x", mean >= least)
    harness.never_behind("the suite", results, PEERS)
    results = [measure(rows, floor=True) for rows in others]
    _print(results, (*PEERS, "opforge"))
    harness.never_behind("random shapes", results, PEERS)


def other_operations() -> None:
    for types in ("f32_f32_f32", "f32_f32_bf16", "f16_f16_f16", "f64_f64_f64", "cf32_cf32_cf32"):
        harness.never_behind(types, [measure(rows_for(PLAIN + types, shape, ["cutlass"])) for shape in SUITE], PEERS)


def shallow() -> None:
    """One or two partitions, from 64 MB of traffic. The tests verify these kernels; here NumPy would take minutes."""
    gpu = open_device(0)
    bench = Bench(gpu, Settings(verify=False))
    lines, defaults = [], []
    for name, m, n, partitions in SHALLOW_PROBLEMS:
        (default,) = rows_for(PLAIN + name, {"m": m, "n": n, "partitions": partitions})
        offered = map(str, opforge.get(PLAIN + name).configurations)
        rivals = [each for each in offered if re.fullmatch(r"shallow.*|registers.*_r1_d4", each)]
        rows = [replace(default, configuration=each) for each in dict.fromkeys([default.configuration, *rivals])]
        default, *others = bench.measure(rows)
        if default.runtime_ms is None:
            target(f"{name} runs at {default.problem_text}", default.status[:500], False)
            continue
        best = min((row for row in (default, *others) if row.runtime_ms), key=lambda row: row.microseconds)
        defaults.append(default)
        lines.append([name, m, n, partitions, *beside_the_floor(default), best.configuration, best.microseconds])
    table(["operation", "m", "n", "partitions", "default", "floor", "share", "best configuration", "its time"], lines)
    if defaults:
        harness.reaches_the_floor("one or two partitions", defaults, 90)


def _print(results: list[dict[str, Row]], columns: tuple[str, ...]) -> None:
    lines = [
        [*list(ours.arguments.values())[:3], *(r[c].microseconds for c in columns), (ours.floor_ms or 0) * 1e3]
        for r in results
        for ours in [r["opforge"]]
    ]
    table(["m", "n", "partitions", *columns, "floor"], lines)


def costs() -> None:
    import torch

    op, gpu = opforge.get(PLAIN + "f32_f32_f32"), open_device(0)
    w = torch.randn(8, 4096, 4096, device="cuda")
    extra = harness.extra_device_bytes(lambda: op(w))
    target("no device memory beyond the output", f"{extra} bytes", extra == 0)

    with tempfile.TemporaryDirectory() as folder:
        seconds = float(
            subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=os.environ | {"OPFORGE_CACHE_DIR": folder})
        )
    target("import and first call with an empty cache under 2 s", f"{seconds:.2f} s", seconds < 2)

    definitions = [definition_of(op) for op in opforge.find(PLAIN) if op.kind == "split_k" and definition_of(op).core]
    kernels = [kernel for d in definitions for kernel in Selection(d, d.configurations).kernels]
    faults = [fault for found in compile_all(kernels, [gpu.target.arch]) for fault in found]
    target("no register spills", f"{len(faults)} of {len(kernels)} kernels spill", not faults)


def sanitizer() -> None:
    from benchmarks.sanitize import sanitize

    sanitize([PLAIN + types for types in ("f32_f32_f16", "bf16_f32_f32", "cf64_cf64_cf64")])


if __name__ == "__main__":
    parts = {"costs": costs, "bits": bits, "peers": against_peers, "others": other_operations}
    harness.main(__doc__, parts | {"shallow": shallow, "sanitizer": sanitizer})
