"""The default configuration.

Few rows are bound by latency, so each gets as many threads as it can use. Many rows are bound by memory, which wants
several loads in flight for each thread, and many small blocks to take turns.
"""

from collections.abc import Sequence

from opforge.families.epilogue.configurations import Tiling
from opforge.families.epilogue.formula import Formula
from opforge.families.epilogue.problem import EpilogueProblem
from opforge.families.stages.twin import GROUP
from opforge.generator import Choice, Target

# From this many bytes of x in a row, one multiprocessor's trip to memory takes longer than a cluster's barrier.
_DEEP_ROW = 48 << 10
# Groups for each multiprocessor, from which a second group for each thread pays, and from which four do.
_CROWDED, _VERY_CROWDED = 1024, 4096
_LOADS_IN_FLIGHT = 4


def choose(formula: Formula, listed: Sequence[Tiling], problem: EpilogueProblem, target: Target) -> Choice:
    rows, width = problem.rows.count, problem.rows.width
    groups = _groups_for_each_thread(formula, problem, target)
    reason = f"this many rows suit {groups} group{'s' * (groups > 1)} for each thread"
    if not listed[0].owns_row:
        return Choice(_tile(listed, width, groups), reason)
    whole = [tiling for tiling in listed if not tiling.loops and tiling.columns >= width]
    if not whole:
        return Choice(listed[-1], "the row does not fit in registers")
    columns = min(tiling.columns for tiling in whole)
    snug = [tiling for tiling in whole if tiling.columns == columns]
    if target.arch >= 90 and problem.row_bytes * formula.halves >= _DEEP_ROW:
        for cluster in sorted(snug, key=lambda tiling: -tiling.blocks):
            if cluster.blocks > 1 and rows * cluster.blocks <= target.multiprocessors:
                return Choice(cluster, "the rows are few, and too deep for one multiprocessor each")
    single = [tiling for tiling in snug if tiling.blocks == 1]
    return Choice(min(single, key=lambda tiling: abs(tiling.groups - groups)), reason)


def _groups_for_each_thread(formula: Formula, problem: EpilogueProblem, target: Target) -> int:
    share = problem.rows.count * problem.rows.width // (GROUP * target.multiprocessors)
    if share < _CROWDED or not problem.is_packed:
        return 1
    # In 16-byte loads for each group.
    depth = 1 if problem.partitions is None else problem.partitions
    loads = depth * formula.halves * formula.input.size // 2 + ("residual" in problem.tensors)
    if loads >= _LOADS_IN_FLIGHT:
        return 1
    return 4 if loads == 1 and share >= _VERY_CROWDED else 2


def _tile(listed: Sequence[Tiling], width: int, groups: int) -> Tiling:
    """The widest that leaves at most an eighth of its threads idle; else the one that leaves fewest."""
    candidates = sorted((tiling for tiling in listed if tiling.groups <= groups), key=lambda t: (-t.groups, -t.columns))
    for tiling in candidates:
        if tiling.lanes >= 16 and 8 * (-width % tiling.columns) <= width:
            return tiling
    single = [tiling for tiling in reversed(candidates) if tiling.groups == 1]
    return next((tiling for tiling in single if tiling.columns >= width or tiling.lanes >= 16), single[-1])
