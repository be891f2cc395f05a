"""The kernels' parameters, and their values for one problem."""

from functools import cache
from typing import Any

from opforge.families.attention.configurations import Configuration
from opforge.families.attention.formula import Formula
from opforge.families.attention.problem import MergeProblem
from opforge.families.modes import MOST_MODES, padded
from opforge.generator import Entry, Field, Launch, Parameters, Plan
from opforge.generator.parameters import reciprocal

_TENSORS = ("values", "lse", "out", "lse_out")
# Tokens and heads, which the usual layouts of values and lse keep apart.
_LEAN_MODES = 2


@cache
def entries(formula: Formula, configuration: Configuration) -> dict[str, Entry]:
    """The lean kernel counts in 32 bits, has two modes of rows, and takes all the splits in one round."""
    threads = configuration.threads
    return {
        name: Entry(name, "merge", _parameters(formula, name), threads, waits=True, resident_blocks=1)
        for name in ("lean", "general")
    }


def _parameters(formula: Formula, name: str) -> Parameters:
    general = name == "general"
    index, stride, multiplier = ("s64", "s64", "u64") if general else ("u32", "s32", "u32")
    modes = MOST_MODES if general else _LEAN_MODES
    fields = [
        Field.pointer("values", formula.values),
        Field.pointer("lse", "f32"),
        Field.pointer("out", formula.output, writable=True),
        Field.pointer("lse_out", "f32", writable=True),
        *(Field.value(name, index) for name in ("strips", "strips_across")),
        Field.value("strips_multiplier", multiplier),
        *(Field.value(name, stride) for name in ("width", "values_step", "out_step")),
        *(Field.value(f"{name}_split_stride", stride) for name in ("values", "lse")),
        *(Field.value(f"{name}_strides", stride, modes) for name in _TENSORS),
        Field.value("extents", index, modes),
        Field.value("multipliers", multiplier, modes),
        Field.value("shifts", "u32", modes),
        Field.value("strips_shift", "u32"),
        *(Field.value(name, "s32") for name in ("modes", "splits")),
        *(Field.value(name, "f32") for name in ("log2_of_base", "log_of_2")),
    ]
    return Parameters(name.title(), fields, {"kGeneral": general})


def has_lean_layout(problem: MergeProblem) -> bool:
    spans = [(tensor.span, tensor.element.size) for tensor in problem.tensors.values()]
    has_short_offsets = all(high - low < 2**31 * size for (low, high), size in spans)
    has_few_strips = problem.rows * (problem.columns.extent + 1) < 2**30
    # An empty array has no span to bound its strides.
    has_values = problem.tensors["values"].size > 0
    return len(problem.row_modes) <= _LEAN_MODES and has_values and has_short_offsets and has_few_strips


def plan(formula: Formula, configuration: Configuration, problem: MergeProblem) -> Plan:
    if problem.rows == 0:
        return Plan([])
    is_lean = problem.splits.extent <= configuration.depth and has_lean_layout(problem)
    name, bits, length = ("lean", 32, _LEAN_MODES) if is_lean else ("general", 64, MOST_MODES)
    # A row with no columns still has an lse.
    strips_across = max(1, -(-problem.columns.extent // configuration.columns))
    strips = problem.rows * strips_across
    strips_multiplier, strips_shift = reciprocal(strips_across, bits)
    # What is left of a row's number is its place in the last mode, so that one needs no division.
    inner_modes = problem.row_modes[:-1]
    reciprocals = [reciprocal(mode.extent, bits) for mode in inner_modes]
    arguments: dict[str, Any] = {
        "strips": strips,
        "strips_across": strips_across,
        "strips_multiplier": strips_multiplier,
        "strips_shift": strips_shift,
        "width": problem.columns.extent,
        "values_step": problem.columns.strides["values"],
        "out_step": problem.columns.strides["out"],
        "splits": problem.splits.extent,
        "values_split_stride": problem.splits.strides["values"],
        "lse_split_stride": problem.splits.strides["lse"],
        "modes": len(problem.row_modes),
        "extents": padded([mode.extent for mode in inner_modes], length),
        "multipliers": padded([multiplier for multiplier, _ in reciprocals], length),
        "shifts": padded([shift for _, shift in reciprocals], length),
        "log2_of_base": problem.log2_of_base,
        "log_of_2": 1 / problem.log2_of_base,
    }
    for tensor in _TENSORS:
        arguments[tensor] = tensor
        arguments[f"{tensor}_strides"] = padded([mode.strides[tensor] for mode in problem.row_modes], length)
    blocks = -(-strips // configuration.strips_per_block)
    shared_bytes = configuration.shared_bytes(formula.values.size)
    return Plan([Launch(entries(formula, configuration)[name], (blocks,), arguments, shared_bytes)])
