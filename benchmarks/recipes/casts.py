"""Each recipe's cast of one matrix, against the plain cast and the floor."""

from typing import Any, NamedTuple

import opforge
from benchmarks import harness
from benchmarks.ahead import compiles_ahead
from benchmarks.harness import measure, rows_for
from benchmarks.record import attempt, table, target
from opforge.profiler.results import Row


class Cast(NamedTuple):
    operation: str
    flags: dict[str, Any]
    most_of_plain: float | None = None
    least_of_floor: int | None = None

    def rows(self, shape: dict[str, int]) -> list[Row]:
        return rows_for(self.operation, shape | self.flags)


SHAPES = [{"m": m, "n": n} for m, n in ((4096, 4096), (2048, 12288), (8192, 14336))]
TITLES = [harness.shape_text(shape.values()) for shape in SHAPES]
PLAIN = "cast_transpose_bf16_e4m3"
VECTORS = "quantize_transpose_vector_blockwise_bf16_e4m3"
MXFP8 = "quantize_transpose_mx_bf16_e4m3"
NVFP4 = "quantize_transpose_nvfp4_bf16_e2m1"
CASTS = {
    "plain": Cast(PLAIN, {}),
    "transposed input": Cast(PLAIN, {"order": "columns"}, least_of_floor=85),
    "transposed input, 1 x 128": Cast(VECTORS, {"order": "columns"}, least_of_floor=85),
    "current": Cast("quantize_transpose_current_bf16_e4m3", {}, most_of_plain=1.6),
    "row": Cast("quantize_transpose_rowwise_bf16_e4m3", {}, most_of_plain=1.8),
    "MXFP8": Cast(MXFP8, {}, most_of_plain=1.2),
    "MXFP8, swizzled": Cast(MXFP8, {"scale_layout": "torch"}, most_of_plain=1.2),
    "NVFP4, given scale": Cast(NVFP4, {"tensor_scale": "given"}, least_of_floor=80),
    "NVFP4, given scale, swizzled": Cast(NVFP4, {"tensor_scale": "given", "scale_layout": "torch"}, least_of_floor=80),
    "NVFP4, found scale": Cast(NVFP4, {"tensor_scale": "found"}),
}


@compiles_ahead(lambda: harness.jobs(cast.rows(shape) for cast in CASTS.values() for shape in SHAPES))
def speed() -> None:
    """The short form verifies only the smallest shape, since NumPy takes seconds over each of the others."""
    results: dict[str, list[Row]] = {}
    for label, cast in CASTS.items():
        with attempt(label):
            results[label] = [
                measure(cast.rows(shape), floor=True, verify=shape is SHAPES[0])["opforge"] for shape in SHAPES
            ]
    of_plain = {
        label: [row.microseconds / plain.microseconds for row, plain in zip(rows, results["plain"], strict=True)]
        for label, rows in results.items()
    }
    lines = [[label, *map(harness.time_and_share, rows), max(of_plain[label])] for label, rows in results.items()]
    table(["cast", *TITLES, "at most, of the plain cast's time"], lines)

    for label, rows in results.items():
        if percent := CASTS[label].least_of_floor:
            harness.reaches_the_floor(label, rows, percent)
        if most := CASTS[label].most_of_plain:
            ratios = of_plain[label]
            met = all(ratio <= most for ratio in ratios)
            target(f"{label}: within {most}x of the plain cast", f"at most {max(ratios):.3f}x", met)


def every_configuration() -> None:
    for label, cast in CASTS.items():
        with attempt(label):
            names = [str(configuration) for configuration in opforge.get(cast.operation).configurations]
            columns = []
            for shape in SHAPES:
                rows = harness.profiled(cast.operation, shape | cast.flags, verification_enabled=False, floor=False)
                columns.append([row.microseconds for row in rows])
            table([label, *TITLES], zip(names, *columns, strict=True))
