"""The attention merge against FlashInfer's and the floor."""

from functools import cache

import opforge
from benchmarks import harness
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for
from benchmarks.record import table, target

MERGE = "attention_merge_bf16_f32_bf16"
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


@compiles_ahead(lambda: harness.jobs(rows_for(MERGE, _arguments(shape)) for shape in RECORDED))
def speed() -> None:
    ours = {shape: harness.measure(rows_for(MERGE, _arguments(shape)), floor=True)["opforge"] for shape in RECORDED}
    lines = [[*shape, str(RECORDED[shape][0]), row.microseconds, harness.floor_of(row)] for shape, row in ours.items()]
    table([*EXTENTS, "FlashInfer, H200", "opforge", "floor"], lines)
    if harness.is_on_h200():
        for shape, row in ours.items():
            limit = min(RECORDED[shape])
            claim = f"{harness.shape_text(shape)} within {limit} us"
            target(claim, f"{row.microseconds:.2f} us", row.microseconds <= limit)
    harness.reaches_the_floor("from 64 MB", [row for row in ours.values() if row.bytes >= 64e6], 90)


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
def _sweep(shape: Shape) -> dict[str, float]:
    operation, splits = opforge.get(MERGE), shape[1]
    near = [str(c) for c in operation.configurations if splits / FURTHEST_DEPTH <= c.depth <= splits * FURTHEST_DEPTH]
    # The tests hold every configuration to the default's bits.
    rows = harness.profiled(MERGE, _arguments(shape), configs=near, verification_enabled=False, floor=False)
    return {row.configuration: row.microseconds for row in rows if row.is_ranked}


if __name__ == "__main__":
    main("attention")
