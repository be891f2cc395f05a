"""One call for 128 experts, against the same cast of one matrix of the same bytes."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from machine import DEVICE

import opforge
from benchmarks import harness
from benchmarks.ahead import compiles_ahead
from benchmarks.record import OPTIONS, attempt, table, target
from opforge.errors import UnsupportedError
from opforge.manifest.loader import core_count

EXPERTS = 128
SHAPES = ((16384, 1024), (32768, 2048), (16384, 7168))
"""The rows of all experts together, and the width."""
MOST_OF_ONE_MATRIX = 1.15

ONE_MATRIX, STACKED = "one matrix", "stacked"
EVEN, UNEVEN, RAGGED = "even", "uneven, by 16", "uneven, by 1"
GROUPINGS = (ONE_MATRIX, STACKED, EVEN, UNEVEN, RAGGED)


class Cast(NamedTuple):
    operation: str
    groupings: tuple[str, ...] = GROUPINGS


CASTS = {
    "given": Cast("cast_transpose_bf16_e4m3"),
    "current": Cast("quantize_transpose_current_bf16_e4m3"),
    "row": Cast("quantize_transpose_rowwise_bf16_e4m3"),
    "128 x 128": Cast("quantize_transpose_square_blockwise_bf16_e4m3", (ONE_MATRIX, STACKED)),
    "MXFP8": Cast("quantize_transpose_mx_bf16_e4m3", (ONE_MATRIX, STACKED)),
}


def uneven_ends(rows: int, multiple: int) -> np.ndarray:
    """In random order: one expert has 40% of the rows, the k-th has 1 / k^1.5 of that, and a quarter have none."""
    shares = np.arange(1, EXPERTS + 1) ** -1.5
    shares[-EXPERTS // 4 :] = 0
    np.random.default_rng(OPTIONS.seed).shuffle(shares)
    return np.rint(shares.cumsum() / shares.sum() * rows / multiple) * multiple


def arguments(rows: int, n: int, grouping: str) -> tuple[torch.Tensor, dict[str, Any]]:
    x = torch.randn(rows, n, device=DEVICE, dtype=torch.bfloat16)
    if grouping == ONE_MATRIX:
        return x, {}
    if grouping == STACKED:
        return x.view(EXPERTS, -1, n), {"grouped": True}
    if grouping == EVEN:
        ends = np.arange(1, EXPERTS + 1) * (rows // EXPERTS)
    else:
        ends = uneven_ends(rows, 16 if grouping == UNEVEN else 1)  # torch's grouped GEMM sums multiples of 16 rows.
    return x, {"offsets": torch.from_numpy(ends.astype(np.int32)).to(DEVICE)}


def microseconds(cast: Cast, shape: tuple[int, int], grouping: str, config: object = None) -> float:
    """The profiler's flags cannot say where each group ends."""
    operation = opforge.get(cast.operation)
    x, keywords = arguments(*shape, grouping)
    if cast.operation.startswith("cast_"):  # A trainer keeps its amax, which saves the launch that clears a new one.
        keywords["amax"] = operation(x, **keywords).amax
    operation(x, **keywords, config=config)  # Raises if this configuration cannot run it.

    def run(x: torch.Tensor) -> Any:
        result = operation(x, **keywords, config=config)
        return result.out, result.out_t

    return harness.microseconds({grouping: run}, lambda: x)[grouping]


def compile_calls(cast: Cast, grouping: str, config: object = None) -> None:
    for shape in SHAPES:
        x, keywords = arguments(*shape, grouping)
        opforge.get(cast.operation)(x, **keywords, config=config)


@compiles_ahead(lambda: [partial(compile_calls, cast, each) for cast in CASTS.values() for each in cast.groupings])
def speed() -> None:
    times = dict.fromkeys(product(CASTS, SHAPES, GROUPINGS), math.nan)
    for label, shape, grouping in times:
        if grouping in CASTS[label].groupings:
            with attempt(f"{label}, {grouping}, {shape}"):
                times[label, shape, grouping] = microseconds(CASTS[label], shape, grouping)
    lines = [
        [label, harness.shape_text(shape), *(times[label, shape, grouping] for grouping in GROUPINGS)]
        for label, shape in product(CASTS, SHAPES)
    ]
    table(["scale", "rows x n", *GROUPINGS], lines)

    for label, cast in CASTS.items():
        for grouping in cast.groupings[1:]:
            ratios = [times[label, shape, grouping] / times[label, shape, ONE_MATRIX] for shape in SHAPES]
            for size, some in (("at 32 MB", ratios[:1]), ("from 128 MB", ratios[1:])):
                claim = f"{label} scale, {grouping}, {size}: within {MOST_OF_ONE_MATRIX}x of one matrix"
                target(claim, f"{max(some):.3f}x", all(ratio <= MOST_OF_ONE_MATRIX for ratio in some))


def every_configuration() -> None:
    def time_or_nan(*case: Any) -> float:
        try:
            return microseconds(*case)
        except UnsupportedError:
            return math.nan

    for label, cast in CASTS.items():
        with attempt(label):
            configurations = opforge.get(cast.operation).configurations
            with ThreadPoolExecutor(core_count()) as pool:  # An error comes again in its measurement.
                for grouping, config in product(cast.groupings, configurations):
                    pool.submit(compile_calls, cast, grouping, config)
            lines = [
                [*shape, str(config), *(time_or_nan(cast, shape, grouping, config) for grouping in cast.groupings)]
                for shape, config in product(SHAPES, configurations)
            ]
            table(["rows", "n", label, *cast.groupings], lines)
