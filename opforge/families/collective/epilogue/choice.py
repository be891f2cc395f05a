"""The default configuration, by nothing that could differ between ranks."""

from collections.abc import Callable, Sequence

from opforge.families.collective.base import reads_too_much_in_one_shot
from opforge.families.collective.epilogue.configurations import RowExchange
from opforge.families.collective.epilogue.problem import RowsProblem
from opforge.families.collective.epilogue.room import Room
from opforge.generator import Choice, Target

# Measured on an H200, with 8 ranks.
# An eager one-shot saves a trip, and pays while one block gets up to this many bytes from all ranks.
_MOST_ONE_SHOT_BYTES = 8 << 10
# A crew costs a trip, and pays only for f32 words.
_CREW_WORD_BYTES = 4


def choose(
    listed: Sequence[RowExchange], problem: RowsProblem, target: Target, at_once: Callable[[RowExchange], int]
) -> Choice:
    """`at_once` gives the runs that a configuration can have in flight."""
    able = [each for each in listed if Room(each, problem).refusal() is None]
    # Ranks of several processes on one GPU count on idle multiprocessors, which may lie too far apart for a cluster.
    if target.arch >= 90 and (problem.team.rank is None or problem.team.sharers == 1):
        able = [each for each in able if each.crew == 1]
    else:
        able = [each for each in able if each.tiling.blocks == 1]
    eager = _snug([each for each in able if each.eager], problem)
    in_one_piece = [each for each in eager if max(1, Room(each, problem).runs) <= at_once(each)]
    if in_one_piece:
        return Choice(_eager(in_one_piece, problem), "the rows go through the inbox in one piece")
    snug = _snug([each for each in able if not each.eager], problem)
    if snug[0].tiling.loops:
        return Choice(snug[0], "the row does not fit in registers, or in the buffer")
    two_shot = reads_too_much_in_one_shot(problem.elements * problem.halves * problem.sent.size, problem.team)
    suited = [each for each in snug if each.two_shot == two_shot] or snug
    if Room(suited[0], problem).runs <= at_once(suited[0]):
        return Choice(suited[0], "the rows are few, but too many for the inbox")
    return Choice(suited[-1], "the rows are many")


def _snug(candidates: Sequence[RowExchange], problem: RowsProblem) -> Sequence[RowExchange]:
    """Those with the narrowest tile that holds a row; else, with the widest."""
    widths = sorted({each.tiling.columns for each in candidates})
    holding = [columns for columns in widths if columns >= problem.own.rows.width]
    return [each for each in candidates if each.tiling.columns in (holding[:1] or widths[-1:])]


def _eager(candidates: Sequence[RowExchange], problem: RowsProblem) -> RowExchange:
    """A row's letters take one multiprocessor longer than it takes a cluster to share the row's statistics."""
    candidates = [each for each in candidates if each.tiling.blocks > 1] or candidates
    elements = min(problem.own.rows.width, candidates[0].tiling.columns) * problem.halves
    received = elements * problem.sent.size * problem.team.ranks
    for each in candidates:
        if not each.two_shot and received <= _MOST_ONE_SHOT_BYTES * each.blocks_for_a_run:
            return each
    two_shot = [each for each in candidates if each.two_shot] or candidates
    wants_crew = problem.sent.size == _CREW_WORD_BYTES
    return (max if wants_crew else min)(two_shot, key=lambda each: each.crew)
