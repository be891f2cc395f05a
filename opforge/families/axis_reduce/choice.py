"""The default configuration."""

from functools import cache
from math import prod

import numpy as np

from opforge.families.axis_reduce.configurations import Columns, Rows, configurations
from opforge.families.axis_reduce.formula import Formula
from opforge.families.axis_reduce.plan import TRIPS_BEFORE_SPLITTING, column_grid
from opforge.families.axis_reduce.problem import ReduceProblem
from opforge.generator import Choice, Target
from opforge.generator.recording import shown
from opforge.generator.tabulated import Rule, tabulated

# A cost model for columns, in microseconds, fitted on an H200 to some sixty problems, most of them drawn at random.
_ROUND_TRIP, _SECOND_PASS = 0.53, 1.2
_LOAD, _ELEMENT = 0.0064, 0.00067
_MERGE, _MERGE_PER_OUTPUT = 0.15, 0.016
_BYTES_PER_MICROSECOND, _BYTES_LOST_PER_PIECE = 4.4e6, 13


def choose(formula: Formula, problem: ReduceProblem, target: Target) -> Choice:
    if problem.form == "rows":
        return _for_rows([c for c in configurations(formula.input.size) if isinstance(c, Rows)], problem, target)
    # Ragged columns are quicker with single loads, which also make their stores adjacent.
    widest = problem.vector if problem.entry("columns", problem.vector) == "aligned" else 1
    streams = target.keeps_in_l2(problem.tensors["out"].nbytes)
    listed, quickest = _cost_model(formula, target, widest, streams)
    inner, *outer = (mode.extent for mode in problem.kept)
    chosen = listed[tabulated(quickest, problem.length, prod(outer), inner)]
    return Choice(chosen, f"by a model of its trips to memory and instructions, {chosen.across} threads across do best")


def _for_rows(listed: list[Rows], problem: ReduceProblem, target: Target) -> Choice:
    """The lanes, vector and chunks fix the order of the sum, so they go by the length alone."""
    length = problem.length
    whole = sorted((c for c in listed if not c.chunked), key=lambda c: (c.tile_length, c.rows))
    wide, single = [c for c in whole if c.vector > 1], [c for c in whole if c.vector == 1]
    if length > TRIPS_BEFORE_SPLITTING * wide[-1].tile_length:
        return Choice(next(c for c in listed if c.chunked), f"rows of {shown(length)} are too long for one block")
    fitting = next((c for c in wide if c.tile_length >= length), wide[-1])
    if length % problem.vector:
        # Cutting runs out of aligned words pays only on long rows. A large tile may take a trip or two more, as the
        # next larger one would be mostly idle.
        fitting = next((c for c in single if c.tile_length * (9 if c.depth > 16 else 4) // 4 >= length), fitting)
    # Several rows to a thread keep more bytes in flight, once there are threads enough to fill the GPU.
    crowded = problem.outputs * fitting.lanes > 2048 * target.multiprocessors
    same_order = [c for c in whole if (c.lanes, c.vector, c.depth) == (fitting.lanes, fitting.vector, fitting.depth)]
    return Choice(
        same_order[-1 if crowded else 0], f"a row of {shown(length)} suits a group of {fitting.lanes} threads"
    )


@cache
def _cost_model(formula: Formula, target: Target, widest: int, streams: bool) -> tuple[list[Columns], Rule]:
    """The candidates, and the function of a problem's sizes that gives the place of the quickest."""
    listed = [c for c in configurations(formula.input.size) if isinstance(c, Columns) and c.vector <= widest]
    listed.sort(key=lambda c: c.streaming != streams)  # The first wins a tie.

    def quickest(length: np.ndarray, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        return np.argmin([_estimated_microseconds(formula, c, target, length, outer, inner) for c in listed], axis=0)

    return listed, quickest


def _estimated_microseconds(
    formula: Formula, c: Columns, target: Target, length: np.ndarray, outer: np.ndarray, inner: np.ndarray
) -> np.ndarray:
    blocks, trips, splits = column_grid(formula, c, target, -(-inner // c.vector) * outer, length)
    merge = (c.down > 1) * (_MERGE + _MERGE_PER_OUTPUT * c.vector)
    issue = -(-blocks * splits // target.multiprocessors) * (merge + trips * c.depth * (_LOAD + _ELEMENT * c.vector))
    piece = np.clip(inner * c.down, 1, c.across * c.vector) * formula.input.size
    memory = length * outer * inner * formula.input.size / _BYTES_PER_MICROSECOND * (1 + _BYTES_LOST_PER_PIECE / piece)
    return np.sqrt(issue**2 + memory**2 + (_ROUND_TRIP * trips) ** 2) + _SECOND_PASS * (splits > 1)
