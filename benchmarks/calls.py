"""The host's time for a call: repeated, with new sizes and scalars, inside torch.compile, and over a long run."""

import ctypes
import gc
import itertools
import logging
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch

import opforge
from benchmarks import harness
from benchmarks.command.cli import main
from benchmarks.harness import host_microseconds
from benchmarks.record import OPTIONS, check, note, print_table, table, target

SPLIT_K = "reduce_add_linear_combination_f32_f32_f32"
MOST_TOKENS, WIDTH = 16384, 1024
TIMED_CALLS = 41 * 200
LONG_RUN, DRAWN_PROBLEMS = 100_000, 20_000


def repeated() -> None:
    op = opforge.get(SPLIT_K)
    w, d = torch.randn(8, 16, 384, device="cuda"), torch.empty(16, 384, device="cuda")
    x = torch.randn(16, 384, device="cuda").bfloat16()
    lines = []
    for state in ("one shape", "several shapes"):
        ours, theirs, allocating, torch_allocating, bound = host_microseconds(
            lambda: op(w, out=d),
            lambda: torch.sum(w, 0, out=d),
            lambda: op(w),
            lambda: torch.sum(w, 0),
            op.bind(w, out=d),
        )
        lines.append([state, ours, theirs, allocating, torch_allocating, bound])
        target(f"{state}: no slower than torch.sum(out=)", f"{ours / theirs:.2f}x", ours <= theirs)
        ratio = allocating / torch_allocating
        target(f"{state}: allocating, within 1.2x of torch.sum", f"{ratio:.2f}x", ratio <= 1.2)
        op(w[:, :5].contiguous(), out=d[:5])
        op(w[:, :5].contiguous())
    table(["it has seen", "into `out`", "torch.sum", "allocating", "torch.sum", "a bound launch"], lines)

    by_axis = opforge.get("axis_reduce_sum_f32_f32_f32")
    cast, blockwise = opforge.get("cast_transpose_bf16_e4m3"), opforge.find("vector_blockwise_bf16_e4m3")[0]
    cast_outputs = {name: array for name, array in cast(x)._asdict().items() if array is not None}
    block_outputs = blockwise(x)._asdict()
    pairs = {
        "split_k_reduce": (lambda: opforge.split_k_reduce(w, out=d), lambda: op(w, out=d)),
        "reduce": (lambda: opforge.reduce(w, "sum", 0, out=d), lambda: by_axis(w, 0, out=d)),
        "cast_transpose": (lambda: opforge.cast_transpose(x, **cast_outputs), lambda: cast(x, **cast_outputs)),
        "quantize_blockwise": (
            lambda: opforge.quantize_blockwise(x, **block_outputs),
            lambda: blockwise(x, **block_outputs),
        ),
    }
    lines = [[name, *host_microseconds(*pair)] for name, pair in pairs.items()]
    print_table(["with outputs given", "function", "by name"], lines)
    worst = max(function / by_name for _, function, by_name in lines)
    note(f"The plain functions take at most {worst:.2f}x the time of the operation called by name.")
    target("the plain functions are within 1.3x of the operation", f"at most {worst:.2f}x", worst <= 1.3)


def new_sizes() -> None:
    """A repeat goes to a manifest of its own, which has never seen a second shape."""
    rng = random.Random(OPTIONS.seed)
    pool = torch.randn(4 * MOST_TOKENS * WIDTH, device="cuda").bfloat16()

    def view(*shape: int) -> torch.Tensor:
        return pool.as_strided(shape, torch.empty(shape, device="meta").stride())

    lines = []
    with opforge.Team.local(2) as team:
        cases = {
            "split-K": ("reduce_add_linear_combination_bf16_f32_bf16", lambda m: view(4, m, WIDTH), {}),
            "sum of rows": ("axis_reduce_sum_bf16_f32_bf16", lambda m: view(m, WIDTH), {"axis": 1}),
            "sum of columns": ("axis_reduce_sum_bf16_f32_bf16", lambda m: view(m, WIDTH), {"axis": 0}),
            "sum of slices": ("axis_reduce_sum_bf16_f32_bf16", lambda m: view(4, m, WIDTH), {"axis": 0}),
            "cast": ("cast_transpose_bf16_e4m3", lambda m: view(m, WIDTH), {}),
            "blockwise": ("quantize_transpose_vector_blockwise_bf16_e4m3", lambda m: view(m, WIDTH), {}),
            "all-reduce": ("tile_sum_allreduce_bf16", lambda m: view(2, m, WIDTH), {"team": team}),
        }
        for label, (name, make, keywords) in cases.items():
            varied, fixed = opforge.Manifest().get(name), opforge.Manifest().get(name)
            for m in (*range(1, 65), *(rng.randint(1, MOST_TOKENS) for _ in range(200))):
                opforge.get(name)(make(m), **keywords)  # Compiles the kernels.
            inputs = iter([make(rng.randint(1, MOST_TOKENS)) for _ in range(TIMED_CALLS)])
            same = itertools.repeat(make(MOST_TOKENS // 2 + 1))
            new, repeat = host_microseconds(
                lambda: varied(next(inputs), **keywords),  # noqa: B023
                lambda: fixed(next(same), **keywords),  # noqa: B023
            )
            lines.append([label, repeat, new, len(varied._dispatcher._plans_by_age)])
            target(f"{label}: a new m within 1.5x of a repeat", f"{new / repeat:.2f}x", new <= 1.5 * repeat)
    print_table(["allocating", "repeat", "new m", "plans"], lines)
    ratios = [new / repeat for _, repeat, new, _ in lines]
    spread = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
    note(f"A new m from 1 to {MOST_TOKENS:,} on every call takes {spread} a repeat's time.")


def new_scalars() -> None:
    w, d = torch.randn(8, 16, 384, device="cuda"), torch.empty(16, 384, device="cuda")
    x = d.bfloat16()
    op, cast = opforge.get(SPLIT_K), opforge.get("cast_transpose_bf16_e4m3")
    outputs = {name: array for name, array in cast(x)._asdict().items() if array is not None}
    cases = {"alpha": lambda value: op(w, alpha=value, out=d), "scale": lambda value: cast(x, scale=value, **outputs)}
    for label, call in cases.items():
        same, values = itertools.repeat(0.5), itertools.count(1.0, 0.001)
        repeat, new = host_microseconds(lambda: call(next(same)), lambda: call(next(values)))  # noqa: B023
        target(f"a new {label} within 1.2x of a repeat", f"{new:.2f} us against {repeat:.2f}", new <= 1.2 * repeat)


def compiled() -> None:
    @torch.library.custom_op("benchmark::trivial", mutates_args=())
    def trivial(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(x.shape)

    trivial.register_fake(torch.empty_like)
    w = torch.randn(1, 384, device="cuda")

    def chain(step, count):
        def run(x):
            for _ in range(count):
                x = step(x)
            return x

        return torch.compile(run, fullgraph=True)

    def ours(x):
        return opforge.split_k_reduce(x)[None]

    added = []
    for step in (ours, trivial):
        short, long = chain(step, 1), chain(step, 5)
        one, five = host_microseconds(lambda: short(w), lambda: long(w))  # noqa: B023
        added.append((five - one) / 4)
    (eager,) = host_microseconds(lambda: opforge.split_k_reduce(w))
    figure = f"{added[0]:.1f} us, against {added[1]:.1f} + {eager:.1f}"
    target(
        "in torch.compile, a call adds at most a trivial custom op and an eager call",
        figure,
        added[0] <= added[1] + eager,
    )


class CompileCounter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def long_run() -> None:
    rng, compiles = random.Random(OPTIONS.seed), CompileCounter()
    logging.getLogger("opforge").addHandler(compiles)
    logging.getLogger("opforge").setLevel(logging.INFO)
    pool = torch.randn(16 * 1200 * 1200, device="cuda")

    def held() -> tuple[int, int]:
        team.synchronize()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.empty_cache()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, -harness.free_device_bytes()

    times, levels = [0.0] * LONG_RUN, []
    with opforge.Team.local(2) as team:
        calls = (
            opforge.split_k_reduce,
            lambda x: opforge.reduce(x, "sum", rng.choice((1, 2, (0, 1)))),
            lambda x: opforge.cast_transpose(x, dbias=True),
            opforge.quantize_blockwise,
            lambda x: team.allreduce(x[:1].expand(2, -1, -1)),
        )
        for number in range(LONG_RUN):
            if number % (LONG_RUN // 2) == 0:
                levels.append(held())
            depth, m, n = rng.randint(1, 16), rng.randint(1, 1200), rng.randint(1, 1200)
            x, compiled_before = pool[: depth * m * n].view(depth, m, n), compiles.count
            start = time.perf_counter()
            calls[number % len(calls)](x)
            times[number] = (time.perf_counter() - start) * (compiles.count == compiled_before)
        levels.append(held())
    mean = sum(times[LONG_RUN // 2 :]) / (LONG_RUN // 2)
    target(
        "no call that compiles nothing takes 50 ms", f"the longest took {max(times) * 1e3:.1f} ms", max(times) < 0.05
    )
    (first, _), (host, device) = (
        [(after - before) / 2**20 for before, after in zip(*pair, strict=True)] for pair in itertools.pairwise(levels)
    )
    figure = f"the host grew {first:.1f} MiB in the first half and {host:.1f} in the second; the device {device:+.1f}"
    target(f"{LONG_RUN:,} calls leave memory bounded", figure, host < 8 and device <= 2)
    note(
        f"Of {LONG_RUN:,} calls in which all sizes vary, the longest that compiles nothing takes "
        f"{max(times) * 1e3:.1f} ms. In their second half a call takes {mean * 1e6:.0f} us, the process grows by "
        f"{host:.1f} MiB, and device memory by {device:.1f}."
    )


def same_plans() -> None:
    tests = ["tests/test_plans.py", "-k", "near_identical", f"--cases={DRAWN_PROBLEMS // 2}", "-n", "auto"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], capture_output=True, text=True, check=False)
    check(f"{DRAWN_PROBLEMS:,} plans equal those made afresh", done.stdout.splitlines()[-1], not done.returncode)


if __name__ == "__main__":
    main("calls")
