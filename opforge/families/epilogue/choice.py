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

# All measured on an H200.
# A cluster costs about 0.3 us, and more with each row. One multiprocessor reads this many bytes in those times.
_BYTES_FOR_A_CLUSTER, _BYTES_FOR_EACH_ROW = 36 << 10, 8 << 10
# With more 16-byte loads than this in flight, a thread takes so many registers that half as many are resident.
_FEW_LOADS = 4
# Larger blocks are too few to a multiprocessor for the loads of one to overlap the arithmetic of another.
_MOST_LANES_IF_CROWDED, _MOST_UNALIGNED_LANES = 256, 512
_MOST_SUMMED_GROUPS = 4


def choose(formula: Formula, listed: Sequence[Tiling], problem: EpilogueProblem, target: Target) -> Choice:
    width = problem.rows.width
    is_crowded = _is_crowded(formula, problem, target)
    reason = "the rows are many" if is_crowded else "the rows are few, so each gets all the threads that it can use"
    if not listed[0].owns_row:
        return Choice(_tile(listed, width, 2 if is_crowded and _loads(formula, problem) <= _FEW_LOADS else 1), reason)
    whole = [tiling for tiling in listed if not tiling.loops and tiling.columns >= width]
    if not is_crowded or not problem.is_packed or problem.partitions is not None:
        whole = [tiling for tiling in whole if not tiling.is_snug]
    if not whole:
        return Choice(listed[-1], "the row does not fit in registers")
    columns = min(tiling.columns for tiling in whole)
    snug = sorted((tiling for tiling in whole if tiling.columns == columns), key=lambda t: (-t.blocks, t.groups))
    for cluster in snug:
        if cluster.blocks > 1 and _suits_cluster(formula, cluster, problem, target):
            return Choice(cluster, "the rows are few, and too deep for one multiprocessor each")
    single = [tiling for tiling in snug if tiling.blocks == 1]
    if not is_crowded:
        return Choice(single[0], reason)
    if not problem.is_packed:  # Loaded by the element, one group already has many loads in flight.
        return Choice(next((tiling for tiling in single if tiling.lanes <= _MOST_UNALIGNED_LANES), single[-1]), reason)
    if problem.partitions is not None:  # More groups than this are summed a batch at a time, each a trip to memory.
        single = [tiling for tiling in single if tiling.groups <= _MOST_SUMMED_GROUPS] or single
    small = [tiling for tiling in single if tiling.groups > 1 and tiling.lanes <= _MOST_LANES_IF_CROWDED]
    return Choice(small[0] if small else single[-1], reason)


def _loads(formula: Formula, problem: EpilogueProblem) -> int:
    """Of 16 bytes of x, for each group."""
    return (1 if problem.partitions is None else problem.partitions) * formula.halves * formula.input.size // 2


def _is_crowded(formula: Formula, problem: EpilogueProblem, target: Target) -> bool:
    """Whether a thread for each group would be more than the GPU holds at once."""
    resident = target.multiprocessors * (1024 if _loads(formula, problem) <= _FEW_LOADS else 512)
    is_one_wave = problem.rows.count <= target.multiprocessors and formula.statistics > 0
    return not is_one_wave and problem.rows.count * problem.rows.width > resident * GROUP


def _suits_cluster(formula: Formula, cluster: Tiling, problem: EpilogueProblem, target: Target) -> bool:
    rows = problem.rows.count
    if target.arch < 90 or 2 * rows * cluster.blocks > target.multiprocessors:
        return False
    return problem.row_bytes * formula.halves >= _BYTES_FOR_A_CLUSTER + rows * _BYTES_FOR_EACH_ROW


def _tile(listed: Sequence[Tiling], width: int, groups: int) -> Tiling:
    """The widest that leaves at most an eighth of its threads idle; else the one that leaves fewest."""
    candidates = sorted((tiling for tiling in listed if tiling.groups <= groups), key=lambda t: (-t.groups, -t.columns))
    for tiling in candidates:
        if tiling.lanes >= 16 and 8 * (-width % tiling.columns) <= width:
            return tiling
    single = [tiling for tiling in reversed(candidates) if tiling.groups == 1]
    return next((tiling for tiling in single if tiling.columns >= width or tiling.lanes >= 16), single[-1])
