"""The default configuration.

As in split-K, the aim is one round trip to memory: every split in flight at once, spread over all the multiprocessors.
A *share* is the bytes of one split that fall to each multiprocessor.
"""

from collections.abc import Sequence
from math import log2

from opforge.families.attention.configurations import Configuration, Registers, Staged
from opforge.families.attention.problem import MergeProblem
from opforge.generator import Choice, Target
from opforge.generator.recording import shown

# 64 registers: with more, too few threads fit on a multiprocessor.
_BYTES_IN_FLIGHT_PER_THREAD = 256
# A warp for each of a multiprocessor's schedulers comes before wide accesses.
_LEAST_THREADS = 120
# Past this many splits, and under this share, threads that each load their own columns leave memory idle.
_DEEP, _STARVED_SHARE = 32, 512
# Under this share, strips of a whole cache line would leave multiprocessors with no block.
_NARROW_SHARE = 96
# From this share on, a multiprocessor is full of threads, and only more loads in each keep more bytes in flight.
_CROWDED_SHARE = 32768


def choose(configurations: Sequence[Configuration], problem: MergeProblem, target: Target) -> Choice:
    size = problem.tensors["values"].element.size
    share = problem.rows * problem.columns.extent * size // target.multiprocessors
    staged = [c for c in configurations if isinstance(c, Staged) and problem.aligns("values", c.vector)]
    if staged and problem.splits.extent > _DEEP and share < _STARVED_SHARE:
        return _staged(staged, problem, share)

    widest = problem.widest_access
    in_registers = [c for c in configurations if isinstance(c, Registers) and c.vector <= widest]
    depth = _depth(problem.splits.extent, 64 if share < _CROWDED_SHARE else 16)
    width = _bytes_per_access(share, depth)
    repeats = 2 if depth == 2 and share >= _CROWDED_SHARE else 1
    streaming = target.keeps_in_l2(problem.tensors["out"].nbytes)

    def distance(c: Registers) -> tuple[float, ...]:
        depth_gap = abs(log2(c.depth / depth))
        width_gap = abs(log2(c.vector * size / width))
        return depth_gap, c.depth < depth, width_gap, c.streaming != streaming, abs(c.repeats - repeats)

    chosen = min(in_registers, key=distance)
    return Choice(
        chosen,
        f"registers hold {chosen.depth} of the {shown(problem.splits.extent)} splits at a time, "
        f"and {shown(share)} bytes of a split per multiprocessor suit {chosen.vector * size}-byte loads",
    )


def _staged(staged: Sequence[Staged], problem: MergeProblem, share: int) -> Choice:
    size = problem.tensors["values"].element.size
    depth = _depth(problem.splits.extent, 256)
    strip_bytes = 64 if share < _NARROW_SHARE else 128
    chosen = min(staged, key=lambda c: (abs(c.depth - depth), abs(c.columns * size - strip_bytes)))
    return Choice(
        chosen,
        f"{shown(problem.rows)} rows are too few to fill the GPU, "
        f"so whole blocks copy their {shown(problem.splits.extent)} splits to shared memory",
    )


def _depth(splits: int, deepest: int) -> int:
    """The least power of two that holds every split, up to `deepest`."""
    depth = 2
    while depth < deepest and depth < splits:
        depth *= 2
    return depth


def _bytes_per_access(share: int, depth: int) -> int:
    if depth <= 4:
        return 16
    for width in (16, 8):
        if width * depth <= _BYTES_IN_FLIGHT_PER_THREAD and share >= width * _LEAST_THREADS:
            return width
    return 4
