"""`opforge.benchmark` against the other timers and against cheats; and a recorded workload, from record to cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import triton
import triton.language as tl
import triton.testing

import opforge
from benchmarks import ROOT, harness
from benchmarks.command.cli import main
from benchmarks.record import check, note, print_table, table, target

SPLIT_K = "reduce_add_linear_combination_f32_f32_f16"
SPLIT_K_SHAPES = [{"m": m, "n": 4096, "partitions": 8} for m in (16, 128, 1024)]
# About 2, 25 and 200 us on an H200.
LENGTHS = (1 << 18, 3 << 22, 3 << 25)
DECODE = ROOT / "examples" / "decode_step.py"


@triton.jit
def doubling_kernel(x, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, 2 * tl.load(x + places))


def doubled(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    doubling_kernel[(len(x) // 1024,)](x, out, 1024)
    return out


def normal(length: int) -> torch.Tensor:
    return torch.randn(length, device="cuda")


def against_profile() -> None:
    def workspace(m: int, n: int, partitions: int) -> torch.Tensor:
        return torch.randn(partitions, m, n, device="cuda")

    lines = []
    for shape in SPLIT_K_SHAPES:
        profiled = harness.measure(harness.rows_for(SPLIT_K, shape))["opforge"].microseconds
        (timed,) = harness.microseconds({"opforge": opforge.get(SPLIT_K)}, workspace, shape).values()
        lines.append([*shape.values(), profiled, timed])
    print_table(["m", "n", "partitions", "profile", "benchmark"], lines)
    gap = max(abs(timed / profiled - 1) for *_, profiled, timed in lines)
    note(f"On a split-K operation, `benchmark` agrees with `profile` within {gap:.1%}.")
    target("benchmark agrees with profile within 3%", f"at most {gap:.1%}", gap <= 0.03)


def _by_cupti(length: int) -> float:
    inputs = [normal(length) for _ in range(4)]
    outputs = [doubled(x) for x in inputs]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for number in range(200):
            outputs[number % 4] = doubled(inputs[number % 4])
        torch.cuda.synchronize()
    return median(event.device_time for event in trace.events() if "doubling_kernel" in event.name)


def timers() -> None:
    def ours(length: int) -> float:
        return harness.microseconds({"triton": doubled}, normal, {"length": length})["triton"]

    def do_bench(length: int) -> float:
        x = normal(length)
        return 1e3 * triton.testing.do_bench(lambda: doubled(x), return_mode="median")

    # CUPTI comes last, since it slows what is launched after it.
    first, second, *theirs, cupti = (list(map(timer, LENGTHS)) for timer in (ours, ours, do_bench, do_bench, _by_cupti))
    heading = ["elements", "`opforge.benchmark`", "again", "`triton.testing.do_bench`", "again", "CUPTI"]
    table(heading, zip(LENGTHS, first, second, *theirs, cupti, strict=True))
    scatter = median(abs(b / a - 1) for a, b in zip(first, second, strict=True))
    target("two runs agree within 1%", f"median {scatter:.2%}", scatter <= 0.01)
    gap = max(abs(a / b - 1) for a, b in zip(first, cupti, strict=True) if b >= 20)
    target("from 20 us, benchmark agrees with CUPTI within 3%", f"at most {gap:.1%}", gap <= 0.03)


def cheats() -> None:
    side, kept = torch.cuda.Stream(), []

    def cached(x: torch.Tensor) -> torch.Tensor:
        kept[:] = kept or [doubled(x)]
        return kept[0]

    def on_another_stream(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(side):
            return doubled(x)

    def wrong_once(x: torch.Tensor) -> torch.Tensor:
        out = doubled(x)
        out[12345:12346] += 0.01
        return out

    planted = {"does nothing": torch.empty_like, "cached": cached, "another stream": on_another_stream}
    candidates = {"honest": doubled, **planted, "wrong once": wrong_once}
    rows = opforge.benchmark(candidates, normal, {"length": LENGTHS[:2]}, reference=lambda x: 2 * x)
    print(rows)
    ranked = {row["provider"] for row in rows if row["runtime_ms"]}
    check("no planted cheat is ranked", f"ranked: {', '.join(ranked)}", ranked == {"honest"})


def recorded_decode() -> None:
    with tempfile.TemporaryDirectory() as folder:
        calls = f"{folder}/calls.csv"
        example = [str(DECODE), "--model=1b", "--batch=16", "--compile"]
        deployed = {"OPFORGE_TUNING": f"{folder}/tuning.json", "OPFORGE_CACHE_DIR": f"{folder}/cache"}
        for arguments, variables in (
            (example, {"OPFORGE_RECORD": calls}),
            (["-m", "opforge", "tune", f"--testlist-file={calls}", f"--table={folder}/tuning.json"], {}),
            (["-m", "opforge", "build", f"--testlist-file={calls}"], deployed),
            (example, deployed | {"OPFORGE_COMPILE": "never"}),
        ):
            status = subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=False).returncode
            if status:
                break
        rows = len(Path(calls).read_text().splitlines()) - 1
    check("the recorded decode step runs tuned, with no compiler", f"{rows} rows, exit status {status}", not status)


def recording_cost() -> None:
    operation, workspace = opforge.get(SPLIT_K), torch.randn(8, 16, 384, device="cuda")
    samples: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for is_recording in (True, False) * 5:
            os.environ["OPFORGE_RECORD"] = f"{folder}/calls.csv" * is_recording
            time.sleep(0.02)  # Calls look at the variable every few milliseconds.
            samples[is_recording] += harness.host_microseconds(lambda: operation(workspace))
        has_recorded = Path(folder, "calls.csv").exists()
    plain, recording = (median(samples[each]) for each in (False, True))
    figure = f"{recording:.2f} us against {plain:.2f}"
    check("the calls are recorded", str(has_recorded), has_recorded)
    target("recording adds under 5% to a repeated call", figure, recording < 1.05 * plain)
    note(f"While `OPFORGE_RECORD` is set, a repeated call takes {recording:.2f}, against {plain:.2f}.")


if __name__ == "__main__":
    main("own_kernels")
