"""The launch for one problem."""

from typing import Any

from opforge.errors import UnsupportedError
from opforge.families.epilogue.configurations import Tiling
from opforge.families.epilogue.formula import Formula
from opforge.families.epilogue.problem import MOST_MODES, EpilogueProblem
from opforge.families.epilogue.variant import entry_for, variant_for
from opforge.families.modes import divisors
from opforge.generator import Entry, Launch, Plan, Target
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import Mode

# With up to this many blocks for each multiprocessor, the next kernel's can wait beside ours and delay none.
_FEW_BLOCKS = 2


def require_clusters(tiling: Tiling, target: Target) -> None:
    if tiling.blocks > 1 and target.arch < 90:
        raise UnsupportedError(
            f"{tiling} has clusters, which need sm_90 or later, and {target.name} is sm_{target.arch}"
        )


def plan(formula: Formula, tiling: Tiling, problem: EpilogueProblem, target: Target) -> Plan:
    require_clusters(tiling, target)
    if all(problem.tensors[name].size == 0 for name in ("out", "scale_inv") if name in problem.tensors):
        return Plan([])
    entry = entry_for(formula, tiling, variant_for(formula, tiling, problem, target))
    values = arguments(entry, tiling, problem)
    down = -(-problem.rows.count // tiling.rows_per_block)
    blocks = down * (tiling.blocks if tiling.owns_row else values["across"])
    values["releases_early"] = blocks <= _FEW_BLOCKS * target.multiprocessors
    return Plan([Launch(entry, (blocks,), values, 4 * tiling.shared_floats * formula.statistics)])


def arguments(entry: Entry, tiling: Tiling, problem: EpilogueProblem) -> dict[str, Any]:
    rows = problem.rows
    values: dict[str, Any] = {field.name: None if field.is_pointer else 0 for field in entry.parameters.fields}
    values |= rows.arguments | {"rows": rows.count, "width": rows.width}
    if tiling.loops or not tiling.owns_row:
        values["across"] = max(1, -(-rows.width // tiling.columns))
        values["across_multiplier"], values["across_shift"] = reciprocal(values["across"], 32)
    modes = problem.modes
    if "extents" in values:
        modes = [*modes, *[Mode(1, {})] * MOST_MODES][:MOST_MODES]
        values |= divisors(modes[:-1])
    for name, placed in rows.placed.items():
        values[name] = name
        values[f"{name}_strides"] = [mode.strides.get(name, 0) for mode in modes]
        values[f"{name}_step"] = placed.step
    return values
