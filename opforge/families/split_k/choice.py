"""The default configuration.

Most problems are bound by latency, so the aim is one round trip to memory: every partition in flight at once, spread
over all the multiprocessors. The rule works in bytes, multiprocessors and L2 size, never in particular shapes.
"""

from collections.abc import Sequence
from math import log2

from opforge.families.split_k.configurations import SHALLOW, Configuration, Registers, Shallow, Staged
from opforge.families.split_k.problem import SplitKProblem
from opforge.generator import Choice, Target
from opforge.generator.recording import shown

# 64 registers: with more, too few threads fit on a multiprocessor.
_BYTES_IN_FLIGHT_PER_THREAD = 256
_TWO_WARPS = 64

# The rest are shares: bytes of one partition per multiprocessor. Each is about where the two choices met on an H200.
# Below these, too few threads are left to keep memory busy, when partitions take several rounds of registers or one.
_STARVED_IN_ROUNDS, _STARVED_IN_ROUNDS_IF_NARROW, _STARVED_IN_ONE_ROUND = 1280, 512, 128
# From these on, the registers of a depth past 32 cost more in resident threads than they save in round trips.
_CROWDED_IN_ROUNDS, _CROWDED_IN_ONE_ROUND = 1536, 2048
# A staged block has a multiprocessor to itself up to the first, and shares it with several from the second.
_ONE_BLOCK, _SEVERAL_BLOCKS = 256, 512
# A multiprocessor's 2048 threads take this many bytes at one pack each. Past it a problem runs in several waves, and
# bytes in flight count for more than latency.
_ONE_WAVE = 2048 * 16


def choose(configurations: Sequence[Configuration], problem: SplitKProblem, target: Target) -> Choice:
    runnable = [c for c in configurations if c.vector <= problem.widest_load]
    in_registers = [c for c in runnable if isinstance(c, Registers)]
    size = problem.tensors["workspace"].element.size
    share = problem.elements * size // target.multiprocessors
    shallow = [c for c in runnable if isinstance(c, Shallow) and c.depth >= problem.partitions]
    if shallow and share * (2 if problem.halves else 1) >= _ONE_WAVE:
        return _shallow(shallow, problem)

    deepest = max(c.depth for c in in_registers)
    # Weights are not staged, so a staged kernel would wait for them batch by batch.
    if "weights" not in problem.tensors and _is_starved(problem, share, deepest):
        return _staged([c for c in runnable if isinstance(c, Staged)], problem, target)

    depth = _depth(problem.partitions, share, deepest)
    width = _bytes_per_access(share, depth)
    streaming = _streams(problem, target)

    def distance(c: Registers) -> tuple[float, ...]:
        width_gap = abs(log2(c.vector * c.repeats * size / width))
        return abs(log2(c.depth / depth)), width_gap, -c.vector, c.streaming != streaming

    chosen = min(in_registers, key=distance)
    return Choice(
        chosen,
        f"registers hold {chosen.depth} of the {shown(problem.partitions)} partitions at a time, "
        f"and {shown(share)} bytes of a partition per multiprocessor suit {chosen.vector * size}-byte loads",
    )


def _shallow(shallow: Sequence[Shallow], problem: SplitKProblem) -> Choice:
    chosen = min(shallow, key=lambda c: c.depth)
    return Choice(
        chosen,
        f"{shown(problem.elements)} outputs fill the GPU, and with no more than {SHALLOW} partitions "
        "they need threads that keep many bytes in flight in few registers",
    )


def _is_starved(problem: SplitKProblem, share: int, deepest: int) -> bool:
    is_wide = problem.widest_load * problem.tensors["workspace"].element.size == 16
    if problem.partitions > deepest:
        return share < (_STARVED_IN_ROUNDS if is_wide else _STARVED_IN_ROUNDS_IF_NARROW)
    return is_wide and problem.partitions > 32 and share < _STARVED_IN_ONE_ROUND


def _depth(partitions: int, share: int, deepest: int) -> int:
    """The least power of two that holds every partition, if the registers allow."""
    depth = 4
    while depth < deepest and depth < partitions:
        depth *= 2
    if depth > 32 and share >= (_CROWDED_IN_ONE_ROUND if partitions <= deepest else _CROWDED_IN_ROUNDS):
        return 32
    return depth


def _bytes_per_access(share: int, depth: int) -> int:
    """Two warps per multiprocessor come before wide accesses."""
    if depth == 4:
        return 16
    for width in (16, 8):
        if width * depth <= _BYTES_IN_FLIGHT_PER_THREAD and share >= width * _TWO_WARPS:
            return width
    return 4


def _staged(staged: Sequence[Staged], problem: SplitKProblem, target: Target) -> Choice:
    # Deep stages save barriers while a block has a multiprocessor to itself; shallow ones let more blocks share it.
    partition_bytes = problem.elements * problem.tensors["workspace"].element.size
    if partition_bytes >= _SEVERAL_BLOCKS * target.multiprocessors:
        depth = 16
    elif partition_bytes <= _ONE_BLOCK * target.multiprocessors and problem.partitions > 64:
        depth = 128
    else:
        depth = 64
    chosen = min(staged, key=lambda c: (-c.vector, abs(log2(c.depth / depth))))
    return Choice(
        chosen,
        f"{shown(problem.elements)} outputs are too few to fill the GPU, "
        f"so whole blocks copy their {shown(problem.partitions)} partitions through shared memory",
    )


def _streams(problem: SplitKProblem, target: Target) -> bool:
    written, read = problem.tensors["out"].nbytes, problem.tensors["workspace"].nbytes
    return target.keeps_in_l2(written) and (written * 7 < read or 10 * read < target.l2_bytes)
