"""The kernels' parameters, and their values for one problem."""

from functools import cache
from typing import Any

import numpy as np

from opforge.families.axis_reduce.configurations import Columns, Configuration
from opforge.families.axis_reduce.formula import Formula
from opforge.families.axis_reduce.problem import ReduceProblem
from opforge.families.modes import MOST_MODES, mode_arguments, mode_fields, padded
from opforge.generator import Entry, Field, Launch, Parameters, Plan, Target
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import WIDEST_ACCESS, Mode

# A second launch costs about as much as this many round trips to memory.
TRIPS_BEFORE_SPLITTING = 3
FINISH_THREADS = 256
_STATES_PER_FINISHING_THREAD = 16


def _output_fields(formula: Formula, strided: bool) -> list[Field]:
    lean = [Field.value(name, "s32", 2) for name in ("kept_strides", "out_strides")]
    return [
        Field.pointer("out", formula.output, writable=True),
        Field.pointer("scratch", None, writable=True),
        *(Field.value(name, "s64") for name in ("outputs", "length")),
        Field.value("splits", "s32"),
        *([*mode_fields("kept"), Field.value("out_strides", "s64", MOST_MODES)] if strided else lean),
    ]


@cache
def entries(formula: Formula, configuration: Configuration) -> dict[str, Entry]:
    """The aligned and ragged kernels count outputs in 32 bits, and have the fewest modes that their form can."""
    listed = {}
    for name in ("aligned", "ragged", "strided") if configuration.vector > 1 else ("aligned", "strided"):
        strided = name == "strided"
        fields = [Field.pointer("x", formula.loaded), *(Field.value(n, "s64") for n in ("chunk", "reduced_stride"))]
        fields += _output_fields(formula, strided) + mode_fields("reduced") * strided
        if isinstance(configuration, Columns):
            fields += [Field.value(n, "s64" if strided else "u32") for n in ("width", "runs_across")]
            fields += [Field.value("runs_multiplier", "u64" if strided else "u32"), Field.value("runs_shift", "u32")]
            fields += [Field.value("packs_outputs", "bool")]
        fields += [Field.value("lowest", "s64"), Field.value("inside_bytes", "u64")] * (name == "ragged")
        traits = {f"k{kind}": kind.lower() == name for kind in ("Aligned", "Ragged", "Strided")}
        parameters = Parameters(name.title(), fields, traits)
        listed[name] = Entry(name, "reduce", parameters, configuration.threads, waits=True, resident_blocks=1)
    if configuration.can_split:
        parameters = Parameters(
            "Finish", [Field.value("across_log2", "s32"), *_output_fields(formula, True)], {"kStrided": True}
        )
        listed["finish"] = Entry("finish", "finish", parameters, FINISH_THREADS, waits=True, resident_blocks=1)
    return listed


def plan(formula: Formula, configuration: Configuration, problem: ReduceProblem, target: Target) -> Plan:
    if problem.outputs == 0:
        return Plan([])
    tile_columns, tile_rows = configuration.tiler.shape
    length, (low, high) = problem.length, problem.tensors["x"].span
    entry, shared_bytes = problem.entry(configuration.form, configuration.vector), 0
    arguments: dict[str, Any] = {}
    if isinstance(configuration, Columns):
        across, runs = problem.runs(configuration.vector)
        blocks, trips, splits = column_grid(formula, configuration, target, runs, length)
        chunk = trips * tile_rows
        grid: tuple[int, ...] = (blocks, splits)
        shared_bytes = (
            0 if configuration.down == 1 else configuration.threads // 32 * tile_columns * formula.state_bytes
        )
        arguments = {"width": problem.kept[0].extent, "runs_across": across}
        arguments["packs_outputs"] = splits == 1 and _packs_outputs(problem, configuration.vector)
        arguments["runs_multiplier"], arguments["runs_shift"] = reciprocal(across, 64 if entry == "strided" else 32)
        # The kernel splits off the innermost mode itself, and needs one more beyond it.
        kept = problem.kept if len(problem.kept) > 1 else [*problem.kept, Mode(1, {"x": 0, "out": 0})]
    else:
        chunk = tile_columns if configuration.chunked else max(length, 1)
        splits, kept = max(1, -(-length // chunk)), problem.kept
        grid = (-(-problem.outputs // tile_rows) * splits,)
    arguments |= {
        **{"x": "x", "out": "out", "scratch": "scratch" if splits > 1 else None},
        **{"outputs": problem.outputs, "length": length, "splits": splits, "chunk": chunk},
        **{"lowest": low // formula.input.size, "inside_bytes": max(high - low - 2 * WIDEST_ACCESS + 1, 0)},
        **mode_arguments("kept", kept, "x"),
        **mode_arguments("reduced", problem.reduced, "x"),
        "out_strides": padded([mode.strides["out"] for mode in kept]),
        "reduced_stride": problem.reduced[-1].strides["x"],
    }
    listed = entries(formula, configuration)
    lean = {} if entry == "strided" else {name: arguments[name][:2] for name in ("kept_strides", "out_strides")}
    first = Launch(listed[entry], grid, arguments | lean, shared_bytes)
    if splits == 1:
        return Plan([first])
    # How the states are shared out fixes the order of their sum, so it goes by their number alone.
    threads_down = -(-splits // _STATES_PER_FINISHING_THREAD)
    across_log2 = min(5, max(0, (FINISH_THREADS // threads_down).bit_length() - 1))
    grid = (-(-problem.outputs >> across_log2),)
    second = Launch(
        listed["finish"], grid, arguments | {"across_log2": across_log2}, FINISH_THREADS * formula.state_bytes
    )
    return Plan([first, second], splits * problem.outputs * formula.state_bytes)


def column_grid(formula: Formula, columns: Columns, target: Target, runs: Any, length: Any) -> tuple[Any, Any, Any]:
    """Blocks across, each block's trips to memory, and blocks down: one, unless that leaves the GPU idle for long.

    The sizes may be NumPy arrays, of many problems.
    """
    blocks = -(-runs // columns.across)
    trips = _at_least_one(-(-length // (columns.down * columns.depth)))
    is_split = (trips > TRIPS_BEFORE_SPLITTING) & (blocks > 0) & (2 * blocks < 3 * target.multiprocessors)
    if not np.any(is_split):
        return blocks, trips, 1
    to_fill_the_gpu = 3 * target.multiprocessors // _at_least_one(blocks)
    within_one_percent = length * formula.input.size // (101 * formula.state_bytes)
    most_splits = _where(within_one_percent < to_fill_the_gpu, within_one_percent, to_fill_the_gpu)
    each = -(-trips // _where(is_split, _at_least_one(most_splits), 1))
    return blocks, each, -(-trips // each)


def _where(condition: Any, if_so: Any, if_not: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_so, if_not)
    return if_so if condition else if_not


def _at_least_one(count: Any) -> Any:
    return _where(count > 0, count, 1)


def _packs_outputs(problem: ReduceProblem, vector: int) -> bool:
    inner, *outer = problem.kept
    steps = [inner.extent, *(mode.strides["out"] for mode in outer)]
    return inner.strides["out"] == 1 and problem.tensors["out"].aligns(vector, *steps)
