"""Cast-transposes against torch.compile and the floor."""

import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

import opforge
from benchmarks import harness, inductor
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for, shape_text
from benchmarks.record import table, target
from benchmarks.sanitize import sanitize
from opforge.profiler.results import Row

PLAIN, SQUARE, VECTOR, DBIAS = "plain", "square blocks", "vector blocks", "dbias + dgelu_tanh"
OPERATIONS = {
    PLAIN: "cast_transpose_bf16_e4m3",
    SQUARE: "quantize_transpose_square_blockwise_bf16_e4m3",
    VECTOR: "quantize_transpose_vector_blockwise_bf16_e4m3",
    DBIAS: "cast_transpose_dbias_dgelu_tanh_bf16_e4m3",
}

Shape = tuple[int, int]
LARGE = [(4096, 4096), (2048, 12288), (8192, 8192), (16384, 14336)]
RAGGED = [(4099, 4096), (4099, 7001)]
SHAPES = [(256, 256), (768, 1024), (2048, 2048), *LARGE, *RAGGED]


class Goal(NamedTuple):
    casts: Sequence[str]
    shapes: Sequence[Shape]
    percent_of_floor: int

    def where(self) -> str:
        first = shape_text(self.shapes[0])
        return f"at {first}" if len(self.shapes) == 1 else f"from {first}"


# Where a cast has two goals, the lower one shows a slip while the higher one is a known miss.
GOALS = (
    Goal([SQUARE, VECTOR], [(256, 256)], 80),
    Goal([PLAIN, SQUARE, VECTOR, DBIAS], [(768, 1024)], 70),
    Goal([SQUARE, VECTOR], [(768, 1024)], 80),
    Goal([DBIAS], [(768, 1024)], 75),
    Goal([PLAIN, SQUARE, VECTOR, DBIAS], [(2048, 2048)], 70),
    Goal([PLAIN], LARGE, 90),
    Goal([SQUARE, VECTOR], LARGE, 85),
    Goal([PLAIN, VECTOR], LARGE, 95),
    Goal([DBIAS], LARGE, 75),
    Goal([DBIAS], LARGE, 90),
    Goal([SQUARE, VECTOR], [(4099, 7001)], 70),
)


def _problems(peers: Sequence[str] = ()) -> dict[tuple[str, Shape], list[Row]]:
    return {
        (cast, (m, n)): rows_for(name, {"m": m, "n": n}, peers) for cast, name in OPERATIONS.items() for m, n in SHAPES
    }


@compiles_ahead(lambda: harness.jobs(_problems().values()))
def speed() -> None:
    ours = {case: harness.measure(rows, floor=True)["opforge"] for case, rows in _problems().items()}
    lines = [[shape_text(shape), *(harness.time_and_share(ours[c, shape]) for c in OPERATIONS)] for shape in SHAPES]
    table(["m x n", *OPERATIONS], lines)
    for goal in GOALS:
        for cast in goal.casts:
            rows = [ours[cast, shape] for shape in goal.shapes]
            harness.reaches_the_floor(f"{cast} {goal.where()}", rows, goal.percent_of_floor)


@compiles_ahead(lambda: inductor.jobs(_problems(["torch_compile"]).values()))
def torch_compile() -> None:
    results = {case: inductor.measure(rows) for case, rows in _problems(["torch_compile"]).items()}
    theirs = {case: f"{result['torch_compile'].microseconds:.1f}" for case, result in results.items()}
    table(["m x n", *OPERATIONS], [[shape_text(shape), *(theirs[c, shape] for c in OPERATIONS)] for shape in SHAPES])
    for cast in OPERATIONS:
        least = min(harness.speedups([results[cast, shape] for shape in RAGGED], ["torch_compile"]))
        target(f"{cast}, ragged shapes: no slower than torch.compile", f"least {least:.2f}x", least >= 1)


def bank_conflicts() -> None:
    """By Nsight Compute's own counters, on the aligned kernels."""
    kernels = ",".join(OPERATIONS.values())
    sweep = f"profile --kernels={kernels} --m=4096 --n=4096 --configs=default --mode=trace --verbose=false"
    metric = "derived__memory_l1_wavefronts_shared_excessive"
    command = f"ncu --clock-control=none --section=SourceCounters --page=raw {sys.executable} -m opforge {sweep}"
    printed = subprocess.run(command.split(), capture_output=True, text=True, check=False).stdout
    counts = re.findall(rf"{metric} .* (\S+)$", printed, re.MULTILINE)
    target("no shared-memory bank conflicts", f"{counts or printed[-300:]}", set(counts) == {"0"})


def memory() -> None:
    x, amax = torch.randn(4096, 4096, device="cuda").bfloat16(), torch.zeros(1, device="cuda")
    for label, call, allowed in (
        ("the plain cast", lambda: opforge.cast_transpose(x), 0),
        ("blockwise", lambda: opforge.quantize_blockwise(x), 0),
        ("dbias", lambda: opforge.cast_transpose(x, amax=amax, dbias=True), x.numel() // 64 * 4),
    ):
        extra = harness.extra_device_bytes(call)
        target(f"{label} takes at most {allowed:,} bytes beyond its outputs", f"{extra:,}", extra <= allowed)


def sanitizer() -> None:
    sanitize([*OPERATIONS.values(), "cast_transpose_dbias_dgated_silu_f32_f16"])


if __name__ == "__main__":
    main("cast_transpose")
