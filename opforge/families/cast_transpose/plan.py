"""The launches for one problem: clear the maxima, measure, cast, finish dbias, and invert, each where it is needed."""

from typing import Any

from opforge.families.cast_transpose import entries
from opforge.families.cast_transpose.configurations import Configuration
from opforge.families.cast_transpose.entries import BAND, FINISH_TILE, SCALES, SWEEP_THREADS, Variant
from opforge.families.cast_transpose.formula import GIVEN, Formula
from opforge.families.cast_transpose.problem import BY_ROW, MOST_MODES, CastProblem, View
from opforge.families.modes import divisors
from opforge.generator import Entry, Launch, Plan, Target
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import Mode

# Where only out_t is ragged, going down first lets the two parts of its split sectors meet in L2: up to 10% quicker.
_RAGGED_STRIP = 64
_ARRAYS = (*BY_ROW, "out_t", *SCALES, "scale", "amax", "tensor_scale_inv", "noop", "offsets", "dbias")


def plan(formula: Formula, tiling: Configuration, problem: CastProblem, target: Target) -> Plan:
    if problem.groups == 0:
        return Plan([])
    listed = entries.entries(formula, tiling)
    grid, tiles = _tiles(formula, tiling, problem)
    scratch_bytes, sums = _sums(problem) if formula.dbias else (0, {})
    shared = _arrays(problem) | problem.scalars | sums | {"m": problem.m, "groups": problem.groups}
    arguments = shared | tiles | _matrices(problem, target) | _scales(formula, problem)
    variant = Variant(
        "ragged" if tiling.halo else problem.layout, problem.grouping, problem.is_turned and formula.dbias
    )

    launches = []
    if problem.gathers_maxima:
        launches += _sweep(formula, problem, listed["clear"], shared)
    if problem.gathers_maxima and formula.measuring_rule and problem.elements:
        launches.append(
            Launch(entries.measure(formula, tiling, variant), grid, arguments, tiling.shared_bytes(formula))
        )
    # Even an empty matrix has a scale of its own to report.
    if problem.elements or formula.has_tensor_scale:
        launches.append(Launch(entries.cast(formula, tiling, variant), grid, arguments, tiling.shared_bytes(formula)))
    if formula.dbias and sums["width"]:
        launches.append(_finish(problem, entries.finish(formula, problem.grouping), shared))
    if problem.gathers_maxima and formula.block:
        launches += _sweep(formula, problem, listed["invert"], shared)
    return Plan(launches, scratch_bytes)


def _arrays(problem: CastProblem) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name in _ARRAYS:
        view = problem.views.get(name)
        field = "scale_pointer" if name == "scale" else name
        arguments[field] = view.name if view else None
        arguments[f"{field}_pitch"] = view.pitch if view else 0
        arguments[f"{field}_half"] = view.half if view else 0
    return arguments


def _tiles(formula: Formula, tiling: Configuration, problem: CastProblem) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and what takes a block to its tile. A matrix with no values still gets one."""
    down, across = 1, 1
    if problem.m * problem.n:
        down = -(-(problem.m + tiling.halo) // tiling.rows)
        across = -(-(problem.n + tiling.halo) // tiling.columns)
    slots = down * problem.groups if problem.grouping == "stacked" else down
    if problem.grouping == "offsets" and formula.dbias:
        slots = problem.m // tiling.rows + problem.groups
    goes_down = problem.layout == "ragged" and tiling.vector > 1 and not tiling.halo
    strip = 1
    while goes_down and strip < _RAGGED_STRIP and 2 * strip <= slots:
        strip *= 2
    arguments = {"tiles_down": down, "tiles_across": across, "strip_log2": strip.bit_length() - 1}
    arguments["across_multiplier"], arguments["across_shift"] = reciprocal(across, 32)
    arguments["down_multiplier"], arguments["down_shift"] = reciprocal(down if problem.grouping == "stacked" else 1, 32)
    return (-(-slots // strip) * strip * across,), arguments


def _matrices(problem: CastProblem, target: Target) -> dict[str, Any]:
    modes = (problem.modes + [Mode(1, {})] * MOST_MODES)[: MOST_MODES if problem.is_strided else 1]
    arguments: dict[str, Any] = {"n": problem.n, "row_modes": len(problem.modes), **divisors(modes[:-1])}
    for name in BY_ROW:
        along_row = problem.views[name].tensor.strides[-1] if name in problem.views else 0
        down = [mode.strides.get(name, 0) for mode in modes]
        arguments[f"{name}_strides"] = [along_row, *down] if problem.is_strided else down
    arguments["out_t_strides"] = problem.views["out_t"].tensor.strides if "out_t" in problem.views else 0
    # Up to 20% quicker where the blocks that share a sector come far apart, and a little slower elsewhere.
    arguments["fetches_sectors"] = problem.layout == "ragged" and not target.keeps_in_l2(problem.output_bytes)
    return arguments


def _scales(formula: Formula, problem: CastProblem) -> dict[str, Any]:
    if not formula.block:
        return {}
    arguments: dict[str, Any] = {"is_measured": problem.gathers_maxima}
    for name, (rows, length) in zip(SCALES, ((problem.m, problem.n), (problem.n, problem.m)), strict=True):
        parts: dict[str, Any] = {"steps": 0, "lines": 0, "blocks": 0, "run": 1}
        if view := problem.views.get(name):
            if formula.block == "row":
                lines, blocks = rows, 1
            else:
                lines, blocks = view.layout.padded(-(-rows // formula.block[0]), -(-length // formula.block[1]))
            steps = view.layout.steps(view.tensor.strides, blocks)
            parts = {"steps": steps, "lines": lines, "blocks": blocks, "run": _run(view, steps, blocks)}
        arguments |= {f"{name}_{part}": value for part, value in parts.items()}
    return arguments


def _run(view: View, steps: list[int], blocks: int) -> int:
    """How many scales of one byte can be stored at once."""
    line, block, to_32_lines, to_128_lines, to_4_blocks = steps
    if view.tensor.element.size > 1 or block != 1:
        return 1
    others = blocks, view.pitch, line, to_32_lines, to_128_lines
    if to_4_blocks == 4 and view.tensor.aligns(8, *others):
        return 8
    return 4 if view.tensor.aligns(4, to_4_blocks, *others) else 1


def _sums(problem: CastProblem) -> tuple[int, dict[str, Any]]:
    """The scratch for dbias has a line for each band. With offsets, group g's start at its first row's, plus g."""
    width = problem.tensors["dbias"].shape[-1]
    bands = -(-(problem.n if problem.is_turned else problem.m) // BAND)
    if problem.grouping == "offsets":
        pitch, lines = 1, problem.m // BAND + problem.groups
    else:
        pitch, lines = bands, bands * problem.groups
    scratch_bytes = 4 * lines * width
    scratch = "scratch" if scratch_bytes else None
    return scratch_bytes, {"scratch": scratch, "scratch_pitch": pitch * width, "width": width, "bands": bands}


def _finish(problem: CastProblem, entry: Entry, shared: dict[str, Any]) -> Launch:
    blocks = -(-shared["width"] // FINISH_TILE[0])
    arguments = shared | {"dbias_stride": problem.tensors["dbias"].strides[-1], "blocks_per_group": blocks}
    return Launch(entry, (blocks * problem.groups,), arguments, 4 * entry.threads)


def _sweep(formula: Formula, problem: CastProblem, entry: Entry, shared: dict[str, Any]) -> list[Launch]:
    # A delayed amax that the caller left out starts at 0, even if nothing else is written.
    arguments: dict[str, Any] = shared | {"noop": None if formula.scaling is GIVEN else shared["noop"]}
    for name in formula.maxima:
        parts = {"size": 0, "lines": 1, "stride": 0}
        if view := problem.views.get(name):
            stride = view.tensor.strides[0] if name in SCALES else 0
            parts = {"size": problem.tensors[view.name].size, "lines": view.tensor.size, "stride": stride}
        arguments |= {f"{name}_{part}": value for part, value in parts.items()}
    most = max(arguments[f"{name}_size"] for name in formula.maxima)
    return [Launch(entry, (-(-most // SWEEP_THREADS),), arguments)] if most else []
