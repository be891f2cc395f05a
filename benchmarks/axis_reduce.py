"""Axis reductions against torch, torch.compile, CuPy and the floor."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import opforge
from benchmarks import harness, inductor
from benchmarks.ahead import Job, compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for
from benchmarks.record import OPTIONS, note, print_table, table, target
from benchmarks.sanitize import sanitize
from benchmarks.shapes import REDUCE_SUITE, random_reductions
from opforge.manifest.operation import definition_of
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

SUM, MAX = "axis_reduce_sum_bf16_f32_bf16", "axis_reduce_max_bf16_f32_bf16"
PEERS = ("torch", "torch_compile")
EXTENTS = ("outer", "length", "inner")
LARGE = 64e6
ROWS_OF_FIVE = {"outer": 4194304, "length": 5, "inner": 1}
SMALL_SHAPES = {
    "rows": {"outer": 256, "length": 1024, "inner": 1},
    "columns": {"outer": 1, "length": 256, "inner": 1024},
}
WIDE_SHAPES = [*REDUCE_SUITE[:-1], REDUCE_SUITE[-1] | {"outer": 1024}]
"""The suite, for types that are wider than bf16."""


def _problems(name: str, shapes: Sequence[dict[str, int]], peers: Sequence[str] = ()) -> list[list[Row]]:
    return [rows_for(name, shape, peers) for shape in shapes]


def _suite_jobs() -> list[Job]:
    return inductor.jobs(_problems(SUM, REDUCE_SUITE, PEERS)) + harness.jobs(_problems(MAX, REDUCE_SUITE))


@compiles_ahead(_suite_jobs)
def suite() -> None:
    results = [inductor.measure(rows) for rows in _problems(SUM, REDUCE_SUITE, PEERS)]
    for result, rows in zip(results, _problems(MAX, REDUCE_SUITE), strict=True):
        result["max"] = harness.measure(rows)["opforge"]
    lines = [_line(result, [*PEERS, "opforge", "max"]) for result in results]
    table([*EXTENTS, "torch", "torch.compile", "opforge", "opforge max"], lines)

    over_eager, over_compiled = (geometric_mean(harness.speedups(results, [peer])) for peer in PEERS)
    note(f"The geometric mean is {over_eager:.2f}x torch and {over_compiled:.3f}x torch.compile.")
    target("at least 2x torch", f"{over_eager:.3f}x", over_eager >= 2)
    target("at least 1.1x torch.compile", f"{over_compiled:.3f}x", over_compiled >= 1.1)
    short_rows = harness.speedups(results, ["torch_compile"])[REDUCE_SUITE.index(ROWS_OF_FIVE)]
    target("rows of 5 at 1.05x torch.compile", f"{short_rows:.3f}x", short_rows >= 1.05)
    slowest = max(result["max"].microseconds / result["opforge"].microseconds for result in results)
    target("max within 5% of sum", f"at most {slowest - 1:+.1%}", slowest <= 1.05)
    harness.never_behind("the suite", results, PEERS)


def _random_problems() -> list[list[Row]]:
    return _problems(SUM, random_reductions(20, OPTIONS.seed), PEERS)


@compiles_ahead(lambda: inductor.jobs(_random_problems()))
def random() -> None:
    results = [inductor.measure(rows) for rows in _random_problems()]
    print_table([*EXTENTS, *PEERS, "opforge"], [_line(result, [*PEERS, "opforge"]) for result in results])
    mean, worst = harness.never_behind("random shapes", results, PEERS)
    note(f"On 20 random shapes, half of them ragged, it is {mean} the faster of the two, and {worst} at worst.")


@compiles_ahead(lambda: harness.jobs(rows_for(SUM, shape) for shape in SMALL_SHAPES.values()))
def small() -> None:
    lines = []
    for summed, shape in SMALL_SHAPES.items():
        row = harness.measure(rows_for(SUM, shape), floor=True)["opforge"]
        lines.append([summed, *harness.beside_the_floor(row)])
        harness.reaches_the_floor(f"the {summed} of 256 x 1024", [row], 90)
    table(["bf16 sums of 256 x 1024, over", "opforge", "floor", "share"], lines)


def _wide_problems() -> tuple[list[list[Row]], list[list[Row]]]:
    """CuPy is here, since it hands f32 to CUB, and not bf16."""
    floats = _problems("axis_reduce_sum_f32_f32_f32", WIDE_SHAPES, ["cupy"])
    return floats, _problems("axis_reduce_sum_s64_s64_s64", WIDE_SHAPES)


@compiles_ahead(lambda: harness.jobs(rows for problems in _wide_problems() for rows in problems))
def floor() -> None:
    floats, integers = ([harness.measure(rows, floor=True) for rows in problems] for problems in _wide_problems())
    lines = [[*_line(result, ["cupy", "opforge"]), harness.floor_of(result["opforge"])] for result in floats]
    table([*EXTENTS, "CuPy", "opforge", "floor"], lines)
    least = {}
    for element, results in (("f32", floats), ("s64", integers)):
        large = [result["opforge"] for result in results if result["opforge"].bytes >= LARGE]
        least[element] = harness.reaches_the_floor(f"{element}, from 64 MB", large, 90)
    note(f"From 64 MB, f32 reaches at least {least['f32']:.0f}% of the floor, and s64 at least {least['s64']:.0f}%.")


def _line(result: dict[str, Row], columns: Sequence[str]) -> list[Any]:
    shape = [result["opforge"].arguments[extent] for extent in EXTENTS]
    return [*shape, *(result[column].microseconds for column in columns)]


def scratch() -> None:
    shares, device = [], open_device(0).target
    for definition in map(definition_of, opforge.find("axis_reduce")):
        for shape in REDUCE_SUITE + random_reductions(300, 0):
            problem = definition.problem(**definition.example(**shape))
            if (nbytes := problem.tensors["x"].nbytes) >= LARGE:
                shares.append(
                    definition.plan(definition.choose(problem, device).configuration, problem, device).scratch_bytes
                    / nbytes
                )
    target(
        "scratch is under 1% of an input of 64 MB",
        f"at most {max(shares):.2%} in {len(shares)} plans",
        max(shares) < 0.01,
    )


def sanitizer() -> None:
    sanitize([SUM, "axis_reduce_argmin_f64_f64_s64", "tests/test_device_header.py"])


if __name__ == "__main__":
    main("axis_reduce")
