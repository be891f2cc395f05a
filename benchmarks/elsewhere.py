"""What a call costs outside eager Python and torch: from C, and from JAX."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import opforge
from benchmarks import harness
from benchmarks.command.cli import main
from benchmarks.record import check, note, target
from opforge.manifest import nvrtc

EXPORT = "export --kernels=combination_f32_f32_f16 --m=1:4096 --n=4096 --partitions=8"
CHAIN = 100


def from_c() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "opforge", *EXPORT.split(), f"--output={folder}/c"]
        subprocess.run(command, env=os.environ | {"OPFORGE_CACHE_DIR": f"{folder}/cache"}, check=True)
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in Path(folder, "c").iterdir())
        target(
            "the export takes under 30 s and 1 MB", f"{seconds:.1f} s, {size / 1e3:.0f} KB", seconds < 30 and size < 1e6
        )

        source, program = Path(__file__).with_name("launch_cost.c"), f"{folder}/launch_cost"
        includes = f"-I{folder}/c", f"-I{nvrtc.headers()}"
        subprocess.run(["cc", "-O2", *includes, source, "-l:libcuda.so.1", "-o", program], check=True)
        ours, bare = map(float, subprocess.check_output([program]).split())
    target(
        "opforge_run costs at most 1 us more than cuLaunchKernel", f"{ours:.2f} us against {bare:.2f}", ours - bare <= 1
    )
    note(
        f"`opforge_run` takes {ours:.2f} on the host, against {bare:.2f} for a bare `cuLaunchKernel`. The export in "
        f"[the manual](from-c.md) takes {seconds:.1f} s with an empty cache, and {size / 1e3:.0f} KB."
    )


def _median_microseconds(call: Callable[[], Any]) -> float:
    samples = []
    for _ in range(31):
        start = time.perf_counter()
        call().block_until_ready()
        samples.append(1e6 * (time.perf_counter() - start))
    return median(samples)


def from_jax() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def chain(x: Any, bias: Any) -> Any:
        for _ in range(CHAIN):
            x = opforge.epilogue(x, bias=bias, norm="rms").out
        return x

    x, bias = (jax.random.normal(jax.random.key(0), shape, "bfloat16") for shape in ((16, 4096), (4096,)))
    compiled = jax.jit(chain)
    is_same = bool((compiled(x, bias) == chain(x, bias)).all())
    check("inside jit, the results equal the eager ones", str(is_same), is_same)
    each = _median_microseconds(lambda: compiled(x, bias)) / CHAIN
    target(f"a chain of {CHAIN} calls in jit takes at most 15 us a call", f"{each:.1f} us", each <= 15)

    ours, theirs = harness.host_microseconds(lambda: opforge.reduce(x, "sum", 0), lambda: jax.numpy.sum(x, 0))
    target(
        "an eager call takes at most 3x jnp.sum's host time", f"{ours:.0f} us against {theirs:.0f}", ours <= 3 * theirs
    )
    note(
        f"A call in a chain of {CHAIN} inside `jax.jit` takes {each:.1f}. An eager JAX call takes {ours:.0f} on the "
        f"host, against {theirs:.0f} for `jnp.sum`."
    )


if __name__ == "__main__":
    main("elsewhere")
