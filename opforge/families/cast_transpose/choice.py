"""The default configuration."""

from collections.abc import Sequence

from opforge.families.cast_transpose.configurations import Configuration, Tiling
from opforge.families.cast_transpose.formula import Formula
from opforge.families.cast_transpose.problem import CastProblem
from opforge.generator import Choice, Target

# Per multiprocessor: two and a half tiles of 64 x 64.
_FEW_ELEMENTS = 10240


def choose(formula: Formula, listed: Sequence[Configuration], problem: CastProblem, target: Target) -> Choice:
    fits = target.keeps_in_l2(problem.output_bytes)
    # The narrow tile splits a sector on every row that is not aligned, which can double a large array's time.
    tilings = [c for c in listed if isinstance(c, Tiling) and (fits or c.columns >= min(64, problem.n))]
    wide = [c for c in tilings if c.vector > 1]
    for overlapping in (c for c in listed if c.halo and not fits):
        if min(problem.m, problem.n) >= 2 * overlapping.columns and (not wide or _splits_sectors(problem, target)):
            return Choice(overlapping, "rows start in mid-sector, and the outputs do not fit in L2")
    if not wide:
        # Tall tiles split fewer of out_t's sectors between blocks, and leave fewer threads idle on short rows.
        tall = problem.n <= 64 or (problem.layout == "ragged" and formula.activation is None)
        chosen = min(tilings, key=lambda c: (c.rows > 64) != tall)
        return Choice(chosen, "the address, width or strides allow no 16-byte loads")
    if formula.activation and problem.elements < _FEW_ELEMENTS * target.multiprocessors:
        return Choice(min(wide, key=lambda c: c.columns), "small tiles share so little arithmetic out evenly")
    # Tall tiles write whole lines of out_t; short ones let one block's arithmetic overlap another's loads.
    tall = not fits and formula.activation is None and _fills_tall_tiles(formula, problem)
    chosen = min(wide, key=lambda c: (-c.vector, c.streaming != fits, (c.rows > 64) != tall))
    fused = "an activation" if formula.activation else "nothing"
    return Choice(chosen, f"the outputs {'fit' if fits else 'do not fit'} in L2, and {fused} is fused")


def _fills_tall_tiles(formula: Formula, problem: CastProblem) -> bool:
    if problem.grouping == "offsets" and formula.dbias:  # Each group then has a partial tile of its own.
        return problem.m >= 512 * problem.groups
    return problem.m >= 512 or -problem.m % 128 < 64


def _splits_sectors(problem: CastProblem, target: Target) -> bool:
    """More of them than the wide tilings can hide, which is one output's, while L2 holds most of what is written."""
    out_t = problem.views["out_t"].tensor
    return not out_t.aligns(32, out_t.strides[0]) and (
        not problem.packs_rows(16) or 4 * problem.output_bytes > 3 * target.l2_bytes
    )
