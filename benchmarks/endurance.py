"""Long runs over all families: memory stays flat, and random calls are right and clean."""

import ctypes
import gc
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import opforge
from benchmarks import harness
from benchmarks.harness import target

CALLS, CASES = 100_000, 20_000


def memory() -> None:
    """The first fifth of the calls loads the kernels. Most calls have a shape that is not cached.

    With no GPU this runs on the emulator, with small shapes, and speaks for the host alone.
    """
    import torch

    on_gpu, rng = torch.cuda.is_available(), random.Random(harness.OPTIONS.seed)
    rows, columns = (600, 600) if on_gpu else (30, 120)
    pool = torch.randn(2 * rows * columns, device="cuda" if on_gpu else "cpu")

    def held() -> tuple[int, int]:
        # How full the bounded caches happen to be would swamp a leak, so they are emptied, once seen to be bounded.
        for op in opforge.find():
            assert len(op._calls) <= 1024 and len(op._shortcuts) <= 1024
            op._calls.clear()
            op._shortcuts.clear()
        team.synchronize()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.empty_cache()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, -harness.free_device_bytes() if on_gpu else 0

    with opforge.Team.local(2) as team:
        calls = (
            opforge.split_k_reduce,
            lambda x: opforge.reduce(x, "sum", (0, 1)),
            lambda x: opforge.cast_transpose(x, dbias=True),
            opforge.quantize_blockwise,
            team.allreduce,
        )
        for number in range(CALLS):
            if number == CALLS // 5:
                before, start = held(), time.perf_counter()
            m, n = rng.randint(1, rows), rng.randint(1, columns)
            calls[number % len(calls)](pool[: 2 * m * n].view(2, m, n))
        milliseconds = (time.perf_counter() - start) / (CALLS - CALLS // 5) * 1e3
        print(f"A call, most often with a new shape, took {milliseconds:.2f} ms.")
        host, device = ((after - earlier) / 2**20 for after, earlier in zip(held(), before, strict=True))
    figure = f"host {host:+.1f} MiB, device {f'{device:+.1f} MiB' if on_gpu else 'not measured'}"
    target(f"{CALLS:,} calls with changing shapes leave memory flat", figure, host < 8 and device <= 2)


def random_calls() -> None:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "-n",
        "6",
        "tests/test_any_call.py",
        f"--cases={CASES}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    summary = done.stdout.splitlines()[-1]
    target(f"{CASES:,} random calls equal the reference", summary, not done.returncode and "skip" not in summary)


def sanitizer() -> None:
    from benchmarks.sanitize import sanitize

    sanitize(["tests/test_any_call.py"])


if __name__ == "__main__":
    harness.main(__doc__, {"memory": memory, "random": random_calls, "sanitizer": sanitizer})
