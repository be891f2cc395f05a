"""The attention merge against FlashInfer's, split-K's weighted sum and the floor."""

import math
from functools import cache

import opforge
from benchmarks import harness
from benchmarks.harness import measure, rows_for, table, target
from opforge.profiler.bench import Bench, Settings
from opforge.profiler.space import Job
from opforge.profiler.sweep import Candidates
from opforge.runtime.device import open_device

MERGE, WEIGHTED_SUM = "attention_merge_bf16_f32_bf16", "reduce_add_linear_combination_bf16_f32_bf16"
EXTENTS = ("tokens", "splits", "heads", "head_dim")
Shape = tuple[int, int, int, int]

# Microseconds on an H200, cold, in bf16: FlashInfer 0.7.8's merge_states, and a weighted sum with its weights given.
RECORDED = {
    (1, 64, 32, 128): (3.33, 2.21),
    (1, 256, 8, 128): (6.95, 6.31),
    (8, 16, 32, 128): (2.54, 2.01),
    (64, 8, 32, 128): (5.65, 3.36),
    (16, 32, 16, 512): (5.09, 4.24),
    (4096, 2, 32, 128): (27.5, 46.6),
}
# These lie on either side of the default rule's thresholds.
MORE_SHAPES = (
    (1, 8, 32, 128),
    (1, 32, 32, 128),
    (4, 128, 32, 128),
    (8, 64, 32, 128),
    (32, 64, 32, 128),
    (16, 4, 32, 128),
    (64, 16, 32, 128),
    (128, 2, 32, 128),
    (512, 4, 32, 128),
    (256, 32, 32, 128),
)
# A configuration whose depth is further than this from the splits cannot win, and would take most of the sweep's time.
FURTHEST_DEPTH = 8


def against_the_others() -> None:
    lines, defaults = [], {}
    for shape, (flashinfer, _) in RECORDED.items():
        tokens, splits, heads, head_dim = shape
        default = defaults[shape] = measure(rows_for(MERGE, _arguments(shape)), floor=True)["opforge"]
        same_sum = {"m": tokens * heads, "n": head_dim, "partitions": splits, "weights": "km"}
        weighted = measure(rows_for(WEIGHTED_SUM, same_sum))["opforge"]
        times = _sweep(shape)
        best = min(times, key=times.__getitem__, default="-")
        ours = [default.configuration, *harness.beside_the_floor(default), best, times.get(best, math.nan)]
        lines.append([*shape, flashinfer, weighted.microseconds, *ours])
    heading = ["FlashInfer (H200)", "weighted sum", "default", "its time", "floor", "of it", "best", "its time"]
    table([*EXTENTS, *heading], lines)

    if "H200" in open_device(0).target.name:
        for shape, default in defaults.items():
            limit = min(RECORDED[shape])
            target(f"{shape} within {limit} us", f"{default.microseconds:.2f} us", default.microseconds <= limit)
    harness.reaches_the_floor("from 64 MB", [row for row in defaults.values() if row.bytes >= 64e6], 90)


def sweep() -> None:
    """A line for each configuration and a column for each shape; a star marks the default."""
    shapes = [*RECORDED, *MORE_SHAPES]
    defaults = {shape: rows_for(MERGE, _arguments(shape))[0].configuration for shape in shapes}

    def cell(name: str, shape: Shape) -> str:
        return f"{_sweep(shape)[name]:.2f}{'*' * (name == defaults[shape])}" if name in _sweep(shape) else "-"

    names = map(str, opforge.get(MERGE).configurations)
    lines = [[name, *(cell(name, shape) for shape in shapes)] for name in names]
    table([" x ".join(EXTENTS), *("x".join(map(str, shape)) for shape in shapes)], lines)


def _arguments(shape: Shape) -> dict[str, int]:
    return dict(zip(EXTENTS, shape, strict=True))


@cache
def _unverified_bench() -> Bench:
    """The tests hold every configuration to the default's bits."""
    return Bench(open_device(0), Settings(verify=False, floor=False))


@cache
def _sweep(shape: Shape) -> dict[str, float]:
    operation, splits = opforge.get(MERGE), shape[1]
    near = [str(c) for c in operation.configurations if splits / FURTHEST_DEPTH <= c.depth <= splits * FURTHEST_DEPTH]
    rows = Candidates().rows(Job(0, operation, _arguments(shape)), open_device(0).target)
    times = {}
    for row in _unverified_bench().measure([row for row in rows if row.configuration in near]):
        if row.runtime_ms:
            times[row.configuration] = row.microseconds
        else:
            target(f"{row.configuration} runs at {shape}", row.status[:500], False)
    return times


if __name__ == "__main__":
    harness.main(__doc__, {"table": against_the_others, "sweep": sweep})
